"""The decoder's inputs of a sequence-to-sequence model, for samples that hold only labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from automl.data.batch import Batch
from automl.data.loading import Data
from automl.data.splits import Split
from automl.errors import InputError

_DECODER_INPUTS = {"decoder_input_ids", "decoder_inputs_embeds"}
_STARTS_WITH_LANGUAGE = ("mbart", "plbart")
"""These decoders start from their labels' last token, which names the language."""


@dataclass(frozen=True, eq=False)
class TeacherForced:
    """A split whose labels, one step later, are also the decoder's inputs."""

    samples: Split
    start: int | None
    """The first token, or None for each sample's last."""
    pad: int

    def __len__(self) -> int:
        return len(self.samples)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        batch = self.samples.batch(indices, seed)
        tokens = batch.target.masked_fill(batch.target < 0, self.pad)
        if self.start is None:
            first = tokens.gather(1, (tokens != self.pad).sum(1, keepdim=True).sub(1).clamp_min(0))
        else:
            first = torch.full_like(tokens[:, :1], self.start)
        shifted = torch.cat([first, tokens[:, :-1]], 1)
        return replace(batch, inputs={**batch.inputs, "decoder_input_ids": shifted})


def with_decoder_inputs(data: Data, model: nn.Module) -> Data:
    """The data as it is, unless a transformers model that generates needs its decoder fed.

    The library would derive the decoder's inputs from `labels`, which are not passed to the model.
    """
    config: Any = getattr(model, "config", None)
    if not (getattr(config, "is_encoder_decoder", False) and hasattr(model, "generate")):
        return data
    example = data.calibration.batch([0])
    if not isinstance(example.inputs, Mapping) or _DECODER_INPUTS & example.inputs.keys():
        return data
    labels, start = example.target, getattr(config, "decoder_start_token_id", None)
    takes_last = config.model_type in _STARTS_WITH_LANGUAGE
    is_tokens = isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()
    if not is_tokens or (start is None and not takes_last):
        raise InputError(
            f"{type(model).__name__} has a decoder, which needs inputs too. Give each sample "
            "decoder_input_ids, or its target tokens as labels and the config a "
            "decoder_start_token_id."
        )
    pad = getattr(config, "pad_token_id", None) or 0
    return data.wrapped(lambda split: TeacherForced(split, None if takes_last else start, pad))
