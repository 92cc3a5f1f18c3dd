"""Effort is planned from shapes alone, so the large models here are never run."""

from dataclasses import replace

import pytest
from building import space_of

from automl.config.reading import read_job
from automl.errors import InputError
from automl.workers.effort import Hardware, Trainable, left_open, planned_samples, planned_search

OPEN = (
    "samples.calibration",
    "samples.screening",
    "search.episodes",
    "search.lag",
    "finetune.recovery",
)
USES = ("calibration", "screening", "reward", "test")
FLOPS = 1e9
MODEL = Trainable(FLOPS, samples=10**6)


@pytest.fixture(scope="module")
def job(tiny_job):
    return lambda *own: read_job(tiny_job, [*(f"{key}=auto" for key in OPEN), *own])


@pytest.fixture(scope="module")
def samples(tiny_job, job):
    layers = space_of(tiny_job)[0].layers

    def samples(flops, effort="standard", **changes):
        changed = [replace(layer, **changes) for layer in layers]
        planned = planned_samples(job(f"effort={effort}"), changed, flops)
        return {use: planned[f"samples.{use}"] for use in USES}

    return samples


def test_a_large_language_model_has_reward_samples_left_to_race_on(samples):
    counts = samples(2e12, positions=512)
    assert (counts["screening"], counts["reward"]) == (2, 16)


@pytest.mark.parametrize("use", USES)
def test_a_dearer_model_never_gets_more_samples(samples, use):
    counts = [samples(10.0**power)[use] for power in range(6, 14)]
    assert counts == sorted(counts, reverse=True)
    assert 0 < counts[-1] < counts[0]


def test_wide_layers_with_few_rows_ask_for_more_calibration(samples):
    wide = {"weight_shape": (512, 512, 3, 3)}
    assert samples(1e11, positions=144, **wide)["calibration"] == 3 * 4608 / 144
    assert samples(1e11, positions=4000, **wide)["calibration"] == 32


def test_quick_has_the_samples_of_standard_and_thorough_has_more(samples):
    quick, standard, thorough = (samples(FLOPS, e) for e in ("quick", "standard", "thorough"))
    assert quick == standard
    assert all(thorough[use] > standard[use] for use in USES)


def test_the_default_effort_follows_the_workers_device(job):
    on_cpus, on_gpus = (planned_search(job(), Hardware(4, gpus), MODEL) for gpus in (False, True))
    assert (on_cpus["effort"], on_gpus["effort"]) == ("standard", "thorough")
    assert on_cpus["finetune.steps"] == on_cpus["search.candidate_steps"] == 0
    assert (
        on_gpus["finetune.recovery"]
        > on_cpus["finetune.recovery"]
        > on_gpus["search.candidate_steps"]
        > 0
    )


@pytest.mark.parametrize("effort", ["quick", "standard"])
def test_a_lower_effort_is_the_same_on_any_workers(job, effort):
    job = job(f"effort={effort}")
    one, many = (planned_search(job, each, MODEL) for each in (Hardware(), Hardware(64, True)))
    assert one == many
    assert (one["search.episodes"] == 0) == (effort == "quick")


def test_thorough_does_more_on_more_workers(job):
    few, many = (planned_search(job("effort=thorough"), Hardware(n), MODEL) for n in (2, 64))
    for key in ("finetune.recovery", "search.candidate_steps", "search.episodes", "search.lag"):
        assert many[key] > few[key], key
    assert many["search.lag"] >= 64


def test_thorough_trains_no_model_that_cannot_be_trained_or_is_not_to_be(job):
    untrainable = planned_search(job("effort=thorough"), Hardware(), None)
    assert untrainable["finetune.steps"] == untrainable["search.candidate_steps"] == 0
    refused = job("effort=thorough", "finetune.steps=0")
    assert planned_search(refused, Hardware(), MODEL)["search.candidate_steps"] == 0


def test_the_jobs_own_numbers_stand(job):
    own = job("effort=thorough", "search.episodes=5", "finetune.steps=7", "search.patience=null")
    left = left_open(own, planned_search(own, Hardware(), MODEL))
    assert left.keys() == {"search.candidate_steps", "search.lag", "finetune.recovery"}
    assert left["finetune.recovery"] == 0


def test_quick_with_episodes_is_a_contradiction(job):
    with pytest.raises(InputError, match="runs no episodes"):
        job("effort=quick", "search.episodes=5")


@pytest.mark.parametrize("own", ["finetune.steps=0", "finetune.lr=0.1", "effort=quick"])
def test_a_job_that_says_how_to_train_or_is_quick_does_not_recover(job, own):
    assert planned_search(job(), Hardware(), MODEL)["finetune.recovery"] > 0
    assert planned_search(job(own), Hardware(), MODEL)["finetune.recovery"] == 0


def test_thorough_trains_by_the_jobs_own_recipe(job):
    planned = planned_search(job("effort=thorough", "finetune.lr=0.1"), Hardware(), MODEL)
    assert planned["finetune.steps"] > planned["finetune.recovery"] == 0


def test_thorough_learns_masks_by_fine_tuning_and_not_by_recovery(job):
    own = job("effort=thorough", "compress=[sparsity]", "sparsity.training=gradual")
    planned = planned_search(own, Hardware(), MODEL)
    assert planned["finetune.steps"] > planned["finetune.recovery"] == 0


def test_recovery_is_short_on_few_samples_and_left_out_where_it_could_only_begin(job):
    def steps(*model):
        return planned_search(job(), Hardware(), Trainable(*model))["finetune.recovery"]

    assert steps(FLOPS, 400) == 8 * 400 / 16
    assert steps(FLOPS, 40) == steps(100 * FLOPS, 10**6) == 0
