"""`inspect` and `evaluate`: facts about a job that change nothing."""

from dataclasses import replace
from typing import Any

from automl.analysis.counting import count_params
from automl.analysis.survey import survey_of
from automl.commands.estimates import estimate_search
from automl.commands.inputs import Inputs
from automl.commands.pools import STARTING_SECONDS
from automl.commands.preflight import warn_of_randomness
from automl.commands.prepare import (
    local_context,
    local_hardware,
    read_saved_agent,
    resolve,
)
from automl.commands.profile import timed_space
from automl.config.section import with_settings
from automl.data.photos import at_own_sizes
from automl.data.preview import first_sample
from automl.errors import BudgetError
from automl.export.weights_file import file_bytes
from automl.methods.auto import describe_picks
from automl.methods.budgeted import lowest_cost, reachable_limits
from automl.methods.method import Slot
from automl.methods.registry import make_space
from automl.methods.space import Space
from automl.searching.progress import ProgressTracker
from automl.training.recipe import Recipe
from automl.workers.candidates import ScoreOnTest
from automl.workers.distributed.demand import this_machine, worker_demand
from automl.workers.effort import sets_own_length
from automl.workers.workload import make_workload, plan_workload


def inspect_job(inputs: Inputs) -> dict[str, Any]:
    """The job's slots and costs, as `automl inspect --json` prints them."""
    (job, task, space), resolved = resolve(
        replace(inputs, purpose="measure"), ProgressTracker(), local_hardware(inputs.job), {}
    )
    data = task.data
    if job.budget.latency is not None and job.latency.table is not None:
        space = timed_space(job, task, space, None, ProgressTracker()).space
    read_saved_agent(job, space)
    unreachable = None
    try:
        reachable_limits(space, job.budget)
    except BudgetError as error:
        unreachable = str(error)
    workload = plan_workload(job, task, space, Recipe(job.finetune))
    demand = worker_demand(job, [machine := this_machine()])
    workers = demand.count([machine]) if job.search.episodes and job.workers.count else 0
    has_allowance = sets_own_length(job, resolved)
    estimate = estimate_search(workload, workers, STARTING_SECONDS, has_allowance=has_allowance)
    return {
        "metric": task.objective.metric.brief(),
        "auto": list(describe_picks(space.picks)),
        "measure": space.measure,
        "original": space.original,
        "lowest": lowest_cost(space),
        "budget": space.limits(job.budget),
        "unreachable": unreachable,
        "slots": [_describe(space, index, slot) for index, slot in enumerate(space.slots)],
        "samples": {"train": len(data.train), "reward": len(data.reward), "test": len(data.test)},
        "sample": first_sample(data),
        "unused": list(data.notes),
        "effort": {
            "level": job.effort,
            "episodes": job.search.episodes,
            "finetune_steps": job.training_steps,
            "samples": workload.sample_counts,
        },
        "estimate": {
            "seconds": round(estimate.seconds),
            "bytes": round(estimate.bytes),
            "workers": max(workers, 1),
            "has_gpu": "GPU" in demand.resources,
        },
    }


def _describe(space: Space, index: int, slot: Slot) -> dict[str, Any]:
    alone = space.cost(space.alone(index, slot.values[0]))
    return {
        "method": slot.method,
        "name": slot.name,
        "layers": list(slot.layers),
        "full": slot.full,
        "min": int(slot.values[0]),
        "max": int(slot.values[-1]),
        "saves": {measure: space.original[measure] - alone[measure] for measure in alone},
        "frozen": slot.frozen,
    }


def evaluate_job(inputs: Inputs) -> dict[str, Any]:
    """The model's test score and costs, as `automl evaluate --json` prints them."""
    if inputs.job.data.source and inputs.job.data.own_text == "auto":  # It asks about that data.
        inputs = replace(inputs, job=with_settings(inputs.job, {"data.own_text": 0.0}))
    job, task = inputs.job, inputs.load()
    warn_of_randomness(task)
    if job.task.score == "auto" and job.task.divergence is None:
        task = replace(task, data=replace(task.data, test=at_own_sizes(task.data.test)))
    test = None if job.samples.test == "auto" else job.samples.test
    few = job.samples.model_copy(update={"calibration": 2, "reward": 2, "test": test})
    job = job.model_copy(update={"samples": few, "compress": []})
    workload = make_workload(job, task, make_space(job, task), Recipe(job.finetune))
    scores = local_context(workload, task, ProgressTracker()).pool.submit(ScoreOnTest()).result()
    return {
        "metric": task.objective.metric.brief(),
        "score": scores.score,
        "samples": workload.test_samples,
        "flops": survey_of(task).flops,
        "params": count_params(task.model),
        "bytes": file_bytes(task.model),
    }
