"""The stages of each command, and roughly how much computing each takes."""

from typing import Any

from automl.evaluation.bench import Bench
from automl.evaluation.candidates import Build, Calibrate, ScoreOnTest, Screen
from automl.evaluation.deliveries import Export, ScoreFile
from automl.evaluation.tuning import Tune
from automl.evaluation.work import Work
from automl.job.schema import Repair
from automl.searching.tracker import Kind, Stage
from automl.space.sequential_repair import quick_samples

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
_REPAIR_PASSES = 5


def finalist_steps(bench: Bench) -> int:
    job = bench.job
    return max(min(job.delivery_steps, job.finetune.finalist_steps), job.search.candidate_steps)


def probe_repair(bench: Bench) -> Repair:
    """Probes are many, so they never pay for the full repair."""
    return "quick" if bench.screening_repair == "sequential" else bench.screening_repair


def _repairing(bench: Bench, repair: Repair) -> float:
    samples = {"sequential": bench.repair_samples, "quick": quick_samples(bench.space.layers)}.get(
        repair, 16
    )
    return _REPAIR_PASSES * min(samples, bench.repair_samples)


def _step(bench: Bench) -> float:
    return _TRAINING_PASSES * bench.job.finetune.batch_size


def leg_effort(bench: Bench, steps: int, legs: float = 1) -> float:
    """Each leg ends with a score on the reward samples."""
    return steps * _step(bench) + legs * len(bench.reward)


def effort_of(bench: Bench, work: Work[Any]) -> tuple[Kind, float] | None:
    match work:
        case Calibrate():
            return Kind.CALIBRATING, _REPAIR_PASSES * len(bench.calibration)
        case Screen():
            effort = _repairing(bench, work.repair) + work.steps * _step(bench)
            return _kind_of(work.repair), effort + min(work.samples, len(bench.reward))
        case Build():
            final = bench.job.repair.final
            return _kind_of(final), _repairing(bench, final) + len(bench.reward)
        case Tune():
            return Kind.TRAINING, leg_effort(bench, work.stop - work.start)
        case ScoreOnTest() | ScoreFile():
            return Kind.SCORING, bench.test_samples
        case Export():
            return Kind.EXPORTING, 1
    return None


def _kind_of(repair: Repair) -> Kind:
    return Kind.BUILDING if repair == "sequential" else Kind.SCREENING


def _training(bench: Bench, steps: int, models: int) -> Stage:
    effort = leg_effort(bench, 1, 1 / max(min(bench.job.finetune.checkpoint_every, steps), 1))
    return Stage(steps * models, effort, Kind.TRAINING, models)


def _exporting(bench: Bench, others: int) -> Stage:
    return Stage(2 + others + len(bench.job.export.formats), bench.test_samples)


def train_stages(bench: Bench) -> dict[str, Stage]:
    return {
        TRAINING: _training(bench, bench.job.delivery_steps, 1),
        EXPORTING: _exporting(bench, 1),
    }


def apply_stages(bench: Bench) -> dict[str, Stage]:
    final = bench.job.repair.final
    return {
        CALIBRATING: Stage(1, _REPAIR_PASSES * len(bench.calibration), Kind.CALIBRATING),
        FINALISTS: Stage(1, _repairing(bench, final) + len(bench.reward), _kind_of(final)),
        **train_stages(bench),
    }


def search_stages(bench: Bench) -> dict[str, Stage]:
    job, screening, base = bench.job, bench.sample_counts["screening"], apply_stages(bench)
    tuning, finalists = job.search.candidate_steps * _step(bench), job.search.finalists + 2
    careful = _repairing(bench, job.repair.final) + tuning + SHORTLIST_SAMPLE_FACTOR * screening
    trains_longer = job.delivery_steps > finalist_steps(bench)
    return {
        CALIBRATING: base[CALIBRATING],
        PROBING: Stage(
            2 * len(bench.space.slots),
            _repairing(bench, probe_repair(bench)) + screening,
            Kind.SCREENING,
        ),
        PLANNING: Stage(0, careful, _kind_of(job.repair.final)),
        SEARCHING: Stage(
            job.search.episodes,
            _repairing(bench, bench.screening_repair) + tuning + screening,
            _kind_of(bench.screening_repair),
            job.search.lag,
        ),
        SHORTLIST: Stage(job.search.shortlist, careful, _kind_of(job.repair.final)),
        FINALISTS: base[FINALISTS]._replace(pieces=finalists),
        TUNING_FINALISTS: _training(bench, finalist_steps(bench), finalists),
        TRAINING: _training(bench, job.delivery_steps * trains_longer, 1),
        EXPORTING: _exporting(bench, 5 if job.delivery_steps else 2),
    }
