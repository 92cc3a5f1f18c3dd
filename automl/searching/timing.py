"""Timing finalists, so that a latency budget holds as measured and not only as predicted."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from automl.latency.measure import quartiles, time_in_turns
from automl.latency.runtimes import open_file
from automl.models.torch_state import torch_threads
from automl.runs.result import Timing
from automl.searching.context import RunContext
from automl.searching.finalists import Finalist
from automl.searching.stages import TIMING
from automl.workers.exports import Export

_SECONDS = 1.5


def timed(context: RunContext, finalists: Sequence[Finalist]) -> list[Finalist]:
    """Times them in this process, in turns with the original, once the workers are idle."""
    context.begin(TIMING)
    settings = context.job.latency
    exports = context.gather([Export(None), *(Export(each.weights) for each in finalists)], 0)
    original, *files = (each and each.files_of(settings.format) for each in exports)
    present = [index for index, content in enumerate(files) if content]
    if not original:
        return list(finalists)
    inputs = context.workload.example, context.workload.typical
    runs = [open_file(settings, c, *inputs) for c in (original, *files) if c]
    with torch_threads(settings.threads):
        reference, *times = time_in_turns(runs, _SECONDS)
    result, original_ms = list(finalists), statistics.median(reference)
    for index, own in zip(present, times, strict=True):
        low, share, high = quartiles(own, reference)
        timing = Timing(original_ms=original_ms, share=share, low=low, high=high)
        result[index] = replace(finalists[index], timing=timing)
    return result


def latency_excess(context: RunContext, finalist: Finalist) -> float:
    """The measured latency over the budget; 0 if the model was not timed."""
    timing, limit = finalist.timing, context.job.budget.limits().get("latency")
    if timing is None or limit is None:
        return 0.0
    return timing.ms / limit.absolute(timing.original_ms)
