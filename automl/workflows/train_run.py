"""`train`: trains or fine-tunes a model as it is."""

import time

from automl.errors import InputError
from automl.evaluation.bench import make_bench
from automl.evaluation.candidates import Score
from automl.exporting.weights_file import dump_weights
from automl.job.reading import dump_job
from automl.methods.catalog import make_space
from automl.records.result import JOB_FILE
from automl.searching.effort import TRAINING, train_stages
from automl.searching.finalists import Finalist, fine_tune
from automl.searching.tracker import Tracker
from automl.storage.runs import require_unused
from automl.storage.store import Store
from automl.training.recipe import Recipe
from automl.workflows.finishing import Finished, Run
from automl.workflows.inputs import Inputs
from automl.workflows.local import local_context, local_device
from automl.workflows.results import conclude


def run_train(inputs: Inputs, store: Store, tracker: Tracker) -> Finished:
    started, job_text = time.monotonic(), dump_job(inputs.job)
    require_unused(store)
    # A search's reward may favour the untrained model's outputs; training goes by the score.
    by_score = inputs.job.search.model_copy(update={"reward": "accuracy", "candidate_steps": 0})
    job = inputs.job.model_copy(update={"compress": [], "search": by_score})
    if job.finetune.steps == 0:
        raise InputError("finetune.steps is 0, so there is nothing to do. Set finetune.steps=1000.")
    task = inputs.load()
    if task.example.target is None:
        raise InputError("The data has no labels to train on. Give labelled data.")
    recipe = Recipe(job.finetune, from_scratch=not inputs.has_weights, compressed=False)
    context = local_context(make_bench(job, task, make_space(job, task), recipe), task, tracker)
    with store.exclusive():
        require_unused(store)
        tracker.expect(train_stages(context.bench))
        tracker.begin(TRAINING)
        weights, scores = dump_weights(task.model), context.pool.submit(Score()).result()
        untrained = Finalist.untrained("training", (), weights, scores)
        [trained] = fine_tune(context, [untrained], job.finetune.steps)
        if trained.diverged and trained.steps == 0:
            raise InputError(
                f"The loss became NaN at a learning rate of {recipe.peak_lr:g}. "
                "Lower finetune.lr, and check data.mean and data.std."
            )
        result, delivery = conclude(context, trained, {}, "train")
        result = result.model_copy(update={"device": local_device(job).type})
        store.write(JOB_FILE, job_text.encode())
        return Run(inputs, task, store, started).finish(context, trained, result, delivery)
