"""Imposes methods' constraints on layers whose best free weights are known."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from automl.analysis.layers import Layer
from automl.analysis.statistics import Moments, Statistics
from automl.memory import cache_bytes
from automl.models.attachments import mask_among
from automl.models.offloading import offloading_device
from automl.models.precision import is_large, stays_packed
from automl.models.torch_state import torch_threads
from automl.repair.candidate import Blocks, Candidate, LayerFit, Scales
from automl.repair.least_squares import damped, kept_columns, norm_scale
from automl.repair.solved import Kinds, Solved, SolvedLayers, Stored

_TIED_DAMPING = 0.3
"""A tied weight's other reader, such as an embedding, wants the weights themselves kept close."""


@torch.no_grad()
def imposed(
    candidate: Candidate,
    layer: Layer,
    blocks: Blocks,
    mean: Tensor | None,
    thorough: bool = False,
    couplings: Tensor | None = None,
) -> Solved:
    """The layer under its constraints, imposed in turn. The candidate is not changed.

    `mean` is the inputs' mean as [group, column], where it is known.
    """
    weight = candidate.model.get_parameter(layer.weight_name).detach()
    # Offloaded weights are in host memory, and their moments on the GPU.
    weight = weight.to(blocks[0][1].device) if blocks else weight
    groups = 1 if mean is None else len(mean)
    scales = candidate.scales.get(layer.name, Scales())
    free = scales.applied(weight).flatten(1).unflatten(0, (groups, -1))
    by_norm = norm_scale(candidate.model, layer)
    fit = LayerFit(layer, free, blocks, by_norm, thorough, couplings=couplings)
    attachments = []
    for constraint in candidate.constraints[layer.name]:
        bound, attachment = constraint.impose(fit)
        attachments.append(attachment)
        mask = mask_among(attachments, layer.name)
        fit = replace(fit, weight=bound, mask=None if mask is None else mask.view(bound.shape))
    offsets = None if mean is None else ((free - bound) @ mean.unsqueeze(2)).flatten()
    return Solved(bound.reshape(weight.shape), offsets, attachments)


class CachedConstraints:
    """Imposes constraints from the original's moments, so one result serves many candidates.

    A layer whose inputs no statistics describe is pruned by magnitude and rounded to nearest.
    """

    def __init__(self, statistics: Statistics, kinds: Kinds) -> None:
        self._statistics, self._cache = statistics, SolvedLayers(cache_bytes("rounded"), kinds)

    def release(self) -> None:
        self._cache.release()

    def adopt(self, layers: Iterable[bytes]) -> None:
        """Takes what `dump` gave in another worker."""
        for content in layers:
            self._cache.adopt(content)

    def dump(self, keys: Iterable[str]) -> list[bytes]:
        return [self._cache.dump(key) for key in keys]

    @torch.no_grad()
    def impose(self, candidate: Candidate, layers: Sequence[Layer]) -> list[str]:
        """Returns the keys under which the layers are kept."""
        if is_large(model := candidate.model) and layers:
            # The largest needs most memory, so it goes before the others' results have piled up.
            largest = max(layers, key=lambda each: each.size)
            layers = sorted(layers, key=lambda each: each is not largest)
        keys = [_key(candidate, layer) for layer in layers]
        new = [e for e, key in zip(layers, keys, strict=True) if not self._cache.has(key)]
        is_on_cpu = all(each.is_cpu for each in model.parameters()) and not offloading_device()
        threads = torch.get_num_threads() if is_on_cpu and is_large(model) else 1
        solve, packs, names = (
            partial(self._solve, candidate),
            stays_packed(model),
            {each.name for each in new},
        )
        with closing(_side_by_side(solve, new, threads)) as solutions:
            for layer, key in zip(layers, keys, strict=True):
                device = model.get_parameter(layer.weight_name).device
                if known := self._cache.find(key, device):
                    known.write(candidate, layer)
                else:
                    solved = next(solutions) if layer.name in names else solve(layer)
                    solved.write(candidate, layer)
                    known = solved.compact(candidate)
                    if layer.origin is None:  # A factor's weights differ in each candidate.
                        self._cache.keep(key, known)
                if packs and isinstance(known, Stored):
                    known.pack(candidate, layer)
        return keys

    def _solve(self, candidate: Candidate, layer: Layer) -> Solved:
        if (tied := self._statistics.get(f"{layer.inputs_of}:tied")) is not None:
            seconds = _remaining(tied.moments, candidate, layer).blocks(centred=False)
            blocks = [(part, damped(second, _TIED_DAMPING).float()) for part, second in seconds]
            return imposed(candidate, layer, blocks, None)
        if layer.inputs_of is None or layer.inputs_of not in self._statistics:
            return imposed(candidate, layer, (), None)
        own = self._statistics[layer.inputs_of]
        scales = candidate.scales.get(layer.name, Scales())
        moments = _divided(_remaining(own.moments, candidate, layer), scales.columns)
        is_whole = layer.origin is None and candidate.kept_outputs(layer) is None
        couplings = own.couplings.float() if is_whole and own.couplings is not None else None
        if couplings is not None and scales.rows is not None:
            rows = scales.rows.to(couplings.device).view(len(couplings), -1, 1)
            couplings = couplings * rows * rows.mT
        blocks = moments.blocks(layer.has_intercept)
        return imposed(candidate, layer, blocks, moments.mean, couplings=couplings)


def _key(candidate: Candidate, layer: Layer) -> str:
    kept = (candidate.kept_inputs(layer), candidate.kept_outputs(layer))
    shape = [None if each is None else each.tolist() for each in kept]
    rules = [(type(each).__name__, each.key) for each in candidate.constraints[layer.name]]
    return hashlib.sha256(repr((layer.name, shape, rules)).encode()).hexdigest()


def _side_by_side(
    solve: Callable[[Layer], Solved], layers: Sequence[Layer], threads: int
) -> Generator[Solved, None, None]:
    """In order. Rounding is many small steps, so a thread for each layer uses the cores best."""
    if threads == 1 or len(layers) < 2:
        yield from map(solve, layers)
        return
    running = deque[Future[Solved]]()
    with torch_threads(1), ThreadPoolExecutor(threads) as pool:
        for layer in layers:
            running.append(pool.submit(solve, layer))
            if len(running) > threads + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _divided(moments: Moments, scales: Tensor | None) -> Moments:
    """The moments of the inputs divided by these scales."""
    if scales is None:
        return moments
    scales, blocks = scales.to(moments.mean.device), moments.blocks(centred=True)
    covariances = tuple((each / scales[own]).div_(scales[own, None]) for own, each in blocks)
    return Moments(moments.mean / scales, covariances)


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
