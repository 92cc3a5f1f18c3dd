"""A model's rotary positions and attention windows as a GGUF file's settings."""

import math
from typing import Any

import torch
from torch import Tensor

from automl.export.gguf.file import Copied
from automl.methods.gguf.ggml import gguf_package

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
SMOLLM3_PERIOD = 4
"""Every fourth block of llama.cpp's `smollm3` has no positions."""


class Positions:
    """How a decoder tells its tokens' places, and how far back its blocks look."""

    def __init__(self, decoder: Any, head_size: int) -> None:
        self._config, self._rotary = decoder.config, decoder.rotary_emb
        ropes = self._config.rope_parameters
        self._rope, self._local = ropes.get(_GLOBAL, ropes), ropes.get(_LOCAL)
        self._size = int(head_size * self._rope.get("partial_rotary_factor", 1))
        self.kind: str = self._rope["rope_type"]

    @property
    def period(self) -> int:
        """After how many blocks their kinds of attention repeat."""
        if self._local:
            return [*self._config.layer_types, _GLOBAL].index(_GLOBAL) + 1
        return SMOLLM3_PERIOD if hasattr(self._config, "no_rope_layers") else 1

    @property
    def context_length(self) -> int:
        """Only an architecture with local blocks has a window. The others are exact within it."""
        is_used = _LOCAL in (getattr(self._config, "layer_types", None) or [_LOCAL])
        window = is_used and not self._local and getattr(self._config, "sliding_window", None)
        return int(min(window or math.inf, self._config.max_position_embeddings))

    def fault(self) -> str | None:
        """What llama.cpp has no setting for. Most of it would show only in a long text."""
        config = self._config
        is_last = [(n + 1) % self.period == 0 for n in range(config.num_hidden_layers)]
        if self._local and [each == _GLOBAL for each in config.layer_types] != is_last:
            return "its global blocks come at no fixed period"
        if self._local and self._local["rope_type"] != "default":
            return "its local blocks scale their positions"
        has_rope = getattr(config, "no_rope_layers", None)
        if has_rope and [not each for each in has_rope[: len(is_last)]] != is_last:
            return f"not just every {SMOLLM3_PERIOD}th block goes without positions"
        odd = [k for k, usual in _YARN_DEFAULTS.items() if self._rope.get(k) not in (None, usual)]
        return f"its YaRN sets {odd[0]}" if odd else None

    def settings(self) -> dict[str, Any]:
        config, rope = self._config, self._rope
        settings: dict[str, Any] = {
            "context_length": self.context_length,
            "rope_dimension_count": self._size,
            "rope_freq_base": float(rope["rope_theta"]),
        }
        if self._local and self.period > 1:
            settings["sliding_window"] = config.sliding_window
            settings["sliding_window_pattern"] = self.period
            settings["rope_freq_base_swa"] = float(self._local["rope_theta"])
        own = 1.0  # What llama.cpp multiplies the rotations by, unasked.
        if self.kind in ("linear", "yarn"):
            factor = rope["factor"] or config.max_position_embeddings / self._trained_length
            settings["rope_scaling_type"] = gguf_package().RopeScalingType(self.kind)
            settings["rope_scaling_factor"] = float(factor)
            own += 0.1 * math.log(factor)
        if self.kind in ("yarn", "longrope"):
            name = f"{_GLOBAL}_attention_scaling" if self._local else "attention_scaling"
            settings["rope_scaling_orig_ctx_len"] = self._trained_length
            settings["rope_scaling_attn_factors"] = getattr(self._rotary, name, own) / own
        return settings

    @property
    def _trained_length(self) -> int:
        return int(self._rope["original_max_position_embeddings"])

    def tensors(self) -> dict[str, Copied]:
        """By how much each rotary frequency is lower than the plain one."""
        slowings: dict[str, Tensor] = {}
        if self.kind == "llama3":
            plain = self._rope["rope_theta"] ** -(torch.arange(0, self._size, 2) / self._size)
            slowings["rope_freqs"] = plain / self._rotary.inv_freq.cpu()
        for length in ("long", "short") if self.kind == "longrope" else ():
            slowings[f"rope_factors_{length}"] = torch.tensor(self._rope[f"{length}_factor"])
        return {f"{n}.weight": Copied(e.float().view(torch.uint8)) for n, e in slowings.items()}
