"""Axis limits that keep the good results apart when a few bad ones lie far away."""

from collections.abc import Sequence
from statistics import median

_TAIL_SPREADS = 3.0
_REFERENCE_SPANS = 2.0
_MARGIN = 0.06


def readable_range(
    values: Sequence[float], references: Sequence[float] = (), *, higher_is_better: bool = True
) -> tuple[float, float]:
    """Cuts off only the bad tail. References stay in view unless they lie far out in it too."""
    if not higher_is_better:
        low, high = readable_range([-v for v in values], [-r for r in references])
        return -high, -low
    low, high = min(values), max([*values, *references])
    if len(values) >= 8:
        middle = median(values)
        # The better half sets the scale, as the worse half may be all tail.
        fence = middle - _TAIL_SPREADS * (max(values) - middle)
        if fence < middle:
            low = min(value for value in values if value >= fence)
    reach = low - _REFERENCE_SPANS * (high - low) if high > low else float("-inf")
    low = min([low, *(reference for reference in references if reference >= reach)])
    margin = _MARGIN * ((high - low) or abs(high) or 1.0)
    return low - margin, high + margin
