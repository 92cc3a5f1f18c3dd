"""What a search aims for: a budget, the smallest model within a drop, or the best trade-off.

A goal finds the size of the first model, and says which of two models is nearer to it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from automl.envs.protocol import Levels
from automl.envs.rewards import needs_budget
from automl.errors import BudgetError
from automl.methods.budgeted import BudgetedSpace, lowest_cost
from automl.runs.result import Origin
from automl.runs.work_results import Scores
from automl.searching.context import RunContext, worst_if_none
from automl.searching.correction import Fidelity
from automl.searching.finalists import (
    Finalist,
    build_finalists,
    build_work,
    finalist_steps,
    fine_tune,
)
from automl.searching.planner import Planner
from automl.searching.race import Race
from automl.searching.sizing import largest_passing
from automl.searching.stages import BUILDING, TUNING_FINALISTS
from automl.searching.timing import latency_excess, timed
from automl.workers.candidates import Build, Score
from automl.workers.exports import Export
from automl.workers.finetune import Finetune

_TRIES = 4
_SIZING = "a closer fit to the goal"
_FIRST_ERROR, _LEAST_ERROR = 0.04, 1e-9
_ROOM, _LATENCY_ROOM = 0.7, 0.92
"""A model that uses less than this share of the allowed loss, or time, is worth resizing."""
_SURPRISE = 1.25
_WORTH_A_BUILD = 1.02
"""How much cheaper than the incumbent a policy must be."""
_TRADE_OFF_STEP = 3.0
SAME_SIZE = 1.01
"""Policies fill their limit to within a hair, and a worse one is no bargain for that hair."""


class WithinBudget:
    """The goal of the best reward that the limits allow. The other goals extend it.

    Attributes:
        limits: Those under which the incumbent was found, and its challengers are.
        race: It has every model that the goal builds.
        steps: How long a build is trained before it enters the race.
    """

    fills_limits = True

    def __init__(
        self, context: RunContext, limits: Mapping[str, float], *, is_timed: bool = False
    ) -> None:
        """With `is_timed`, budget.latency holds as measured here, and not only as predicted."""
        self.context, self.limits, self._is_timed = context, dict(limits), is_timed
        self.race, self.steps = Race(context, self.prefers), finalist_steps(context.job)
        self._built: dict[tuple[tuple[int, ...], bool], Finalist | None] = {}
        self._planner: Planner | None = None
        self._skips_refit = False
        """Whether the sequential repair has harmed this model, so that a draft is a build."""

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
        """Builds priors until one meets the goal. The planner learns from every model from now."""
        self._planner = planner
        self._aim(planner)
        self._first(planner)

    def _first(self, planner: Planner) -> None:
        """A first build that is far worse than planned has shown how to plan a better one."""
        first = self._attempt(planner, self.limits)
        if first is None or first.is_draft:
            return
        levels = self.space.levels(first.values)
        if planner.surprise(levels) > _SURPRISE:
            better = planner.prior(self.space)
            is_better = _SURPRISE * planner.error(better) < planner.error(levels)
            if is_better and not self._stops_before(better, False):
                self._build_prior(better)

    def refine(self, planner: Planner) -> None:
        """Uses any room that the incumbent leaves, or that more work on each model makes."""

    @property
    def to_recover(self) -> Finalist:
        """The model on which to try whether recovery pays."""
        return self.race.incumbent

    def recover(self, planner: Planner, brief: int, full: int) -> None:
        """Has every later build recovered. The winner gets all the steps at the end."""
        self.steps = brief
        self._aim(planner)

    def _aim(self, planner: Planner) -> None:
        planner.fidelity = Fidelity.TRAINED if self.steps else Fidelity.BUILT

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
        return (tuple(self.space.values(levels)), False) not in self._built

    def build(
        self, entrants: Sequence[tuple[Origin, Levels]], *, is_draft: bool = False
    ) -> list[Finalist | None]:
        """Builds, trains and times policies side by side, and enters them in the race."""
        context = self.context
        is_draft &= context.job.repair.final == "sequential"
        wanted = [(tuple(self.space.values(levels)), is_draft) for _, levels in entrants]
        new = {v: o for v, (o, _) in zip(wanted, entrants, strict=True) if v not in self._built}
        if new:
            context.begin(BUILDING, len(new))
            policies = [(origin, context.space.policy(v)) for (v, _), origin in new.items()]
            built = build_finalists(context, policies, is_draft=is_draft or self._skips_refit)
            built = [replace(each, is_draft=is_draft) for each in built]
            self._skips_refit |= any(each.refit_harms for each in built)
            self._learn(built)
            built = self.train(built, 0 if is_draft else self.steps)
            self._built |= dict.fromkeys(new) | {(each.values, is_draft): each for each in built}
        return [self._built[key] for key in wanted]

    def train(self, finalists: Sequence[Finalist], steps: int) -> list[Finalist]:
        """Trains and times built models side by side, and enters them in the race."""
        trained = fine_tune(self.context, finalists, steps, TUNING_FINALISTS)
        self._learn([each for each in trained if each.steps])
        # A policy's models differ only in their weights' values, so one timing serves them all.
        known = {each.values: each.timing for each in self.race.entered if each.timing}
        trained = [replace(each, timing=known.get(each.values)) for each in trained]
        if worth := [each for each in trained if self._is_worth_timing(each)]:
            times = {each.values: each for each in timed(self.context, worth)}
            trained = [times.get(each.values, each) for each in trained]
        self.race.enter(
            each for each in trained if not any(_is_same(each, e) for e in self.race.entered)
        )
        return trained

    def _learn(self, finalists: Sequence[Finalist]) -> None:
        if self._planner is not None:
            for each in finalists:
                self._planner.learn(each.values, each.scores.divergence, each.fidelity)

    def _is_worth_timing(self, finalist: Finalist) -> bool:
        """Timing takes an export, which a model that misses the goal anyway is spared."""
        return self._is_timed and finalist.timing is None and self.excess(finalist) <= 1

    def _build_prior(self, levels: Levels, *, is_draft: bool = False) -> Finalist | None:
        """A first model that has no time for the final repair is a draft."""
        if not (is_draft or self.race.entered or self._has_time("a full repair", levels, False)):
            is_draft = True
        return self.build([("prior", levels)], is_draft=is_draft)[0]

    def _attempt(self, planner: Planner, limits: Mapping[str, float]) -> Finalist | None:
        """Builds the prior for the limits. Drafts move a latency's until the clock agrees."""
        space = self.context.space
        prior = planner.prior(BudgetedSpace(space, limits))
        if not (self._is_timed and "latency" in limits):
            return self._build_prior(prior)
        lowest, drafts = lowest_cost(space)["latency"], dict[float, Finalist]()

        def limits_at(latency: float) -> dict[str, float]:
            return {**limits, "latency": max(latency, lowest)}

        def test(latency: float) -> float | None:
            levels = planner.prior(BudgetedSpace(space, limits_at(latency))) if drafts else prior
            if self._stops_before(levels, True) or not (draft := self._timed_draft(levels)):
                return None
            drafts[latency] = draft
            return latency_excess(self.context, draft)

        most = max(space.cost(self.space.values(self.space.highest))["latency"], lowest)
        first = limits["latency"]
        passed = largest_passing(test, first, most, power=1, tries=_TRIES, enough=_LATENCY_ROOM)
        if not drafts:
            return None
        best = drafts[latency := passed or min(drafts)]
        self.limits, levels = limits_at(latency), self.space.levels(best.values)
        return best if self._stops_before(levels, False) else self._build_prior(levels) or best

    def _timed_draft(self, levels: Levels) -> Finalist | None:
        draft = self._build_prior(levels, is_draft=True)
        if draft is None or draft.timing is not None:
            return draft
        [measured] = timed(self.context, [draft])
        self.race.update(draft, measured)
        self._built[draft.values, draft.is_draft] = measured
        return measured

    def _stops_before(self, levels: Levels, is_draft: bool) -> bool:
        """Time cuts the sizing short only once some model meets the goal."""
        is_met = self.race.entered and self.excess(self.race.incumbent) <= 1
        return bool(is_met and not self._has_time(_SIZING, levels, is_draft))

    def _has_time(self, what: str, levels: Levels, is_draft: bool) -> bool:
        work, has_first = self.work_of(levels, is_draft=is_draft), bool(self.race.entered)
        needed = {
            work.kind: 1,
            Export.kind: self._is_timed and has_first,
            Finetune.kind: self.steps * (has_first and not is_draft),
        }
        return self.context.pool.has(work) or self.context.has_time(what, needed)

    def work_of(self, levels: Levels, *, is_draft: bool = False) -> Build:
        policy = self.context.space.policy(self.space.values(levels))
        return build_work(self.context.job, policy, is_draft=is_draft or self._skips_refit)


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

    def _resize(
        self,
        planner: Planner,
        judge: Callable[[Finalist | None], float | None],
        first: float,
        anchor: Finalist | None = None,
        *,
        is_draft: bool = False,
        tries: int = _TRIES,
    ) -> float | None:
        """Builds priors at ever better sizes, and returns the largest error that passed.

        The planner's scale moves as it learns. So an error counts from the nearest policy that was
        built, or from the `anchor`, whose divergence stands for its own.
        """
        known: dict[float, tuple[Levels, Fidelity | None]] = {}
        if anchor is not None and (divergence := anchor.scores.divergence):
            known[max(divergence, _LEAST_ERROR)] = (
                self._given.levels(anchor.values),
                anchor.fidelity,
            )

        def solve(error: float) -> Levels:
            near = min(known, key=lambda each: abs(math.log(each / error)), default=None)
            scale = near and planner.error(*known[near]) / near
            return self._within(planner, error * (scale or 1.0))

        def test(error: float) -> float | None:
            levels = solve(error)
            if not (is_draft or self._is_too_dear(levels)):
                levels = planner.probed(lambda: solve(error))
            if self._is_too_dear(levels) or self._stops_before(levels, is_draft):
                return None
            known[error] = levels, None
            return judge(self._build_prior(levels, is_draft=is_draft))

        return largest_passing(test, first, math.inf, power=1, tries=tries, enough=_ROOM)

    def _is_too_dear(self, levels: Levels) -> bool:
        """Whether a policy could not win, whatever its model turned out to be."""
        return False

    def _build_prior(self, levels: Levels, *, is_draft: bool = False) -> Finalist | None:
        finalist = super()._build_prior(levels, is_draft=is_draft)
        if self.race.entered and self.fills_limits:
            self.limits = self._given.limits | {self.measure: self._size(self.race.incumbent)}
        return finalist

    def _size(self, finalist: Finalist) -> float:
        return self.context.space.cost(finalist.values)[self.measure]

    @cached_property
    def _original(self) -> Scores:
        return self.context.pool.submit(Score()).result()


