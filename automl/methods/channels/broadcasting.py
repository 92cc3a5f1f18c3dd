"""The labels of a result whose elements each come from the same place in every operand."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from automl.methods.channels.flow import Flow, describe, fixed_by, shape_of
from automl.methods.channels.units import varying_dims


class Operand(NamedTuple):
    labels: Tensor | None
    shape: tuple[int, ...]


def broadcast(flow: Flow, node: Node, operands: Sequence[Operand]) -> Tensor | None:
    mixed = f"{describe(node)} mixes channels of different axes"
    operands = _without_hindrances(flow, operands, mixed)
    maps = _present(labels for labels, _ in operands)
    rigid = {
        dim
        for labels, shape in operands
        for dim in range(-len(shape), 0)
        if shape[dim] > 1 and (labels is None or labels.shape[dim] == 1)
    }
    if len(_layouts(maps)) == 1 and varying_dims(maps[0]) <= rigid:
        # The frozen labels travel on, so that a stream stays one group.
        flow.units.freeze(maps[0], fixed_by(node))
    else:
        maps = _present(flow.coarsened(labels, rigid, fixed_by(node)) for labels in maps)
    layouts = _layouts(maps)
    unshared = {dim for dims in layouts for dim in dims if not all(dim in e for e in layouts)}
    maps = _present(flow.coarsened(labels, unshared, mixed) for labels in maps)
    for labels in maps[1:]:
        flow.units.join(maps[0], labels, fixed_by(node))
    return maps[0][(None,) * (len(shape_of(node)) - maps[0].ndim)] if maps else None


def _without_hindrances(flow: Flow, operands: Sequence[Operand], reason: str) -> list[Operand]:
    """Where layouts differ, gives up the labels that would only tie the others' heads together.

    Those are frozen already, or lie within a head, as rotary angles do.
    """
    layouts = _layouts(_present(labels for labels, _ in operands))
    has_heads = any(dims > {-1} for dims in layouts)
    kept = []
    for labels, shape in operands:
        if labels is not None and len(layouts) > 1:
            is_frozen = all(map(flow.units.reason, labels.unique().tolist()))
            if is_frozen or (has_heads and varying_dims(labels) == {-1}):
                flow.units.freeze(labels, reason)
                labels = None
        kept.append(Operand(labels, shape))
    return kept


def _layouts(maps: Iterable[Tensor]) -> set[frozenset[int]]:
    return {frozenset(varying_dims(labels)) for labels in maps}


def _present(maps: Iterable[Tensor | None]) -> list[Tensor]:
    return [labels for labels in maps if labels is not None]
