"""What a policy does to each layer, and the one function that costs it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import nn

from automl.analysis.counting import count_flops, count_params
from automl.analysis.layers import Layer
from automl.task.batch import Batch

Cost = dict[str, float]
"""The amount of each measure that a budget can limit."""


@dataclass
class Plan:
    """Methods write their choices into it. Arrays have a row for each layer."""

    sizes: NDArray[np.float64]
    """The first two dimensions of the weight: outputs and inputs."""
    other_params: float
    """Biases, norms and everything else that is not a layer's weight."""


class CostModel:
    def __init__(self, model: nn.Module, layers: Sequence[Layer], example: Batch) -> None:
        shapes = [layer.weight_shape[:2] for layer in layers]
        self._sizes = np.array(shapes, dtype=float).reshape(-1, 2)
        self._kernels = np.array([layer.kernel for layer in layers], dtype=float)
        self._positions = np.array([layer.positions for layer in layers], dtype=float)
        weights = self._sizes.prod(1) * self._kernels
        self._other_params = count_params(model) - weights.sum()
        self._other_flops = max(count_flops(model, example) - weights @ self._positions, 0)

    def untouched(self) -> Plan:
        return Plan(self._sizes.copy(), self._other_params)

    def cost(self, plan: Plan) -> Cost:
        weights = plan.sizes[:, 0] * plan.sizes[:, 1] * self._kernels
        return {
            "flops": float(weights @ self._positions + self._other_flops),
            "params": float(weights.sum() + plan.other_params),
        }
