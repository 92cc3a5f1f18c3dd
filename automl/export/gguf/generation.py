"""What a GGUF file says about using its model: its name, how to sample, and where to stop."""

from collections.abc import Collection
from pathlib import PurePath
from typing import Any

from automl.models.origins import origins_of

STOP_KEYS = tuple(
    f"tokenizer.ggml.{name}_token_id" for name in ("eot", "eom", "fim_rep", "fim_sep", "fim_pad")
)
"""A file has no list of stop tokens. llama.cpp stops at those of these keys, and at its `eos`."""
_SAMPLING = {
    "temperature": "sampling_temp",
    "top_k": "sampling_top_k",
    "top_p": "sampling_top_p",
    "min_p": "sampling_min_p",
    "repetition_penalty": "sampling_penalty_repeat",
}


def name_of(model: Any) -> str:
    """The last part of its name on the hub or of its folder, which tells nothing of the machine."""
    names = (PurePath(each.location).name for each in origins_of(model))
    return next(filter(None, names), type(model).__name__)


def sampling_settings(model: Any) -> dict[str, Any]:
    """Those that the model's settings of generation give."""
    values = {key: getattr(model.generation_config, own, None) for own, key in _SAMPLING.items()}
    return {key: value for key, value in values.items() if value is not None}


def stop_tokens(tokenizer: Any, model: Any, size: int) -> list[int]:
    """All that end a text or an answer, the tokenizer's own first."""
    ends = model.generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *(ends if isinstance(ends, list | tuple) else [ends])]
    return [each for each in dict.fromkeys(ends) if each is not None and 0 <= each < size]


def stop_settings(missing: list[int], taken: Collection[str]) -> dict[str, int]:
    """Keys that make llama.cpp stop at these tokens too, or at as many as it has keys for."""
    return dict(zip((each for each in STOP_KEYS if each not in taken), missing, strict=False))
