"""The goals that decide a model's size themselves: the cheapest within a drop, or a trade-off."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from automl.envs.protocol import Levels
from automl.envs.rewards import needs_budget
from automl.errors import BudgetError
from automl.methods.budgeted import BudgetedSpace, lowest_cost
from automl.runs.work_results import Scores
from automl.searching.context import RunContext, worst_if_none
from automl.searching.correction import Fidelity
from automl.searching.finalists import Finalist
from automl.searching.goals import SAME_SIZE, TRIES, WithinBudget
from automl.searching.planner import Planner
from automl.searching.sizing import largest_passing
from automl.searching.timing import latency_excess
from automl.workers.candidates import Score

_FIRST_ERROR, _LEAST_ERROR = 0.04, 1e-9
_ROOM = 0.7
"""A model that loses less than this share of what it may is worth making cheaper."""
_WORTH_A_BUILD = 1.02
"""How much cheaper than the incumbent a policy must be."""
_UNSEEN, _MOST_RISK = 10, 0.1
"""On n reward samples, cuts must gain 10 / n of the speed, or at most a tenth."""
_OTHER_DATA = 0.25
"""However many samples show a loss, data from another source may lose this share more."""
_TRADE_OFF_STEP = 3.0
_MISJUDGED = 10
"""Drafts skip the probes. One so many times worse than planned has a cut that only seemed free."""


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
        tries: int = TRIES,
    ) -> None:
        """Builds priors at ever better sizes. `judge` gives each model's excess.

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

        def test(error: float, *, probes: bool = not is_draft) -> float | None:
            levels = solve(error)
            if probes and not self._is_too_dear(levels):
                levels = planner.probed(lambda: solve(error))
            if self._is_too_dear(levels) or self._stops_before(levels, is_draft):
                return None
            at_most = _MISJUDGED * max(planner.error(levels), error)
            built = self._build_prior(levels, is_draft=is_draft)
            if not probes and built and (built.scores.divergence or 0.0) > at_most:
                planner.probed(lambda: levels)
                return test(error, probes=True)
            known[error] = levels, None
            return judge(built)

        largest_passing(test, first, math.inf, power=1, tries=tries, enough=_ROOM)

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

    _rounded: Levels | None = None
    """If the goal is speed: the fastest policy that only rounds."""

    def _first(self, planner: Planner) -> None:
        """Drafts find the size. A better repair would only lose less, unless `refine` uses that."""
        planner.fidelity = Fidelity.SCREENED
        self._rounded = planner.only_rounded() if self.measure == "latency" else None
        self._resize(planner, self._judged, _FIRST_ERROR, is_draft=True, tries=TRIES + 1)
        rounded = self._rounded = self._rounded and planner.only_rounded()
        # Sizing may have stepped over it, into layers left in float or into cuts that gain little.
        if rounded and self._given.budget_fraction(rounded) <= 1:
            is_spared = self._is_too_dear(rounded) or self._stops_before(rounded, True)
            if not is_spared:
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
            self._resize(planner, self._judged, first, best, tries=TRIES // 2)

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
        values = self._given.values(levels)
        size = self.context.space.cost(values)[self.measure] * self._risk(values)
        return _WORTH_A_BUILD * size > self._size(best) * self._risk(best.values)

    def _risk(self, values: Sequence[int]) -> float:
        """How many times faster than rounding alone a policy must be, if it cuts.

        Rounding adds a little noise to every answer. A cut may ruin a few, as where it takes a rare
        class's channel, and few samples do not show that.
        """
        if self._rounded is None:
            return 1.0
        slots = zip(
            self.context.space.slots, values, self._given.values(self._rounded), strict=True
        )
        cuts = any(value < plain for slot, value, plain in slots if not slot.rounds)
        return 1 + cuts * min(_UNSEEN / self.context.workload.sample_counts["reward"], _MOST_RISK)

    def _is_worth_timing(self, finalist: Finalist) -> bool:
        return not finalist.is_draft and super()._is_worth_timing(finalist)

    def prefers(self, own: Finalist, other: Finalist) -> bool | None:
        if (nearer := super().prefers(own, other)) is not None:
            return nearer
        mine, theirs = self._size(own), self._size(other)
        if self.measure == "latency" and own.timing and other.timing:
            mine, theirs = own.timing.share, other.timing.share
        mine, theirs = mine * self._risk(own.values), theirs * self._risk(other.values)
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
        sign, original = 1 if objective.metric.higher_is_better else -1, self._original

        def drop(before: Scores, after: Scores, margins: int) -> float:
            fall = sign * ((before.score or 0.0) - (after.score or 0.0))
            return fall + margins * (after.margin_from(before) or 0.0)

        at_most = max(drop(original, scores, 0), drop(original.smoothed(), scores.smoothed(), 1))
        if budget.within is None:
            return at_most / max(budget.score_drop or 0.0, _LEAST_ERROR)
        scale = 1.0 if objective.metric.is_share else abs(original.score or 0.0) or 1.0
        if scores.expected_loss is None:
            return at_most / scale / budget.within
        has_labels = self.context.workload.example.target is not None
        at_least = drop(original, scores, -1) / scale if has_labels else 0.0
        standard_error = (scores.expected_loss_margin or 0.0) / 2
        expected = scores.expected_loss + max(standard_error, _OTHER_DATA * scores.expected_loss)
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
