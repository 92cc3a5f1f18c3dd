"""What pieces of work return, and the entry under which each result is stored."""

import math
import statistics
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from automl.runs.artifacts import Artifact
from automl.runs.policy import Policy
from automl.runs.record import Record
from automl.runs.result import Latency
from automl.runs.training import IntervalLog

_FEWEST_BATCHES = 5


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
    soft_divergence: float | None = None
    """At the effort's temperature, for a candidate that was scored on some of the samples."""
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
        if (count := len(self.left_out)) < _FEWEST_BATCHES or count != len(other.left_out):
            return None
        changes = [a - b for a, b in zip(self.left_out, other.left_out, strict=True)]
        student = 1.96 + 2.8 / (count - 1)  # Within 4% of t's quantile.
        return student * math.sqrt((count - 1) * statistics.pvariance(changes))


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

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, content: Any) -> Any:
        """There a format was one file, which was stored under the format's name."""
        if "paths" in content:
            return content
        files = content.get("files", {})
        paths = {name: (f"model.{name}",) for name in files}
        return content | {"paths": paths, "files": {paths[n][0]: files[n] for n in files}}


class Timings(WorkResult):
    """The times of one format's files, at each batch size."""

    latency: tuple[Latency, ...]


class CacheEntry(Record):
    """A finished piece of work: a line of work/ledger.jsonl, or a file that trials share."""

    NEWEST_FORMAT: ClassVar[int] = 2

    format: int = 2
    key: str
    product: dict[str, Any] = {}
    """The result's fields."""
    files: tuple[str, ...] = ()
    """The result's files, each stored as `KEY.NAME`."""
    digests: dict[str, tuple[str, int]] = {}
    """Each file's SHA-256 and size. Format 1 has none."""
    failure: str | None = None
