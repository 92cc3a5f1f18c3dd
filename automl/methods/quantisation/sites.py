"""Where activations are quantised.

That is each layer's input, each convolution's output, and each residual sum with its shortcut.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from automl.analysis.dataflow import Dataflow, Step
from automl.analysis.layers import ADDITIONS, LAYER_OPERATIONS, Layer
from automl.methods.quantisation.activations import Side

_FUSED_ACTIVATIONS = frozenset({"relu", "relu_", "relu6", "hardtanh", "hardtanh_"})
_FLOORS = {"relu": 0.0, "relu6": 0.0, "hardswish": -3.0, "hardsigmoid": -3.0}
"""Up to these, an activation gives one and the same value."""


@dataclass(frozen=True)
class Site:
    """A place where activations can be quantised: a module's input or its output."""

    module: str
    side: Side
    floor: float = -math.inf
    """What follows, such as a ReLU, tells no values up to this apart, so they need no levels."""

    @property
    def name(self) -> str:
        return f"{self.module}:{self.side}"


@dataclass(frozen=True)
class Outlet:
    """A result that is held in 8 bits whenever its layer's input is quantised. Two may share it."""

    site: Site
    layer: str
    feeds: tuple[str, ...]
    """The convolutions that read it directly."""
    feeds_only: str | None
    """Its one reader, if that is a layer, whose own input range then serves."""
    pooled: Site | None = None
    """The result of a max pool that alone reads it. One range for both keeps that on integers."""
    is_shortcut: bool = False
    """Whether it is what the layer's result is added to, and so reaches its readers besides."""


def find_sites(flow: Dataflow, layers: Sequence[Layer]) -> tuple[dict[str, Site], list[Outlet]]:
    """The input of each layer that is called as a module, and the outlets."""
    inputs = {
        layer.name: Site(layer.name, "input")
        for layer in layers
        if len(flow.module_calls.get(layer.name, ())) == layer.calls
    }
    calls = {
        step: layer
        for layer in layers
        if layer.name in inputs and layer.calls == 1
        for step in flow.uses(flow.stored[layer.weight_name])
        if step.operation in LAYER_OPERATIONS
    }
    outlets: list[Outlet] = []
    for step, layer in calls.items():
        for before, result, is_shortcut in _results(step, layer):
            readers = [calls[reader] for reader in result.readers if reader in calls]
            only = readers[0].name if readers and len(result.readers) == 1 else None
            site = _site_of(flow, result, set(inputs))
            feeds = tuple(r.name for r in readers if r.kind != "linear" and site is not None)
            if site is None and before is not result:
                site = _site_of(flow, before, set(inputs))
            # A projection needs its own result on integers, also where the sum stays in float.
            if site is not None and not (
                is_shortcut and any(e.site.name == site.name for e in outlets)
            ):
                pool = result.only_reader
                is_pooled = (
                    pool and "max_pool" in pool.operation and "indices" not in pool.operation
                )
                pooled = _site_of(flow, pool, set(inputs)) if pool and is_pooled else None
                outlets.append(Outlet(site, layer.name, feeds, only, pooled, is_shortcut))
    return inputs, outlets


def _results(call: Step, layer: Layer) -> Iterator[tuple[Step, Step, bool]]:
    """What integer kernels give or take, before and after the activation fused into them."""
    if layer.kind == "linear":  # Its integer kernels can give floats.
        return
    step = call.readers[0] if layer.norm else call
    yield step, _activated(step), False
    if layer.residual:
        total = next(reader for reader in step.readers if reader.operation in ADDITIONS)
        yield total, _activated(total), False
        yield from ((each, each, True) for each in total.sources if each is not step)


def _activated(step: Step) -> Step:
    reader = step.only_reader
    return reader if reader and reader.operation in _FUSED_ACTIVATIONS else step


def _site_of(flow: Dataflow, step: Step, layers: set[str]) -> Site | None:
    """A module that gives this result, or else the outermost one that takes it."""
    once = {name: calls[0] for name, calls in flow.module_calls.items() if len(calls) == 1}
    reader = step.only_reader
    floor = _FLOORS.get(reader.operation.rstrip("_") if reader else "", -math.inf)
    for name, call in reversed(once.items()):
        if call.result is step:
            return Site(name, "output", floor)
    takers = (name for name, call in once.items() if call.source is step and name not in layers)
    return next((Site(name, "input", floor) for name in takers), None)
