"""The inputs that a model is timed on: real samples, whose lengths are typical of the data."""

import torch
from torch import Tensor, nn

from automl.data.batch import Batch, run_model

_SAMPLES = 128
_TEXTS = 8


def typical_batches(samples: Batch, size: int) -> tuple[Batch, ...]:
    """Batches of this size: one, or of texts a few from evenly spread ranks of length."""
    count = max(min(len(samples), _SAMPLES) // size, 1)
    if samples.token_mask is None:
        count = 1
    batches = Batch(samples.inputs).resized(count * size).map(Tensor.contiguous).chunks(size)
    batches.sort(key=lambda each: tokens_in(each) or 0)
    wanted = min(max(_TEXTS // size, 1), count)
    return tuple(batches[(2 * rank + 1) * count // (2 * wanted)] for rank in range(wanted))


def tokens_in(batch: Batch) -> int | None:
    """The length to which these texts need padding. None if they are no texts."""
    mask = batch.inputs.get("attention_mask") if isinstance(batch.inputs, dict) else None
    return int(mask.any(0).sum()) if isinstance(mask, Tensor) and mask.ndim == 2 else None


def unpadded(batch: Batch) -> Batch:
    """The texts, padded only to the longest of them."""
    if (mask := batch.token_mask) is None:
        return batch
    return batch.map(lambda each: each[:, mask.any(0)] if each.shape[:2] == mask.shape else each)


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
