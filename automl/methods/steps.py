"""The error of reaching a slot's value in several steps, as a chain of slots does."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def added_error(before: ArrayLike, after: ArrayLike) -> Any:
    """What one step adds, given the errors of going to each of its ends at once.

    If the steps' errors all pointed one way, it would add the difference of the two. If they were
    independent, it would add the square of their roots' difference. This is the geometric mean.
    """
    rise = np.maximum(np.subtract(after, before), 0)
    return np.sqrt(rise) * np.abs(np.sqrt(after) - np.sqrt(before))
