"""A search's stages in this process, so that many searches share one calibration."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from automl.api.arguments import gather_inputs
from automl.commands.prepare import local_device, prepare
from automl.commands.profile import timed_space
from automl.config.section import with_settings
from automl.envs.protocol import Levels
from automl.methods.budgeted import BudgetedSpace
from automl.runs.storage.store import MemoryStore, Store
from automl.searching.context import RunContext
from automl.searching.planner import Planner
from automl.searching.prior import prior_policy
from automl.searching.progress import ProgressTracker
from automl.searching.sensitivity import Sensitivity, calibrate
from automl.training.batches import local_feed
from automl.training.recipe import Recipe
from automl.workers.caching import CachingPool, Ledger
from automl.workers.evaluator import Evaluator
from automl.workers.work import LocalPool
from automl.workers.workload import make_workload


class Lab:
    """One job, loaded and analysed. No piece of its work is done twice."""

    def __init__(
        self,
        model: Path | str | torch.nn.Module,
        settings: Sequence[str] = (),
        data: object = None,
        store: Store | None = None,
    ) -> None:
        """Finished work is kept in `store`, if one is given."""
        tracker = ProgressTracker()
        job, self.task, space = prepare(gather_inputs(model, data, {}, settings), tracker)
        if job.budget.latency is not None:
            space = timed_space(job, self.task, space, None, tracker).space
        workload = make_workload(job, self.task, space, Recipe(job.finetune))
        self.evaluator = Evaluator(workload, local_feed(self.task.data), local_device(job))
        ledger = Ledger(MemoryStore() if store is None else store)
        self.context = RunContext(workload, CachingPool(LocalPool(self.evaluator), ledger), tracker)

    @cached_property
    def planner(self) -> Planner:
        sensitivity = Sensitivity(self.context, calibrate(self.context))
        sensitivity.survey()
        return Planner(self.context, sensitivity)

    def budgeted(self, share: float, measure: str = "flops") -> BudgetedSpace:
        space = self.context.space
        return BudgetedSpace(space, {measure: share * space.original[measure]})

    def alone(self, mixed: BudgetedSpace, method: str) -> Levels | None:
        """The prior with every other method left out. None if that cannot meet the limits."""
        slots = [
            each
            if each.method == method
            else replace(each, values=each.values[-1:], positions=each.positions[-1:])
            for each in mixed.space.slots
        ]
        alone, planner = BudgetedSpace(mixed.space.narrowed(slots), mixed.limits), self.planner
        if alone.budget_fraction([0] * len(alone.slots)) > 1:
            return None

        def guess() -> Levels:
            factors = np.exp(planner.correction.log_factors)
            rows = zip(planner.sensitivity.curves, factors, mixed.slots, strict=True)
            curves = [curve * factor for curve, factor, slot in rows if slot.method == method]
            return mixed.levels(alone.values(prior_policy(alone, curves)))

        while planner.sensitivity.probe(guess()):
            pass
        return guess()


def with_search(context: RunContext, search: Mapping[str, object]) -> RunContext:
    job = with_settings(context.job, {f"search.{key}": value for key, value in search.items()})
    return replace(context, workload=replace(context.workload, job=job))
