"""A model of a known family as one of llama.cpp's architectures: its settings and tensors."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from automl.errors import InputError
from automl.export.gguf.families import LLAMA, family_of
from automl.export.gguf.file import Layout, Piece, Source, keys_of
from automl.export.gguf.positions import Positions
from automl.methods.gguf.ggml import gguf_package
from automl.models.edits import Remove, edits_of
from automl.models.hf_config import kept_blocks

_ROTATED = ("attn_q", "attn_k")
_EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.\d+\.(\w+)_proj\.weight")
_GEMMA_27B_BLOCKS = 62
"""llama.cpp knows Gemma 3's largest model by this, and scales its attention in another way."""


def name_map(architecture: str, blocks: int) -> Any:
    """The `gguf` package's names for an architecture's tensors, or None if it has none."""
    gguf = gguf_package()
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(known[architecture], blocks) if architecture in known else None


class Architecture:
    """The model under the plainest of llama.cpp's architectures that runs it.

    `qwen2` takes only that family's stock shapes. `llama` also takes fewer heads, and `deci` is
    `llama` with widths for each block. Of a model that also sees, it has only the text's decoder.
    """

    def __init__(self, model: Any) -> None:
        family, decoder = family_of(model), model.get_decoder()
        assert family is not None
        self._model, self._decoder, self._config = model, decoder, decoder.config
        self._blocks = [decoder.layers[index] for index in kept_blocks(decoder.layers)]
        if not self._blocks:
            raise InputError("llama.cpp needs a block, and none is left. Keep one by depth.pins.")
        self._head_size = self._blocks[0].self_attn.head_dim
        self.positions = Positions(decoder, self._head_size)
        self._experts = getattr(self._blocks[0].mlp, "experts", None) is not None
        self.has_free_widths = family.architecture in ("llama", "qwen2") and not self._experts
        """Whether each block may have its own."""
        self._widths = list(map(self._widths_of, self._blocks))
        is_stock_shape = self._widths[0]["head_count"] * self._head_size == self._config.hidden_size
        if self.has_free_widths and any(each != self._widths[0] for each in self._widths):
            family = LLAMA._replace(architecture="deci")
        elif self.has_free_widths and not (is_stock_shape and self.positions.kind in family.ropes):
            family = LLAMA
        self.family = family
        if reason := next(self._faults(), None):
            raise InputError(f"The gguf format cannot hold this model, as {reason}.")

    def _widths_of(self, block: Any) -> dict[str, int]:
        config, attention = self._config, block.self_attn
        heads = attention.o_proj.in_features // self._head_size
        shared = config.num_attention_heads // config.num_key_value_heads
        if hasattr(attention, "k_proj"):
            shared = attention.o_proj.in_features // attention.k_proj.out_features
        down = getattr(block.mlp, "down_proj", None)
        return {
            "feed_forward_length": config.intermediate_size if down is None else down.in_features,
            "head_count": heads,
            "head_count_kv": heads // shared,
        }

    def _faults(self) -> Iterator[str]:
        config, family, layers = self._config, self.family, set(self._decoder.layers)
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        if activation != family.activation:
            yield f"its activation is {activation}"
        if self.positions.kind not in family.ropes:
            yield f"its rope_type is {self.positions.kind}"
        if fault := self.positions.fault():
            yield fault
        if family.has_period and len(self._blocks) < len(layers):
            yield f"{family.architecture} can leave out no block"
        if family.architecture != "deci" and any(e != self._widths[0] for e in self._widths):
            yield f"{family.architecture} needs the same widths in all blocks"
        if any(hasattr(each.mlp, "experts") != self._experts for each in self._blocks):
            yield "only some of its blocks have experts"
        if not getattr(config, "norm_topk_prob", True):
            yield "its experts' weights do not sum to 1"
        if getattr(config, "attn_logit_softcapping", None):
            yield "it caps its attention's logits"

    def layout(self) -> Layout:
        name = self.family.architecture
        keys = keys_of(self._settings(), name)
        return Layout(name, keys, list(self._sources()), self.positions.tensors())

    def _settings(self) -> dict[str, Any]:
        config = self._config
        settings = self.positions.settings() | {
            "block_count": len(self._blocks),
            "embedding_length": config.hidden_size,
            "key_length": self._head_size,
            "value_length": self._head_size,
            "layer_norm_rms_eps": config.rms_norm_eps,
            "vocab_size": config.vocab_size,
            "quantization_version": gguf_package().GGML_QUANT_VERSION,
        }
        for name, width in self._widths[0].items():
            is_listed = self.family.architecture == "deci"
            settings[name] = [each[name] for each in self._widths] if is_listed else width
        if self._experts:
            settings["expert_count"] = self._expert_count
            settings["expert_used_count"] = config.num_experts_per_tok
        if hasattr(config, "moe_intermediate_size"):
            settings["expert_feed_forward_length"] = config.moe_intermediate_size
        if cap := getattr(config, "final_logit_softcapping", None):
            settings["final_logit_softcapping"] = cap
        return settings

    @property
    def _expert_count(self) -> int:
        return len(self._blocks[0].mlp.gate.weight)

    def _sources(self) -> Iterator[Source]:
        names = name_map(self.family.architecture, len(self._blocks))
        experts = defaultdict[str, list[Piece]](list)
        for usual, own, tensor in self._parameters():
            if found := _EXPERT.fullmatch(usual):
                roles = found[2].split("_")  # Gate and up may be one matrix.
                parts = torch.arange(len(tensor)).chunk(len(roles))
                for role, rows in zip(roles, parts, strict=True):
                    experts[f"blk.{found[1]}.ffn_{role}_exps.weight"].append(Piece(own, rows))
            elif name := names.get_name(usual, try_suffixes=(".weight", ".bias")):
                yield self._source(name, own, tensor)
            else:
                raise InputError(f"llama.cpp's {self.family.architecture} has no place for {own}.")
        for name, pieces in experts.items():
            yield Source(name, pieces, stack=(self._expert_count,))

    def _source(self, name: str, own: str, tensor: Tensor) -> Source:
        role, rows = name.split(".")[-2], None
        if self.family.interleaves and role in _ROTATED:
            rows = torch.arange(len(tensor)).view(-1, 2, self._head_size // 2).mT.flatten()
        return Source(
            name,
            [Piece(own, rows)],
            is_float32=role == "ffn_gate_inp",
            offset=self.family.norm_offset * role.endswith("norm"),
            factor=self._query_factor if role == "attn_q_norm" else 1.0,
        )

    @property
    def _query_factor(self) -> float:
        """What turns the scale that llama.cpp gives attention's logits into the model's own."""
        size = self._head_size
        if self.family.architecture == "gemma3" and len(self._blocks) == _GEMMA_27B_BLOCKS:
            size = self._config.hidden_size // self._widths[0]["head_count"]
        return float(self._blocks[0].self_attn.scaling * size**0.5)

    def _parameters(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each one's name in a plain model with no block missing, its own name, and itself."""
        own = {id(each): name for name, each in self._model.named_parameters()}
        modules = {
            "model.embed_tokens": self._decoder.embed_tokens,
            **{f"model.layers.{number}": block for number, block in enumerate(self._blocks)},
            "model.norm": self._decoder.norm,
            "lm_head": self._model.get_output_embeddings(),
        }
        for prefix, module in modules.items():
            for usual, tensor in module.named_parameters(prefix):
                if name := own.pop(id(tensor), None):  # A tied head has been the embedding.
                    yield usual, name, tensor


def require_plain_layers(model: Any) -> None:
    """Raises InputError if the model was edited in another way than by leaving out blocks."""
    blocks = set(model.get_decoder().layers) if family_of(model) else set()
    for edit in edits_of(model):
        if not (isinstance(edit, Remove) and model.get_submodule(edit.target) in blocks):
            raise InputError(
                f"The gguf format cannot hold this model, as {edit.target} was factorised, or "
                "removed from its block."
            )
