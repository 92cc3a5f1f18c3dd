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


def encode(situation: Situation) -> dict[str, NDArray[Any]]:
    """The networks' inputs. `START` is the action that the actor corrects."""
    return {
        Columns.OBS: situation.observation,
        STEP: np.array(situation.step),
        START: situation.start,
        CEILING: situation.ceiling,
    }
