"""What a search aims for: the best model within a budget, which other goals extend.

A goal finds the size of the first model, and says which of two models is nearer to it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from automl.envs.protocol import Levels
from automl.methods.budgeted import BudgetedSpace, lowest_cost
from automl.runs.result import Origin
from automl.searching.context import RunContext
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
from automl.workers.candidates import Build
from automl.workers.exports import Export
from automl.workers.finetune import Finetune

TRIES = 4
_SIZING = "a closer fit to the goal"
_LATENCY_ROOM = 0.96
"""A model that takes less than this share of the time that it may is worth making better."""
_SURPRISE = 1.25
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
        passed = largest_passing(test, first, most, power=1, tries=TRIES, enough=_LATENCY_ROOM)
        if not drafts:
            return None
        # A miss may have been a busy minute of the machine's, and would cost much accuracy.
        for latency in sorted(each for each in drafts if passed and each > passed):
            drafts[latency] = self._timed_again(drafts[latency])
            if latency_excess(self.context, drafts[latency]) > 1:
                break
            passed = latency
        best = drafts[latency := passed or min(drafts)]
        self.limits, levels = limits_at(latency), self.space.levels(best.values)
        return best if self._stops_before(levels, False) else self._build_prior(levels) or best

    def _timed_draft(self, levels: Levels) -> Finalist | None:
        draft = self._build_prior(levels, is_draft=True)
        if draft is None or (draft.timing and latency_excess(self.context, draft) <= 1):
            return draft
        return self._timed_again(draft)

    def _timed_again(self, draft: Finalist) -> Finalist:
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


def _is_same(own: Finalist, other: Finalist) -> bool:
    return (own.weights, own.values, own.is_draft) == (other.weights, other.values, other.is_draft)