class TradeOff(_Sized):
    """The goal of a reward that prices the cost itself: smaller, while the reward rises."""

    fills_limits = False

    def _first(self, planner: Planner) -> None:
        context, space = self.context, self._given
        best = worst_if_none(context.reward(context.space.full_values, self._original))

        def judge(built: Finalist | None) -> float:
            nonlocal best
            reward = worst_if_none(context.reward(built.values, built.scores) if built else None)
            best = max(best, reward)
            return 1 / _TRADE_OFF_STEP if reward == best else _TRADE_OFF_STEP

        cost = space.space.cost(space.values(space.highest))[self.measure]
        halfway = {self.measure: (cost + lowest_cost(space.space)[self.measure]) / 2}
        first = planner.error(planner.guess(BudgetedSpace(space.space, halfway)))
        self._resize(planner, judge, max(first, _LEAST_ERROR))


class WithinDrop(_Sized):
    """The goal of the cheapest model that loses no more than the job allows."""

    def _first(self, planner: Planner) -> None:
        """Drafts find the size. A better repair would only lose less, unless `refine` uses that."""
        planner.fidelity = Fidelity.SCREENED
        self._resize(planner, self._judged, _FIRST_ERROR, is_draft=True, tries=_TRIES + 1)
        if self.measure == "latency":  # Sizing may have stepped over it, into layers left in float.
            rounded = planner.only_rounded(self.measure)
            is_open = self._given.budget_fraction(rounded) <= 1 and not self._is_too_dear(rounded)
            if is_open and not self._stops_before(rounded, True):
                self._build_prior(rounded, is_draft=True)
        self._aim(planner)
        if not self.race.entered or self.excess(self.race.incumbent) > 1:
            self._build_prior(planner.probed(lambda: self._within(planner, 0.0)))
        elif self.context.job.delivery_steps:
            self._build_prior(self._given.levels(self.race.incumbent.values))
        best: Finalist | None = self.race.incumbent
        if self._is_timed and best and best.is_draft:
            best = self._timed_draft(self._given.levels(best.values))
        if best and latency_excess(self.context, best) > 1:  # Less error would be slower still.
            self._attempt(planner, self._given.limits)

    def refine(self, planner: Planner) -> None:
        best = self.race.incumbent
        excess, divergence = self.excess(best), max(best.scores.divergence or 0.0, _LEAST_ERROR)
        if excess < _ROOM or (best.fidelity, best.steps) < (planner.fidelity, self.steps):
            first = divergence * min((1 + _ROOM) / 2 / max(excess, _LEAST_ERROR), 4)
            self._resize(planner, self._judged, first, best, tries=_TRIES // 2)

    @property
    def to_recover(self) -> Finalist:
        """The last full build, which is likely the boldest."""
        built = (each for each in reversed(self.race.entered) if not each.is_draft)
        return next(built, self.race.incumbent)

    def recover(self, planner: Planner, brief: int, full: int) -> None:
        """Only all the steps show whether a model holds its score."""
        super().recover(planner, full, full)
        self.refine(planner)

    def _judged(self, built: Finalist | None) -> float:
        return math.inf if built is None else self._loss_excess(built.scores)

    def _is_too_dear(self, levels: Levels) -> bool:
        if not self.race.entered or self.excess(best := self.race.incumbent) > 1:
            return False
        size = self.context.space.cost(self._given.values(levels))[self.measure]
        return _WORTH_A_BUILD * size > self._size(best)

    def _is_worth_timing(self, finalist: Finalist) -> bool:
        return not finalist.is_draft and super()._is_worth_timing(finalist)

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
        expected = scores.expected_loss + (scores.expected_loss_margin or 0.0) / 2  # One error.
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


def _is_same(own: Finalist, other: Finalist) -> bool:
    return (own.weights, own.values, own.is_draft) == (other.weights, other.values, other.is_draft)


def make_goal(
    context: RunContext, limits: Mapping[str, float], *, is_timed: bool = False
) -> WithinBudget:
    kind = WithinBudget if needs_budget(context.job.search.reward) else TradeOff
    kind = WithinDrop if context.job.budget.holds_score else kind
    return kind(context, limits, is_timed=is_timed)
