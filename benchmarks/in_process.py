"""A search's stages in this process, so that many searches share one calibration."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from automl.api.arguments import gather_inputs
from automl.commands.prepare import local_device
from automl.export.shaping import job_and_space
from automl.runs.storage.store import MemoryStore, Store
from automl.searching.sensitivity import calibrate, measure_sensitivity
from automl.searching.context import RunContext
from automl.searching.goals import WithinBudget
from automl.searching.prior import Curve
from automl.searching.progress import ProgressTracker
from automl.training.batches import local_feed
from automl.training.recipe import Recipe
from automl.workers.caching import CachingPool, Ledger
from automl.workers.distributed.actors import keep_freed_memory
from automl.workers.effort import plan_effort
from automl.workers.evaluator import Evaluator
from automl.workers.work import LocalPool
from automl.workers.workload import make_workload


class Lab:
    def __init__(
        self,
        model: Path | str | torch.nn.Module,
        settings: Sequence[str] = (),
        data: object = None,
        store: Store | None = None,
    ) -> None:
        """Finished work is kept in `store`, if one is given."""
        keep_freed_memory()
        torch.set_num_threads(1)
        inputs = gather_inputs(model, data, {}, settings)
        self.task = inputs.load()
        job, space = job_and_space(inputs.job, self.task)
        workload = make_workload(job, self.task, space, Recipe(job.finetune))
        self.evaluator = Evaluator(workload, local_feed(self.task.data), local_device(job))
        self.context = RunContext(
            workload,
            CachingPool(
                LocalPool(self.evaluator), Ledger(MemoryStore() if store is None else store)
            ),
            ProgressTracker(),
        )

    @cached_property
    def curves(self) -> list[Curve]:
        return measure_sensitivity(self.context, calibrate(self.context))

    def goal(self, share: float, measure: str = "flops") -> WithinBudget:
        limits = {measure: share * self.context.space.original[measure]}
        return WithinBudget(self.context, limits, self.curves)


def with_search(context: RunContext, **search: object) -> RunContext:
    job = context.job.model_copy(update={"search": context.job.search.model_copy(update=search)})
    effort = plan_effort(job, context.space)
    return replace(context, workload=replace(context.workload, job=job, effort=effort))
