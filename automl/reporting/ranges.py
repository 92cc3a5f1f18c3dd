"""Axis limits that keep the good results apart when a few bad ones lie far away."""

from collections.abc import Sequence
from statistics import quantiles

_FEWEST_TO_TRIM = 8
_USUAL_SPREADS = 3
_MOST_SPREADS = 30
_REFERENCE_SPANS = 2
_MARGIN = 0.06


def readable_range(
    values: Sequence[float], references: Sequence[float] = (), *, higher_is_better: bool = True
) -> tuple[float, float]:
    """Cuts off only the bad tail. References stay in view unless they lie far out in it too."""
    if not higher_is_better:
        low, high = readable_range([-v for v in values], [-r for r in references])
        return -high, -low
    low, high = _lowest_before_tail(values), max([*values, *references])
    reach = low - _REFERENCE_SPANS * (high - low) if high > low else float("-inf")
    low = min([low, *(reference for reference in references if reference >= reach)])
    margin = _MARGIN * ((high - low) or abs(high) or 1.0)
    return low - margin, high + margin


def _lowest_before_tail(values: Sequence[float]) -> float:
    if len(values) < _FEWEST_TO_TRIM:
        return min(values)
    lower_quartile, median, _ = quantiles(values, n=4)
    # The better half sets the scale, as the worse half may be all tail.
    spread = (max(values) - median) or (median - lower_quartile)
    if spread <= 0:
        return min(values)
    # After an agent converges that scale is tiny, so stretch it to show how it got there.
    fence = min(median - _USUAL_SPREADS * spread, lower_quartile)
    fence = max(fence, median - _MOST_SPREADS * spread)
    return min(value for value in values if value >= fence)
