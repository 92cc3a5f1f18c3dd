"""Pooling, which makes a transformers model give one vector for each text.

It follows the files of a sentence-transformers folder (Reimers and Gurevych, 2019). The model
keeps its class and its layers' names: the pooling is a child module that a hook applies.
"""

import inspect
import json
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from automl.config.inputs import ModelSettings
from automl.config.task import TaskSettings
from automl.errors import InputError
from automl.models.huggingface import hf_location, is_transformers_model, quiet_transformers
from automl.models.origins import Origin, note_origin, origin_with, origins_of
from automl.models.user_code import blamed_on_input
from automl.runs.model_card import DenseLayer, PoolingCard

EMBEDDING = "sentence_embedding"
"""The name of a pooled model's only output."""
MODE_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Each mode's key in a folder's pooling config, in the order in which several are joined."""
_ADVICE = "Set task.pooling to mean, cls, max or lasttoken, or to none for the tokens' outputs."
_NOT_FOLLOWED = f"That is not supported, and its vectors would differ. {_ADVICE}"
_MODULES_FILE = "modules.json"
_USUAL = {
    "transformer_task": ("feature-extraction",),
    "module_input_name": (EMBEDDING,),
    "module_output_name": (EMBEDDING, "token_embeddings"),
    **dict.fromkeys(
        ("processing_kwargs", "query_length", "document_length", "query_expansion"), ()
    ),
}
"""The settings of a module that change its outputs, with the values that are followed."""


class Pooling(nn.Module):
    """Pools the outputs of a text's real tokens, then applies any dense layers, and normalises."""

    def __init__(self, card: PoolingCard) -> None:
        super().__init__()
        self.card = card
        self.dense = nn.Sequential()
        for number, layer in enumerate(card.dense):
            self.dense.append(nn.Linear(layer.inputs, layer.outputs, layer.bias))
            self.dense.append(getattr(nn, layer.activation)())
            if layer.residual and layer.inputs != layer.outputs:
                self.add_module(f"residual{number}", nn.Linear(layer.inputs, layer.outputs, False))

    def layer_names(self, number: int) -> dict[str, str]:
        """For each layer of a Dense module, its name in sentence-transformers and its name here."""
        names = {"linear": f"dense.{2 * number}", "residual": f"residual{number}"}
        return {key: name for key, name in names.items() if key == "linear" or hasattr(self, name)}

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        real = torch.ones_like(tokens[..., :1]) if mask is None else mask.unsqueeze(2)
        # Long texts' sums would overflow in half precision.
        pooled = [_pool(mode, tokens.float(), real.float()) for mode in self.card.modes]
        vectors = torch.cat(pooled, 1).to(tokens.dtype)
        for number, layer in enumerate(self.card.dense):
            given, vectors = vectors, self.dense[2 * number + 1](self.dense[2 * number](vectors))
            if layer.residual:
                projection = getattr(self, f"residual{number}", None)
                vectors = vectors + (given if projection is None else projection(given))
        vectors = nn.functional.normalize(vectors, dim=1) if self.card.normalise else vectors
        return vectors[:, : self.card.truncate] if self.card.truncate else vectors


def _pool(mode: str, tokens: Tensor, real: Tensor) -> Tensor:
    """`real` is 1 at real tokens and 0 at padding, which may be on either side."""
    if mode == "max":
        return tokens.masked_fill(real == 0, -1e9).amax(1)
    weights = real
    if mode == "weightedmean":
        weights = real * torch.ones_like(real).cumsum(1)
    elif mode in ("cls", "lasttoken"):
        weights = real * (real.cumsum(1) == (1 if mode == "cls" else real.sum(1, keepdim=True)))
    count = weights.sum(1).clamp_min(1e-9)
    return (tokens * weights).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


def pooling_of(model: nn.Module) -> Pooling | None:
    found = getattr(model, "pooling", None)
    return found if isinstance(found, Pooling) else None


def with_pooling(model: Any, card: PoolingCard | None) -> nn.Module:
    """The model, without any head, changed in place to return only its pooled outputs."""
    if card is None or pooling_of(model):
        return model
    if not is_transformers_model(model):
        raise InputError(
            "task.pooling is for a transformers model. Pool in your own model's forward, and set "
            "task.score=neighbours."
        )
    whole, model = model, model.base_model
    for origin in reversed(origins_of(whole)) if model is not whole else ():
        note_origin(model, origin)
    if "add_pooling_layer" in inspect.signature(type(model)).parameters:
        model.pooler = None  # BERT's own, whose output no embedding uses.
    model.pooling = Pooling(card).to(model.dtype).train(model.training)
    model.register_forward_hook(_pooled_outputs, with_kwargs=True)
    return model


