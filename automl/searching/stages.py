"""The stages of each command, and about how much computing each takes.

Computing is counted in passes: one pass is the original model's forward pass on one sample.
"""

import math
import sys
from enum import StrEnum
from typing import Any, NamedTuple

from automl.analysis.statistics import BLOCK_COLUMNS, rows_wanted
from automl.config.schema import JOINT_REPAIRS, Repair
from automl.repair.sequential import light_samples, quick_samples
from automl.workers.candidates import Build, Calibrate, ScoreOnTest, Screen
from automl.workers.exports import Export, ScoreFile
from automl.workers.finetune import Finetune
from automl.workers.work import Work
from automl.workers.workload import Workload

STARTING = "starting Ray"
CALIBRATING = "calibrating"
PROBING = "probing"
PLANNING = "planning"
SEARCHING = "searching"
SHORTLIST = "shortlist"
FINALISTS = "finalists"
TUNING_FINALISTS = "tuning finalists"
TIMING = "timing finalists"
TRAINING = "training"
EXPORTING = "exporting"

SHORTLIST_SAMPLE_FACTOR = 4
_TRAINING_PASSES = 3.5


class WorkKind(StrEnum):
    """A kind of work, all of which goes at about the same speed."""

    CALIBRATING = "calibrating"
    SCREENING = "screening"
    BUILDING = "building"
    TRAINING = "training"
    SCORING = "scoring"
    EXPORTING = "exporting"
    PROPOSING = "proposing"


class Stage(NamedTuple):
    """The planned size of a stage."""

    pieces: int
    passes: float
    """Of each piece."""
    kind: WorkKind = WorkKind.SCORING
    width: int = sys.maxsize
    """The most workers that it can keep busy."""


def finalist_steps(workload: Workload) -> int:
    """How long finalists are fine-tuned before one of them is chosen."""
    job = workload.job
    return max(min(job.delivery_steps, job.finetune.finalist_steps), job.search.candidate_steps)


def probe_repair(workload: Workload) -> Repair:
    """The repair that probes get. They are many, so it is never one with joint fits."""
    repair = workload.effort.screening_repair
    return "quick" if repair in JOINT_REPAIRS else repair


class _Costs(NamedTuple):
    """What a kind of work costs, as multiples of its parts. The multiples are rough."""

    samples: float
    """Forward passes over its samples."""
    moments: float
    """Products of each layer's input rows with themselves."""
    factors: float
    """Multiply-accumulates for each cube of a layer's columns."""
    rounding: float
    """Multiply-accumulates for each weight that is quantised or masked."""

    def passes(self, workload: Workload, samples: int, rows_per_column: int = 48) -> float:
        space, work = workload.space, 0.0
        constrains = any(method.measure != "flops" for method in space.methods)
        for layer in space.layers:
            block = min(layer.columns, BLOCK_COLUMNS)
            rows = min(rows_wanted(layer, rows_per_column), samples * layer.positions)
            size = layer.groups * layer.columns * block
            work += size * (self.moments * rows + self.factors * block)
            work += constrains * self.rounding * math.prod(layer.weight_shape)
        return self.samples * samples + work / max(space.original["flops"], 1)


_CALIBRATING = _Costs(samples=3.0, moments=0.6, factors=2.0, rounding=0)
_SEQUENTIAL = _Costs(samples=10.0, moments=0.9, factors=0.6, rounding=40_000)
_LIGHT = _Costs(samples=5.0, moments=0.4, factors=0.2, rounding=10_000)
_QUICK = _Costs(samples=2.0, moments=0.4, factors=0.2, rounding=10_000)
_CACHED = _Costs(samples=0.0, moments=0.0, factors=0.15, rounding=500)


def _calibrating(workload: Workload) -> float:
    return _CALIBRATING.passes(workload, len(workload.calibration))


def _repairing(workload: Workload, repair: Repair) -> float:
    if repair == "sequential":
        samples = len(workload.calibration)
        reconstructing = _TRAINING_PASSES * workload.job.repair.reconstruct * samples
        return _SEQUENTIAL.passes(workload, samples) + reconstructing
    if repair == "light":
        samples = min(light_samples(workload.space.layers), len(workload.calibration))
        return _LIGHT.passes(workload, samples, rows_per_column=6)
    if repair == "quick":
        samples = min(quick_samples(workload.space.layers), len(workload.calibration))
        return _QUICK.passes(workload, samples, rows_per_column=6)
    return _CACHED.passes(workload, 0)


