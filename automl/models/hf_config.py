"""Describing a compressed transformers model by its config.

A config has one number for each list of blocks, and one width or number of heads for all blocks.
Which tensors a key sizes is found by building the architecture, without weights, with the key
changed, so no model family is named here.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from automl.errors import InputError
from automl.models.cloning import unique_state
from automl.models.edits import Removed, edits_of
from automl.models.folding import computing_tensors, fold_weights
from automl.models.huggingface import is_transformers_model, make_compressible, quiet_transformers

_WIDTH_KEY = re.compile(
    r"(\w+_)?intermediate_size|hidden_dim|n_inner|d_ff|(\w+_)?ffn_(dim|hidden_size)"
)
_DEPTH_KEY = re.compile(r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?")
_HEADS, _SHARED_HEADS = "num_attention_heads", "num_key_value_heads"
_PER_LAYER = "per_layer_config"

Changes = dict[str, Any]
"""New values for keys of a config. A nested config's are dotted, as `text_config.head_dim` is."""


@dataclass(frozen=True)
class Width:
    """Keys of a config that together set one size in every block."""

    per_unit: Mapping[str, int]
    """What each key is at a size of 1."""
    fixed: Changes
    """Keys that must be stated, or they would follow the size."""
    axes: Mapping[tuple[str, int], int]
    """For each dimension of a tensor that it sizes, what one unit adds."""

    def changes(self, units: int) -> Changes:
        return {**self.fixed, **{key: units * each for key, each in self.per_unit.items()}}

    def units_in(self, tensors: Mapping[str, Tensor]) -> set[int]:
        """The sizes that these tensors have. A config can describe only one."""
        found = ((tensors.get(name), dim, each) for (name, dim), each in self.axes.items())
        return {tensor.shape[dim] // each for tensor, dim, each in found if tensor is not None}


def configs_in(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A config and all those nested in it, each with what its keys start with."""
    yield prefix, config
    for name in config.sub_configs:
        if hasattr(inner := getattr(config, name, None), "sub_configs"):
            yield from configs_in(inner, f"{prefix}{name}.")


def _update(config: Any, changes: Changes) -> Any:
    configs = dict(configs_in(config))
    for key, value in changes.items():
        outer, dot, name = key.rpartition(".")
        setattr(configs[outer + dot], name, value)
    return config


def skeleton(model: Any, changes: Changes) -> Any:
    """The model's stock architecture with these changes to its config, on the meta device."""
    config = _update(copy.deepcopy(model.config), changes)
    with quiet_transformers(), torch.device("meta"):
        return type(model)(config)


def is_valid(model: Any, changes: Changes) -> bool:
    """Whether transformers would read the config. Llama's heads must divide its hidden size."""
    try:
        with quiet_transformers():
            type(model.config).from_dict(_update(copy.deepcopy(model.config), changes).to_dict())
    except Exception:  # Each config raises what it likes.
        return False
    return True


def widths_of(model: Any) -> list[Width]:
    """The sizes that the model's config can set."""
    named = (each for nested in configs_in(model.config) for each in _named_widths(*nested))
    return [width for width in (_measured(model, each) for each in named) if width.axes]


def _named_widths(prefix: str, config: Any) -> Iterator[Width]:
    """The keys that are named as widths are, not yet measured."""
    stored, names = config.to_dict(), config.attribute_map
    yield from (Width({prefix + key: 1}, {}, {}) for key in stored if _WIDTH_KEY.fullmatch(key))

    def stated(key: str) -> Any:
        """A config raises when asked for a key that some layers overrule."""
        return stored[key] if key in stored else getattr(config, key, None)

    if isinstance(heads := stated(_HEADS), int):
        shared = stated(_SHARED_HEADS) or 1
        own = {_HEADS: heads // shared, _SHARED_HEADS: 1} if shared > 1 else {_HEADS: 1}
        size = stated("head_dim") or (stated("hidden_size") or 0) // heads
        per_unit = {prefix + names.get(key, key): each for key, each in own.items()}
        yield Width(per_unit, {f"{prefix}head_dim": size}, {})


def _measured(model: Any, width: Width) -> Width:
    try:
        one, two = (_shapes(model, width.changes(units)) for units in (1, 2))
    except Exception:  # The model's own code refuses the size, so its config cannot set it.
        return width
    axes = {
        (name, dim): size
        for name, shape in one.items()
        for dim, size in enumerate(shape)
        if two[name][dim] == 2 * size
    }
    return Width(width.per_unit, width.fixed, axes)


def _stock_state(model: Any, changes: Changes) -> dict[str, Tensor]:
    """The skeleton's tensors under the names that they have in the model."""
    built = make_compressible(skeleton(model, changes))
    if not computing_tensors(model):
        fold_weights(built)
    return unique_state(built)


def _shapes(model: Any, changes: Changes) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in _stock_state(model, changes).items()}


def depth_keys(model: Any) -> dict[str, str]:
    """For each list of blocks, by its module's name, the key of the config that counts them."""
    found = {}
    counts = (
        (prefix + key, count)
        for prefix, config in configs_in(model.config)
        for key, count in config.to_dict().items()
        if (_DEPTH_KEY.fullmatch(key) or key == "depth") and type(count) is int
    )
    for key, count in counts:
        try:
            shorter = skeleton(model, with_blocks(model, key, list(range(1, count))))
        except Exception:  # The model's own code refuses to have fewer.
            continue
        for name, blocks in shorter.named_modules():
            if isinstance(blocks, nn.ModuleList) and _length(model, name) == len(blocks) + 1:
                found[name] = key
    return found


def _length(model: nn.Module, name: str) -> int | None:
    try:
        return len(list(model.get_submodule(name).children()))
    except AttributeError:  # It was inside a block that has been removed.
        return None


def with_blocks(model: Any, key: str, kept: list[int]) -> Changes:
    """The changes that leave only these blocks, and their entries in lists like layer_types."""
    outer, dot, own = key.rpartition(".")
    config = dict(configs_in(model.config))[outer + dot].to_dict()
    changes: Changes = {own: len(kept)} | {
        name: [value[index] for index in kept]
        for name, value in config.items()
        if "layer" in name and isinstance(value, list) and len(value) == config[own]
    }
    if special := {int(place): each for place, each in (config.get(_PER_LAYER) or {}).items()}:
        changes[_PER_LAYER] = {new: special[old] for new, old in enumerate(kept) if old in special}
    return {outer + dot + name: value for name, value in changes.items()}


def kept_blocks(blocks: nn.Module) -> list[int]:
    """The places of the blocks that have not been removed from a list."""
    return [
        index for index, block in enumerate(blocks.children()) if not isinstance(block, Removed)
    ]


def width_changes(model: Any, state: Mapping[str, Tensor]) -> Changes:
    """What the config needs in order to have the widths of these tensors, where they have one."""
    stock = _stock_state(model, {})
    if all(stock[name].shape == each.shape for name, each in state.items() if name in stock):
        return {}
    changes: Changes = {}
    for width in widths_of(model):
        if len(units := width.units_in(state)) == 1 and units != width.units_in(stock):
            changes |= width.changes(*units)
    return changes


def as_stock(model: Any, state: Mapping[str, Tensor]) -> tuple[Any, dict[str, str]]:
    """A skeleton that takes the model's tensors, and the new name of each block that stays.

    Raises InputError if no config describes the tensors.
    """
    changes, blocks = width_changes(model, state), dict[str, str]()
    for name, key in depth_keys(model).items() if edits_of(model) else ():
        kept = kept_blocks(model.get_submodule(name))
        changes |= with_blocks(model, key, kept)
        blocks |= {f"{name}.{old}": f"{name}.{new}" for new, old in enumerate(kept)}
    expected = _shapes(model, changes)
    is_readable = is_valid(model, changes)
    for name, tensor in state.items():
        if expected.get(renamed(name, blocks)) != tensor.shape or not is_readable:
            raise InputError(
                f"No config of {type(model).__name__} describes {name}: a config gives all blocks "
                "the same layers and widths."
            )
    return skeleton(model, changes), blocks


def renamed(name: str, blocks: Mapping[str, str]) -> str:
    """A tensor's or module's name once the blocks are numbered anew."""
    parts = name.split(".")
    for depth in range(1, len(parts) + 1):
        if new := blocks.get(".".join(parts[:depth])):
            return ".".join([new, *parts[depth:]])
    return name


def with_cache_and_widths(model: Any) -> None:
    """In place: a transformers model gets its cache back, and a config with its new widths."""
    if is_transformers_model(model) and model.can_generate():
        model.generation_config.use_cache = True
        for config in (each.config for each in model.modules() if is_transformers_model(each)):
            # T5's encoder has a config of its own, and refuses a cache.
            is_encoder = config is not model.config and not getattr(config, "is_decoder", True)
            if hasattr(config, "use_cache") and not is_encoder:
                config.use_cache = True
    if is_stock(model) and (changes := width_changes(model, unique_state(model))):
        _update(model.config, changes if is_valid(model, changes) else {})


def is_stock(model: nn.Module) -> bool:
    """Whether it is of one of the transformers library's own classes."""
    return is_transformers_model(model) and type(model).__module__.startswith("transformers.")


def block_traits(block: nn.Module) -> list[Any]:
    """How a block is built, but for its place."""
    return [
        (name, type(module), key, value)
        for name, module in block.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, int | float | str) and key not in ("layer_idx", "layer_id")
    ]
