"""The stages of each command, and roughly how much computing each takes."""

from automl.evaluation.bench import Bench
from automl.job.schema import Job, Repair
from automl.searching.tracker import Stage
from automl.space.builder import QUICK_SAMPLES

CALIBRATING = "calibrating"
PROBING = "probing"
PLANNING = "planning"
SEARCHING = "searching"
SHORTLIST = "shortlist"
FINALISTS = "finalists"
TUNING_FINALISTS = "tuning finalists"
TRAINING = "training"
EXPORTING = "exporting"

SHORTLIST_SAMPLE_FACTOR = 4
_TRAINING_PASSES = 3.5
_REPAIR_PASSES = 5


def finalist_steps(bench: Bench) -> int:
    job = bench.job
    return max(min(job.delivery_steps, job.finetune.finalist_steps), job.search.candidate_steps)


def probe_repair(job: Job) -> Repair:
    """Sensitivity is measured under the cheapest repair that behaves like the final one."""
    return "quick" if job.repair.final == "sequential" else job.repair.final


def _repairing(bench: Bench, repair: Repair) -> float:
    samples = {"sequential": bench.repair_samples, "quick": QUICK_SAMPLES}.get(repair, 16)
    return _REPAIR_PASSES * min(samples, bench.repair_samples)


def _step(bench: Bench) -> float:
    return _TRAINING_PASSES * bench.job.finetune.batch_size


def _exporting(bench: Bench, others: int) -> Stage:
    return Stage(2 + others + len(bench.job.export.formats), bench.test_samples)


def train_stages(bench: Bench) -> dict[str, Stage]:
    return {
        TRAINING: Stage(bench.job.delivery_steps, _step(bench)),
        EXPORTING: _exporting(bench, 1),
    }


def apply_stages(bench: Bench) -> dict[str, Stage]:
    return {
        CALIBRATING: Stage(1, _REPAIR_PASSES * len(bench.calibration)),
        FINALISTS: Stage(1, _repairing(bench, bench.job.repair.final) + len(bench.reward)),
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
            2 * len(bench.space.slots), _repairing(bench, probe_repair(job)) + screening
        ),
        PLANNING: Stage(0, careful),
        SEARCHING: Stage(
            job.search.episodes, _repairing(bench, job.repair.screening) + tuning + screening
        ),
        SHORTLIST: Stage(job.search.shortlist, careful),
        FINALISTS: base[FINALISTS]._replace(pieces=finalists),
        TUNING_FINALISTS: Stage(finalists * finalist_steps(bench), _step(bench)),
        TRAINING: Stage(job.delivery_steps * trains_longer, _step(bench)),
        EXPORTING: _exporting(bench, 3),
    }
