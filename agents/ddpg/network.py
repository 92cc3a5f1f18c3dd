"""The network from which both the actor and the critic are made."""

import numpy as np
import torch
from torch import Tensor, nn

# Steps beyond this share the table's last row.
_TABLE_STEPS = 512


class StepNetwork(nn.Module):
    """A learnt value per step, plus a small perceptron on the observation. It starts at zero.

    Neighbouring layers look alike yet may want very different actions. The table tells them apart
    within a few updates, which a perceptron alone cannot; the perceptron learns what steps have in
    common, and how to react to earlier actions.
    """

    def __init__(
        self, inputs: int, hidden: int, outputs: int, gain: float, rng: np.random.Generator
    ) -> None:
        super().__init__()
        first = rng.normal(0.0, inputs**-0.5, (hidden, inputs))
        self.hidden_weight = nn.Parameter(torch.tensor(first, dtype=torch.float32))
        self.hidden_bias = nn.Parameter(
            torch.tensor(rng.normal(0, 0.5, hidden), dtype=torch.float32)
        )
        self.output_weight = nn.Parameter(torch.zeros(outputs, hidden))
        self.table = nn.Parameter(torch.zeros(_TABLE_STEPS, outputs))
        self._gain = gain

    def forward(self, observation: Tensor, step: Tensor) -> Tensor:
        hidden = nn.functional.linear(observation, self.hidden_weight, self.hidden_bias).relu()
        shared = nn.functional.linear(hidden, self.output_weight)
        own = nn.functional.embedding(step.clamp(max=_TABLE_STEPS - 1), self.table)
        return own + self._gain * shared
