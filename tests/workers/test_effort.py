"""Effort is planned from shapes alone, so the large models here are never run."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from building import space_of

from automl.config.reading import dump_job, read_job
from automl.workers.effort import format_1_effort, plan_effort


@pytest.fixture(scope="module")
def tiny(tiny_job):
    return space_of(tiny_job)[0]


@pytest.fixture(scope="module")
def job(tiny_job):
    auto = ["samples.calibration", "samples.screening", "search.episodes", "search.shortlist"]
    return read_job(tiny_job, [f"{key}=auto" for key in (*auto, "search.finalists")])


def costing(space, flops, **changes):
    layers = [replace(layer, **changes) for layer in space.layers]
    return SimpleNamespace(**{**vars(space), "original": {"flops": flops}, "layers": layers})


def test_a_small_model_gets_the_most_of_everything(job, tiny):
    effort = plan_effort(job, tiny)
    assert (effort.calibration, effort.screening, effort.reward) == (1024, 256, 2048)
    assert (effort.episodes, effort.shortlist, effort.finalists) == (200, 8, 2)
    assert effort.screening_repair == "quick"


def test_a_large_language_model_has_reward_samples_left_to_confirm_on(job, tiny):
    effort = plan_effort(job, costing(tiny, 2e12, positions=512))
    assert (effort.screening, effort.reward) == (2, 16)


def test_a_dearer_model_never_gets_more_and_always_gets_a_search(job, tiny):
    efforts = [plan_effort(job, costing(tiny, 10.0**power)) for power in range(6, 14)]
    for name in ("calibration", "screening", "reward", "test", "shortlist", "finalists"):
        counts = [getattr(effort, name) for effort in efforts]
        assert counts == sorted(counts, reverse=True), name
        assert 0 < counts[-1] < counts[0], name
    assert (efforts[-1].episodes, efforts[-1].screening_repair) == (32, "cached")


@pytest.mark.parametrize(
    ("flops", "final", "repair", "screening"),
    [
        (4e6, "sequential", "sequential", 256),
        (4e7, "sequential", "light", 1024),
        (4e7, "quick", "quick", 256),
        (4e8, "sequential", "quick", 144),
    ],
)
def test_a_mix_is_screened_with_joint_fits_where_it_affords_them(
    tiny_job, flops, final, repair, screening
):
    mix = space_of(tiny_job, compress=["channels", "rank"])[0]
    auto = ["samples.calibration=auto", "samples.screening=auto", f"repair.final={final}"]
    effort = plan_effort(read_job(tiny_job, auto), costing(mix, flops, positions=1000))
    assert (effort.screening_repair, effort.screening) == (repair, screening)


def test_wide_layers_with_few_rows_ask_for_more_calibration(job, tiny):
    wide = {"weight_shape": (512, 512, 3, 3)}
    few_rows, many_rows = (costing(tiny, 1e11, positions=n, **wide) for n in (144, 4000))
    assert plan_effort(job, few_rows).calibration == 3 * 4608 / 144
    assert plan_effort(job, many_rows).calibration == 32


def test_the_jobs_own_numbers_stand_whatever_the_model_or_the_share(tiny_job, tiny):
    job = read_job(tiny_job, ["samples.test=null", "repair.screening=quick"])
    effort = plan_effort(job, costing(tiny, 1e12), share=0.25)
    assert (effort.calibration, effort.screening, effort.test) == (256, 64, None)
    assert (effort.episodes, effort.shortlist, effort.screening_repair) == (12, 3, "quick")


def test_a_saved_job_plans_as_the_given_one(job, tiny, tmp_path):
    (tmp_path / "job.yaml").write_text(dump_job(job))
    large = costing(tiny, 1e10)
    assert plan_effort(read_job(tmp_path / "job.yaml"), large) == plan_effort(job, large)


def test_a_run_of_format_1_goes_on_with_its_probes_and_its_repair(tiny_job, tiny):
    effort = format_1_effort(read_job(tiny_job), costing(tiny, 1e12))
    assert (effort.screening_repair, effort.probes, effort.gives_up) == ("quick", 6, False)
