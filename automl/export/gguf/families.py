"""The families of models whose GGUF files are written with no file to go by."""

from typing import Any, NamedTuple

from automl.models.hf_config import is_stock
from automl.models.huggingface import is_language_model


class Family(NamedTuple):
    """What llama.cpp's architecture for a family does that the `gguf` package does not say."""

    architecture: str
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    """The kinds of rotary positions that it has."""
    interleaves: bool = False
    """Whether it rotates neighbours against each other, and not the two halves of a head."""
    activation: str = "silu"
    norm_offset: float = 0.0
    """What transformers adds to a norm's weight, and the file must have added."""
    has_period: bool = False
    """Whether a block's place decides how it attends, so that none can be left out."""
    has_free_heads: bool = True
    """Whether the heads together may be narrower than the hidden size."""


LLAMA = Family("llama", ("default", "linear", "yarn", "llama3"), interleaves=True)
FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "mixtral": LLAMA,
    "qwen2": Family("qwen2"),  # One with fewer heads is written as llama.
    "qwen3": Family("qwen3"),
    "qwen3_moe": Family("qwen3moe"),
    "gemma3_text": Family(
        "gemma3", activation="gelu_pytorch_tanh", norm_offset=1.0, has_period=True
    ),
    "phi3": Family("phi3", ("default", "longrope"), has_free_heads=False),
    "smollm3": Family("smollm3", interleaves=True, has_period=True),
}
"""By the `model_type` of the text's config."""


def family_of(model: Any) -> Family | None:
    is_known = is_stock(model) and is_language_model(model)
    return FAMILIES.get(model.config.get_text_config().model_type) if is_known else None
