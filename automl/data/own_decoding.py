"""The decoder's inputs for samples that have no tokens: what the original itself writes."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import quantiles
from typing import Any

import torch
from torch import Tensor, nn

from automl.data.batch import Batch
from automl.data.loading import Data
from automl.data.splits import Split, origin, skim
from automl.models.precision import as_dtype
from automl.models.seq2seq import DECODER_IDS, CachedSteps, Greedy
from automl.models.user_code import blamed_on_input

_AT_ONCE = _FOR_THE_LENGTH = 8
_LENGTHS = 8, 96


class OwnDecoding:
    """A split whose decoder is fed the model's own greedy decoding, padded with its stop token.

    Each sample is decoded once, when it is first read, and only as far as `length`.
    """

    def __init__(self, samples: Split, model: nn.Module, length: int) -> None:
        self.samples, self.length, self._model = samples, length, model
        self.written: dict[int, list[int]] = {}
        self._greedy = Greedy.of(model)

    def __len__(self) -> int:
        return len(self.samples)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        new = [index for index in dict.fromkeys(indices) if index not in self.written]
        for start in range(0, len(new), _AT_ONCE):
            some = new[start : start + _AT_ONCE]
            self.written |= zip(some, self._decode(self.samples.batch(some)), strict=True)
        padding = [self._greedy.stops[0]] * self.length
        ids = torch.tensor([(self.written[index] + padding)[: self.length] for index in indices])
        batch = self.samples.batch(indices, seed)
        return replace(batch, inputs={**batch.inputs, DECODER_IDS: ids})

    def skim(self, indices: Sequence[int]) -> Batch:
        return skim(self.samples, indices)

    def origin(self, index: int) -> str:
        return origin(self.samples, index)

    @torch.no_grad()
    def _decode(self, batch: Batch) -> list[list[int]]:
        weight: Tensor = next(self._model.parameters())
        inputs: Any = as_dtype(batch.to(weight.device).inputs, weight.dtype)
        first = torch.tensor(self._greedy.prompt[0] * len(batch))
        with blamed_on_input("Decoding with the model", "Check that its processor is its own."):
            return self._greedy(CachedSteps(self._model, inputs), first, self.length)


def with_own_decoding(data: Data, model: nn.Module) -> Data:
    """The data with decoder inputs of one length, which most decodings fit into whole."""
    least, most = _LENGTHS
    first = OwnDecoding(data.train, model, most := min(most, Greedy.of(model).limit))
    first.batch(range(min(len(first), _FOR_THE_LENGTH)))
    lengths = [len(each) for each in first.written.values()]
    length = min(max(round(quantiles(lengths * 2)[-1]), least), most)
    fed = data.wrapped(lambda split: OwnDecoding(split, model, length))
    for split in (fed.train, fed.calibration):  # One is the start of the other.
        assert isinstance(split, OwnDecoding)
        split.written = first.written
    return replace(fed, label_samples=_FOR_THE_LENGTH)
