"""What a job's `effort` gives the settings that it leaves at `auto`.

Each kind of work has an allowance of multiply-accumulates, so a small model gets the most samples
and a large one fewer. `quick` and `standard` get the same, so they begin with the same model on any
machine. `thorough` follows the workers that there are.
"""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from automl.analysis.layers import Layer
from automl.config.schema import LAG, MOST_CALIBRATION, MOST_REWARD, Job
from automl.config.section import number
from automl.training.recovery import RECOVERY_BATCH

Settings = Mapping[str, Any]
"""Values by `key.path`."""

# The allowances: for one pass over each kind of samples, and for one CPU worker's distillation.
_CALIBRATION, _SCREENING, _REWARD, _TEST = 4e11, 6e10, 6e11, 1.5e12
_LANGUAGE_CALIBRATION = 2e12, 10240
"""With the fewest tokens. Each counts by its harm, so a few of them carry most of the moments."""
_DISTILLATION = 2.5e12
_RECOVERY = 1e13, 8, 1000
"""At most so many multiply-accumulates of forward passes, epochs, and steps."""
_NO_PART_OF_A_RECIPE = frozenset({"seed", "checkpoint_every", "log_every", "time_limit"})
_THOROUGH_SAMPLES = 4
_CPUS_PER_GPU = 50
"""About how many CPU workers do as much training as one GPU."""
_STEPS = (50, 20_000)
_STEPS_PER_CANDIDATE_STEP, _CANDIDATE_STEPS = 100, (4, 100)
_MOST_SCREENING = _ENOUGH_TEXTS = 512
_FEWEST_TO_COMPARE = 16
"""With fewer reward samples, two models have too few batches to be told apart."""
_ROWS_PER_COLUMN = 3
_MOST_FOR_ROWS = 192
"""Wide layers may ask for more calibration samples than the allowance gives, up to so many."""
_OUTPUTS_SCREENED = 1024
"""A model with an output for each token or pixel needs fewer samples for a steady reward."""
_FEWEST_GENERATED = 4
"""An encoder-decoder has few tokens for the work of a sample, which may be 30 s of audio."""
_LAG_PER_WORKER = 4
_EPISODES_PER_LAG = {"quick": 0, "standard": 24, "thorough": 12}
"""`standard` ends sooner, unless its rounds go on gaining."""


class Hardware(NamedTuple):
    """The workers that a run can have."""

    workers: int = 1
    has_gpus: bool = False


def effort_of(job: Job, hardware: Hardware) -> str:
    default = "thorough" if hardware.has_gpus else "standard"
    return default if job.effort == "auto" else job.effort


class Trainable(NamedTuple):
    """What decides how long a model is trained."""

    flops: float
    """For one sample."""
    samples: int
    batch_size: int = RECOVERY_BATCH
    """Of a recovery."""


def planned_search(job: Job, hardware: Hardware, trainable: Trainable | None) -> Settings:
    """The length of the search and of training."""
    effort, search = effort_of(job, hardware), job.search
    is_thorough, steps, recovery, brief = effort == "thorough", 0, 0, 0
    lag = number(search.lag) or max(LAG, is_thorough * _LAG_PER_WORKER * hardware.workers)
    power = hardware.workers * (_CPUS_PER_GPU if hardware.has_gpus else 1)
    if trainable and effort != "quick" and leaves_training_open(job):
        recovery = recovery_steps(trainable, power if is_thorough else None)
    elif trainable and is_thorough and not number(job.finetune.recovery):
        steps = _within(
            power * _DISTILLATION / (trainable.flops * job.finetune.batch_size), *_STEPS
        )
    if trainable and is_thorough:
        given = job.finetune.steps
        whole = given if given != "auto" else number(job.finetune.recovery) or recovery or steps
        brief = min(_within(whole / _STEPS_PER_CANDIDATE_STEP, *_CANDIDATE_STEPS), whole)
    return {
        "effort": effort,
        "finetune.steps": steps,
        "finetune.recovery": recovery,
        "search.candidate_steps": brief,
        "search.lag": lag,
        "search.episodes": _EPISODES_PER_LAG[effort] * lag,
        "search.patience": 1 if effort == "standard" and search.episodes == "auto" else None,
    }


