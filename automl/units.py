"""Formatting counts, times and shares for messages and reports."""

import re
from collections.abc import Sequence

_MEASURE_NAMES = {
    "flops": "FLOPs",
    "params": "parameters",
    "nonzeros": "non-zero weights",
    "bits": "bits a weight",
    "bitops": "bit operations",
}


def measure_name(measure: str) -> str:
    """A cost's name in prose, such as FLOPs for `flops`."""
    return _MEASURE_NAMES.get(measure, measure)


def short(amount: float) -> str:
    """Three digits and a suffix, such as 20.3M."""
    for factor, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(amount) >= factor * 0.9995:
            return f"{amount / factor:.3g}{suffix}"
    return f"{amount:.3g}"


def with_unit(measure: str, amount: float) -> str:
    """An amount of a cost, such as 20.3M FLOPs or 4.5 ms."""
    if measure == "latency":
        return f"{amount:.3g} ms" if amount < 100 else f"{amount:,.0f} ms"
    return f"{short(amount)} {measure_name(measure)}"


def share_text(part: int, whole: int) -> str:
    """`part / whole` as a decimal, with enough digits to recover `part` by rounding."""
    return f"{part / whole:.{max(len(str(whole)) + 1, 4)}f}".rstrip("0").rstrip(".")


def minutes_and_seconds(seconds: float) -> str:
    """A duration, such as 3:05."""
    return "{}:{:02d}".format(*divmod(round(seconds), 60))


def listed(names: Sequence[str], shown: int = 6) -> str:
    """The names for a sentence, with a long list cut short."""
    if len(names) <= shown + 1:
        return ", ".join(names)
    return f"{', '.join(names[:shown])} and {len(names) - shown} more"


def without_numbers(name: str) -> str:
    """What the same layer of repeated blocks shares: `layers.*.mlp.fc1` for `layers.3.mlp.fc1`."""
    return re.sub(r"\d+(?=\.)", "*", name)
