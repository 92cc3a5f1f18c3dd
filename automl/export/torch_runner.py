"""Runs a module in PyTorch as its user would: in its own types."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from automl.data.batch import Batch, run_model
from automl.models.generating import Decoding
from automl.models.precision import as_dtype, dtypes_of
from automl.models.seq2seq import CachedSteps, Step
from automl.models.upcasting import float32_products


class TorchRunner:
    """Also a `Decoder` and a `Stepper`. Half-precision products that a CPU lacks are in float32."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device, self._dtype = model, device, dtypes_of(model).usual

    def __call__(self, inputs: Any) -> Any:
        with float32_products(self._dtype):
            inputs = as_dtype(Batch(inputs).to(self._device).inputs, self._dtype)
            return run_model(self._model, inputs)

    def steps(self, inputs: Any) -> Step:
        with float32_products(self._dtype):
            inputs = as_dtype(Batch(inputs).to(self._device).inputs, self._dtype)
            cached = CachedSteps(self._model, inputs)

        def step(tokens: torch.Tensor) -> torch.Tensor:
            with float32_products(self._dtype):
                return cached(tokens)

        return step

    def decode(self, tokens: Sequence[int]) -> torch.Tensor:
        decoding = Decoding(self._model)
        with float32_products(self._dtype):
            for token in tokens:
                logits = decoding(torch.tensor([token], device=self._device))
        return logits[0]
