"""The inputs that a model is timed on: real samples, whose lengths are typical of the data."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from automl.data.batch import Batch, run_model
from automl.models.seq2seq import DECODER_IDS, encoder_inputs, written_lengths

_SAMPLES = 128
_TEXTS, _GENERATIONS = 8, 2


def typical_batches(samples: Batch, size: int) -> tuple[Batch, ...]:
    """Batches of this size: one, or of texts a few from evenly spread ranks of length."""
    count = max(min(len(samples), _SAMPLES) // size, 1)
    is_decoded = isinstance(samples.inputs, dict) and DECODER_IDS in samples.inputs
    if samples.token_mask is None and not is_decoded:
        count = 1
    batches = Batch(samples.inputs).resized(count * size).map(Tensor.contiguous).chunks(size)
    batches.sort(key=lambda each: steps_in(each) or tokens_in(each) or 0)
    wanted = min(max((_GENERATIONS if is_decoded else _TEXTS) // size, 1), count)
    return tuple(batches[(2 * rank + 1) * count // (2 * wanted)] for rank in range(wanted))


def tokens_in(batch: Batch) -> int | None:
    """The length to which these texts need padding. None if they are no texts."""
    mask = batch.inputs.get("attention_mask") if isinstance(batch.inputs, dict) else None
    return int(mask.any(0).sum()) if isinstance(mask, Tensor) and mask.ndim == 2 else None


def steps_in(batch: Batch) -> int | None:
    """The steps that a decoder takes to write these samples. None if they have no decoder."""
    ids = batch.inputs.get(DECODER_IDS) if isinstance(batch.inputs, dict) else None
    return None if ids is None else int(written_lengths(ids).max())


def unpadded(batch: Batch) -> Batch:
    """The texts, padded only to the longest of them."""
    if (mask := batch.token_mask) is None:
        return batch
    cut = batch.map(lambda each: each[:, mask.any(0)] if each.shape[:2] == mask.shape else each)
    if DECODER_IDS not in batch.inputs:
        return cut
    # The decoder's text is another one, even if it has the same length.
    return replace(batch, inputs={**batch.inputs, **encoder_inputs(cut.inputs)})


@torch.no_grad()
def takes_any_length(model: nn.Module, example: Batch) -> bool:
    """Whether these are padded texts, and the model also runs on them with less padding."""
    if (mask := example.token_mask) is None:
        return False
    shortest = int(mask.sum(1).argmin())
    try:
        run_model(model, unpadded(example.select([shortest, shortest])).inputs)
    except Exception:  # The model's own code may raise anything.
        return False
    return True
