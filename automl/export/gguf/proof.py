"""Shows, before any work, that llama.cpp computes from a GGUF file what the model does."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from automl.errors import InputError
from automl.export.gguf.architecture import Architecture
from automl.export.gguf.file import Keys, write_file
from automl.export.gguf.runner import LlamaRunner
from automl.models.cloning import with_parameters
from automl.models.hf_config import kept_blocks
from automl.models.precision import stored_bytes

_TOKENS = 48
_MOST_BLOCK_BYTES = 2**28
_MOST_ERROR = 0.05
"""Of the logits' spread. It leaves room for builds that round activations to the weights' type."""


def prove_architecture(model: Any, vocabulary: Keys, ids: list[int]) -> None:
    """Raises InputError unless llama.cpp gives the model's logits from a file that is written here.

    A large model is tried with its first blocks, of every kind that it has: the rest are built
    alike, and the whole in float would take as much memory again.
    """
    shorter, period = with_parameters(model), Architecture(model).positions.period
    decoder = shorter.get_decoder()  # type: ignore[operator]
    kept = kept_blocks(decoder.layers)
    size = stored_bytes(model, dict(decoder.layers[kept[0]].named_parameters()))
    count = max(_MOST_BLOCK_BYTES // size, period)
    decoder.layers = decoder.layers[: kept[:count][-1] + 1]
    layout = Architecture(shorter).layout()
    layout.keys.update(vocabulary)
    with TemporaryDirectory(prefix="automl-") as folder:
        write_file(path := Path(folder, "trial.gguf"), layout, shorter)
        prove_file(shorter, path, ids, "Give a file from its converter as export.float_gguf.")


@torch.no_grad()
def prove_file(model: Any, path: Path, ids: list[int], advice: str) -> None:
    """Raises InputError unless llama.cpp gives the model's logits from this file."""
    tokens = torch.tensor([ids[:_TOKENS]])
    try:
        [theirs] = LlamaRunner(path, torch.get_num_threads())(tokens)
    except RuntimeError as error:
        raise InputError(f"llama.cpp cannot run this model: {error}. {advice}") from error
    own = model(input_ids=tokens.to(model.device)).logits.float().cpu()
    if not (found := logit_error(theirs, own)) <= _MOST_ERROR:
        raise InputError(
            f"llama.cpp does not compute what this model does: its logits are {found:.0%} off, "
            f"even in float. {advice}"
        )


def logit_error(theirs: Tensor, own: Tensor) -> float:
    """The median over tokens, as a router that is all but undecided sends a few another way."""
    words = min(theirs.shape[-1], own.shape[-1])  # A converter may drop spare rows.
    theirs, own = (e[..., :words] - e[..., :words].mean(-1, keepdim=True) for e in (theirs, own))
    return float(((theirs - own).norm(dim=-1) / own.norm(dim=-1)).median())
