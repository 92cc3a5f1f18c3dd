"""Before the first episode: the study of the model, and each slot's sensitivity."""

from automl.evaluation.candidates import Calibrate, Screen
from automl.exporting.tensors import from_bytes
from automl.searching.context import Context
from automl.searching.effort import CALIBRATING, PROBING, probe_repair
from automl.space.budgeted import BudgetedSpace
from automl.space.builder import Study, findings_of
from automl.space.prior import Curve, probe_levels, scaled_errors


def calibrate(context: Context) -> Study:
    context.tracker.begin(CALIBRATING)
    study = context.pool.submit(Calibrate()).result().files["study"]
    context.pool.share(study)
    context.tracker.advance()
    return from_bytes(study)


def measure_sensitivity(context: Context, study: Study) -> list[Curve]:
    """For each open slot, the divergence expected at each of its levels if it alone changed."""
    space, samples = context.space, context.job.samples.screening
    opened = BudgetedSpace(space, {})
    repair = probe_repair(context.job)
    probes = []
    for index, slot in zip(opened.open, opened.slots, strict=True):
        for level in probe_levels(slot):
            values = space.full_values
            values[index] = int(slot.values[level])
            probes.append(Screen(tuple(values), repair, samples))
    context.tracker.begin(PROBING, len(probes))
    divergences = (scores.divergence if scores else None for scores in context.gather(probes))
    curves = []
    for slot in opened.slots:
        errors = space.method(slot.method).errors(slot, findings_of(study, slot.method))
        levels = probe_levels(slot)
        curves.append(scaled_errors(errors, levels, [next(divergences) for _ in levels]))
    return curves