def _step(workload: Workload) -> float:
    return _TRAINING_PASSES * workload.job.finetune.batch_size


def training_passes(workload: Workload, steps: int, intervals: float = 1) -> float:
    """The cost of training, where each interval ends with a score on the reward samples."""
    return steps * _step(workload) + intervals * len(workload.reward)


def passes_of(workload: Workload, work: Work[Any]) -> tuple[WorkKind, float] | None:
    match work:
        case Calibrate():
            return WorkKind.CALIBRATING, _calibrating(workload)
        case Screen():
            passes = _repairing(workload, work.repair) + work.steps * _step(workload)
            return _kind_of(work.repair), passes + min(work.samples, len(workload.reward))
        case Build():
            final = workload.job.repair.final
            return _kind_of(final), _repairing(workload, final) + len(workload.reward)
        case Finetune():
            return WorkKind.TRAINING, training_passes(workload, work.stop - work.start)
        case ScoreOnTest() | ScoreFile():
            return WorkKind.SCORING, workload.test_samples
        case Export():
            return WorkKind.EXPORTING, 1
    return None


def _kind_of(repair: Repair) -> WorkKind:
    return WorkKind.BUILDING if repair in JOINT_REPAIRS else WorkKind.SCREENING


def _training(workload: Workload, steps: int, models: int) -> Stage:
    passes = training_passes(
        workload, 1, 1 / max(min(workload.job.finetune.checkpoint_every, steps), 1)
    )
    return Stage(steps * models, passes, WorkKind.TRAINING, models)


def _exporting(workload: Workload, others: int) -> Stage:
    """A piece is a test: of each file, or else of the winner, and of so many other models."""
    return Stage(others + max(len(workload.job.export.formats), 1), workload.test_samples)


def train_stages(workload: Workload) -> dict[str, Stage]:
    return {
        TRAINING: _training(workload, workload.job.delivery_steps, 1),
        EXPORTING: _exporting(workload, 2 if workload.job.delivery_steps else 1),
    }


def apply_stages(workload: Workload) -> dict[str, Stage]:
    final = workload.job.repair.final
    return {
        CALIBRATING: Stage(1, _calibrating(workload), WorkKind.CALIBRATING),
        FINALISTS: Stage(1, _repairing(workload, final) + len(workload.reward), _kind_of(final)),
        **train_stages(workload),
    }


def search_stages(workload: Workload) -> dict[str, Stage]:
    job, screening, base = workload.job, workload.sample_counts["screening"], apply_stages(workload)
    tuning, finalists = job.search.candidate_steps * _step(workload), workload.effort.finalists + 2
    careful = _repairing(workload, job.repair.final) + tuning + SHORTLIST_SAMPLE_FACTOR * screening
    rechecks = workload.effort.shortlist * (workload.effort.shortlist > workload.effort.finalists)
    trains_longer = job.delivery_steps > finalist_steps(workload)
    return {
        STARTING: Stage(0, 0),
        CALIBRATING: base[CALIBRATING],
        PROBING: Stage(
            min(2 * sum(len(s.values) > 1 for s in workload.space.slots), workload.effort.probes),
            _repairing(workload, probe_repair(workload)) + screening,
            WorkKind.SCREENING,
        ),
        PLANNING: Stage(0, careful, _kind_of(job.repair.final)),
        SEARCHING: Stage(
            workload.effort.episodes,
            _repairing(workload, workload.effort.screening_repair) + tuning + screening,
            _kind_of(workload.effort.screening_repair),
            job.search.lag,
        ),
        SHORTLIST: Stage(rechecks, careful, _kind_of(job.repair.final)),
        FINALISTS: base[FINALISTS]._replace(pieces=finalists),
        TUNING_FINALISTS: _training(workload, finalist_steps(workload), finalists),
        TRAINING: _training(workload, job.delivery_steps * trains_longer, 1),
        EXPORTING: _exporting(workload, 5 if job.delivery_steps else 2),
    }
