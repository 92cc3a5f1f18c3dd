"""Samples that run apart and are scored together, as a query's passages are."""

from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from automl.data.batch import Batch
from automl.task.outputs import plain_outputs


class Ran(NamedTuple):
    """A batch with a model's outputs on it, and the original's."""

    batch: Batch
    outputs: Any
    reference: Any


def by_group(batches: Iterable[Ran]) -> Iterator[Ran]:
    """The batches as they are or, if they have groups, each group as a batch of one sample.

    So groups count alike in every mean, and sampling errors are those between groups.
    """
    held = []
    for each in batches:
        if each.batch.groups is None:
            yield each
        else:
            fields = (each.batch.groups, each.batch.target, each.outputs, each.reference)
            held.append(plain_outputs(fields))
        del each  # Outputs may be large, and the next are about to be made.
    if not held:
        return
    groups, *rest = tree_map(_joined, *held)
    for group in groups.unique():
        target, outputs, reference = tree_map_only(
            Tensor, itemgetter((groups == group).cpu()), rest
        )
        yield Ran(Batch(group[None], target), outputs, reference)


def _joined(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0]
