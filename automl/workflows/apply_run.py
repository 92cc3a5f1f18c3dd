"""`apply`: a policy becomes a model."""

import time
from dataclasses import replace

from automl.errors import AutomlError
from automl.evaluation.bench import make_bench
from automl.job.reading import dump_job
from automl.methods.catalog import make_space
from automl.records.result import JOB_FILE, Origin
from automl.searching.calibration import calibrate
from automl.searching.effort import FINALISTS, TRAINING, apply_stages
from automl.searching.finalists import build_finalists, fine_tune
from automl.searching.tracker import Tracker
from automl.storage.runs import require_unused
from automl.storage.store import Store
from automl.training.recipe import Recipe
from automl.workflows.finishing import Finished, Run
from automl.workflows.inputs import Inputs
from automl.workflows.local import local_context, local_device
from automl.workflows.policies import (
    PolicyArgument,
    job_for_policy,
    read_given_policy,
    resolve_policy,
)
from automl.workflows.results import conclude


def run_apply(inputs: Inputs, policy: PolicyArgument, store: Store, tracker: Tracker) -> Finished:
    started = time.monotonic()
    require_unused(store)
    given = read_given_policy(policy)
    inputs = replace(inputs, job=job_for_policy(inputs.job, given))
    job, task = inputs.job, inputs.load()
    space = make_space(job, task)
    chosen, notes = resolve_policy(given, space, task.model, job.budget)
    job_text = dump_job(job)
    context = local_context(make_bench(job, task, space, Recipe(job.finetune)), task, tracker)
    with store.exclusive():
        require_unused(store)
        tracker.expect(apply_stages(context.bench))
        calibrate(context)
        tracker.begin(FINALISTS)
        origin: Origin = "uniform" if given == "uniform" else "policy"
        built = build_finalists(context, [(origin, chosen)])
        if not built:
            raise AutomlError("The model that this policy gives outputs NaN. Keep more of it.")
        tracker.begin(TRAINING)
        [winner] = fine_tune(context, built, job.delivery_steps)
        result, delivery = conclude(context, winner, {}, "apply")
        result = result.model_copy(update={"notes": notes, "device": local_device(job).type})
        store.write(JOB_FILE, job_text.encode())
        return Run(inputs, task, store, started).finish(context, winner, result, delivery)
