"""Fits a search into its time limit.

The ending is reserved first. The rest is shared between the stages that can be cut, by weight, and
a stage that needs less than its share leaves the difference to the others. Each decision is
stored, so that a resumed run goes on with the same plan and loses no work.
"""

import math
from collections.abc import Callable, Mapping

from automl.runs.state import DECISIONS_FILE, Decisions
from automl.runs.storage.store import Store
from automl.searching.estimator import ThroughputEstimator
from automl.searching.stages import (
    FINALISTS,
    PLANNING,
    PROBING,
    SEARCHING,
    SHORTLIST,
    TRAINING,
    TUNING_FINALISTS,
)

_WEIGHTS = {
    **{PROBING: 9.0, SEARCHING: 3.0, SHORTLIST: 1.0},
    **{FINALISTS: 1.0, TUNING_FINALISTS: 1.0, TRAINING: 4.0},
}
_MARGIN = 1.1
_SHAPE_THE_EPISODES = (PROBING, PLANNING)


def least_seconds(estimator: ThroughputEstimator, stage: str) -> float:
    """The part of a stage that a time limit cannot cut. Of the finalists, it is one per worker."""
    if stage not in _WEIGHTS:
        return estimator.seconds(stage)
    return estimator.seconds(stage, 1) if stage == FINALISTS else 0.0


class Schedule:
    """Decides how much of each stage a search has time for, and remembers what it decided."""

    def __init__(self, estimator: ThroughputEstimator, store: Store, limit: float | None) -> None:
        self.estimator, self.limit, self._store = estimator, limit, store
        self._cuts: dict[str, str] = {}
        self.has_trained = False
        """False to the end if the limit left no time for any fine-tuning."""
        content = store.read(DECISIONS_FILE)
        stored = Decisions.parse(content, store.locate(DECISIONS_FILE)) if content else Decisions()
        # Under a new limit all is decided anew, but for what the journal's episodes rest on.
        self._amounts = {
            key: amount
            for key, amount in stored.amounts.items()
            if stored.time_limit == limit or key.startswith(_SHAPE_THE_EPISODES)
        }

    def decided(self, key: str) -> int | None:
        return self._amounts.get(key)

    def decide(self, key: str, choose: Callable[[], int]) -> int:
        """The stored amount, or else a new choice. `key` starts with the stage's name."""
        if key not in self._amounts:
            self._amounts[key] = choose()
            decisions = Decisions(time_limit=self.limit, amounts=self._amounts)
            self._store.write(DECISIONS_FILE, decisions.dump())
        return self._amounts[key]

    def seconds(self, name: str, pieces: int | None = None) -> float:
        """What a stage, or so many of its pieces, will take."""
        return self.estimator.seconds(name, pieces)

    def spare(self, name: str) -> float:
        """The seconds left beyond what cannot be cut after this stage."""
        if self.limit is None:
            return math.inf
        ending = sum(least_seconds(self.estimator, each) for each in self.estimator.after(name))
        return self.limit - self.estimator.elapsed - _MARGIN * ending

    def allowance(self, name: str, spent: float = 0.0) -> float:
        """The seconds that a stage may still take, when it has taken `spent`."""
        wants = {
            each: self.seconds(each) - least_seconds(self.estimator, each)
            for each in self.estimator.after(name)
            if each in _WEIGHTS
        }
        return _share(name, max(self.spare(name) + spent, 0.0), wants) - spent

    def allows(self, name: str, pieces: int, began: float) -> bool:
        """Whether so many more pieces fit into a stage that began at that elapsed time."""
        if self.limit is None:
            return True
        return self.seconds(name, pieces) < self.allowance(name, self.estimator.elapsed - began)

    def most(self, name: str, wanted: int) -> int:
        """How many of a stage's wanted pieces fit from now on, or take no more than its least."""
        seconds = max(self.allowance(name), least_seconds(self.estimator, name))
        return next((n for n in range(wanted, 0, -1) if self.seconds(name, n) <= seconds), 0)

    def report(self, what: str, done: int, wanted: int) -> None:
        """Notes for the report that only some of the wanted work was done."""
        if done < wanted:
            self._cuts[what] = f"{done} of {wanted} {what}"

    def notes(self) -> list[str]:
        notes = []
        if self._cuts:
            notes.append(
                f"The time limit cut the search short, to {', '.join(self._cuts.values())}. "
                "The model is the best that was found in that time."
            )
        if self.limit is not None and self.estimator.elapsed > self.limit:
            notes.append(
                f"The run went over its time limit of {self.limit:g} s: starting, calibrating, "
                "building a model and exporting cannot be cut."
            )
        return notes


def _share(name: str, seconds: float, others: Mapping[str, float]) -> float:
    """What is left for one stage when each other takes what it wants, up to its weight's share."""
    weight = _WEIGHTS[name] + sum(_WEIGHTS[each] for each in others)
    for each in sorted(others, key=lambda each: others[each] / _WEIGHTS[each]):
        seconds -= min(others[each], seconds * _WEIGHTS[each] / weight)
        weight -= _WEIGHTS[each]
    return seconds
