"""What a search aims for: a budget, the smallest model within a drop, or the best trade-off.

A goal finds the size of the first model, and says which of two models is nearer to it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

from automl.config.schema import Repair
from automl.envs.protocol import Levels
from automl.envs.rewards import needs_budget
from automl.errors import BudgetError
from automl.methods.budgeted import BudgetedSpace, lowest_cost
from automl.runs.policy import Policy
from automl.runs.result import Origin
from automl.runs.work_results import Scores
from automl.searching.context import RunContext, worst_if_none
from automl.searching.finalists import Finalist, build_finalists, finalist_steps, fine_tune
from automl.searching.planner import Planner
from automl.searching.race import Race
from automl.searching.sizing import largest_passing
from automl.searching.stages import BUILDING, TUNING_FINALISTS
from automl.searching.timing import latency_excess, timed
from automl.workers.candidates import Build, Score, Screen

Allocate = Callable[[BudgetedSpace], Levels]
"""A family of policies: one for any limits."""

_TRIES = 4
_SIZING = "a closer fit to the goal"
_FIRST_ERROR, _LEAST_ERROR = 0.04, 1e-9
_ROOM = 0.7
"""A model that loses less than this share of what it may is worth making cheaper."""
_TRADE_OFF_STEP = 3.0
SAME_SIZE = 1.01
"""Policies fill their limit to within a hair, and a worse one is no bargain for that hair."""


class WithinBudget:
    """The goal of the best reward that the limits allow. The other goals extend it.

    Attributes:
        limits: Those under which the incumbent was found, and its challengers are.
        race: It has every model that the goal builds.
        screened: The scores of the policies that sizing has screened on all the reward samples.
    """

    fills_limits = True

    def __init__(
        self, context: RunContext, limits: Mapping[str, float], *, is_timed: bool = False
    ) -> None:
        """With `is_timed`, budget.latency holds as measured here, and not only as predicted."""
        self.context, self.limits, self._is_timed = context, dict(limits), is_timed
        self.race = Race(context, self.prefers)
        self.screened: dict[tuple[int, ...], Scores] = {}
        self._built: dict[tuple[int, ...], Finalist | None] = {}

    @property
    def space(self) -> BudgetedSpace:
        return BudgetedSpace(self.context.space, self.limits)

    def space_of(self, finalist: Finalist) -> BudgetedSpace:
        """The space of the policies that are no larger than this model."""
        space = self.context.space
        size = {self.measure: space.cost(finalist.values)[self.measure]}
        return BudgetedSpace(space, self.limits | size)

    @property
    def measure(self) -> str:
        """The cost by which one model counts as smaller than another."""
        space, budget = self.context.space, self.context.job.budget
        if budget.within or budget.speedup or budget.size:
            return "latency" if "latency" in space.original else "bytes"
        return space.measure

    @property
    def has_choice(self) -> bool:
        """Whether anything is left to search for."""
        return self.space.budget_fraction(self.space.highest) > 1

    def begin(self, planner: Planner) -> None:
        """Builds priors until one meets the goal."""
        self._attempt("prior", planner.prior, self.limits)

    def refine(self, planner: Planner) -> None:
        """Uses any room that the incumbent leaves."""

    def cost_with_less_error(self, planner: Planner, factor: float) -> Mapping[str, float]:
        space = self.space
        error = planner.error(space.levels(self.race.incumbent.values)) / factor
        return space.space.cost(space.values(planner.cheapest(self.measure, error)))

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
            if worth := [each for each in built if self._is_worth_timing(each)]:
                times = {each.values: each for each in timed(context, worth)}
                built = [times.get(each.values, each) for each in built]
            self._built |= dict.fromkeys(new) | {each.values: each for each in built}
            self.race.enter(built)
        return [self._built[values] for values in wanted]

    def _is_worth_timing(self, finalist: Finalist) -> bool:
        """Timing takes an export, which a model that misses the goal anyway is spared."""
        return self._is_timed and self.excess(finalist) <= 1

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
            own = dict(limits) if latency is None else {**limits, "latency": max(latency, lowest)}
            levels = allocate(BudgetedSpace(space, own))
            if found and self._stops_before(levels):
                return None
            [finalist] = self.build([(origin, levels)])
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

    def _stops_before(self, levels: Levels) -> bool:
        """Time cuts the sizing short only once some model meets the goal, and at a new build."""
        context = self.context
        if not self.race.entered or self.excess(self.race.incumbent) > 1:
            return False
        work = Build(context.space.policy(self.space.values(levels)))
        return not (context.pool.has(work) or context.has_time(_SIZING, {Build.kind: 1}))


class _Sized(WithinBudget):
    """A goal that decides the size itself, by how much error the prior is allowed."""

    def __init__(
        self, context: RunContext, limits: Mapping[str, float], *, is_timed: bool = False
    ) -> None:
        super().__init__(context, limits, is_timed=is_timed)
        self._given = BudgetedSpace(context.space, limits)
        """Under the job's own limits."""

    @property
    def has_choice(self) -> bool:
        return True

    def _within(self, planner: Planner, error: float) -> Levels:
        """The cheapest policy within the error, or else the best within the job's limits."""
        levels = planner.cheapest(self.measure, error)
        return levels if self._given.budget_fraction(levels) <= 1 else planner.guess(self._given)

    def _probed_within(self, planner: Planner, error: float) -> Levels:
        return planner.probed(lambda: self._within(planner, error))

    def _build_one(self, origin: Origin, levels: Levels) -> Finalist | None:
        [finalist] = self.build([(origin, levels)])
        if finalist is not None and finalist is self.race.incumbent and self.fills_limits:
            self.limits = self._given.limits | {self.measure: self._size(finalist)}
        return finalist

    def _size(self, finalist: Finalist) -> float:
        return self.context.space.cost(finalist.values)[self.measure]

    @cached_property
    def _original(self) -> Scores:
        return self.context.pool.submit(Score()).result()


