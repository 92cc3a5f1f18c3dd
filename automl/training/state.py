"""How far a training has come, and the checkpoint from which it goes on."""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any, Self

from pydantic import ConfigDict, Field

from automl.config.training import FinetuneSettings
from automl.errors import InputError
from automl.runs.artifacts import Artifact
from automl.runs.migrations import StoredSettings
from automl.runs.record import Record
from automl.runs.state import are_close
from automl.runs.storage.store import MemoryStore, Store
from automl.runs.training import CHECKPOINT_FILE, IntervalLog, samples_per_second
from automl.runs.work_results import Finetuned, Scores

_HEADER = "state.json"
_EXPLOSION = 20
"""Times the first step's loss, or times 1 where that is less, as it is in distillation."""
_STORED_NAMES = ConfigDict(
    arbitrary_types_allowed=True, validate_by_name=True, serialize_by_alias=True
)


class TrainState(Record):
    """One model's training between two checkpoint intervals: its weights, logs and best result."""

    model_config = _STORED_NAMES

    files: dict[str, Artifact] = Field(default_factory=dict, exclude=True, repr=False)
    """The latest `weights` and `optimizer`, and the weights that are `kept` for delivery."""
    intervals: tuple[IntervalLog, ...] = Field(default=(), alias="legs")
    kept: Scores | None = None
    """The scores of the kept weights. None while no interval's result is to be delivered."""
    kept_step: int = 0
    diverged: bool = False
    lr_scale: float = 1.0
    peak: float | None = None
    """The best reward after any interval."""
    stale: int = 0
    """The number of intervals since then."""

    @property
    def step(self) -> int:
        return self.intervals[-1].stop if self.intervals else 0

    @property
    def has_begun(self) -> bool:
        return bool(self.intervals) or self.diverged

    @property
    def seconds(self) -> float:
        return sum(interval.seconds for interval in self.intervals)

    @property
    def exploded(self) -> bool:
        """Whether the loss grew out of all proportion on the way to the kept weights."""
        first = self.intervals[0].first_loss if self.intervals else None
        readings = (each for interval in self.intervals for each in interval.readings)
        losses = (each.loss for each in readings if each.step <= self.kept_step)
        return first is not None and any(loss > _EXPLOSION * max(abs(first), 1) for loss in losses)

    def stopped_by(self, settings: FinetuneSettings) -> str | None:
        """Why the training ends early, if it does."""
        if self.diverged:
            return "it diverged or failed"
        if (patience := settings.plateau.stop_after) is not None and self.stale >= patience:
            return f"{patience} evaluation(s) in a row brought no new best"
        if settings.time_limit is not None and self.seconds >= settings.time_limit:
            return f"its time limit of {settings.time_limit:g} s was reached"
        return None

    def after(self, tuned: Finetuned, reward: float, settings: FinetuneSettings) -> Self:
        """The state after one more interval, with the learning rate lowered on a plateau."""
        plateau = settings.plateau
        is_better = self.peak is None or reward > self.peak + plateau.threshold
        stale = 0 if is_better else self.stale + 1
        lowers = stale and plateau.lower_after and stale % plateau.lower_after == 0
        changes = {
            "files": self.files | tuned.files,
            "intervals": (*self.intervals, tuned.log),
            "lr_scale": self.lr_scale * (plateau.factor if lowers else 1),
            "peak": reward if is_better else self.peak,
            "stale": stale,
        }
        return self.model_copy(update=changes)

    def keeping_latest(self, scores: Scores) -> Self:
        """The state in which the latest weights are the ones to deliver."""
        files = self.files | {"kept": self.files["weights"]}
        return self.model_copy(update={"files": files, "kept": scores, "kept_step": self.step})

    def notes(self, steps: int, settings: FinetuneSettings) -> list[str]:
        """What the report says about a training that was to take so many steps."""
        if not self.intervals:
            return []
        notes = [f"Training ran at {samples_per_second(self.intervals):,.0f} samples a second."]
        if self.step < steps and (cause := self.stopped_by(settings)):
            notes.append(f"It stopped after {self.step} of {steps} steps, as {cause}.")
        if 0 < self.kept_step < self.step:
            notes.append(f"The weights are those of step {self.kept_step}, which scored best.")
        return notes


class CheckpointHeader(Record):
    """The JSON inside a checkpoint."""

    model_config = _STORED_NAMES

    facts: StoredSettings
    """Everything that the weights depend on, by the name that a message gives it."""
    state: TrainState = Field(alias="course")


class Checkpoint:
    """A zip archive that holds one training's state. Each save replaces it whole.

    Opening it raises `InputError` if it holds a training whose `facts` were different. A fact that
    is a tuple holds computed numbers, which need only be close.
    """

    def __init__(self, store: Store, facts: Mapping[str, Any], name: str = CHECKPOINT_FILE) -> None:
        self._store, self._facts, self._name = store, dict(facts), name
        self.state: TrainState | None = None
        """The latest, once an interval has ended."""
        if (header := read_checkpoint(store, name)) is not None and header.state.has_begun:
            self._require_same(header.facts)
            self.state = header.state

    def save(self, state: TrainState) -> None:
        self.state = state if state.has_begun else None
        if isinstance(self._store, MemoryStore):  # No later process could read it.
            return
        content, header = io.BytesIO(), CheckpointHeader(facts=self._facts, course=state)
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr(_HEADER, header.model_dump_json())
            for name, file in state.files.items():
                archive.writestr(name, file.read())
        self._store.write(self._name, content.getvalue())

    def delete(self) -> None:
        self._store.delete(self._name)

    def _require_same(self, earlier: Mapping[str, Any]) -> None:
        for name, now in self._facts.items():
            before = earlier.get(name, now)
            if not (are_close(before, now) if isinstance(now, tuple) else before == now):
                values = "" if " " in name else f", from {json.dumps(before)} to {json.dumps(now)}"
                raise InputError(
                    f"{self._store.location} holds a stopped training, and since it started there "
                    f"is a change in {name}{values}. Undo that to go on, or give another --out."
                )


def read_checkpoint(store: Store, name: str = CHECKPOINT_FILE) -> CheckpointHeader | None:
    """The checkpoint's header with its files in the state; None if there is no checkpoint."""
    if (content := store.read(name)) is None:
        return None
    origin = store.locate(name)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            header = CheckpointHeader.parse(archive.read(_HEADER), origin)
            files = {n: Artifact.of(archive.read(n)) for n in archive.namelist() if n != _HEADER}
    except (zipfile.BadZipFile, KeyError, EOFError) as error:
        raise InputError(
            f"{origin} is damaged ({error}). Copy it again, or start anew with another --out."
        ) from error
    return header.model_copy(update={"state": header.state.model_copy(update={"files": files})})
