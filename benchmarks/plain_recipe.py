"""The baseline for speed: AMC's procedure at half the FLOPs, timed for a few episodes."""

import copy
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from automl.api.arguments import gather_inputs

EPISODES = 400
TIMED_EPISODES = 5
STORED_SAMPLES = 30_000
SCORED_IMAGES = 5_000
IMAGES_A_BATCH = 100
POSITIONS_AN_IMAGE = 10
KEPT = 0.5**0.5


def stored_samples(model: nn.Module, images: Tensor) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Input patches and outputs of each convolution but the first."""
    names = {
        module: name for name, module in model.named_modules() if isinstance(module, nn.Conv2d)
    }
    found: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in list(names.values())[1:]}

    def store(layer: nn.Conv2d, inputs: tuple[Tensor], outputs: Tensor) -> None:
        patches = nn.functional.unfold(inputs[0], layer.kernel_size, 1, layer.padding, layer.stride)
        places = torch.randperm(patches.shape[2])[:POSITIONS_AN_IMAGE]
        rows = (each[:, :, places].mT.flatten(0, 1) for each in (patches, outputs.flatten(2)))
        found[names[layer]].append(tuple(rows))

    hooks = [model.get_submodule(name).register_forward_hook(store) for name in found]
    for batch in images[: STORED_SAMPLES // POSITIONS_AN_IMAGE].split(IMAGES_A_BATCH):
        model(batch)
    for hook in hooks:
        hook.remove()
    return {
        name: tuple(torch.cat(each).numpy() for each in zip(*rows, strict=True))
        for name, rows in found.items()
    }


def mask_and_refit(layer: nn.Conv2d, patches: np.ndarray, outputs: np.ndarray) -> None:
    weight = layer.weight
    kept = weight.abs().sum((0, 2, 3)).topk(round(KEPT * layer.in_channels)).indices
    columns = patches.reshape(len(patches), layer.in_channels, -1)[:, kept.numpy()]
    solved = np.linalg.lstsq(columns.reshape(len(patches), -1), outputs)[0]
    weight.zero_()[:, kept] = torch.from_numpy(solved.T).reshape(weight[:, kept].shape)


@torch.no_grad()
def plain_recipe_seconds(job: Path) -> float:
    """For all the episodes, on two threads. Storing the samples is not counted."""
    torch.set_num_threads(2)
    task = gather_inputs(job, None, {}, ()).load()
    model, scored = task.model, task.data.train.batch(range(SCORED_IMAGES))
    weights, samples = copy.deepcopy(model.state_dict()), stored_samples(model, scored.inputs)
    started = time.monotonic()
    for _ in range(TIMED_EPISODES):
        model.load_state_dict(weights)
        for name, stored in samples.items():
            mask_and_refit(model.get_submodule(name), *stored)
        for batch in scored.chunks(IMAGES_A_BATCH):
            model(batch.inputs).argmax(1).eq(batch.target).sum()
    return (time.monotonic() - started) * EPISODES / TIMED_EPISODES
