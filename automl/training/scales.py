"""Recovery of a quantised language model by its scales and offsets alone (as in mlx-lm's DWQ).

The integers stay as they were rounded, so the file keeps its size. There are few scales, so a
little text trains them without being learnt by heart. Norms stay too: most of their small changes
would be lost when they are stored in half precision.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from automl.models.attachments import Attachment, TrainingStep, weight_name, weight_of

RATE, _RATE_BITS = 6e-4, 4
"""A step's share of a scale at the peak, for so many bits. It follows the rounding error."""
TOKENS_PER_STEP = 512


class TunedScales(Attachment):
    """Stands in, during one training, for an attachment whose scales are trained."""

    def __init__(self, quantised: Attachment, model: nn.Module, dtype: torch.dtype | None) -> None:
        """`dtype` is that of the forward passes, if it is not float32."""
        self._quantised, self.target = quantised, quantised.target
        self._parts, self._dtype = quantised.scaled_parts(model), dtype or torch.float32
        self._trained = [each.new_ones(len(each), 1).requires_grad_() for each in self._parts]
        self._reach = 2.0 ** (_RATE_BITS - (quantised.weight_bits or _RATE_BITS))

    @property
    def _factors(self) -> list[Tensor]:
        return [1 + (each - 1) * self._reach for each in self._trained]

    def trained_tensors(self, model: nn.Module) -> Sequence[Tensor]:
        return self._trained

    def at_step(
        self, model: nn.Module, now: TrainingStep, earlier: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        # Half precision comes last, or it would hide every change of under 0.2%.
        weight = reduce(torch.add, map(torch.mul, self._parts, self._factors)).to(self._dtype)
        shape = weight_of(model, self.target).shape  # Zeros may fill the last run.
        weight = weight if weight.numel() == shape.numel() else weight.flatten()[: shape.numel()]
        return {weight_name(model, self.target): weight.view(shape)}

    @torch.no_grad()
    def end_training(self, model: nn.Module) -> None:
        self._quantised.rescale(model, [each.flatten() for each in self._factors])
