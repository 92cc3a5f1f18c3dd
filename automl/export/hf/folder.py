"""Writes a transformers folder, with what sentence-transformers adds to one."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn.utils import parametrize

from automl.errors import InputError
from automl.export.hf.compressed_tensors import (
    Quantised,
    Scheme,
    quantised_weights,
    quantization_config,
)
from automl.export.hf.experts import stored_parts
from automl.export.hf.older_readers import with_older_keys
from automl.models.cloning import unique_state
from automl.models.edits import Remove, edits_of
from automl.models.experts import fused_state, split_experts
from automl.models.hf_config import as_stock, is_stock, renamed, with_cache_and_widths
from automl.models.huggingface import is_transposed_linear, quiet_transformers
from automl.models.pooling import MODE_KEYS, pooling_of
from automl.models.precision import dtypes_of
from automl.runs.sharing import shared_config

_POOLING = "pooling."


def own_state(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that transformers loads, which leaves out those of the pooling."""
    state = unique_state(model)
    return {
        n: each for n, each in state.items() if not (pooling_of(model) and n.startswith(_POOLING))
    }


def for_its_user(model: Any) -> nn.Module:
    """In place: a transformers model gets its cache, a true config, and a save that loads again."""
    with_cache_and_widths(model)
    if is_stock(model) and (edits_of(model) or split_experts(model)):
        model.save_pretrained = partial(_save_edited, model)
    return cast(nn.Module, model)


def _save_edited(model: Any, save_directory: Any, **options: Any) -> None:
    """`save_pretrained` in floats, with experts fused and the blocks that stay numbered anew."""
    if not all(isinstance(each, Remove) for each in edits_of(model)):
        raise InputError(
            "No transformers config describes a model with factorised layers or a changed input. "
            "Open the run's folder with automl.load, or use its ONNX or .pt2 file."
        )
    options.pop("state_dict", None)  # A Trainer passes the model's own.
    stock, state = _stock_and_state(model, own_state(model), [], on_load=False)
    if stock.can_generate():
        stock.generation_config = model.generation_config
    stock.to(model.dtype).save_pretrained(save_directory, state_dict=state, **options)


def _stock_and_state(
    model: Any, state: dict[str, Tensor], quantised: list[Quantised], *, on_load: bool
) -> tuple[Any, dict[str, Tensor]]:
    """A stock model without weights, and these tensors as it stores them."""
    stock, blocks = as_stock(model, state)
    targets = defaultdict[Scheme, list[str]](list)
    parts = stored_parts(stock) if any(each.scheme.of_experts for each in quantised) else {}
    for each in quantised:
        del state[f"{each.modules[0]}.weight"]
        own = parts.get(renamed(each.modules[0], blocks))
        for stored in each.parted(own) if own else [each]:
            state |= dict(stored.tensors())
        targets[each.scheme] += [renamed(name, blocks) for name in each.modules]
    state = {
        renamed(name, blocks): each.detach() for name, each in fused_state(model, state).items()
    }
    for name, module in stock.named_modules():
        if is_transposed_linear(module):
            state[f"{name}.weight"] = state[f"{name}.weight"].T
        elif parametrize.is_parametrized(module, "weight") and f"{name}.weight" in state:
            state |= _under_weight_norm(module, state.pop(f"{name}.weight"), name)
    if targets:
        stock.config.quantization_config = quantization_config(targets, on_load=on_load)
    if stock.can_generate():
        for config in (stock.config, getattr(stock.config, "text_config", None) or stock.config):
            config.use_cache = True
    return stock, state


def save_model(model: Any, folder: Path, *, dequantised_on_load: bool) -> None:
    """Saves the weights in their own types, with a config that describes them."""
    dtypes, quantised = dtypes_of(model), quantised_weights(model, on_load=dequantised_on_load)
    state = {name: dtypes.stored(name, each.detach()) for name, each in own_state(model).items()}
    stock, state = _stock_and_state(model, state, quantised, on_load=dequantised_on_load)
    # In a quantised folder, transformers takes experts that are stored one by one for packed.
    has_floats = split_experts(model) and not any(each.scheme.of_experts for each in quantised)
    options = {"save_original_format": not (quantised and has_floats)}
    with quiet_transformers():
        stock.to(dtypes.usual).save_pretrained(folder, state_dict=state, **options)
        saved = json.loads((folder / "config.json").read_bytes())
        config = shared_config(with_older_keys(saved, stock.config))
    (folder / "config.json").write_bytes(_json(config))
    if stock.can_generate():
        # Its own `save_pretrained` would refuse the harmless faults that many models come with.
        settings = json.loads(model.generation_config.to_json_string()) | {"use_cache": True}
        (folder / "generation_config.json").write_bytes(_json(settings))


def _under_weight_norm(module: Any, weight: Tensor, name: str) -> dict[str, Tensor]:
    """The length and the direction from which the stock module computes this weight."""
    length, direction = module.parametrizations.weight[0].right_inverse(weight.float())
    direction = torch.where(length == 0, 1, direction)  # It is divided by its norm.
    parts = enumerate((length, direction))
    return {f"{name}.parametrizations.weight.original{n}": p.to(weight.dtype) for n, p in parts}


def pooling_files(model: Any, *, builds_encoder: bool = True) -> dict[str, bytes]:
    """The files from which sentence-transformers builds the model's pooling, if it has one.

    Its ONNX back end does not build the encoder, and takes no arguments for that.
    """
    if (pooling := pooling_of(model)) is None:
        return {}
    card, dtypes = pooling.card, dtypes_of(model)
    modes: dict[str, Any] = {key: mode in card.modes for mode, key in MODE_KEYS.items()}
    if list(card.modes) != [mode for mode in MODE_KEYS if mode in card.modes]:
        modes = {
            "pooling_mode": card.modes
        }  # The flags, which every release reads, have one order.
    config = {"word_embedding_dimension": model.config.hidden_size, **modes}
    files = {"1_Pooling/config.json": _json(config | {"include_prompt": card.include_prompt})}
    for number, dense in enumerate(card.dense):
        path = f"{number + 2}_Dense"
        activation = getattr(nn, dense.activation)
        settings = {
            "in_features": dense.inputs,
            "out_features": dense.outputs,
            "bias": dense.bias,
            "activation_function": f"{activation.__module__}.{activation.__name__}",
            **({"use_residual": True} if dense.residual else {}),
        }
        tensors = {
            f"{theirs}.{name}": dtypes.stored(f"{_POOLING}{layer}.{name}", each.detach())
            for theirs, layer in pooling.layer_names(number).items()
            for name, each in pooling.get_submodule(layer).named_parameters(recurse=False)
        }
        files |= {
            f"{path}/config.json": _json(settings),
            f"{path}/model.safetensors": save(tensors),
        }
    kinds = [
        "Transformer",
        "Pooling",
        *["Dense"] * len(card.dense),
        *["Normalize"] * card.normalise,
    ]
    modules = [
        {
            "idx": number,
            "name": str(number),
            "path": f"{number}_{kind}" if number else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for number, kind in enumerate(kinds)
    ]
    own: dict[str, Any] = {"max_seq_length": card.longest, "do_lower_case": card.lower_case}
    # Or it would be made anew, with a warning.
    if builds_encoder and getattr(model, "pooler", True) is None:
        own["model_args"] = {"add_pooling_layer": False}
    return files | {"modules.json": _json(modules), "sentence_bert_config.json": _json(own)}


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode()
