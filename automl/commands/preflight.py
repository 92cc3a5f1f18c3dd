"""What is worth knowing about the original model and the data before a run spends hours on them."""

import logging
import math

import numpy as np
import torch

from automl.data.batch import Batch, run_model
from automl.errors import InputError
from automl.task.objective import Objective
from automl.task.task import Task
from automl.training.batches import batches_per_shard
from automl.workers.workload import Workload

_FIRST_LOOK, _LAST_LOOK = 128, 1024
_SHUFFLES = 4
_LEAST_GAIN, _GAIN_ALWAYS_ENOUGH = 0.05, 0.25
"""Shares of the way from chance to a perfect score."""


def warn_of_randomness(task: Task) -> None:
    """Says at once what the report will say, as it may explain why a run is refused."""
    if warning := task.randomness_warning:
        logging.getLogger(__name__).warning(warning)


def require_sound_samples(workload: Workload, task: Task) -> None:
    """Reads the samples that the run needs only late. Removing one then would forbid a resume."""
    test, train, settings = task.data.test, task.data.train, workload.job.finetune
    size = workload.batch_size
    count = min(math.ceil(workload.test_samples / size) * size, len(test))
    task.verify(test, range(count), size, decode=True)
    # Training reads whole shards, in the order of its first epoch.
    length = batches_per_shard(workload.example, settings.batch_size)
    if count := math.ceil(workload.job.training_steps / length) * length * settings.batch_size:
        rows = np.random.default_rng([settings.seed, 0]).permutation(len(train))[:count]
        task.verify(train, rows.tolist(), settings.batch_size, decode=False)


def require_useful_score(workload: Workload) -> None:
    """Raises `InputError` if the search goes by a score on which the model only guesses."""
    job, objective, metric = workload.job, workload.objective, workload.objective.metric
    if job.search.reward == "flops" and metric.higher_is_better and not metric.is_share:
        raise InputError(
            f"The flops reward needs an error or a share, and {metric.name} is neither. "
            "Use budget.score_drop, or for a score of your own from 0 to 1 set task.is_share."
        )
    if job.delivery_steps and workload.recipe.distill < 1 and workload.example.target is not None:
        with torch.no_grad():  # A task with no loss would otherwise fail only after the search.
            objective.loss(
                run_model(workload.model, workload.example.inputs), workload.example.target
            )
    by_score = job.search.reward != "fidelity" or job.budget.holds_score
    if not by_score or job.task.allow_chance or workload.example.target is None:
        return
    looks = (min(workload.sample_counts["screening"], _FIRST_LOOK), _LAST_LOOK)
    for samples in sorted({min(count, len(workload.reward)) for count in looks}):
        score, chance = _score_and_chance(workload, workload.reward.slice(0, samples))
        if chance is None or _gain(objective, score, chance) >= _needed(objective, chance, samples):
            return
    shown = "{:.1%}" if metric.is_share else "{:.4g}"
    raise InputError(
        f"The original model's {metric.name} is {shown.format(score)} on {samples} samples, "
        f"and chance gives {shown.format(chance)}, so a search by the score would learn nothing. "
        "The likely causes: the inputs' normalisation or size (data.mean, data.std, data.size); "
        "labels in another order than the model's outputs (data.classes); or missing weights "
        "(model.weights). To search anyway, set "
        "search.reward=fidelity or task.allow_chance=true."
    )


@torch.no_grad()
def _score_and_chance(workload: Workload, samples: Batch) -> tuple[float, float | None]:
    """Chance is what the same outputs score against other samples' labels."""
    real, shuffled, has_chance = (
        workload.objective.new_metric(),
        workload.objective.new_metric(),
        False,
    )
    batches = samples.chunks(max(workload.batch_size, 2))
    for batch in (each for each in batches if len(each) > 1):
        outputs, count = run_model(workload.model, batch.inputs), len(batch)
        real.add(outputs, batch.target, count)
        for shift in range(1, min(_SHUFFLES + 1, count)):
            others = batch.select([(row + shift) % count for row in range(count)])
            try:
                shuffled.add(outputs, others.target, count)
            except InputError:  # A user's score may need each label to match its input's shape.
                return math.nan, None
            has_chance = True
    return (real.result(), shuffled.result()) if has_chance else (math.nan, None)


def _gain(objective: Objective, score: float, chance: float) -> float:
    perfect = 1.0 if objective.metric.is_share and objective.metric.higher_is_better else 0.0
    gain = objective.metric.drop(score, chance)
    if chance != perfect:
        return gain / abs(perfect - chance)
    # Either every sample has the same label, or a score with no upper bound is zero by chance.
    return math.inf if gain > 0 or perfect == 1 or not objective.metric.higher_is_better else 0.0


def _needed(objective: Objective, chance: float, samples: int) -> float:
    if not objective.metric.is_share or not 0 <= chance < 1:
        return _LEAST_GAIN
    luck = 3 * math.sqrt(chance / (1 - chance) / samples)
    return min(max(_LEAST_GAIN, luck), _GAIN_ALWAYS_ENOUGH)
