"""What a search aims for: a budget, the smallest model within a drop, or the best trade-off.

A goal finds the size of the first model, and says which of two models is nearer to it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from automl.config.schema import Repair
from automl.envs.budget import fit, positions_of, spend
from automl.envs.protocol import Levels
from automl.envs.rewards import needs_budget
from automl.errors import BudgetError
from automl.methods.budgeted import BudgetedSpace, lowest_cost
from automl.runs.policy import Policy
from automl.runs.result import Origin
from automl.runs.work_results import Scores
from automl.searching.context import RunContext, worst_if_none
from automl.searching.finalists import Finalist, build_finalists, finalist_steps, fine_tune
from automl.searching.race import Race
from automl.searching.sizing import largest_passing
from automl.searching.stages import BUILDING, TUNING_FINALISTS
from automl.searching.timing import latency_excess, timed
from automl.workers.candidates import Build, Score

Allocate = Callable[[BudgetedSpace], Levels]
"""A family of policies: one for any limits."""

_TRIES = 4
SAME_SIZE = 1.01
"""Policies fill their limit to within a hair, and a worse one is no bargain for that hair."""


class WithinBudget:
    """The goal of the best reward that the limits allow. The other goals extend it.

    Attributes:
        limits: Those under which the incumbent was found, and its challengers are.
        race: It has every model that the goal builds.
    """

    fills_limits = True

    def __init__(
        self, context: RunContext, limits: Mapping[str, float], *, is_timed: bool = False
    ) -> None:
        """With `is_timed`, budget.latency holds as measured here, and not only as predicted."""
        self.context, self.limits, self._is_timed = context, dict(limits), is_timed
        self.race = Race(context, self.prefers)
        self._built: dict[tuple[int, ...], Finalist | None] = {}

    @property
    def space(self) -> BudgetedSpace:
        return BudgetedSpace(self.context.space, self.limits)

    def space_of(self, finalist: Finalist) -> BudgetedSpace:
        """The space of the policies that are no larger than this model."""
        space = self.context.space
        size = {space.measure: space.cost(finalist.values)[space.measure]}
        return BudgetedSpace(space, self.limits | size)

    def pursue(self, origin: Origin, allocate: Allocate) -> None:
        """Builds policies of one family until one meets the goal."""
        self._attempt(origin, allocate, self.limits)

    def refine(self) -> None:
        """Uses the room that a better policy than the first has made."""

    def require_met(self) -> None:
        """Raises BudgetError if the incumbent is not worth delivering."""

    def prefers(self, own: Finalist, other: Finalist) -> bool | None:
        """The model that misses the goal by less. None if both meet it."""
        mine, theirs = (max(self.excess(each), 1.0) for each in (own, other))
        return None if mine == theirs else mine < theirs

    def excess(self, finalist: Finalist) -> float:
        """What was measured over what the goal allows."""
        return latency_excess(self.context, finalist)

    def is_new(self, levels: Levels) -> bool:
        return tuple(self.space.values(levels)) not in self._built

    def build(self, entrants: Sequence[tuple[Origin, Levels]]) -> list[Finalist | None]:
        """Builds, fine-tunes and times policies side by side, and enters them in the race."""
        context, space = self.context, self.space
        wanted = [tuple(space.values(levels)) for _, levels in entrants]
        new = {v: o for v, (o, _) in zip(wanted, entrants, strict=True) if v not in self._built}
        if new:
            context.begin(BUILDING, len(new))
            policies = [(origin, context.space.policy(values)) for values, origin in new.items()]
            built = build_finalists(context, policies, self._repair(policies[0][1]))
            built = fine_tune(context, built, finalist_steps(context.job), TUNING_FINALISTS)
            built = timed(context, built) if self._is_timed else built
            self._built |= dict.fromkeys(new) | {each.values: each for each in built}
            self.race.enter(built)
        return [self._built[values] for values in wanted]

    def _repair(self, policy: Policy) -> Repair | None:
        """The screen's, for a first model that has no time for the final one."""
        context = self.context
        if self.race.entered or context.pool.has(Build(policy)):
            return None
        is_cheap = context.job.repair.final != "sequential"
        return None if is_cheap or context.has_time("a full repair", {Build.kind: 1}) else "cached"

    def _attempt(
        self, origin: Origin, allocate: Allocate, limits: Mapping[str, float]
    ) -> Finalist | None:
        """Builds a family's policy for the limits. A latency's is moved until the clock agrees."""
        space, found = self.context.space, list[tuple[Finalist, dict[str, float]]]()

        def test(latency: float | None) -> float | None:
            if found and self._may_stop():
                return None
            own = dict(limits) if latency is None else {**limits, "latency": max(latency, lowest)}
            [finalist] = self.build([(origin, allocate(BudgetedSpace(space, own)))])
            if finalist is None:
                return None
            found.append((finalist, own))
            return latency_excess(self.context, finalist)

        if self._is_timed and "latency" in limits:
            lowest = lowest_cost(space)["latency"]
            most = max(space.cost(self.space.values(self.space.highest))["latency"], lowest)
            largest_passing(test, limits["latency"], most, power=1, tries=_TRIES)
        else:
            test(None)
        for finalist, own in found:
            if finalist is self.race.incumbent:
                self.limits = own
                return finalist
        return found[-1][0] if found else None

    def _may_stop(self) -> bool:
        """Time cuts the sizing short only once some model meets the goal."""
        is_met = bool(self.race.entered) and self.excess(self.race.incumbent) <= 1
        return is_met and not self.context.has_time("a closer fit to the goal", {Build.kind: 1})


