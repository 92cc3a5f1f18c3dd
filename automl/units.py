"""Amounts as people read them."""

_MEASURE_NAMES = {
    "flops": "FLOPs",
    "params": "parameters",
    "nonzeros": "non-zero weights",
    "bits": "bits a weight",
    "bitops": "bit operations",
}


def measure_name(measure: str) -> str:
    return _MEASURE_NAMES.get(measure, measure)


def short(amount: float) -> str:
    """Such as 20.3M."""
    for factor, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(amount) >= factor * 0.9995:
            return f"{amount / factor:.3g}{suffix}"
    return f"{amount:.3g}"


def with_unit(measure: str, amount: float) -> str:
    if measure == "latency":
        return f"{amount:.3g} ms" if amount < 100 else f"{amount:,.0f} ms"
    return f"{short(amount)} {measure_name(measure)}"


def share_text(part: int, whole: int) -> str:
    """With enough digits to give the part back."""
    return f"{part / whole:.{max(len(str(whole)) + 1, 4)}f}".rstrip("0").rstrip(".")
