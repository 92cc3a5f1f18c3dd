"""The last rung: candidates built and fine-tuned as they would be delivered."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from automl.evaluation.candidates import Build
from automl.evaluation.products import Scores, Tuned
from automl.evaluation.tuning import Tune
from automl.records.policy import Policy, values_of
from automl.records.result import Origin
from automl.searching.context import Context, worst_if_none
from automl.searching.horizon import Horizon


@dataclass(frozen=True)
class Finalist:
    origin: Origin
    policy: Policy
    untuned: bytes
    weights: bytes
    """The best so far on the reward samples, which may be the untuned ones."""
    scores: Scores
    steps: int = 0
    """The length of the fine-tuning that the weights come from."""
    diverged: bool = False
    start: bytes | None = None
    """The weights that training starts from, where those are not the untuned ones."""

    @classmethod
    def untrained(
        cls,
        origin: Origin,
        policy: Policy,
        weights: bytes,
        scores: Scores,
        start: bytes | None = None,
    ) -> Self:
        return cls(origin, policy, weights, weights, scores, start=start)

    @property
    def values(self) -> tuple[int, ...]:
        return values_of(self.policy)

    def reward(self, context: Context) -> float | None:
        return context.reward(self.values, self.scores, final=True)


def build_finalists(context: Context, entrants: Sequence[tuple[Origin, Policy]]) -> list[Finalist]:
    """One that cannot be built, or gives NaN, is left out."""
    builds = context.gather([Build(policy) for _, policy in entrants])
    return [
        Finalist.untrained(
            origin, each.policy, each.files["weights"], each.scores, each.files.get("start")
        )
        for (origin, _), each in zip(entrants, builds, strict=True)
        if each is not None and each.scores.divergence is not None
    ]


def fine_tune(context: Context, finalists: Sequence[Finalist], steps: int) -> list[Finalist]:
    """Trains each from its untuned weights, in legs, and keeps its best leg.

    A leg is the most that a lost worker or a stopped run has to repeat.
    """
    best, horizon = list(finalists), Horizon(context, [each.untuned for each in finalists], steps)
    steps = horizon.steps
    states = {
        index: {"weights": each.start or each.untuned} for index, each in enumerate(finalists)
    }
    for start, stop in horizon.legs():
        works = [
            Tune(s["weights"], s.get("optimizer"), start, stop, steps) for s in states.values()
        ]
        for index, tuned in zip(list(states), context.gather(works, stop - start), strict=True):
            if tuned is None or tuned.scores.divergence is None:
                best[index] = replace(best[index], diverged=True)
                del states[index]
            else:
                states[index] = tuned.files
                best[index] = _better(context, best[index], tuned, steps)
    return best


def _better(context: Context, finalist: Finalist, tuned: Tuned, steps: int) -> Finalist:
    rival = replace(finalist, weights=tuned.files["weights"], scores=tuned.scores, steps=steps)
    improved = worst_if_none(rival.reward(context)) >= worst_if_none(finalist.reward(context))
    return rival if improved else finalist
