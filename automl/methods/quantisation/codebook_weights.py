"""Weights that take their values from a codebook, which fine-tuning may move too."""

from collections.abc import Sequence

from torch import Tensor, nn

from automl.methods.quantisation.levels import Codebook
from automl.methods.quantisation.onnx_weights import GatheredWeight
from automl.methods.quantisation.weights import QuantisedWeights


class CodebookWeights(QuantisedWeights):
    kind = "codebook"
    levels_type = Codebook
    _assigned: Tensor | None = None

    def trained_tensors(self, model: nn.Module) -> Sequence[Tensor]:
        self._follow(model)
        return () if self.trains == "weights" else [self.levels.table]

    def begin_training(self, model: nn.Module) -> None:
        self._assigned = self._indices(model) if self.trains == "codebook" else None
        super().begin_training(model)
        self.levels.table.requires_grad_(self.trains != "weights")

    def end_training(self, model: nn.Module) -> None:
        super().end_training(model)
        self.levels.table.requires_grad_(False).copy_(self.levels.table.sort(1).values)
        self._assigned = None

    def _training_values(self, model: nn.Module) -> Tensor:
        table, indices = self.levels.table, self._assigned
        if indices is None:
            table.data.copy_(table.data.sort(1).values)  # A step may have crossed two entries.
            indices = self._indices(model)
        # An entry's gradient sums over all its weights; unscaled, it would race ahead of them.
        slowing = (table.shape[1] / max(self.range_size, table.shape[1])) ** 0.5
        return (table.detach() + slowing * (table - table.detach())).gather(1, indices)

    def _onnx_form(self, model: nn.Module, indices: Tensor, factors: Tensor) -> nn.Module:
        shape, mask = self._weight(model).shape, self._mask(model)
        return GatheredWeight(indices, self.levels.table, shape, factors, mask)
