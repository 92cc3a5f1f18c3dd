import csv
import io
import subprocess
import sys

import pytest

from automl import SweepResult
from automl.errors import AutomlError, BudgetError, InputError
from automl.runs.result import Figures, MetricInfo, RunResult
from automl.runs.storage.locations import open_store
from automl.runs.sweep import SweepRecord, TrialRecord
from automl.searching.progress import ProgressTracker
from automl.sweeping.run import conclude, require_no_failure, resume_sweep, write_outputs
from automl.sweeping.terminal import sweep_summary


def stored(folder, points, *, higher_is_better=True, **changes):
    """A point is (FLOPs, score on reward samples, test score); None gives a failed trial."""
    store, trials = open_store(folder), []
    for index, point in enumerate(points):
        trial = TrialRecord(
            number=index + 1,
            name=f"t{index}",
            settings={"search.seed": index},
            rivals=0,
            samples=0,
            state="failed",
        )
        trials.append(trial.model_copy(update={k: v[index] for k, v in changes.items()}))
        if point is not None:
            flops, reward_score, score = point
            result = RunResult(
                command="search",
                name="net",
                metric=MetricInfo(
                    name="accuracy", higher_is_better=higher_is_better, is_share=True
                ),
                original=Figures(score=0.9, flops=100, params=10, bytes=40),
                best=Figures(
                    score=score, reward_score=reward_score, flops=flops, params=5, bytes=20
                ),
                best_from="agent",
            )
            store.child(trial.folder).write("result.json", result.dump())
    store.write("sweep.json", SweepRecord(name="net", measure="flops", trials=trials).dump())
    return store


POINTS = [(50, 0.85, 0.70), (50, 0.80, 0.99), (20, 0.60, 0.60), (70, 0.85, 0.99), None]


def test_the_front_is_chosen_on_reward_samples_and_not_on_the_test_score(tmp_path):
    store = stored(tmp_path, POINTS)
    assert sweep_summary(store)["front"] == ["t2", "t0"]
    assert list(SweepResult(store).front["flops_share"]) == [0.2, 0.5]


def test_trials_with_equal_results_are_all_on_the_front(tmp_path):
    assert sweep_summary(stored(tmp_path, [POINTS[0], POINTS[1], POINTS[0]]))["front"] == [
        "t0",
        "t2",
    ]


def test_a_loss_is_better_when_lower(tmp_path):
    assert sweep_summary(stored(tmp_path, POINTS, higher_is_better=False))["front"] == ["t2"]


def test_trials_scored_on_other_samples_have_their_own_front(tmp_path):
    store = stored(tmp_path, POINTS[:2], samples=[0, 1])
    assert sweep_summary(store)["front"] == ["t0", "t1"]
    assert "front of its own" in str(SweepResult(store))


def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers(tmp_path):
    values = ["=1+1", "@cell", "1.10", "3-4", 'a,"b"\né', -0.5, [1, 2]]
    store = stored(tmp_path, [None] * len(values), settings=[{"name": each} for each in values])
    write_outputs(store)
    rows = csv.DictReader(io.StringIO(store.read("trials.csv").decode("utf-8-sig"), newline=""))
    expected = ["'=1+1", "'@cell", "'1.10", "'3-4", 'a,"b"\né', "-0.5", "[1, 2]"]
    assert [row["name"] for row in rows] == expected
    assert list(SweepResult(store).table["name"]) == values


def test_the_page_is_offline_escapes_text_and_gives_each_points_command(tmp_path):
    store = stored(tmp_path, POINTS, error=[None] * 4 + ["<script>\x1b[2J[bold]"])
    write_outputs(store)
    page = store.read("report.html").decode()
    assert page.count("<svg") == 2
    assert "<script" not in page
    assert "http://" not in page
    assert "https://" not in page
    for name in ("t0", "t1", "t2", "t3"):
        assert f"automl apply trials/{name}/job.yaml trials/{name}/policy.json" in page
    assert r"<script>\x1b[2J[bold]" in str(SweepResult(store))


def test_asking_for_a_trial_without_a_model_says_why(tmp_path):
    result = SweepResult(stored(tmp_path, [None], error=["Too tight."]))
    with pytest.raises(InputError, match="failed: Too tight"):
        result.trial("t0")
    with pytest.raises(InputError, match="no trial 'best'"):
        result.trial("best")


def test_a_sweep_with_no_model_fails_as_its_trials_did(tmp_path):
    store = stored(tmp_path, [None, None], error=["Too tight."] * 2, exit_status=[3, 3])
    with pytest.raises(BudgetError, match=r"No trial finished.*Too tight"):
        conclude(store, ProgressTracker())
    assert store.exists("trials.csv")


def test_a_trial_that_broke_fails_the_sweep_and_one_out_of_reach_does_not(tmp_path):
    points, errors = [(50, 0.8, 0.8), None], [None, "Its worker died."]
    require_no_failure(stored(tmp_path / "tight", points, error=errors, exit_status=[None, 3]))
    store = stored(tmp_path / "broken", points, error=errors, exit_status=[None, 1])
    store.write("job.yaml", b"")
    with pytest.raises(AutomlError, match=r"1 of 2 trials failed.*Its worker died"):
        resume_sweep(store, (), ProgressTracker(), None)
    assert store.exists("trials.csv")


def test_reading_a_sweep_needs_neither_torch_nor_ray(tmp_path):
    stored(tmp_path, POINTS)
    script = (
        "import sys; from automl.runs.storage.locations import open_store;"
        "from automl.sweeping.terminal import sweep_summary;"
        "sweep_summary(open_store(sys.argv[1])); print({'torch', 'ray'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.strip() == "set()"
