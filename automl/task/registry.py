"""The tasks, in the order in which they are asked whether a job is their own."""

from torch import nn

from automl.task import (
    classification,
    detections,
    embeddings,
    generation,
    language,
    ranking,
    regression,
    restoration,
    segmentation,
    speech,
    tagging,
)
from automl.task.kind import TaskKind

TASKS = (
    detections.TASK,
    embeddings.TASK,
    ranking.TASK,
    tagging.TASK,
    speech.TASK,
    generation.TASK,
    restoration.TASK,
    language.TASK,
    segmentation.TASK,
    classification.TASK,
    regression.TASK,
)


def kind_of(model: nn.Module, score: str) -> TaskKind:
    """The task that recognises the job. Without one, the data is read for what it seems to be."""
    general = TaskKind(lambda trial: None, targets="auto" if score == "auto" else "other")
    return next((each for each in TASKS if each.recognises(model, score)), general)
