"""How many samples, episodes and finalists a job gets where it leaves them at `auto`.

Each kind of work has an allowance of multiply-accumulates, so a small model gets the most and a
large one fewer. Nothing here is timed: the same job always gets the same effort.
"""

import math
from collections.abc import Sequence
from typing import TypeVar, get_args

from automl.analysis.layers import Layer
from automl.config.schema import MOST_CALIBRATION, MOST_REWARD, Job, Repair
from automl.config.section import Auto
from automl.methods.space import Space
from automl.repair.sequential import light_samples, quick_samples
from automl.runs.state import Effort

T = TypeVar("T")

REPAIR_PASSES = 5
"""About what a repair from samples costs, in forward passes over them."""

# The allowances: for one pass over each kind of samples, and for whole stages.
_CALIBRATION, _SCREENING, _REWARD, _TEST = 4e11, 6e10, 6e11, 1.5e12
_QUICK_REPAIR, _PROBES, _EPISODES = 3e11, 6e12, 1.2e13
_FINAL_REPAIRS = 4e11
"""For each method: a search has little to gain with one, and a cheap repair misranks several."""
_JOINT_SCREENING = 5e10
_MOST_REWARD_FOR_ONE_METHOD = 2048
"""Its finalists differ so little that a wrong choice among them costs less than more samples."""
_FEWEST_TO_CONFIRM = 16
"""With fewer reward samples, the half that the search leaves unused has too few batches."""

_ROWS_PER_COLUMN = 3
_MOST_FOR_ROWS = 192
"""Wide layers may ask for more calibration samples than the allowance gives, up to so many."""
_OUTPUTS_SCREENED = 1024
"""A model with an output for each token or pixel needs fewer samples for a steady reward."""
_TEMPERATURE = 4.0
"""At 1, the few samples near a class boundary decide the divergence, and it ranks by chance."""
_PATIENCE = 32


def plan_effort(job: Job, space: Space, share: float = 1.0) -> Effort:
    """The job's own numbers, and the model's for the rest. `share` thins the samples out."""
    flops, samples, search = max(space.original["flops"], 1), job.samples, job.search
    outputs = space.layers[-1].positions if space.layers else 1
    fewest = _within(math.ceil(_OUTPUTS_SCREENED / outputs), 2, 32)

    def count(wanted: float, least: int, most: int) -> int:
        return max(_whole_batches(share * min(wanted, most)), least)

    for_rows = min(_samples_for_rows(space.layers), _MOST_FOR_ROWS)
    calibration = count(max(_CALIBRATION / flops, for_rows, 32), 16, MOST_CALIBRATION)
    calibration = _or_auto(samples.calibration, calibration)
    quick = REPAIR_PASSES * quick_samples(space.layers) * flops
    light = REPAIR_PASSES * light_samples(space.layers) * flops
    finalist = REPAIR_PASSES * calibration * flops
    repair = _screening_repair(job, space, affords_quick=quick <= _QUICK_REPAIR)
    # A cheap repair favours some methods over others, so it misranks policies that mix them.
    if job.repair.screening == "auto" and len(space.methods) > 1:
        if finalist <= _JOINT_SCREENING:
            repair = job.repair.final
        elif light <= _JOINT_SCREENING and job.repair.final == "sequential":
            repair = "light"
    # Beside a joint fit more samples cost little, and their error would hide what it shows.
    most_screening = 1024 if repair == "light" else 256
    screening = _or_auto(samples.screening, count(_SCREENING / flops, fewest, most_screening))
    # Cached repair runs no samples, and costs about twice what scoring does.
    probe = (2 * screening * flops if repair in ("none", "cached") else quick) + screening * flops
    episode = probe + (light if repair == "light" else 0)
    repairs = int(_FINAL_REPAIRS * len(space.methods) / finalist)
    most_reward = MOST_REWARD if len(space.methods) > 1 else _MOST_REWARD_FOR_ONE_METHOD
    least_reward = max(2 * fewest, _FEWEST_TO_CONFIRM)
    return Effort(
        calibration=calibration,
        screening=screening,
        reward=_or_auto(samples.reward, count(_REWARD / flops, least_reward, most_reward)),
        test=_or_auto(samples.test, max(_whole_batches(share * _TEST / flops), 4 * fewest)),
        screening_repair=repair,
        probes=max(int(_PROBES / probe), 24),
        episodes=_or_auto(search.episodes, _within(_whole_batches(_EPISODES / episode), 32, 200)),
        shortlist=_or_auto(search.shortlist, _within(repairs, 1, 8)),
        finalists=_or_auto(search.finalists, _within(repairs, 1, 2)),
        temperature=_TEMPERATURE,
        patience=_or_auto(search.patience, _PATIENCE if search.episodes == "auto" else None),
        confirms=True,
    )


def format_1_effort(job: Job, space: Space) -> Effort:
    """The effort of a run that stored none: every slot probed, and every episode scored in full."""
    repair = _screening_repair(job, space, affords_quick=True)
    unlimited = {"screening_repair": repair, "probes": 2 * len(space.slots), "gives_up": False}
    plain = {"temperature": 1.0, "patience": None, "confirms": False}
    return plan_effort(job, space).model_copy(update=unlimited | plain)


def _screening_repair(job: Job, space: Space, *, affords_quick: bool) -> Repair:
    if job.repair.screening != "auto":
        return job.repair.screening
    needed: list[Repair] = [method.screening_repair for method in space.methods] or ["none"]
    order = get_args(Repair).index
    allowed: Repair = "sequential" if affords_quick else "cached"
    return min(max(needed, key=order), job.repair.final, allowed, key=order)


def _samples_for_rows(layers: Sequence[Layer]) -> float:
    """The samples that give enough rows to the layers that do nine tenths of the work."""
    by_need = sorted(layers, key=lambda layer: layer.columns / layer.positions)
    work = [math.prod(layer.weight_shape) * layer.positions for layer in by_need]
    left = 0.9 * sum(work)
    for layer, own in zip(by_need, work, strict=True):
        if (left := left - own) <= 0:
            return _ROWS_PER_COLUMN * layer.columns / layer.positions
    return 0


def _or_auto(setting: T | Auto, planned: T) -> T:
    return planned if setting == "auto" else setting


def _within(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)


def _whole_batches(count: float) -> int:
    return int(count) if count < 8 else int(count) // 8 * 8
