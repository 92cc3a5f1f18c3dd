"""The layers that sum over a group's channels, and which of their inputs each unit is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from automl.analysis.layers import Layer
from automl.methods.channels.groups import Group


@dataclass(frozen=True)
class Reader:
    layer: Layer
    owners: NDArray[np.int64]
    """The unit of each of the weight's input channels, or -1 where it is another group's."""

    @property
    def column_owners(self) -> NDArray[np.int64]:
        """The same for each column of the layer's patches and moments."""
        return self.owners.repeat(self.layer.kernel)

    def kept_inputs(self, kept: Sequence[int]) -> NDArray[np.int64]:
        """The input channels that are left if this group alone is cut to these units."""
        return np.flatnonzero((self.owners < 0) | np.isin(self.owners, kept))


def readers_of(group: Group, layers: Sequence[Layer]) -> list[Reader]:
    by_weight = {layer.weight_name: layer for layer in layers}
    readers = []
    for member in group.members:
        if member.consumes:
            layer = by_weight[member.tensor]
            owners = np.full(layer.weight_shape[member.dim], -1)
            owners[member.indices] = np.arange(group.width)[:, None]
            readers.append(Reader(layer, owners))
    return readers
