"""The columns of a batch, and how a situation is written into them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray.rllib.core.columns import Columns

from ..rollout import Situation

STEP = "step"
START = "start"
CEILING = "ceiling"
NOISE = "noise"

# A little below the middle: under a budget, asking too much starves the last steps, while asking
# too little costs nothing because the rest is spent.
_COLD_START = 0.4


def encode(situation: Situation) -> dict[str, NDArray[Any]]:
    """The networks' inputs. `START` is the action that the actor corrects."""
    start = situation.suggestion
    return {
        Columns.OBS: situation.observation,
        STEP: np.array(situation.step),
        START: np.full_like(situation.ceiling, _COLD_START) if start is None else start,
        CEILING: situation.ceiling,
    }