def leaves_training_open(job: Job) -> bool:
    """Whether the job compresses a model and says nothing of how to train it. It then recovers."""
    says = job.finetune.model_dump(exclude_defaults=True).keys() - _NO_PART_OF_A_RECIPE
    has_own = says or number(job.search.candidate_steps) or job.learns_masks
    return bool(job.compress) and not has_own


def sets_own_length(job: Job, resolved: Settings) -> bool:
    """Whether the effort limits the search's time: the job gave no length of any kind."""
    is_open = {"search.episodes", "finetune.steps"} <= resolved.keys()
    is_open &= "finetune.recovery" in resolved or not job.finetune.recovery
    return is_open and job.effort == "standard" and job.time_limit is None


def recovery_steps(trainable: Trainable, power: int | None = None) -> int:
    """Of `standard`, or of `thorough` on workers that are worth so many CPUs."""
    allowance, epochs, most = _RECOVERY
    if power is not None:
        allowance, epochs, most = power * allowance, 4 * epochs, 8 * most
    samples = min(allowance / trainable.flops, epochs * trainable.samples)
    steps = min(int(samples / trainable.batch_size), most)
    return steps if steps >= _STEPS[0] else _STEPS[0] * (power is not None)


def planned_samples(
    job: Job,
    layers: Sequence[Layer],
    flops: float,
    filled: float = 1,
    is_language: bool = False,
    generates: bool = False,
) -> Settings:
    """How many samples each use gets, at most. `filled` is the share that is not padding."""
    flops = max(flops, 1) / (_THOROUGH_SAMPLES if job.effort == "thorough" else 1)
    outputs = layers[-1].positions if layers else 1
    fewest = _within(math.ceil(_OUTPUTS_SCREENED / outputs), 2, 32)
    fewest = min(fewest, _FEWEST_GENERATED) if generates else fewest

    def count(wanted: float, least: int, most: float = math.inf) -> int:
        whole = int(min(wanted, most))
        return max(whole if whole < 8 else whole // 8 * 8, least)

    for_reward = max(_REWARD / flops, min(_REWARD / flops / filled, _ENOUGH_TEXTS))
    for_rows = min(_samples_for_rows(layers), _MOST_FOR_ROWS)
    calibration = count(
        max(_CALIBRATION / flops, for_rows), 16 if generates else 32, MOST_CALIBRATION
    )
    if is_language:
        allowance, tokens = _LANGUAGE_CALIBRATION
        calibration = count(max(allowance / flops, tokens / outputs / filled), 8, MOST_CALIBRATION)
    return {
        "samples.calibration": calibration,
        "samples.screening": count(_SCREENING / flops, fewest, _MOST_SCREENING),
        "samples.reward": count(for_reward, max(2 * fewest, _FEWEST_TO_COMPARE), MOST_REWARD),
        "samples.test": count(_TEST / flops, 32 if generates else 4 * fewest),
    }


def left_open(job: Job, planned: Settings) -> dict[str, Any]:
    """Those of the planned settings that the job leaves at `auto`. Its own numbers always stand."""
    return {key: value for key, value in planned.items() if attrgetter(key)(job) == "auto"}


def _samples_for_rows(layers: Sequence[Layer]) -> float:
    """The samples that give enough rows to the layers that do nine tenths of the work."""
    by_need = sorted(layers, key=lambda layer: layer.columns / layer.positions)
    work = [math.prod(layer.weight_shape) * layer.positions for layer in by_need]
    left = 0.9 * sum(work)
    for layer, own in zip(by_need, work, strict=True):
        if (left := left - own) <= 0:
            return _ROWS_PER_COLUMN * layer.columns / layer.positions
    return 0


def _within(value: float, least: int, most: int) -> int:
    return min(max(int(value), least), most)