def _pooled_outputs(model: Any, args: Any, kwargs: Any, outputs: Any) -> dict[str, Tensor]:
    given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    return {EMBEDDING: model.pooling(outputs[0], given.get("attention_mask"))}


def pooled_for_job(model: Any, settings: ModelSettings, task: TaskSettings) -> nn.Module:
    """The model with the pooling that the job names, or else with that of its own folder."""
    if task.pooling not in ("auto", "none"):
        return with_pooling(model, PoolingCard(modes=(task.pooling,)))
    if not task.follows_own_pooling or not is_transformers_model(model) or pooling_of(model):
        return model
    is_as_saved = hf_location(settings.source) and "architecture" not in settings.args
    # A classifier that was fine-tuned from an embedding model still bears its name.
    if not is_as_saved and model.base_model is not model:
        return model
    with quiet_transformers():
        if (origin := origin_with(model, _MODULES_FILE)) is None:
            return model
        is_of_base = origin != origins_of(model)[0]
        if is_of_base and model.base_model is not model:  # The adapter has put a head on it.
            return model
        with blamed_on_input(f"Reading the pooling of {origin.location}", _ADVICE):
            return _as_listed(model, origin)


def _as_listed(model: nn.Module, origin: Origin) -> nn.Module:
    """Follows `modules.json`, and refuses whatever would give other vectors than the library."""

    def need(module: Any, name: str) -> Path:
        if (path := origin.find(f"{module['path']}/{name}")) is None:
            raise InputError(f"{origin.location} lacks {module['path']}/{name}. {_ADVICE}")
        return path

    def checked(config: dict[str, Any]) -> dict[str, Any]:
        for key, usual in _USUAL.items():
            if (config.get(key) or None) not in (None, *usual):
                raise InputError(f"{origin.location} has {key}={config[key]}. {_NOT_FOLLOWED}")
        return config

    modules = _read(origin.find(_MODULES_FILE))
    kinds = [each["type"].rpartition(".")[2] for each in modules]
    if kinds == ["Transformer"]:  # A cross-encoder, whose head gives its outputs.
        return model
    dense = modules[2 : 2 + kinds.count("Dense")]
    usual = ["Transformer", "Pooling", *["Dense"] * len(dense)]
    is_theirs = all(each["type"].startswith("sentence_transformers.") for each in modules)
    if kinds not in (usual, [*usual, "Normalize"]) or not is_theirs:
        names = ", ".join(kinds if is_theirs else (each["type"] for each in modules))
        raise InputError(f"The modules of {origin.location} are {names}. {_NOT_FOLLOWED}")
    pooling = _read(need(modules[1], "config.json"))
    texts = checked(_read(origin.find("sentence_bert_config.json")))
    card = PoolingCard(
        modes=_modes(pooling),
        dense=tuple(_dense_layer(checked(_read(need(each, "config.json")))) for each in dense),
        normalise=kinds[-1] == "Normalize",
        truncate=_read(origin.find("config_sentence_transformers.json")).get("truncate_dim"),
        longest=texts.get("max_seq_length"),
        lower_case=bool(texts.get("do_lower_case")),
        include_prompt=pooling.get("include_prompt", True),
    )
    model = with_pooling(model, card)
    own = cast(Pooling, pooling_of(model))
    for number, each in enumerate(dense):
        layers = {key: own.get_submodule(name) for key, name in own.layer_names(number).items()}
        nn.ModuleDict(layers).load_state_dict(load_file(need(each, "model.safetensors")))
    return model


def _read(path: Path | None) -> Any:
    return json.loads(path.read_bytes()) if path else {}


def _modes(config: dict[str, Any]) -> Any:
    named = config.get("pooling_mode") or [m for m, key in MODE_KEYS.items() if config.get(key)]
    return [named] if isinstance(named, str) else named


def _dense_layer(config: dict[str, Any]) -> DenseLayer:
    return DenseLayer(
        inputs=config["in_features"],
        outputs=config["out_features"],
        bias=config.get("bias", True),
        activation=config.get("activation_function", "Tanh").rpartition(".")[2],
        residual=config.get("use_residual", False),
    )
