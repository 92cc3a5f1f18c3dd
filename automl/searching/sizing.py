"""The one way in which a model's size is found: the boldest amount that passes a test."""

import math
from collections.abc import Callable

_CLOSE = 1.03
_LARGEST_STEP = 4.0


def largest_passing(
    test: Callable[[float], float | None],
    first: float,
    most: float,
    *,
    power: float,
    tries: int,
    enough: float = 0.9,
) -> float | None:
    """The largest amount, up to `most`, that was seen to pass. None if none was.

    Each test is a build, so the next amount is where the excess is expected to come between
    `enough` and one, and not halfway.

    Args:
        test: An amount's excess: what was measured over what is allowed, so up to 1 passes. It
            should rise with the amount. None ends the search.
        first: The amount to try first.
        most: The largest that can be tried.
        power: The excess is taken to rise as this power of the amount, until there is an amount
            on each side.
        tries: The most tests.
        enough: An amount that passes with this excess leaves too little to try for.
    """
    passed: tuple[float, float] | None = None
    failed: tuple[float, float] | None = None
    amount, slope, aim = min(first, most), power, (1 + enough) / 2
    for _ in range(tries):
        if (excess := test(amount)) is None:
            break
        point = amount, min(max(excess, _LARGEST_STEP**-power), _LARGEST_STEP**power)
        if failed and not passed and excess > 1:
            # Steps that keep falling short would use up the tries with nothing to deliver.
            seen = math.log(failed[1] / point[1]) / math.log(failed[0] / amount)
            slope = min(max(seen, power / _LARGEST_STEP), power)
        passed, failed = (point, failed) if excess <= 1 else (passed, point)
        if passed and (passed[1] >= enough or passed[0] >= most):
            break
        if passed and failed:
            if failed[0] <= _CLOSE * passed[0]:
                break
            share = math.log(aim / passed[1]) / math.log(failed[1] / passed[1])
            amount = passed[0] * (failed[0] / passed[0]) ** min(max(share, 0.2), 0.8)
        else:
            amount = min(amount * max((aim / point[1]) ** (1 / slope), aim / _LARGEST_STEP), most)
    return passed[0] if passed else None
