"""Imposes methods' constraints on layers whose best free weights are known."""

import copy
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor

from automl.analysis.layers import Layer
from automl.analysis.statistics import Moments, Statistics
from automl.memory import cache_bytes
from automl.models.attachments import Attachment, attachments_of, mask_among
from automl.models.torch_state import release_memory_after
from automl.repair.candidate import Blocks, Candidate, LayerFit
from automl.repair.least_squares import damped, kept_columns, norm_scale, shift_outputs

_TIED_DAMPING = 0.3
"""A tied weight's other reader, such as an embedding, wants the weights themselves kept close."""


class Imposed(NamedTuple):
    """One layer's weights under all its constraints, ready to be written into a candidate."""

    weight: Tensor
    offsets: Tensor | None
    """What brings the outputs' means back to where they were."""
    attachments: list[Attachment]

    @classmethod
    def on(
        cls,
        candidate: Candidate,
        layer: Layer,
        blocks: Blocks,
        mean: Tensor | None,
        thorough: bool = False,
    ) -> "Imposed":
        """Imposes the layer's constraints in turn, without changing the candidate.

        `mean` is the inputs' mean as [group, column], where it is known.
        """
        weight = candidate.model.get_parameter(layer.weight_name).detach()
        # Offloaded weights are in host memory, and their moments on the GPU.
        weight = weight.to(blocks[0][1].device) if blocks else weight
        groups = 1 if mean is None else len(mean)
        free = weight.flatten(1).unflatten(0, (groups, -1))
        fit = LayerFit(layer, free, blocks, norm_scale(candidate.model, layer), thorough)
        attachments = []
        for constraint in candidate.constraints[layer.name]:
            bound, attachment = constraint.impose(fit)
            attachments.append(attachment)
            mask = mask_among(attachments, layer.name)
            fit = replace(fit, weight=bound, mask=None if mask is None else mask.view(bound.shape))
        offsets = None if mean is None else ((free - bound) @ mean.unsqueeze(2)).flatten()
        return cls(bound.reshape(weight.shape), offsets, attachments)

    def write(self, candidate: Candidate, layer: Layer) -> None:
        candidate.model.get_parameter(layer.weight_name).copy_(self.weight)
        if self.offsets is not None:
            shift_outputs(candidate.model, layer, self.offsets)
        for attachment in copy.deepcopy(self.attachments):
            attachment.install(candidate.model)
        release_memory_after(self.weight)


class _Packed(NamedTuple):
    """An `Imposed` whose last constraint set the weights' bits, as a weights file would hold it."""

    kind: type[Attachment]
    facts: dict[str, Any]
    tensors: dict[str, Tensor]
    offsets: Tensor | None
    earlier: list[Attachment]

    def write(self, candidate: Candidate, layer: Layer) -> None:
        tensors = {
            name: each.clone() for name, each in self.tensors.items()
        }  # Training moves some.
        last, own = self.kind.restore(layer.name, self.facts, tensors, self.earlier)
        Imposed(own["weight"], self.offsets, self.earlier).write(candidate, layer)
        last.install(candidate.model)


class CachedConstraints:
    """Imposes constraints from the original's moments, so one result serves many candidates.

    Quantised layers are kept bit-packed. A layer whose inputs no statistics describe is pruned by
    magnitude and rounded to nearest.
    """

    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._cache = LRUCache[Hashable, Imposed | _Packed](cache_bytes("rounded"), _size_of)

    def release(self) -> None:
        """Forgets the solved layers."""
        self._cache.clear()

    @torch.no_grad()
    def impose(self, candidate: Candidate, layers: Iterable[Layer]) -> None:
        for layer in layers:
            if layer.origin is not None:  # Its weights are not the original's, so none are cached.
                self._solve(candidate, layer).write(candidate, layer)
                continue
            kept = (candidate.kept_inputs(layer), candidate.kept_outputs(layer))
            shape = (None if each is None else each.cpu().numpy().tobytes() for each in kept)
            rules = ((type(each), each.key) for each in candidate.constraints[layer.name])
            key = (layer.name, *shape, *rules)
            if known := self._cache.get(key):
                known.write(candidate, layer)
                continue
            imposed = self._solve(candidate, layer)
            imposed.write(candidate, layer)
            compact = _compact(imposed, candidate)
            if _size_of(compact) <= self._cache.maxsize:
                self._cache[key] = compact

    def _solve(self, candidate: Candidate, layer: Layer) -> Imposed:
        if (tied := self._statistics.get(f"{layer.inputs_of}:tied")) is not None:
            seconds = _remaining(tied.moments, candidate, layer).blocks(centred=False)
            blocks = [(part, damped(second, _TIED_DAMPING).float()) for part, second in seconds]
            return Imposed.on(candidate, layer, blocks, None)
        if layer.inputs_of is None or layer.inputs_of not in self._statistics:
            return Imposed.on(candidate, layer, (), None)
        moments = _remaining(self._statistics[layer.inputs_of].moments, candidate, layer)
        blocks = moments.blocks(layer.has_intercept)
        return Imposed.on(candidate, layer, blocks, moments.mean)


def _compact(imposed: Imposed, candidate: Candidate) -> Imposed | _Packed:
    """The smallest form of what was just written into the candidate."""
    last = attachments_of(candidate.model)[-1]
    if last.weight_bits is None:
        return imposed
    facts, tensors = last.store(candidate.model, resumable=True)
    tensors = {name: each.clone() for name, each in tensors.items()}
    return _Packed(type(last), facts, tensors, imposed.offsets, imposed.attachments[:-1])


def _size_of(kept: Imposed | _Packed) -> int:
    if isinstance(kept, _Packed):
        tensors, attachments = list(kept.tensors.values()), kept.earlier
    else:
        tensors, attachments = [kept.weight], kept.attachments
    masks = (each.weight_mask for each in attachments)
    return sum(each.nbytes for each in (*tensors, *masks, kept.offsets) if each is not None)


def _remaining(moments: Moments, candidate: Candidate, layer: Layer) -> Moments:
    """The moments of the inputs that the layer still has."""
    inputs, outputs = candidate.kept_inputs(layer), candidate.kept_outputs(layer)
    if layer.kind == "depthwise" and outputs is not None:
        groups = (outputs // (layer.weight_shape[0] // layer.groups)).unique()
        return Moments(moments.mean[groups], tuple(each[groups] for each in moments.covariances))
    if inputs is None:
        return moments
    stays = kept_columns(layer, inputs)
    blocks = [(stays[columns], second) for columns, second in moments.blocks(centred=True)]
    covariances = tuple(second[:, own][:, :, own] for own, second in blocks if own.any())
    return Moments(moments.mean[:, stays], covariances)