class TradeOff(_Sized):
    """The goal of a reward that prices the cost itself: smaller, while the reward rises."""

    fills_limits = False

    def begin(self, planner: Planner) -> None:
        context, space = self.context, self._given
        best = worst_if_none(context.reward(context.space.full_values, self._original))

        def test(error: float) -> float | None:
            nonlocal best
            if self._stops_before(levels := self._probed_within(planner, error)):
                return None
            built = self._build_one("prior", levels)
            reward = worst_if_none(context.reward(built.values, built.scores) if built else None)
            best = max(best, reward)
            return 1 / _TRADE_OFF_STEP if reward == best else _TRADE_OFF_STEP

        cost = space.space.cost(space.values(space.highest))[self.measure]
        halfway = {self.measure: (cost + lowest_cost(space.space)[self.measure]) / 2}
        first = planner.error(planner.guess(BudgetedSpace(space.space, halfway)))
        largest_passing(test, max(first, _LEAST_ERROR), math.inf, power=1, tries=_TRIES)


class WithinDrop(_Sized):
    """The goal of the cheapest model that loses no more than the job allows."""

    def begin(self, planner: Planner) -> None:
        """Screens show how much error is safe, as a build loses less. Builds have to prove it."""
        error = largest_passing(
            partial(self._screened_excess, planner),
            _FIRST_ERROR,
            math.inf,
            power=1,
            tries=_TRIES,
            enough=_ROOM,
        )
        test = partial(self._built_excess, planner)
        first = _FIRST_ERROR / 4**_TRIES if error is None else error
        if largest_passing(test, first, math.inf, power=1, tries=_TRIES, enough=0) is None:
            self._build_one("prior", self._probed_within(planner, 0.0))

    def refine(self, planner: Planner) -> None:
        best = self.race.incumbent
        if (excess := self.excess(best)) < _ROOM:
            error = max(planner.error(self._given.levels(best.values)), _LEAST_ERROR)
            first = error * min(0.9 / max(excess, _LEAST_ERROR), 4)
            test = partial(self._built_excess, planner)
            largest_passing(test, first, math.inf, power=1, tries=_TRIES // 2)

    def _screened_excess(self, planner: Planner, error: float) -> float | None:
        context, levels = self.context, self._within(planner, error)
        work = Screen(tuple(self._given.values(levels)), None)
        needed = {Screen.kind: 4, Build.kind: 1}
        if not (context.pool.has(work) or context.has_time(_SIZING, needed)):
            return None
        [scores] = context.gather([work], 0)
        if scores is None or scores.divergence is None:
            return math.inf
        self.screened[work.values] = scores
        return self._loss_excess(scores)

    def _built_excess(self, planner: Planner, error: float) -> float | None:
        if self._stops_before(levels := self._probed_within(planner, error)):
            return None
        built = self._build_one("prior", levels)
        if built is None:
            return math.inf
        if latency_excess(self.context, built) > 1:  # Less error would only be slower still.
            built = self._attempt("prior", planner.prior, self._given.limits) or built
            return None if self.excess(built) > 1 else 1.0
        return self.excess(built)

    def prefers(self, own: Finalist, other: Finalist) -> bool | None:
        if (nearer := super().prefers(own, other)) is not None:
            return nearer
        mine, theirs = self._size(own), self._size(other)
        if self.measure == "latency" and own.timing and other.timing:
            mine, theirs = own.timing.share, other.timing.share
        return mine < theirs if max(mine, theirs) > SAME_SIZE * min(mine, theirs) else None

    def excess(self, finalist: Finalist) -> float:
        loss, slowness = self._loss_excess(finalist.scores), super().excess(finalist)
        return max(loss, slowness) if slowness > 1 else loss

    def _loss_excess(self, scores: Scores) -> float:
        """The loss, with a margin for its sampling error, over what the job allows.

        Where few answers change, a count of them shows no error at all, and a smooth score does.
        Under `within` the paired outputs decide, and labels only if they show clearly more.
        """
        budget, objective = self.context.job.budget, self.context.workload.objective
        sign, original = 1 if objective.higher_is_better else -1, self._original

        def drop(before: Scores, after: Scores, margins: int) -> float:
            fall = sign * ((before.score or 0.0) - (after.score or 0.0))
            return fall + margins * (after.margin_from(before) or 0.0)

        at_most = max(drop(original, scores, 0), drop(original.smoothed(), scores.smoothed(), 1))
        if budget.within is None:
            return at_most / max(budget.score_drop or 0.0, _LEAST_ERROR)
        scale = 1.0 if objective.is_share else abs(original.score or 0.0) or 1.0
        if scores.expected_loss is None:
            return at_most / scale / budget.within
        has_labels = self.context.workload.example.target is not None
        at_least = drop(original, scores, -1) / scale if has_labels else 0.0
        # About one standard error, as the estimate itself errs on the safe side.
        expected = scores.expected_loss + (scores.expected_loss_margin or 0.0) / 2
        return max(expected, at_least) / budget.within

    def require_met(self) -> None:
        if (excess := self._loss_excess(self.race.incumbent.scores)) > 1 + _LEAST_ERROR:
            budget = self.context.job.budget
            key = "score_drop" if budget.within is None else "within"
            allowed = getattr(budget, key)
            loss = excess * max(allowed, _LEAST_ERROR)
            raise BudgetError(
                f"No policy within the other limits is sure to keep the score within {allowed:g}: "
                f"on {len(self.context.workload.reward):,} reward samples, the best may lose "
                f"{loss:.3g}. Raise budget.{key}, loosen the other limits, give more data, "
                "or set effort=thorough."
            )


def make_goal(
    context: RunContext, limits: Mapping[str, float], *, is_timed: bool = False
) -> WithinBudget:
    kind = WithinBudget if needs_budget(context.job.search.reward) else TradeOff
    kind = WithinDrop if context.job.budget.holds_score else kind
    return kind(context, limits, is_timed=is_timed)
