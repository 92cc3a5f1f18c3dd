"""A slot is one decision; a policy is a value for every slot."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict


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


class Choice(BaseModel):
    """One slot's part of a policy."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    method: str
    slot: str
    value: int
    full: int
    layers: tuple[str, ...] = ()
    kept: tuple[int, ...] | None = None
    """The indices that stay, once a method has picked them."""


Policy = tuple[Choice, ...]


def values_of(policy: Policy) -> tuple[int, ...]:
    return tuple(choice.value for choice in policy)
