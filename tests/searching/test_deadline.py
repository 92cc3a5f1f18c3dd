"""Time limits, at stated rates. In whole searches each piece of work takes one second."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from building import context_of, noise, weights_in
from torch import nn

import automl
from automl.commands.inputs import Inputs
from automl.commands.search import run_search
from automl.config.reading import read_job
from automl.envs.budget import fit, spend
from automl.runs.state import Clock
from automl.runs.storage.locations import open_store
from automl.searching.deadline import Deadline
from automl.searching.finalists import build_finalists, fine_tune
from automl.searching.goals import WithinBudget
from automl.searching.progress import ProgressTracker
from automl.searching.stages import TRAINING
from automl.workers.candidates import Calibrate, Screen
from automl.workers.work import completed

GUESSES = {"calibrate": 100.0, "screen": 10.0, "build": 200.0, "tune": 1.0, "export": 300.0}
JOB = ("export.formats=[]", "budget.flops=0.25", "search.episodes=12", "search.lag=2")


def deadline(limit, clock=None):
    return Deadline(limit, GUESSES, {"export": 1}, clock or Clock(), time.monotonic())


def test_work_is_allowed_only_if_it_leaves_the_ending_its_time():
    limited = deadline(1100)
    assert limited.allows("three builds", {"build": 3})
    assert limited.notes() == []
    assert not limited.allows("four builds", {"build": 4})
    assert "no time for four builds." in limited.notes()[0]
    assert deadline(None).allows("any", {"build": 10**9})


def test_workers_share_pieces_but_not_the_steps_of_one_training():
    shared = deadline(None)
    shared.workers = 4
    assert (shared.seconds({"build": 5}), shared.seconds({"tune": 100})) == (400, 100)


def test_guesses_follow_calibration_until_their_own_work_is_measured():
    learning = deadline(None)
    learning.observe(Calibrate(), 50.0)
    assert learning.seconds({"screen": 1}) == 5
    for seconds in (60.0, 2.0, 2.0):  # A worker's first piece is slow.
        learning.observe(Screen((), 1), seconds)
    assert (learning.seconds({"screen": 1}), learning.seconds({"build": 1})) == (2, 100)


def test_a_resume_has_the_time_rates_and_decisions_of_earlier_processes():
    first = deadline(1100, Clock(seconds=600))
    first.observe(Screen((), 1), 2.0)
    assert first.decide("steps", lambda: 3) == 3
    again = deadline(1100, first.clock())
    assert (again.seconds({"screen": 1}), again.decide("steps", lambda: 9)) == (2, 3)
    assert not again.allows("a build", {"build": 1})
    assert deadline(5000, first.clock()).decide("steps", lambda: 9) == 9


@pytest.mark.parametrize(("first", "trained", "untrained"), [(100, 450, 300), (400, 800, 800)])
def test_a_search_that_will_not_train_allows_itself_less_time(first, trained, untrained):
    clock = Clock(seconds=first)
    for _ in range(2):  # A resume, however late, comes to the same limits.
        own = deadline(None, clock)
        own.has_allowance = True
        own.begin_allowance()
        assert own.limit == trained
        own.leave_out_training()
        assert own.limit == untrained
        clock = own.clock().model_copy(update={"seconds": 1000})


def test_the_forecast_falls_as_work_is_done_and_keeps_to_the_limit():
    unlimited = deadline(None)
    assert unlimited.seconds_left({"screen": 50}) == 800
    unlimited.observe(Screen((), 1), 10.0)
    assert unlimited.seconds_left({"screen": 50}) == 790
    assert deadline(1100).seconds_left({"screen": 10**6}) < 1100


def test_a_recovery_that_is_cut_gets_the_steps_that_fit(monkeypatch):
    """A step takes 1 s, and each interval 10 s more."""
    model = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 4))
    context = context_of(model, noise(6), finetune={"recovery": 400, "keep": "last"})
    built = build_finalists(context, [("prior", context.space.policy([4]))])
    spent, limited = [], Deadline(110, GUESSES, {}, Clock(), 0.0)
    monkeypatch.setattr(Deadline, "elapsed", property(lambda _: sum(spent)))

    def submit(work):
        tuned, steps = context.pool.submit(work).result(), work.stop - work.start
        spent.append(10 + steps)
        limited.observe(work, spent[-1])
        log = tuned.log.model_copy(update={"seconds": steps})
        return completed(tuned.model_copy(update={"log": log}))

    timed = replace(context, pool=SimpleNamespace(submit=submit), deadline=limited)
    [trained] = fine_tune(timed, built, 400, TRAINING)
    assert trained.steps == 62
    assert sum(spent) <= 110


@pytest.fixture
def counted_time(monkeypatch):
    observe = Deadline.observe
    monkeypatch.setattr(Deadline, "observe", lambda self, work, _: observe(self, work, 1.0))
    monkeypatch.setattr(Deadline, "_rate", lambda self, kind: 1.0)
    monkeypatch.setattr(Deadline, "elapsed", property(lambda self: self._done.total()))


@pytest.fixture
def misled(monkeypatch):
    """A poor first prior, which leaves the rounds something to gain on so small a net."""

    def begin(self, planner):
        planner.prior(self.space)
        self.build([("prior", spend(self.space, fit(self.space, [0.1, 1.0, 0.1])))])

    monkeypatch.setattr(WithinBudget, "begin", begin)


def search(job, *settings, **options):
    return automl.search(job, overrides=[*JOB, *settings], progress=False, **options).summary


@pytest.mark.slow
def test_a_limit_that_leaves_no_time_still_delivers_within_the_budget(tiny_job):
    summary = search(tiny_job, "time_limit=0.001s", "finetune.steps=50")
    assert summary["best"]["flops"] <= summary["budget"]["flops"]
    assert (summary["search"]["episodes"], summary["best"]["finetune_steps"]) == (0, 0)
    notes = " ".join(summary["notes"])
    for said in ("a full repair", "the agent's search", "50 steps", "went over its time limit"):
        assert said in notes


@pytest.mark.slow
def test_limits_hold_and_a_longer_one_is_never_worse(tiny_job, counted_time, misled):
    """From the first limit on that leaves the first model all its probes."""
    fidelity = "search.reward=fidelity"
    runs = [search(tiny_job, fidelity, f"time_limit={n}s") for n in (14, 24, 36, 9999)]
    rewards, episodes = [r["best"]["reward"] for r in runs], [r["search"]["episodes"] for r in runs]
    assert rewards == sorted(rewards)
    assert rewards[-1] > rewards[0]
    assert episodes == sorted(episodes)
    assert episodes[0] < episodes[-1] == 12
    assert not any("went over" in note for each in runs for note in each["notes"])


def resumed_without_time(job, settings, run):
    """The summary of a search that is stopped at its very end."""

    def stop_at_the_end(status):
        if status.stage == "exporting":
            raise KeyboardInterrupt

    inputs = Inputs(read_job(job, [*JOB, *settings]))
    with pytest.raises(KeyboardInterrupt):
        run_search(inputs, open_store(run), ProgressTracker([stop_at_the_end]), None)
    return automl.resume(run, overrides=["time_limit=0.001s"], progress=False).summary


@pytest.mark.slow
@pytest.mark.parametrize("goal", ["budget.score_drop=0.2", "search.reward=flops"])
def test_a_resume_with_no_time_left_keeps_the_size_that_was_found(tiny_job, tmp_path, goal):
    settings = ["budget.flops=null", goal, "search.episodes=0"]
    whole = search(tiny_job, *settings)
    resumed = resumed_without_time(tiny_job, settings, tmp_path / "run")
    assert resumed["best"]["values"] == whole["best"]["values"]
    assert "a closer fit" not in " ".join(resumed["notes"])


@pytest.mark.slow
def test_a_resume_with_no_time_left_keeps_the_best_that_was_found(tiny_job, tmp_path, misled):
    settings = ["finetune.steps=4", "finetune.finalist_steps=2", "finetune.keep=last"]
    first = search(tiny_job, *settings, "search.episodes=0")
    whole = search(tiny_job, *settings, out=tmp_path / "whole")
    assert whole["best"]["values"] != first["best"]["values"]
    resumed = resumed_without_time(tiny_job, settings, run := tmp_path / "stopped")
    assert resumed["best"]["values"] == whole["best"]["values"]
    assert resumed["search"]["episodes"] == whole["search"]["episodes"]
    assert weights_in(run) == weights_in(tmp_path / "whole")
