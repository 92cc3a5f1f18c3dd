"""Recovery: the distillation by which a repaired model wins back more, with nothing to tune.

It uses no labels. The model learns the original's outputs (Hinton et al., 2015) and its last hidden
state (Romero et al., 2015), by Adam steps that are a share of each tensor's own size.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from automl.config.schema import Job
from automl.config.section import number, with_settings
from automl.config.training import AugmentSettings, FinetuneSettings
from automl.data.batch import Batch, run_model, tensors_in
from automl.models.cloning import share_model
from automl.models.edits import Merge, Resize, edits_of
from automl.models.torch_state import autocast, half_precision, seeded
from automl.task.task import Task

RECOVERY_BATCH = 16
_SETTINGS = {
    "optimizer": "adam",
    "batch_size": RECOVERY_BATCH,
    "distill": 1.0,
    "temperature": 2.0,
    "weight_decay": 0.0,
    "clip": None,
}
RELATIVE_RATE = 4e-4
"""A step's share of a tensor's root mean square, at the peak of a short recovery."""
_SHORT, _LONG = 64, 4096
HIDDEN_WEIGHT = 0.5
_LEAST_AREA = 0.5
_LEAST_SIZE = 1e-3


def with_recovery_settings(job: Job, others: Mapping[str, Any]) -> Job:
    """If the job recovers, it gets recovery's values for the settings that have their default."""
    own, usual = job.finetune, FinetuneSettings()
    wanted = {**_SETTINGS, **others}
    left = {key: each for key, each in wanted.items() if getattr(own, key) == getattr(usual, key)}
    settings = {f"finetune.{key}": value for key, value in left.items()}
    return with_settings(job, settings) if number(own.recovery) else job


def with_varied_images(settings: FinetuneSettings) -> FinetuneSettings:
    """Crops and flips, for images that would be learnt by heart. The original labels them."""
    varied = AugmentSettings(flip=True, resized_crop=_LEAST_AREA)
    return settings if settings.augment.is_on else settings.model_copy(update={"augment": varied})


def boldness(steps: int) -> float:
    """The factor on the rate. A longer recovery has the time to settle after larger steps."""
    return math.sqrt(min(max(steps, _SHORT), _LONG) / _SHORT)


def can_recover(task: Task) -> bool:
    """Whether the gradient of the divergence reaches the model's weights."""
    model, example = share_model(task.model).requires_grad_(False), task.example.map(torch.clone)
    weights = [each.requires_grad_() for each in model.parameters() if each.is_floating_point()]
    device = weights[0].device if weights else torch.device("cpu")
    try:
        with seeded(0), torch.enable_grad():
            with autocast(device, half_precision(device, on_cpu=True)):
                outputs = run_model(model, example.inputs)
            taught = tree_map_only(Tensor, Tensor.detach, outputs)
            loss = task.objective.divergence(outputs, task.objective.reference(taught, example))
            torch.autograd.grad(loss, weights, allow_unused=True)
    except Exception:  # The model's own code may raise anything.
        return False
    return bool(loss.isfinite())


def last_block(model: nn.Module) -> str | None:
    """The name of the last of the repeated blocks that hold most of the parameters."""
    stacks = []
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1:
            blocks = [(n, m) for n, m in module.named_children() if next(m.children(), None)]
            size = sum(each.numel() for _, block in blocks for each in block.parameters())
            stacks += [(size, f"{name}.{blocks[-1][0]}".lstrip("."))] if len(blocks) > 1 else []
    return max(stacks, key=lambda each: each[0])[1] if stacks else None


@contextmanager
def recorded_states(model: Any, block: str | None) -> Iterator[list[Tensor]]:
    """A list that gets the block's output in each pass."""
    states = list[Tensor]()
    if block is None:
        yield states
        return

    def record(module: nn.Module, args: Any, output: Any) -> None:
        # A later operation may write in place.
        states.extend(each.clone() for each in tensors_in(output)[:1])

    with model.get_submodule(block).register_forward_hook(record):
        yield states


def may_lose_tokens(model: nn.Module) -> bool:
    """Otherwise a shorter second axis of its states is that of a convolution's cut channels."""
    return any(isinstance(each, Merge | Resize) for each in edits_of(model))


def hidden_loss(
    states: Sequence[Tensor], taught: Sequence[Tensor], batch: Batch, *, loses_tokens: bool = False
) -> Tensor | float:
    """One minus the correlation of the two models' features, over the positions that they share."""
    if not states or len(states) != len(taught) or states[-1].ndim != taught[-1].ndim:
        return 0.0
    mine, theirs = (each[-1].float() for each in (states, taught))
    if mine.ndim > 3:
        mine, theirs = (each.flatten(2).mT for each in (mine, theirs))
        if mine.shape != theirs.shape:  # Smaller maps do not match cell by cell.
            mine, theirs = mine.mean(1), theirs.mean(1)
    elif loses_tokens and mine.ndim == 3 and mine.shape[1] != theirs.shape[1]:
        mine, theirs = mine[:, 0], theirs[:, 0]  # Any class token is still first.
    if mine.shape != theirs.shape or mine.ndim < 2:  # Its channels were cut.
        return 0.0
    mine, theirs = (functional.layer_norm(each, each.shape[-1:]) for each in (mine, theirs))
    errors, real = (mine - theirs).square().mean(-1) / 2, batch.token_mask
    return errors[real].mean() if real is not None and real.shape == errors.shape else errors.mean()


def tables_of(model: nn.Module) -> set[int]:
    """The ids of embedding tables. They stay, as a few texts would move only their own rows."""
    kinds = nn.Embedding | nn.EmbeddingBag
    return {id(each.weight) for each in model.modules() if isinstance(each, kinds)}


@torch.no_grad()
def size_of(tensor: Tensor) -> float:
    """Its root mean square, to the nearest power of two, so that it holds through a training."""
    size = tensor.float().square().mean().sqrt().clamp_min(_LEAST_SIZE)
    return float(size.log2().round().exp2())
