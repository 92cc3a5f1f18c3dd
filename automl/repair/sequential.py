"""Refits each layer in turn, so that it makes up for the errors of all the layers before it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from automl.analysis.blocks import Activations, Block, find_blocks, one_block
from automl.analysis.layers import Layer
from automl.analysis.padding import real_tokens
from automl.data.batch import Batch
from automl.models.edits import Edit, Factorise, is_within
from automl.models.torch_state import release_freed_memory
from automl.repair.candidate import Candidate
from automl.repair.pairs import Pairs
from automl.repair.refitter import Refitter, RepairConfig
from automl.repair.targets import Targets, afford_targets, target_bytes, target_rows
from automl.repair.walk import LayerWalk

_SMALL_BYTES = 64 * 2**20
"""A model whose layers' outputs are no larger, over all the samples, is not split into blocks."""
_KEPT_BYTES = 192 * 2**20
"""Targets that are no larger are kept for the next candidate; others are computed anew."""
_USUAL_BYTES, _MOST_BYTES = 40 * 2**20, 768 * 2**20
"""For a block's largest tensor. It passes the first only to give its layers enough rows."""
_VARIED_SAMPLES = 48
"""Neighbouring positions are alike, so a few large samples are not enough however many rows."""


THOROUGH = RepairConfig(rows_per_column=48, rounds=4, joint_passes=4)


class _Step(NamedTuple):
    """One block, with the number of samples that it is fitted on and what it is fitted to."""

    block: Block
    samples: int
    pairs: Pairs
    targets: Targets


