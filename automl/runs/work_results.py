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
from automl.runs.result import GenerationSpeed, Latency, TextKind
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


class ChangedAnswer(NamedTuple):
    """A sample's number, and its class, value or nearest neighbour by the original and now."""

    sample: int
    before: float
    after: float


class Scores(WorkResult):
    """How a model did on some samples. All are None if its outputs or its loss were NaN."""

    score: float | None = None
    smooth_score: float | None = None
    divergence: float | None = None
    """On the reward samples it is between softened outputs, which steadies it."""
    expected_loss: float | None = None
    """As `Objective.expected_loss` gives it."""
    expected_loss_margin: float | None = None
    """Half the 95% interval of that, if there were enough batches."""
    agreement: float | None = None
    changed: tuple[ChangedAnswer, ...] = Field(default=(), repr=False)
    text_kinds: tuple[TextKind, ...] = Field(default=(), repr=False)
    """All three only on the test split."""
    batches: tuple[BatchScores, ...] = Field(default=(), repr=False)
    """For a model that was scored on all the reward samples."""
    left_out: tuple[float, ...] = Field(default=(), repr=False)
    """On the test split and on all the reward samples, the score without each batch in turn."""

    @classmethod
    def of(cls, score: float, smooth_score: float, divergence: float, **details: Any) -> Self:
        if not math.isfinite(score + smooth_score + divergence):
            return cls()
        divergence = max(divergence, 0.0)  # Rounding can leave equal outputs a negative one.
        return cls(score=score, smooth_score=smooth_score, divergence=divergence, **details)

    def margin_from(self, other: "Scores") -> float | None:
        """Half the 95% interval of the difference between two scores, by the jackknife."""
        if (count := len(self.left_out)) < FEWEST_BATCHES or count != len(other.left_out):
            return None
        return _student(count) * paired_error(self.left_out, other.left_out)

    def smoothed(self) -> "Scores":
        """The same with the smooth score for the score, if the batches have one."""
        if len(self.batches) < 2 or self.batches[0].smooth_score is None:
            return self
        mean, left_out = _means([(b.samples, b.smooth_score or 0.0) for b in self.batches])
        return self.model_copy(update={"score": mean, "left_out": left_out})


def mean_and_margin(batches: Sequence[tuple[int, float]]) -> tuple[float | None, float | None]:
    """The mean of some batches' means, given with their sizes, and half its 95% interval."""
    if len(batches) < 2:
        return (batches[0][1] if batches else None), None
    mean, left_out = _means(batches)
    return mean, _student(len(batches)) * paired_error(left_out, [0.0] * len(batches))


def _means(batches: Sequence[tuple[int, float]]) -> tuple[float, tuple[float, ...]]:
    """Of all the batches, and without each in turn."""
    count, total = sum(size for size, _ in batches), sum(size * mean for size, mean in batches)
    return total / count, tuple((total - size * mean) / (count - size) for size, mean in batches)


def _student(count: int) -> float:
    """Within 4% of t's quantile for a 95% interval, from five batches on."""
    return 1.96 + 2.8 / (count - 1)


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
    refit_harms: bool = False
    """Whether the sequential repair did clearly worse than the cached one, which it then has."""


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
    generating: GenerationSpeed | None = None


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
