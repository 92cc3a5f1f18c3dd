"""Weight sparsity as a method: a slot is a layer, and its value the number of weights kept.

Where channels are cut too, the layer keeps the same share of what is left of it.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from automl.analysis.layers import Layer
from automl.analysis.statistics import Statistics
from automl.config.schema import Job
from automl.config.sparsity import WHOLE_DIMENSION
from automl.data.batch import Batch
from automl.errors import InputError
from automl.methods.cost import Amounts, Plan
from automl.methods.method import ZEROS, Method, MethodStats, Slot
from automl.methods.packing import mask_bytes
from automl.methods.sparsity.admm import Pruning
from automl.methods.sparsity.learners import MaskLearner
from automl.methods.sparsity.slots import kept_units, sparsity_slots, structures_of
from automl.methods.sparsity.weights import SparseWeights, learner_named
from automl.models.attachments import attachments_of
from automl.repair.candidate import Candidate
from automl.runs.policy import Choice
from automl.task.task import Task


class Sparsity(Method):
    """Weight pruning (Han et al., 2015) with searched densities, as in AMC (He et al., 2018).

    Repair chooses the mask in one shot, unless `sparsity.training` names a way to learn it.
    """

    name = "sparsity"
    makes = ZEROS
    lowers = ("nonzeros",)
    unit = "weights"
    measure = "nonzeros"
    attachments = (SparseWeights,)
    builds_by_importance = True
    speed_advice = "Zeros save storage, not time: ordinary runtimes multiply them like any weight."

    def __init__(self, job: Job, task: Task, layers: Sequence[Layer]) -> None:
        if job.sparsity.run:  # N:M is for the kernels that multiply, and a table is looked up.
            layers = [layer for layer in layers if layer.kind != "embedding"]
        self._settings, self._layers = job.sparsity, layers
        self._settings.require_schedule(job.delivery_steps)
        self._structures = structures_of(self._settings, layers)
        self.slots = sparsity_slots(self.name, job, task.model, layers, self._structures)
        self.has_own_start = learner_named(self._settings.training) is not None
        self._full = np.array([slot.full for slot in self.slots], dtype=float)
        self._blocks = np.array([structure.block for structure in self._structures])

    @property
    def recorded_settings(self) -> dict[str, Any]:
        return self._settings.model_dump(
            mode="json", include={"block", "blocks", "pooling", "n_of_m", "matrices"}
        )

    def write(self, values: NDArray[np.int64], plan: Plan) -> None:
        weights, shares = plan.weights, values / self._full
        shapes = np.stack([weights.columns, weights.outputs, weights.inputs], 1)
        plan.density = self._write_masks(shapes, shares, weights.rows, plan)
        kept = {
            r: each for r, each in enumerate(self._layers) if each.is_matrix and plan.keeps(each)
        }
        if kept:
            shapes = np.array(
                [(m.columns, m.weight_shape[0], m.columns) for m in kept.values()], float
            )
            densities = self._write_masks(shapes, shares, np.array(list(kept)), plan)
            plan.matrix_density = {m.name: d for m, d in zip(kept.values(), densities, strict=True)}

    def _write_masks(
        self, shapes: Amounts, shares: Amounts, rows: NDArray[np.intp], plan: Plan
    ) -> Amounts:
        """Enters the masks' bytes and returns the densities of some weights.

        Each has its columns, outputs and inputs in `shapes`, and its slot's number in `rows`.
        """
        matrices, blocks = shapes[:, :2], self._blocks[rows]
        sides = np.where(blocks == WHOLE_DIMENSION, matrices, blocks)
        tiles, run = np.ceil(matrices / sides).prod(1), self._settings.run
        units = np.full_like(tiles, run) if run else tiles
        misfits = (matrices % sides).any(1) | (shapes[:, 2] % (run or 1) > 0)
        density = np.where(misfits, 1.0, kept_units(shares[rows], units) / units)
        masks = mask_bytes(tiles, np.rint(tiles * density))
        plan.encoding_bytes += float(masks[density < 1].sum())
        return density

    def calibrate(self, model: nn.Module, statistics: Statistics, samples: Batch) -> MethodStats:
        method_stats = {}
        for layer, slot in zip(self._layers, self.slots, strict=True):
            harm = model.get_parameter(layer.weight_name).detach().flatten(1).square()
            if measured := statistics.get(layer.statistics_key if layer.is_matrix else layer.name):
                method_stats[f"{layer.name}/importance"] = measured.importance.clone()
                blocks = measured.moments.blocks(layer.has_intercept)
                variances = torch.cat([second.diagonal(dim1=1, dim2=2) for _, second in blocks], 1)
                by_row = variances.clamp_min(0).repeat_interleave(len(harm) // len(variances), 0)
                harm = harm * by_row * measured.importance.unsqueeze(1)
            removed = np.append(0, np.sort(harm.cpu().numpy().ravel()).cumsum(dtype=float))
            method_stats[f"{layer.name}/errors"] = torch.from_numpy(
                removed[slot.full - slot.values]
            )
        return method_stats

    def errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        return np.asarray(method_stats[f"{slot.name}/errors"].cpu(), dtype=float)

    def apply(
        self, choices: Sequence[Choice], candidate: Candidate, method_stats: MethodStats
    ) -> list[Choice]:
        learner = learner_named(self._settings.training) if candidate.training_hooks else None
        parts = (
            (part, structure, choice)
            for layer, structure, choice in zip(
                self._layers, self._structures, choices, strict=True
            )
            for part in candidate.parts_of(layer)
        )
        for layer, structure, choice in parts:
            shape = tuple(candidate.model.get_parameter(layer.weight_name).shape)
            if structure.misfit(shape):
                continue
            kept = int(kept_units(choice.value / choice.full, structure.units(shape)))
            if kept == structure.units(shape):
                continue
            if learner is not None:
                own = learner(self._settings, structure, kept)
                candidate.after_repair.append(partial(_attach, layer, own))
                continue
            key, outputs = f"{layer.outputs_of}/importance", candidate.kept_outputs(layer)
            importance = None if layer.outputs_of is None else method_stats.get(key)
            if importance is not None and outputs is not None:
                importance = importance[outputs]
            candidate.constrain(layer, Pruning(kept, structure, shape, importance))
        return list(choices)

    def report_notes(self, choices: Sequence[Choice]) -> Iterator[str]:
        kind = "Zeros in these patterns" if self._settings.is_structured else "Unstructured zeros"
        yield (
            f"{kind} save storage, not time, on ordinary runtimes. The safetensors file leaves "
            "them out; model.pt2 and model.onnx hold them, and shrink only when zipped."
        )

    def check(self, choice: Choice) -> None:
        slot = next(slot for slot in self.slots if slot.name == choice.slot)
        if not 1 <= choice.value <= slot.full:
            raise InputError(f"{slot.name} keeps 1 to {slot.full} weights, not {choice.value}.")
        if slot.frozen and choice.value < slot.full:
            raise InputError(f"{slot.name} cannot be sparse, as {slot.frozen}. Keep all of it (1).")

    def to_ratio(self, choice: Choice) -> str:
        return choice.share_as_text()

    def from_ratio(self, slot: Slot, ratio: float) -> int:
        if not 0 < ratio <= 1:
            raise InputError(
                f"The ratio of {slot.name} is {ratio:g}. Give the share of its weights to keep: "
                "above 0 and at most 1, or a percentage such as 20%."
            )
        index = next(index for index, each in enumerate(self.slots) if each.name == slot.name)
        shape = self._layers[index].weight_shape
        units = slot.full if slot.frozen else self._structures[index].units(shape)
        return int(kept_units(ratio, units)) * (slot.full // units)


def _attach(layer: Layer, learner: MaskLearner, model: nn.Module) -> None:
    """The layer has only the zeros that it came with: it is training that thins it out."""
    weight, allowed = model.get_parameter(layer.weight_name).detach(), None
    for given in attachments_of(model):
        if given.target == layer.name and given.weight_mask is not None:
            allowed = learner.structure.covering(given.weight_mask)
            given.uninstall(model)
    learner.prepare(weight)
    mask = torch.ones_like(weight, dtype=torch.bool) if allowed is None else allowed
    SparseWeights(layer.name, mask, learner.structure, learner, allowed=allowed).install(model)
