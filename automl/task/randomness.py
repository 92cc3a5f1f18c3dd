"""Finds a model that is random in evaluation."""

import pickle
import random

import numpy as np
import torch
from torch import nn

from automl.data.batch import Batch, run_model, tensors_in
from automl.models.torch_state import seeded

_RANDOM_PASSES = 16


@torch.no_grad()
def randomness_warning(model: nn.Module, example: Batch) -> str | None:
    """A warning for a model that gives other outputs each time that it is run on one batch."""
    with seeded(0):
        unused = _random_state()
        first = tensors_in(run_model(model, example.inputs))
        # One that draws numbers may skip a layer only now and then.
        for _ in range(1 if _random_state() == unused else _RANDOM_PASSES):
            again = tensors_in(run_model(model, example.inputs))
            if len(again) != len(first) or not all(map(_agree, first, again)):
                return (
                    "The model is random in evaluation: two passes over one batch disagree, so "
                    "scores are noisy and some layers may be left as they are. Look for dropout "
                    "without training=self.training, for noise, or for state that a pass changes."
                )
    return None


def _random_state() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _agree(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.shape != other.shape or not one.numel():
        return one.shape == other.shape
    one, other = (each.float().nan_to_num(0, 0, 0) for each in (one, other))
    return bool((one - other).abs().max() <= 1e-4 * one.abs().max())
