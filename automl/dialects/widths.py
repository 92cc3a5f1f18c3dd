"""Between the input channels of layers and the widths of groups."""

from collections.abc import Mapping, Sequence

from automl.dialects.dialect import Conversion, note
from automl.dialects.outline import ListedLayer, Outline


def inputs_left(outline: Outline, layer: ListedLayer, widths: Mapping[str, int]) -> int:
    lost = (size * (outline.slots[s].full - widths[s]) for s, size in layer.reads.items())
    return layer.inputs - sum(lost)


def _exact_widths(
    outline: Outline, layers: Sequence[ListedLayer], counts: Sequence[int]
) -> dict[str, int] | None:
    """Widths that give every layer just its count, as a list made from a real model has.

    Layers that read fewer groups settle theirs first; what a later one still has to lose
    comes evenly from the groups that it is the first to read.
    """
    widths = {name: slot.full for name, slot in outline.slots.items()}
    settled = {name for name, slot in outline.slots.items() if slot.frozen}
    readers = [(layer, count) for layer, count in zip(layers, counts, strict=True) if layer.reads]
    for layer, count in sorted(readers, key=lambda each: len(each[0].reads)):
        free = layer.reads.keys() - settled
        available = sum(layer.reads[name] * widths[name] for name in free)
        excess = inputs_left(outline, layer, widths) - count
        if free and not 0 <= excess < available:
            return None
        widths |= {name: max(round(widths[name] * (1 - excess / available)), 1) for name in free}
        settled |= free
        if inputs_left(outline, layer, widths) != count:
            return None
    return widths


def widths_for(
    outline: Outline, layers: Sequence[ListedLayer], counts: Sequence[int], notes: Sequence[str]
) -> Conversion:
    """Where no widths meet every count, each group is as wide as the layer that wants most of it.

    A layer that reads several groups then wants the same share of each.
    """
    exact = _exact_widths(outline, layers, counts)
    wishes: dict[str, dict[str, int]] = {name: {} for name in outline.slots}
    for layer, count in zip(layers, counts, strict=True):
        for name in layer.reads:
            even = max(round(outline.slots[name].full * count / layer.inputs), 1)
            wishes[name][layer.name] = exact[name] if exact else even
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
