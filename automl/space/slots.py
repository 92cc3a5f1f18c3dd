"""A slot is one decision of a policy."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Slot:
    method: str
    name: str
    layers: tuple[str, ...]
    """The layers whose weights the slot changes."""
    full: int
    """The value that leaves those layers as they are."""
    values: NDArray[np.int64]
    """What the search may choose, cheapest first."""
    positions: NDArray[np.float64]
    """Where each value lies on the agent's action axis, from 0 to 1."""
    frozen: str | None = None
    """Why the slot can only take its full value."""
