"""Fits a checkpoint's tensors to a model, whatever a training tool did to their names."""

import logging
import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from automl.errors import InputError
from automl.models.experts import split_state

_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_USUAL_PREFIXES = ("", "model.", "net.", "network.")
_COUNTERS = ("num_batches_tracked", "total_ops", "total_params", "position_ids", "n_averaged")
_COMPUTED = re.compile(r"parametrizations\.(\w+)\.original[01]?$|(\w+)_(?:orig|g|v)$")
_KEYS_NAMED = 3


def load_state(model: nn.Module, state: Mapping[str, Any], *, strict: bool = True) -> None:
    """`load_state_dict`, with the modules' versions, which loaders such as MNASNet's insist on."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(model.state_dict(), "_metadata", None)
    model.load_state_dict(versioned, strict=strict)


def matched_state(model: nn.Module, saved: Mapping[str, Tensor], origin: str) -> dict[str, Any]:
    """A value for each key of the model's state dict. Raises InputError if they do not fit."""
    wanted = model.state_dict(keep_vars=True)
    state = _renamed(split_state(model, saved), list(wanted), origin)
    for key in wanted.keys() - state.keys():
        if (weight := _pop_computed(model, key, state, wanted)) is not None:
            state[key] = weight
    by_tensor = {id(wanted[key]): value for key, value in state.items() if key in wanted}
    for key, tensor in wanted.items():
        if key not in state and id(tensor) in by_tensor:  # Tied weights are saved once.
            state[key] = by_tensor[id(tensor)]
        elif key not in state and (key.endswith(_COUNTERS) or not isinstance(tensor, Tensor)):
            state[key] = tensor
    unsaved = dict(model.named_buffers()).keys() - wanted.keys()
    for key in [key for key in state if key not in wanted]:
        if key.endswith(_COUNTERS) or key in unsaved:
            del state[key]
    strays = _strays(state, wanted) if wanted.keys() <= state.keys() else []
    state = {key: value for key, value in state.items() if key not in strays}
    if problems := _differences(wanted, state):
        raise InputError(
            f"The weights in {origin} do not fit the model: {'; '.join(problems)}. "
            "Check that model.source and model.args give the model that they were saved from."
        )
    if strays:
        message = "The model has no place for %s in %s, which is left out."
        logging.getLogger(__name__).warning(message, first_few(strays), origin)
    return state


def without_wrappers(key: str) -> str:
    """The name without what `DataParallel`, `torch.compile` and FSDP add at any depth."""
    *modules, last = key.split(".")
    return ".".join([*(part for part in modules if part not in _WRAPPERS), last])


def _renamed(saved: Mapping[str, Tensor], wanted: Sequence[str], origin: str) -> dict[str, Any]:
    """The tensors under the model's names. Those outside its prefix are a harness's own."""
    if set(wanted) <= saved.keys():
        return dict(saved)
    plain = {without_wrappers(key): value for key, value in saved.items()}
    own = {without_wrappers(key): key for key in wanted}
    if len(prefixes := _best_prefixes(plain, own)) > 1:
        raise InputError(
            f"{origin} holds the model several times, under {' and '.join(prefixes)}. "
            "Save the one that you mean, with torch.save(model.state_dict(), 'weights.pt')."
        )
    if prefixes:
        inside = (key for key in plain if key.startswith(prefixes[0]))
        plain = {key.removeprefix(prefixes[0]): plain[key] for key in inside}
    elif len(prefixes := _best_prefixes(own, plain)) == 1:  # It is the model that is wrapped.
        plain = {prefixes[0] + key: value for key, value in plain.items()}
    return {own.get(key, key): value for key, value in plain.items()}


def _best_prefixes(longer: Iterable[str], shorter: Iterable[str]) -> list[str]:
    """The prefixes that turn most of the shorter names into longer ones."""
    names, counts = set(map(_stem, shorter)), Counter[str]()
    for key in set(map(_stem, longer)):
        starts = (0, *(match.end() for match in re.finditer(r"\.", key)))
        counts.update(key[:start] for start in starts if key[start:] in names)
    most = max(counts.values(), default=0)
    best = sorted(prefix for prefix in counts if counts[prefix] == most > len(names) / 2)
    return [prefix for prefix in _USUAL_PREFIXES if prefix in best][:1] or best


def _stem(key: str) -> str:
    """The name of the weight that this tensor helps to compute, or its own."""
    return _COMPUTED.sub(lambda match: match[1] or match[2], key)


def _pop_computed(
    model: nn.Module, key: str, state: dict[str, Any], wanted: Mapping[str, Any]
) -> Tensor | None:
    """The weight that pruning, weight norm or spectral norm would compute from saved tensors."""
    owner, _, name = key.rpartition(".")
    inner = f"{owner}.parametrizations.{name}".lstrip(".")

    def popped(*forms: Sequence[str]) -> list[Tensor]:
        whole = (form for form in forms if all(k in state and k not in wanted for k in form))
        return [state.pop(each).float() for each in next(whole, ())]

    if parts := popped([f"{key}_orig", f"{key}_mask"], [f"{inner}.original", f"{inner}.0.mask"]):
        return parts[0] * parts[1]
    if parts := popped([f"{key}_g", f"{key}_v"], [f"{inner}.original0", f"{inner}.original1"]):
        length, direction = parts
        return length * direction / direction.square().sum_to_size(length.shape).sqrt()
    if parts := popped(
        [f"{key}_orig", f"{key}_u", f"{key}_v"],
        [f"{inner}.original", f"{inner}.0._u", f"{inner}.0._v"],
    ):
        weight, left, right = parts
        outputs = int(getattr(model.get_submodule(owner), "transposed", False))
        return weight / torch.dot(left, weight.movedim(outputs, 0).flatten(1) @ right)
    return None


def _strays(state: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Keys that lie beside the model and hold no layer, such as a loss's class weights.

    A further layer means that the file is another model's, unless it is an auxiliary head.
    """
    parts: dict[str, list[str]] = {}
    for key in state:
        parts.setdefault(key.partition(".")[0], []).append(key)

    def is_stray(top: str, keys: Sequence[str]) -> bool:
        if top.isdigit() or any(key in wanted for key in keys):
            return False
        has_layer = any(state[key].ndim > 1 or key.endswith(".bias") for key in keys if "." in key)
        return not has_layer or bool(re.match(r"(?i)aux|loss|criterion|ema\b|teacher", top))

    return [key for top, keys in parts.items() if is_stray(top, keys) for key in keys]


def _differences(wanted: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> list[str]:
    keys = {
        "missing": [key for key in wanted if key not in saved],
        "unexpected": [key for key in saved if key not in wanted],
        "of another shape": [
            f"{key} is {list(saved[key].shape)} in the file and {list(each.shape)} in the model"
            for key, each in wanted.items()
            if key in saved and _has_shape(each) and saved[key].shape != each.shape
        ],
    }
    return [f"{len(found)} {kind} ({first_few(found)})" for kind, found in keys.items() if found]


def _has_shape(value: object) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def first_few(keys: Sequence[str]) -> str:
    """The first names, for a message."""
    return ", ".join(keys[:_KEYS_NAMED]) + (", ..." if len(keys) > _KEYS_NAMED else "")
