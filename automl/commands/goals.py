"""What a job's goals mean for its model: the formats, and the limits that the search works with."""

import math

from automl.analysis.layers import continues_text
from automl.analysis.survey import survey_of
from automl.config.schema import Job
from automl.config.section import with_settings
from automl.models.huggingface import is_language_model
from automl.models.seq2seq import generates
from automl.task.task import Task


def with_limits(job: Job, task: Task) -> Job:
    """The job with `export.formats: auto` decided, and its goals as limits.

    `within` limits the cost that it is to lower to the original's, which picks the methods for it.
    """
    budget, formats = job.budget, job.export.formats
    if formats == ["auto"]:
        formats = ["hf" if is_language_model(task.model) else "onnx"]
    settings: dict[str, object] = {"export.formats": formats}
    if budget.speedup is not None:
        settings["budget.latency"] = 1 / budget.speedup
    if budget.size is not None:
        settings["budget.bytes"] = budget.size
    if formats == ["pt2"] and (budget.speedup or budget.within):
        settings["latency.runtime"] = "torch"
    job = with_settings(job, settings)
    if budget.within is None:
        return job
    is_timed = job.latency.format in formats and not continues_text(
        task.model, survey_of(task).layers
    )
    is_timed &= job.latency.format == "onnx" or not generates(task.model)
    measure = "latency" if is_timed else "bytes"
    settings = {} if measure in job.budget.limits() else {f"budget.{measure}": 1.0}
    if not is_timed and job.bits.first_and_last == "auto":  # The loss is measured, and not feared.
        settings["bits.first_and_last"] = "search"
    return with_settings(job, settings)


def eased_speedup(wanted: float, reached: float, slowing: float) -> float:
    """The goal, in tenths and below the `wanted` one, of a model that is `slowing` times slower.

    The clock tells what was `reached`, as a table's own speed-ups may be a little off.
    """
    return (math.ceil(10 * min(reached, wanted) / max(slowing, 1)) - 1) / 10
