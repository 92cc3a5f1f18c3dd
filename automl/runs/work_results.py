"""What pieces of work return, and the entry under which each result is stored."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from automl.runs.artifacts import Artifact
from automl.runs.migrations import FORMAT
from automl.runs.policy import Policy
from automl.runs.record import Record
from automl.runs.result import Latency
from automl.runs.training import IntervalLog

FEWEST_BATCHES = 5
"""With fewer, their spread says too little about a sampling error."""


class WorkResult(BaseModel):
    """The result of a piece of work: fields that fit into JSON, and large files by name."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    files: dict[str, Artifact] = Field(default_factory=dict, exclude=True, repr=False)


class BatchScores(NamedTuple):
    """How a model did on one batch. Two models' batches can be compared in pairs."""

    samples: int
    smooth_score: float | None
    divergence: float


class Scores(WorkResult):
    """How a model did on some samples. All are None if its outputs or its loss were NaN."""

    score: float | None = None
    smooth_score: float | None = None
    divergence: float | None = None
    """On the reward samples it is between softened outputs, which steadies it."""
    batches: tuple[BatchScores, ...] = Field(default=(), repr=False)
    """For a model that was scored on all the reward samples."""
    left_out: tuple[float, ...] = Field(default=(), repr=False)
    """On the test split and on all the reward samples, the score without each batch in turn."""

    @classmethod
    def of(cls, score: float, smooth_score: float, divergence: float, **details: Any) -> Self:
        if not math.isfinite(score + smooth_score + divergence):
            return cls()
        return cls(score=score, smooth_score=smooth_score, divergence=divergence, **details)

    def margin_from(self, other: "Scores") -> float | None:
        """Half the 95% interval of the difference between two scores, by the jackknife."""
        if (count := len(self.left_out)) < FEWEST_BATCHES or count != len(other.left_out):
            return None
        student = 1.96 + 2.8 / (count - 1)  # Within 4% of t's quantile.
        return student * paired_error(self.left_out, other.left_out)

    def smoothed(self) -> "Scores":
        """The same with the smooth score for the score, if the batches have one."""
        if len(self.batches) < 2 or self.batches[0].smooth_score is None:
            return self
        sums = [(each.samples, each.samples * (each.smooth_score or 0.0)) for each in self.batches]
        count, total = map(sum, zip(*sums, strict=True))
        left_out = tuple((total - own) / (count - size) for size, own in sums)
        return self.model_copy(update={"score": total / count, "left_out": left_out})


def paired_error(mine: Sequence[float], theirs: Sequence[float]) -> float:
    """The standard error of a difference, from both figures without each batch in turn."""
    changes = [a - b for a, b in zip(mine, theirs, strict=True)]
    if not all(map(math.isfinite, changes)):
        return math.inf
    return math.sqrt((len(changes) - 1) * statistics.pvariance(changes))


class FileScores(Scores):
    """How an exported file did on the test split, and which sizes it takes."""

    free_axes: tuple[str, ...] | None = None


class Built(WorkResult):
    """A built model. Its files are `weights`, and `start` if training begins from others."""

    policy: Policy
    scores: Scores


class Finetuned(WorkResult):
    """A model after a checkpoint interval. Its files are `weights` and `optimizer`.

    It has neither, nor a log, if the training diverged.
    """

    scores: Scores
    log: IntervalLog | None = None


class Exported(WorkResult):
    """A model in each export format. Its files are named by their paths in a run's model folder."""

    flops: int | None
    """Counted on the model that was exported."""
    paths: dict[str, tuple[str, ...]] = {}
    """The files of each format that could be written."""
    failures: dict[str, str]
    """Why each other format could not be."""

    def files_of(self, format_name: str) -> dict[str, Artifact]:
        return {path: self.files[path] for path in self.paths.get(format_name, ())}


class Timings(WorkResult):
    """The times of one format's files, at each batch size."""

    latency: tuple[Latency, ...]


class CacheEntry(Record):
    """A finished piece of work: a line of work/ledger.jsonl, or a file that trials share."""

    NEWEST_FORMAT: ClassVar[int] = FORMAT

    format: int = FORMAT
    key: str
    product: dict[str, Any] = {}
    """The result's fields."""
    files: dict[str, tuple[str, int]] = {}
    """The SHA-256 and the size of each of the result's files, which is stored as `KEY.NAME`."""
    failure: str | None = None
