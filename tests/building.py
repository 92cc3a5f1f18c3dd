"""The inside of a run, set up in this process."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from automl.api.arguments import gather_inputs
from automl.commands.prepare import local_context
from automl.config.section import with_settings
from automl.methods.budgeted import reachable_limits
from automl.methods.registry import make_space
from automl.runs.storage.store import MemoryStore
from automl.searching.episodes import AgentSearch
from automl.searching.goals import WithinBudget
from automl.searching.planner import Planner
from automl.searching.progress import ProgressTracker
from automl.searching.sensitivity import Sensitivity, calibrate
from automl.training.batches import local_feed
from automl.training.recipe import Recipe
from automl.workers.caching import CachingPool, Ledger
from automl.workers.candidates import Calibrate
from automl.workers.evaluator import Evaluator
from automl.workers.workload import make_workload


def noise(*shape, count=400):
    return TensorDataset(torch.randn(count, *shape, generator=torch.Generator().manual_seed(0)))


def space_of(model, data=None, **sections):
    if data is not None:  # A job file says what it compresses.
        sections.setdefault("compress", ["channels"])
    inputs = replace(gather_inputs(model, data, sections, ()), purpose="measure")
    task = inputs.load()
    return make_space(inputs.job, task), task, inputs.job


def evaluator_of(model, data=None, device="cpu", **sections):
    space, task, job = space_of(model, data, **sections)
    workload = make_workload(job, task, space, Recipe(job.finetune))
    evaluator = Evaluator(workload, local_feed(task.data), torch.device(device))
    evaluator.adopt(Calibrate().run(evaluator).files["statistics"])
    return evaluator


def context_of(model, data=None, **sections):
    """Calibrated, with a pool that does no piece of work twice."""
    space, task, job = space_of(model, data, **sections)
    workload = make_workload(job, task, space, Recipe(job.finetune))
    context = local_context(workload, task, ProgressTracker())
    context = replace(context, pool=CachingPool(context.pool, Ledger(MemoryStore())))
    calibrate(context)
    return context


def planner_of(context):
    sensitivity = Sensitivity(context, calibrate(context))
    sensitivity.survey()
    return Planner(context, sensitivity)


def play_episodes(context, planner, **search):
    """All of a search's episodes in one round, into the context's store."""
    job = with_settings(context.job, {f"search.{key}": value for key, value in search.items()})
    context = replace(context, workload=replace(context.workload, job=job))
    goal = WithinBudget(context, reachable_limits(context.space, job.budget))
    with closing(AgentSearch(context, goal, planner)) as agent:
        agent.run(job.search.episodes, {})
    return agent.episodes


def build(evaluator, values, repair="sequential"):
    return evaluator.builder.build(evaluator.workload.space.policy(values), repair)


def divergence(evaluator, values, repair):
    return evaluator.reward_scores(build(evaluator, values, repair)[0]).divergence


def weights_in(run):
    return (Path(run) / "model" / "weights.safetensors").read_bytes()
