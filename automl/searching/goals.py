"""What a search aims for: a fixed budget, a trade-off, or the smallest model within a drop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from automl.envs.budget import fit, positions_of, spend
from automl.envs.protocol import Levels
from automl.envs.rewards import needs_budget
from automl.errors import AutomlError, BudgetError
from automl.methods.budgeted import BudgetedSpace, lowest_cost
from automl.runs.result import Origin
from automl.searching.balance import balanced_curves
from automl.searching.calibration import first_probes
from automl.searching.confirmation import confirmed
from automl.searching.context import RunContext, worst_if_none
from automl.searching.error_model import ErrorModel
from automl.searching.finalists import Finalist, build_finalists, fine_tune
from automl.searching.prior import Curve, prior_policy
from automl.searching.stages import (
    FINALISTS,
    PLANNING,
    PROBING,
    TUNING_FINALISTS,
    finalist_steps,
    probe_repair,
)
from automl.workers.candidates import Build, Score

Allocate = Callable[[BudgetedSpace], Levels]

_TRADE_OFF_SHARES = (0.05, 0.1, 0.2, 0.35, 0.55, 0.8)
_DROP_BISECTIONS = 6


@dataclass(frozen=True)
class SearchStart:
    """The space that the agent searches, and the two policies that it has to beat."""

    space: BudgetedSpace
    prior: Levels
    uniform: Levels
    errors: ErrorModel | None = None
    """What the prior rests on. The agent's surrogate begins as this."""
    spends_leftover: bool = True


