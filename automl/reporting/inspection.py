"""Prints what `automl inspect` and `automl evaluate` found."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from automl.reporting.formatting import count
from automl.units import measure_name, minutes_and_seconds, short, with_unit, without_numbers

_MOST_ROWS = 16
_TEXT_END = 150

_Slots = Sequence[Mapping[str, Any]]


def print_inspection(
    console: Console, facts: Mapping[str, Any], *, every_slot: bool = False
) -> None:
    """Prints the slots, costs and estimate. Many slots are grouped, unless `every_slot`."""
    measure, original = facts["measure"], facts["original"]
    is_grouped = len(facts["slots"]) > _MOST_ROWS and not every_slot
    groups = _grouped(facts["slots"]) if is_grouped else [[slot] for slot in facts["slots"]]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("slots" if is_grouped else "#", justify="right")
    table.add_column("slot", overflow="fold")
    table.add_column("method")
    for heading in ("full", "allowed", f"{measure_name(measure)} it can save"):
        table.add_column(heading, justify="right")
    frozen = defaultdict[str, list[str]](list)
    for number, slots in enumerate(groups, 1):
        first = slots[0]
        name = without_numbers(first["name"]) if len(slots) > 1 else first["name"]
        table.add_row(
            str(len(slots) if is_grouped else number),
            Text(name),
            first["method"],
            _span(slots, "full"),
            "frozen" if first["frozen"] else _span(slots, "min", "max"),
            f"{sum(slot['saves'][measure] for slot in slots) / original[measure]:.1%}",
        )
        if first["frozen"]:
            frozen[first["frozen"]].append(name)
    console.print(table)
    if is_grouped:
        console.print(
            "Repeated blocks share a row. --all lists each slot, in a ratio list's order."
        )
    for reason, names in frozen.items():
        console.print(Text(f"{', '.join(names)} {'are' if names[1:] else 'is'} frozen: {reason}."))

    for sentence in facts["auto"]:
        console.print(Text(sentence))

    costs = Table("", "original", "budget", "lowest reachable", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, whole in original.items():
        parts = (facts["budget"].get(name), facts["lowest"][name])
        cells = ["" if part is None else f"{short(part)} ({part / whole:.1%})" for part in parts]
        costs.add_row(measure_name(name), short(whole), *cells)
    console.print(costs)
    counts = ", ".join(f"{number:,} {name}" for name, number in facts["samples"].items())
    console.print(Text(f"Samples: {counts}. Score: {facts['metric']['name']}."))
    console.print(Text("\n".join(_sample_lines(facts["sample"]))))
    console.print(_estimate(facts["effort"], facts["estimate"]), highlight=False)


def _sample_lines(sample: Mapping[str, Any]) -> Iterator[str]:
    yield f"One sample: {sample['origin']}"
    yield f"  input: {'; '.join(sample['inputs'])}"
    if (text := sample["text"]) is not None:
        ends = f"{text[:_TEXT_END]} ... {text[-_TEXT_END:]}"
        yield f"  text: {min(text, ends, key=len)!r}"
    if sample["label_problem"]:
        yield f"  label: unknown. {sample['label_problem']}"
    elif sample["label"] is None:
        yield "  label: none, so the original's outputs stand in for it"
    else:
        name = f" ({sample['class']})" if sample["class"] else ""
        yield f"  label: {sample['label']}{name}, from {sample['label_origin']}"


def _grouped(slots: _Slots) -> list[_Slots]:
    alike = defaultdict[tuple[Any, ...], list[Mapping[str, Any]]](list)
    for slot in slots:
        alike[slot["method"], without_numbers(slot["name"]), bool(slot["frozen"])].append(slot)
    return list(alike.values())


def _span(slots: _Slots, *keys: str) -> str:
    values = [slot[key] for slot in slots for key in keys]
    return "-".join(map(str, sorted({min(values), max(values)})))


def _estimate(effort: Mapping[str, Any], estimate: Mapping[str, Any]) -> str:
    samples = ", ".join(f"{number:,} {use}" for use, number in effort["samples"].items())
    where = "one CPU worker, and less on this machine's GPU" if estimate["has_gpu"] else None
    return (
        f"A {effort['level']} search uses up to {effort['episodes']} episodes and these "
        f"samples: {samples}.\n"
        f"It takes about {minutes_and_seconds(estimate['seconds'])} minutes and "
        f"{estimate['bytes'] / 1e9:.1f} GB on {where or count(estimate['workers'], 'CPU worker')}."
    )


def print_evaluation(console: Console, facts: Mapping[str, Any]) -> None:
    metric, score = facts["metric"], facts["score"]
    shown = "NaN" if score is None else f"{score:.2%}" if metric["is_share"] else f"{score:.4g}"
    console.print(Text(f"{metric['name']} {shown} on {facts['samples']:,} test samples"))
    console.print(", ".join(with_unit(name, facts[name]) for name in ("flops", "params", "bytes")))