class _Sized(WithinBudget):
    """A goal that decides the size itself. Its amounts are shares of what can be removed."""

    def _pursue(
        self,
        origin: Origin,
        allocate: Allocate,
        first: float,
        excess: Callable[[Finalist], float],
    ) -> float | None:
        def test(share: float) -> float | None:
            if self._may_stop():
                return None
            finalist = self._attempt(origin, allocate, self._limits_at(share))
            return math.inf if finalist is None else excess(finalist)

        return largest_passing(test, first, 1.0, power=2, tries=_TRIES)

    @cached_property
    def _bounds(self) -> tuple[dict[str, float], float, float]:
        """The job's own limits, and the smallest and the largest size within them."""
        space, measure = self.space, self.context.space.measure
        largest = space.space.cost(space.values(space.highest))[measure]
        lowest = lowest_cost(space.space)[measure]
        return dict(self.limits), lowest, min(largest, self.limits.get(measure, largest))

    def _limits_at(self, share: float) -> dict[str, float]:
        limits, lowest, largest = self._bounds
        return limits | {self.context.space.measure: lowest + (1 - share) * (largest - lowest)}

    def _size(self, finalist: Finalist) -> float:
        return self.context.space.cost(finalist.values)[self.context.space.measure]

    @cached_property
    def _original(self) -> Scores:
        return self.context.pool.submit(Score()).result()


class TradeOff(_Sized):
    """The goal of a reward that prices the cost itself: smaller, while the reward rises."""

    fills_limits = False

    def pursue(self, origin: Origin, allocate: Allocate) -> None:
        context, limits = self.context, self._bounds[0]
        best = worst_if_none(context.reward(context.space.full_values, self._original))

        def excess(finalist: Finalist) -> float:
            nonlocal best
            reward = worst_if_none(context.reward(finalist.values, finalist.scores))
            best = max(best, reward)
            return 0.5 if reward == best else 2.0

        self._pursue(origin, allocate, 0.5, excess)
        self.limits = limits


class WithinDrop(_Sized):
    """The goal of the smallest model whose score drops by at most `budget.score_drop`."""

    def pursue(self, origin: Origin, allocate: Allocate) -> None:
        if self._pursue(origin, allocate, 0.4, self.excess) is None:
            self._attempt(origin, allocate, self._limits_at(0.0))
        self._sized = self.race.incumbent

    def refine(self) -> None:
        if (best := self.race.incumbent) is self._sized or (excess := self.excess(best)) > 1:
            return
        shape, (_, lowest, largest) = self.space.levels(best.values), self._bounds
        share = (largest - self._size(best)) / max(largest - lowest, 1e-12)

        def scaled(space: BudgetedSpace) -> Levels:
            return spend(space, fit(space, positions_of(space, shape)))

        self._pursue(best.origin, scaled, share / max(excess, 0.25) ** 0.5, self.excess)

    def prefers(self, own: Finalist, other: Finalist) -> bool | None:
        if (nearer := super().prefers(own, other)) is not None:
            return nearer
        mine, theirs = self._size(own), self._size(other)
        return mine < theirs if max(mine, theirs) > SAME_SIZE * min(mine, theirs) else None

    def excess(self, finalist: Finalist) -> float:
        allowed = max(self.context.job.budget.score_drop or 0.0, 1e-9)
        drop = self._drop_at_most(finalist.scores) / allowed
        return max(drop, slow) if (slow := super().excess(finalist)) > 1 else drop

    def _drop_at_most(self, scores: Scores) -> float:
        """The drop with a margin for its sampling error, as it has to hold on other samples.

        Where few answers change, a count of them shows no error at all, and a smooth score does.
        """
        sign = 1 if self.context.workload.objective.higher_is_better else -1

        def drop(before: Scores, after: Scores) -> float:
            return sign * ((before.score or 0.0) - (after.score or 0.0))

        before, after = self._original.smoothed(), scores.smoothed()
        return max(
            drop(self._original, scores), drop(before, after) + (after.margin_from(before) or 0.0)
        )

    def require_met(self) -> None:
        best, allowed = self.race.incumbent, self.context.job.budget.score_drop or 0.0
        if (drop := self._drop_at_most(best.scores)) > allowed + 1e-9:
            raise BudgetError(
                f"No policy within the bounds is sure to keep the score within {allowed:g}: on "
                f"{len(self.context.workload.reward):,} reward samples, the best may drop it by "
                f"{drop:.3g}. Raise budget.score_drop, loosen the other limits, give more data, "
                "or set finetune.steps."
            )


def make_goal(
    context: RunContext, limits: Mapping[str, float], *, is_timed: bool = False
) -> WithinBudget:
    kind = WithinBudget if needs_budget(context.job.search.reward) else TradeOff
    kind = kind if context.job.budget.score_drop is None else WithinDrop
    return kind(context, limits, is_timed=is_timed)
