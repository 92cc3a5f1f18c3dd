"""Finds a vision transformer's patches and its table of positions, in one forward pass."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from automl.analysis.dataflow import Dataflow, Step
from automl.analysis.layers import ADDITIONS, Layer
from automl.models.patches import Patches, rows_of


def find_patches(flow: Dataflow, layers: Sequence[Layer]) -> Patches | None:
    """None unless the first layer cuts patches, and a stored row is then added to each."""
    first = layers[0]
    if first.kind != "conv" or first.weight_shape[2:] != (first.stride,) * 2:
        return None
    [cutting, *_] = flow.uses(flow.stored[first.weight_name])
    count, later = math.prod(cutting.output.shape[2:]), {cutting}
    names = {id(tensor): name for name, tensor in flow.stored.items()}
    for step in flow.steps[flow.steps.index(cutting) :]:
        if later.isdisjoint(step.sources):
            continue
        if step.operation in ADDITIONS:
            read = (each for each in _stored_inputs(step, later) if id(each) in names)
            tables = [names[id(t)] for t in read if count <= rows_of(t) == rows_of(step.output)]
            size = [first.stride] * 2
            return Patches(layer=first.name, size=size, tables=tables) if tables else None
        later.add(step)
    return None


def _stored_inputs(step: Step, others: set[Step]) -> Iterator[Tensor]:
    """All that a step's operands are made of, but for what comes through the other steps."""
    yield from step.arguments
    for source in (each for each in step.sources if each not in others):
        yield from _stored_inputs(source, others)
