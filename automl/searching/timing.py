"""Timing finalists, so that a latency budget holds as measured and not only as predicted."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from automl.export.registry import format_named, open_files
from automl.latency.measure import clock_for
from automl.latency.runtimes import require_device
from automl.latency.speedup import timings
from automl.searching.context import RunContext
from automl.searching.finalists import Finalist
from automl.searching.stages import TIMING
from automl.workers.exports import Export

_SECONDS = 1.25


def timed(context: RunContext, finalists: Sequence[Finalist]) -> list[Finalist]:
    """Times them in this process, in turns with the original, once the workers are idle.

    Other work on the machine slows a small model more than a large one. So of two timings the one
    from the quieter moment stands, which is the one in which both models together took less.
    """
    context.begin(TIMING)
    settings = context.job.latency
    exports = context.gather([Export(None), *(Export(each.weights) for each in finalists)], 0)
    original, *files = (each and each.files_of(settings.format) for each in exports)
    present = [index for index, content in enumerate(files) if content]
    if not (original and present):
        return list(finalists)
    require_device(settings)
    own, device = format_named(settings.format), torch.device(settings.device)
    runners = [open_files(own, c, device, settings.threads) for c in (original, *files) if c]
    clock, result = clock_for(settings.model_dump()), list(finalists)
    measured = timings(runners, context.workload.typical, settings, clock, _SECONDS)
    for index, timing in zip(present, measured, strict=True):
        both = filter(None, (finalists[index].timing, timing))
        quieter = min(both, key=lambda each: each.original_ms + each.ms)
        result[index] = replace(finalists[index], timing=quieter)
    return result


def latency_excess(context: RunContext, finalist: Finalist) -> float:
    """The measured latency over the budget; 0 if the model was not timed."""
    timing, limit = finalist.timing, context.job.budget.limits().get("latency")
    if timing is None or limit is None:
        return 0.0
    return timing.ms / limit.absolute(timing.original_ms)
