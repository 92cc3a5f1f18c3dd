"""The inside of a run, set up in this process."""

from dataclasses import replace
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from automl.api.arguments import gather_inputs
from automl.methods.registry import make_space
from automl.training.batches import local_feed
from automl.training.recipe import Recipe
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


def build(evaluator, values, repair="sequential"):
    return evaluator.builder.build(evaluator.workload.space.policy(values), repair)


def divergence(evaluator, values, repair):
    return evaluator.reward_scores(build(evaluator, values, repair)[0]).divergence


def weights_in(run):
    return (Path(run) / "model" / "weights.safetensors").read_bytes()