class SequentialRepair:
    """Fits each layer, from its inputs in the candidate, to its outputs in the original.

    This is asymmetric reconstruction (Zhang et al., 2016), with targets taken after the residual
    sum (He et al., 2017). The original and the candidate advance in step, block by block, so
    memory follows the largest block. A block is fitted in one pass, on the samples that it needs.
    """

    def __init__(
        self, original: nn.Module, layers: Sequence[Layer], samples: Batch, config: RepairConfig
    ) -> None:
        self._original, self._layers = original, layers
        self._samples, self._config = samples, config
        self._kept: dict[bool, list[_Step]] = {}
        """For candidates with factors or for those without, which need fewer targets."""

    @staticmethod
    def reaches(layer: Layer) -> bool:
        """Whether this repair imposes the layer's constraints itself."""
        return layer.refittable and layer.has_fixed_rows

    @torch.no_grad()
    def repair(self, candidate: Candidate) -> None:
        """Refits the candidate's layers from the first that differs, imposing its constraints."""
        blocks = _without_edited_boundaries(self._blocks, candidate.edits)
        first = _first_changed(blocks, candidate)
        factors = any(isinstance(edit, Factorise) for edit in candidate.edits)
        if self._keeps_targets and len(blocks) == len(self._blocks):
            left = blocks[first:]
            steps: Iterable[_Step] = (s for s in self._kept_steps(factors) if s.block in left)
        else:
            steps = self._steps(blocks, first, factors)
        refitter = Refitter(candidate, self._config)
        activations = self._activations(candidate.model, candidate.layers, blocks)
        edited = {edit.target for edit in candidate.edits}
        with ExitStack() as hooks:
            for name, module in candidate.model.named_modules():
                if name in edited:
                    hooks.enter_context(module.register_forward_pre_hook(refitter.disturb))
            for step in steps:
                walk = refitter.walk(step.pairs, step.targets)
                activations.run(step.block, step.samples, walk)
                refitter.forget()
                del step, walk  # Or two blocks' targets would be held at once.

    @cached_property
    def _tokens(self) -> Tensor | None:
        return real_tokens(self._original, self._layers, self._samples)

    @cached_property
    def _filled(self) -> float:
        """The share of the positions that are not padding."""
        return 1.0 if self._tokens is None else float(self._tokens.float().mean())

    @cached_property
    def _has_small_targets(self) -> bool:
        layers = list(filter(LayerWalk.sees, self._layers))
        rows = {layer.name: target_rows(layer, self._config.rows_per_column) for layer in layers}
        return target_bytes(layers, self._filled * len(self._samples), rows) <= _KEPT_BYTES

    @property
    def _keeps_targets(self) -> bool:
        return self._has_small_targets or len(self._blocks) == 1

    @cached_property
    def _blocks(self) -> list[Block]:
        widest = max(e.positions * e.weight_shape[e.output_dim] for e in self._layers)
        is_small = self._has_small_targets and 4 * widest * len(self._samples) <= _SMALL_BYTES
        return (one_block if is_small else find_blocks)(self._original, self._layers, self._samples)

    def _kept_steps(self, factors: bool) -> list[_Step]:
        if factors not in self._kept:
            self._kept.clear()
            self._kept[factors] = list(self._steps(self._blocks, 0, factors))
        return self._kept[factors]

    def _activations(
        self, model: nn.Module, layers: Sequence[Layer], blocks: Sequence[Block]
    ) -> Activations:
        sizes = [each.activation_bytes for each in blocks if any(map(LayerWalk.sees, each.layers))]
        return Activations(model, layers, self._samples, self._tokens, max(sizes, default=1))

    def _steps(self, blocks: Sequence[Block], first: int, factors: bool) -> Iterator[_Step]:
        """Runs the original through each block from the `first`, when it is asked for."""
        activations = self._activations(self._original, self._layers, blocks)
        for index, block in enumerate(blocks[first:], first):
            if any(map(LayerWalk.sees, block.layers)):
                seed = sum(len(earlier.layers) for earlier in blocks[:index])
                yield self._step(block, activations, seed, factors)

    def _step(self, block: Block, activations: Activations, seed: int, factors: bool) -> _Step:
        release_freed_memory()
        layers, config = list(filter(LayerWalk.sees, block.layers)), self._config
        count = activations.rounded(self._samples_for(block, layers))
        # Convolutions are fitted jointly on whole samples, which would bring in their padding.
        joint = [
            e
            for e in layers
            if config.joint_passes and (self._tokens is None or e.kind == "linear")
        ]
        pairs = Pairs(joint, self._filled * count, factors=factors, unchanged=config.reconstructs)
        rows, halved = afford_targets(layers, self._filled * count, config.rows_per_column)
        targets = Targets(self._original, rows, halved, pairs.shares, seed)
        activations.run(block, count, LayerWalk(self._original, self._layers, targets.record))
        return _Step(block, count, pairs, targets)

    def _samples_for(self, block: Block, layers: Sequence[Layer]) -> int:
        usual, most = (size / block.activation_bytes for size in (_USUAL_BYTES, _MOST_BYTES))
        if block.start is block.stop is None:
            return math.ceil(most)
        per_column = self._config.rows_per_column
        needed = max(target_rows(e, per_column) / max(e.positions, 1e-3) for e in layers)
        wanted = max(needed / self._filled, usual, min(_VARIED_SAMPLES, 4 * usual))
        return math.ceil(min(wanted, most))


def _without_edited_boundaries(blocks: Sequence[Block], edits: Sequence[Edit]) -> list[Block]:
    """A block that starts inside a module that was replaced is joined to the one before it."""
    insides, joined = tuple(f"{edit.target}." for edit in edits), list[Block]()
    for block in blocks:
        is_gone = block.start is not None and block.start.module.startswith(insides)
        joined.append(joined.pop().joined(block) if is_gone else block)
    return joined


def _first_changed(blocks: Sequence[Block], candidate: Candidate) -> int:
    """The first block that needs repair. An edit of a module with no layers may be in any."""
    layers = [layer for block in blocks for layer in block.layers]
    if not all(any(is_within(e.name, edit.target) for e in layers) for edit in candidate.edits):
        return 0
    cut = {tensor for tensor, _ in candidate.kept}

    def is_changed(layer: Layer) -> bool:
        is_edited = candidate.is_replaced(layer.name)
        return is_edited or layer.name in candidate.constraints or layer.weight_name in cut

    changed = (index for index, block in enumerate(blocks) if any(map(is_changed, block.layers)))
    return next(changed, len(blocks))
