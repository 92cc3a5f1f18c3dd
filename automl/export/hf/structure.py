"""Which of a search's cuts and removals a transformers config can describe."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from automl.methods.method import Slot
from automl.methods.space import Space
from automl.models.edits import is_within
from automl.models.hf_config import (
    Width,
    block_traits,
    depth_keys,
    is_valid,
    skeleton,
    widths_of,
    with_blocks,
)

_MOST_SPECIAL_BLOCKS = 2
"""The first blocks of a list may be built in their own way. Later ones that are hold it whole."""


class Structure:
    """The slots of channels and depth that the model's config has a key for."""

    def __init__(self, model: Any, space: Space) -> None:
        self.alike: list[list[str]] = []
        """Channel slots that one key of the config sizes."""
        self._refused_widths: dict[str, list[int]] = {}
        for width in widths_of(model) if any(slot.narrows for slot in space.slots) else ():
            if slots := _slots_sized_by(width, space):
                self.alike.append([slot.name for slot in slots])
                counts = range(1, slots[0].full) if width.fixed else ()
                refused = [n for n in counts if not is_valid(model, width.changes(n))]
                self._refused_widths |= dict.fromkeys(self.alike[-1], refused)
        removes = any(slot.removes for slot in space.slots)
        self._removable = set(_removable_blocks(model)) if removes else set()

    def why_whole(self, slot: Slot) -> str | None:
        if slot.narrows and slot.name not in self._refused_widths:
            return "the config of an hf folder has no key for this width alone"
        if slot.removes and slot.name not in self._removable:
            return "an hf folder can leave out only whole blocks that are built as the next one is"
        return None

    def holds(self, slot: Slot) -> NDArray[np.bool_]:
        refused = self._refused_widths.get(slot.name, []) if slot.narrows else []
        return ~np.isin(slot.values, refused)


def _slots_sized_by(width: Width, space: Space) -> list[Slot]:
    """The channel slots that together cut just the layers that the width sizes, in its units."""
    weights = {layer.name: layer.weight_name for layer in space.layers}
    sized = {
        index: slot
        for index, slot in enumerate(space.slots)
        if slot.narrows and any((weights[n], 0) in width.axes for n in slot.layers)
    }
    narrowest = space.plan([1 if i in sized else full for i, full in enumerate(space.full_values)])
    expected = [
        [width.axes.get((layer.weight_name, dim), layer.weight_shape[dim]) for dim in (0, 1)]
        for layer in space.layers
    ]
    return list(sized.values()) if (narrowest.sizes == expected).all() else []


def _removable_blocks(model: Any) -> Iterator[str]:
    """Those whose removal leaves all else built as it was, with each later block a place up."""
    whole = skeleton(model, {})
    for name, key in depth_keys(model).items():
        traits = [block_traits(block) for block in whole.get_submodule(name)]
        for first in range(min(_MOST_SPECIAL_BLOCKS + 1, len(traits))):
            kept = [index for index in range(len(traits)) if index != first]
            shorter = skeleton(model, with_blocks(model, key, kept))
            if _beside(shorter, name) != _beside(whole, name):  # As a table with a slice for each.
                break
            if list(map(block_traits, shorter.get_submodule(name))) == [traits[n] for n in kept]:
                yield from (f"{name}.{index}" for index in range(first, len(traits)))
                break


def _beside(model: Any, blocks: str) -> dict[str, Any]:
    """The shapes of the tensors outside a list of blocks."""
    return {n: each.shape for n, each in model.state_dict().items() if not is_within(n, blocks)}