class WithinBudget:
    """The goal of the best reward that the limits allow. The other goals extend it."""

    def __init__(self, context: RunContext, limits: Mapping[str, float], curves: Sequence[Curve]):
        self.context, self.limits, self._curves = context, limits, curves

    def start(self) -> SearchStart:
        space, context = self.budgeted(), self.context
        is_mixed = len({slot.method for slot in space.slots}) > 1
        is_rough = probe_repair(context.workload) != context.job.repair.final
        if is_mixed and is_rough:
            self._curves = balanced_curves(context, space, self._curves)
        return SearchStart(space, self.prior(space), space.uniform(), self.errors)

    @property
    def errors(self) -> ErrorModel:
        return ErrorModel(self.budgeted(), self._curves)

    def build_ahead(self, start: SearchStart) -> None:
        """Starts on the finalists that are known, which keeps workers busy beside the episodes.

        The uniform policy waits if the agent's one finalist would otherwise be built alone.
        """
        context = self.context
        for levels in (start.prior, start.uniform)[: context.workload.effort.finalists]:
            context.pool.submit(Build(context.space.policy(start.space.values(levels))))

    def finalists(self, start: SearchStart, proposals: Sequence[Levels]) -> list[Finalist]:
        """Builds and fine-tunes the prior, the uniform policy and the agent's proposals."""
        entrants: list[tuple[Origin, Levels]] = [("prior", start.prior), ("uniform", start.uniform)]
        entrants += [("agent", levels) for levels in proposals]
        entrants = self._within_time(entrants)
        self.context.begin(FINALISTS, len(entrants))
        built, steps = self.build(entrants), finalist_steps(self.context.workload)
        self.context.begin(TUNING_FINALISTS, len(built) * steps)
        return fine_tune(self.context, built, steps, TUNING_FINALISTS)

    def _within_time(self, entrants: list[tuple[Origin, Levels]]) -> list[tuple[Origin, Levels]]:
        """One of the first two is left out first, and then the last ones.

        A prior whose slots have all been probed stays, as screening may rank it below the uniform
        policy for errors that the final repair undoes. Otherwise the one that screened better does.
        """
        context, schedule = self.context, self.context.schedule
        if schedule is None:
            return entrants
        count = schedule.decide(FINALISTS, lambda: schedule.most(FINALISTS, len(entrants)))
        schedule.report("finalists", count, len(entrants))
        if count >= len(entrants):
            return entrants
        slots, most = BudgetedSpace(context.space, {}).slots, context.workload.effort.probes
        if (schedule.decided(PROBING) or 0) >= first_probes(slots, most):
            return [entrants[0], *entrants[2:]][:count]
        works = [context.screen(self.budgeted().values(levels)) for _, levels in entrants[:2]]
        prior, uniform = map(worst_if_none, context.rewards(works))
        return [entrants[uniform > prior], *entrants[2:]][:count]

    def accepts(self, finalist: Finalist) -> bool:
        return True

    def merit(self, finalist: Finalist) -> tuple[float, ...]:
        return (worst_if_none(finalist.reward(self.context)),)

    def winner(self, finalists: Sequence[Finalist]) -> Finalist:
        """The finalist of most merit. The agent's come last, so they win only by being better."""
        if not finalists:
            raise AutomlError("Every finalist failed or gave NaN.")
        return max(confirmed(self.context, finalists), key=self.merit)

    def budgeted(self, size: float | None = None) -> BudgetedSpace:
        """The space under the job's limits, and under `size` in the space's own measure."""
        space, limits = self.context.space, dict(self.limits)
        if size is not None:
            size = max(size, lowest_cost(space)[space.measure])
            limits[space.measure] = min(size, limits.get(space.measure, size))
        return BudgetedSpace(space, limits, [float(c[len(c) // 2]) ** 0.5 for c in self._curves])

    def prior(self, space: BudgetedSpace) -> Levels:
        return prior_policy(space, self._curves)

    def build(self, entrants: Sequence[tuple[Origin, Levels]]) -> list[Finalist]:
        values, policy = self.budgeted().values, self.context.space.policy
        return build_finalists(self.context, [(o, policy(values(each))) for o, each in entrants])


class TradeOff(WithinBudget):
    """The goal of a reward that prices the cost itself. Prior and uniform get their best size."""

    def start(self) -> SearchStart:
        context, space = self.context, self.budgeted()
        original = context.space.original[context.space.measure]
        sized = [self.budgeted(share * original) for share in _TRADE_OFF_SHARES]
        priors, uniforms = [self.prior(s) for s in sized], [s.uniform() for s in sized]
        context.begin(PLANNING, 2 * len(sized))
        works = [context.recheck(space.values(levels)) for levels in priors + uniforms]
        measured = map(worst_if_none, context.rewards(works))
        rewards = dict(zip(priors + uniforms, measured, strict=True))
        best = partial(max, key=rewards.__getitem__)
        return SearchStart(space, best(priors), best(uniforms), self.errors, spends_leftover=False)


class WithinDrop(WithinBudget):
    """The goal of the smallest model whose score drops by at most `budget.score_drop`.

    Only the last rung can tell a drop, so each policy's size is found there, by bisection.
    """

    def start(self) -> SearchStart:
        self.context.begin(PLANNING, 2 * _DROP_BISECTIONS)
        self._smallest = self._shrink(
            [("prior", self.prior), ("uniform", BudgetedSpace.uniform)], PLANNING
        )
        sizes = [self._size(each) for each in self._smallest if self.accepts(each)]
        space = self.budgeted(min(sizes, default=None))
        return SearchStart(space, self.prior(space), space.uniform(), self.errors)

    def build_ahead(self, start: SearchStart) -> None:
        """`start` has built the prior."""

    def finalists(self, start: SearchStart, proposals: Sequence[Levels]) -> list[Finalist]:
        def scaled(shape: Levels, space: BudgetedSpace) -> Levels:
            return spend(space, fit(space, positions_of(space, shape)))

        self.context.begin(FINALISTS, _DROP_BISECTIONS * len(proposals))
        families: list[tuple[Origin, Allocate]] = [("agent", partial(scaled, p)) for p in proposals]
        return self._smallest + self._shrink(families, FINALISTS)

    def merit(self, finalist: Finalist) -> tuple[float, ...]:
        holds = self.accepts(finalist)
        return (holds, -self._size(finalist) * holds, *super().merit(finalist))

    def winner(self, finalists: Sequence[Finalist]) -> Finalist:
        best = super().winner(finalists)
        if not self.accepts(best):
            raise BudgetError(
                f"No policy within the bounds keeps the score within {self._allowed:g}: the best "
                f"drops it by {self._drop(best):.3g}. Raise budget.score_drop, loosen the other "
                "limits, or set finetune.steps."
            )
        return best

    def _shrink(self, families: Sequence[tuple[Origin, Allocate]], stage: str) -> list[Finalist]:
        """Each family's smallest member that holds the score, or else its largest."""
        space, budgeted = self.context.space, self.budgeted()
        largest = space.cost(budgeted.values(budgeted.highest))[space.measure]
        largest = min(largest, self.limits.get(space.measure, largest))
        ranges = [[lowest_cost(space)[space.measure], largest] for _ in families]
        found: dict[int, Finalist] = {}
        for _ in range(_DROP_BISECTIONS):
            middles = [sum(bounds) / 2 for bounds in ranges]
            for index, finalist in enumerate(self._try(families, middles, stage)):
                holds = finalist is not None and self.accepts(finalist)
                ranges[index][holds] = middles[index]
                if finalist is not None and holds:
                    found[index] = finalist
        missing = [family for index, family in enumerate(families) if index not in found]
        fallbacks = self._try(missing, [largest] * len(missing), stage)
        return [*(found[index] for index in sorted(found)), *filter(None, fallbacks)]

    def _try(
        self, families: Sequence[tuple[Origin, Allocate]], sizes: Sequence[float], stage: str
    ) -> list[Finalist | None]:
        entrants = [
            (origin, allocate(self.budgeted(size)))
            for (origin, allocate), size in zip(families, sizes, strict=True)
        ]
        tuned = fine_tune(
            self.context, self.build(entrants), finalist_steps(self.context.workload), stage
        )
        by_entry = {(each.origin, each.values): each for each in tuned}
        values = self.budgeted().values
        return [by_entry.get((origin, tuple(values(levels)))) for origin, levels in entrants]

    @property
    def _allowed(self) -> float:
        return self.context.job.budget.score_drop or 0.0

    @cached_property
    def _original_score(self) -> float:
        return self.context.pool.submit(Score()).result().score or 0.0

    def _drop(self, finalist: Finalist) -> float:
        fall = self._original_score - (finalist.scores.score or 0.0)
        return fall if self.context.workload.objective.higher_is_better else -fall

    def accepts(self, finalist: Finalist) -> bool:
        return self._drop(finalist) <= self._allowed + 1e-9

    def _size(self, finalist: Finalist) -> float:
        return self.context.space.cost(finalist.values)[self.context.space.measure]


def make_goal(
    context: RunContext, limits: Mapping[str, float], curves: Sequence[Curve]
) -> WithinBudget:
    if context.job.budget.score_drop is not None:
        return WithinDrop(context, limits, curves)
    kind = WithinBudget if needs_budget(context.job.search.reward) else TradeOff
    return kind(context, limits, curves)
