"""A Llama, Mistral or Qwen2 model as one of llama.cpp's architectures: its settings and tensors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from automl.errors import InputError
from automl.methods.gguf.ggml import gguf_package
from automl.methods.gguf.weights import GgufWeights
from automl.models.attachments import attachments_of
from automl.models.edits import Remove, edits_of
from automl.models.hf_config import is_stock, kept_blocks, renamed
from automl.models.precision import dtypes_of

FAMILIES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM")
_ROTATED = ("attn_q", "attn_k")
_STATIC_ROPES = ("default", "linear", "llama3")
_FLOAT_TYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


class StoredTensor(NamedTuple):
    """A tensor as the file holds it: each row's bytes, and the name of its type."""

    name: str
    rows: Tensor
    type_name: str


def require_convertible(model: Any) -> None:
    """Raises InputError if llama.cpp would compute something else than the model does."""
    if not is_stock(model) or type(model).__name__ not in FAMILIES:
        raise InputError(
            f"The gguf format is for {', '.join(FAMILIES)} of transformers, and this model is a "
            f"{type(model).__name__}. Use another of export.formats."
        )
    rope, blocks = model.config.rope_parameters, set(model.model.layers)
    odd = [
        edit.target
        for edit in edits_of(model)
        if not (isinstance(edit, Remove) and model.get_submodule(edit.target) in blocks)
    ]
    faults = (
        (model.config.hidden_act != "silu", f"its activation is {model.config.hidden_act}"),
        (rope["rope_type"] not in _STATIC_ROPES, f"its rope_type is {rope['rope_type']}"),
        (bool(odd), f"{min(odd, default='')} was factorised, or removed from its block"),
    )
    for applies, reason in faults:
        if applies:
            raise InputError(f"The gguf format cannot hold this model, as {reason}.")


class Architecture:
    """The model under the plainest of llama.cpp's architectures that runs it.

    `qwen2` takes only that family's stock shapes. `llama` also takes fewer heads and scaled
    positions, and `deci` is `llama` with widths for each block.
    """

    def __init__(self, model: Any) -> None:
        require_convertible(model)
        self._model, config, layers = model, model.config, model.model.layers
        self._blocks = {f"model.layers.{index}": layers[index] for index in kept_blocks(layers)}
        if not self._blocks:
            raise InputError("llama.cpp needs a block, and none is left. Keep one by depth.pins.")
        attentions = [block.self_attn for block in self._blocks.values()]
        self._head_size = attentions[0].head_dim
        self._widths = {
            "feed_forward_length": [b.mlp.up_proj.out_features for b in self._blocks.values()],
            "head_count": [each.q_proj.out_features // self._head_size for each in attentions],
            "head_count_kv": [each.k_proj.out_features // self._head_size for each in attentions],
        }
        self._scales_positions = config.rope_parameters["rope_type"] != "default"
        is_stock_shape = attentions[0].q_proj.out_features == config.hidden_size
        if any(len(set(each)) > 1 for each in self._widths.values()):
            self.name = "deci"
        elif config.model_type == "qwen2" and is_stock_shape and not self._scales_positions:
            self.name = "qwen2"
        else:
            self.name = "llama"

    def add_settings(self, writer: Any) -> None:
        config = self._model.config
        # These architectures have no sliding window, so they are exact only within it.
        window = getattr(config, "sliding_window", None) or config.max_position_embeddings
        settings = {
            "block_count": len(self._blocks),
            "context_length": min(window, config.max_position_embeddings),
            "embedding_length": config.hidden_size,
            "key_length": self._head_size,
            "value_length": self._head_size,
            "rope_dimension_count": self._head_size,
            "rope_freq_base": float(config.rope_parameters["rope_theta"]),
            "layer_norm_rms_eps": config.rms_norm_eps,
            "vocab_size": config.vocab_size,
            "quantization_version": gguf_package().GGML_QUANT_VERSION,
        }
        for name, each in self._widths.items():
            settings[name] = each if self.name == "deci" else each[0]
        for name, value in settings.items():
            getattr(writer, f"add_{name}")(value)

    def tensors(self) -> Iterator[StoredTensor]:
        """Every tensor. Quantised ones are the very blocks that were scored."""
        model, dtypes = self._model, dtypes_of(self._model)
        attached = (each for each in attachments_of(model) if isinstance(each, GgufWeights))
        quantised = {id(each.replaces(model)[0]): each for each in attached}
        for name, own, tensor in self._named():
            if attachment := quantised.get(id(tensor)):
                rows, type_name = attachment.blocks, attachment.tensor_type.name
            else:
                rows = dtypes.stored(own, tensor.detach())
                # llama.cpp multiplies and adds vectors only in float32.
                rows = rows if rows.ndim > 1 and rows.dtype in _FLOAT_TYPES else rows.float()
                type_name = _FLOAT_TYPES[rows.dtype]
            if self.name != "qwen2" and name.split(".")[-2] in _ROTATED:
                rows = self._interleaved(rows)
            yield StoredTensor(name, rows.contiguous().view(torch.uint8), type_name)
        if self._scales_positions:
            yield StoredTensor("rope_freqs.weight", self._slowings().view(torch.uint8), "F32")

    def _named(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each parameter with its name in the file and in the model."""
        gguf = gguf_package()
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(self._blocks))
        places = {block: f"model.layers.{number}" for number, block in enumerate(self._blocks)}
        for own, tensor in self._model.named_parameters():  # A tied head is not among them.
            module, _, part = renamed(own, places).rpartition(".")
            yield f"{names[module]}.{part}", own, tensor

    def _interleaved(self, rows: Tensor) -> Tensor:
        """transformers rotates a head's two halves against each other, and `llama` neighbours."""
        return rows.unflatten(0, (-1, 2, self._head_size // 2)).transpose(1, 2).flatten(0, 2)

    def _slowings(self) -> Tensor:
        """By how much each rotary frequency is lower than the plain one."""
        exponents = torch.arange(0, self._head_size, 2) / self._head_size
        plain = self._model.config.rope_parameters["rope_theta"] ** -exponents
        return plain / self._model.model.rotary_emb.inv_freq.float()
