"""Amounts as people read them."""

_MEASURE_NAMES = {
    "flops": "FLOPs",
    "params": "parameters",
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
    return f"{short(amount)} {measure_name(measure)}"
