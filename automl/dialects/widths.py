"""Between the input channels of layers and the widths of groups."""

from collections.abc import Mapping, Sequence

from automl.dialects.dialect import Conversion, note
from automl.dialects.outline import ListedLayer, Outline


def inputs_left(outline: Outline, layer: ListedLayer, widths: Mapping[str, int]) -> int:
    lost = (size * (outline.slots[s].full - widths[s]) for s, size in layer.reads.items())
    return layer.inputs - sum(lost)


def widths_for(
    outline: Outline, layers: Sequence[ListedLayer], counts: Sequence[int], notes: Sequence[str]
) -> Conversion:
    """Each group is as wide as the layer that wants most of it.

    A layer that reads several groups wants the same share of each.
    """
    wishes: dict[str, dict[str, int]] = {name: {} for name in outline.slots}
    for layer, count in zip(layers, counts, strict=True):
        for name in layer.reads:
            wishes[name][layer.name] = max(
                round(outline.slots[name].full * count / layer.inputs), 1
            )
    widths, frozen, disputed, explained = {}, [], [], set[str]()
    for name, slot in outline.slots.items():
        wished = wishes[name]
        widths[name] = slot.full if slot.frozen else max(wished.values(), default=slot.full)
        if denied := [layer for layer, width in wished.items() if width < widths[name]]:
            explained.update(denied)
            if slot.frozen:
                frozen.append(f"{name}, as {slot.frozen}")
            else:
                asked = f"{denied[0]} asks for {wished[denied[0]]}"
                disputed.append(f"{name} keeps {widths[name]} of {slot.full}, though {asked}")
    inexact = [
        f"{layer.name} has {left}, not {count}"
        for layer, count in zip(layers, counts, strict=True)
        if layer.name not in explained and (left := inputs_left(outline, layer, widths)) != count
    ]
    return Conversion(
        widths,
        [
            *notes,
            *note("Entries of one coupled group disagree, so the widest was kept", disputed),
            *note("The list cuts groups that are frozen, which stay whole", frozen),
            *note("Some layers cannot have the number of inputs that the list gives", inexact),
        ],
    )
