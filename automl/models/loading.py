"""Building the model that a job names."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from automl.config.inputs import IN_MEMORY, ModelSettings, split_callable, split_library
from automl.errors import InputError, did_you_mean, import_extra
from automl.models.adapters import Adapter, is_adapter
from automl.models.checkpoints import load_weights
from automl.models.folding import fold_weights, with_dense_tensors
from automl.models.huggingface import hf_location, load_pretrained, make_compressible
from automl.models.torch_state import seeded
from automl.models.user_code import blamed_on_input, call_user_code
from automl.zoo import catalog

_FORMS = (
    "file.py:callable, package.module:callable, zoo:NAME, torchvision:NAME, timm:NAME, hf:NAME, "
    "or the path of a transformers folder or a run's model folder"
)
_PLAIN_NAME = re.compile(r"[\w.+-]*")
_TIMM_LOADING_ARGS = ("pretrained", "checkpoint_path", "cache_dir")
_TIMM_CONFIG_ARGS = ("pretrained_cfg", "pretrained_cfg_overlay")
_TIMM_SHAPE_KEYS = ("num_classes", "input_size", "fixed_input_size", "global_pool")


def load_model(settings: ModelSettings) -> nn.Module:
    """The model with its weights, on the CPU and in eval mode."""
    return with_weights(_build(settings.source, settings.args), settings.weights)


def with_weights(model: nn.Module, path: str | None) -> nn.Module:
    """The model made compressible, with weights that were saved before or after that change."""
    if path is not None and is_adapter(path):
        Adapter.read(Path(path)).merge_into(model)
    elif path is not None:
        try:
            load_weights(model, Path(path))
        except InputError:
            layers = list(model.modules())
            if list(make_compressible(model).modules()) == layers and not fold_weights(model):
                raise
            load_weights(model, Path(path))
    return with_dense_tensors(make_compressible(model))


def is_library_source(source: str) -> bool:
    """Whether the model can be rebuilt with no user's code, file or download."""
    library, name = split_library(source) or ("", "")
    return library in ("zoo", "torchvision", "timm") and bool(_PLAIN_NAME.fullmatch(name))


def build_architecture(source: str, args: Mapping[str, Any]) -> nn.Module:
    """A library model without its weights. The arguments may come from an untrusted file."""
    if not is_library_source(source):
        raise InputError(
            f"{source} is not a zoo:, torchvision: or timm: model, so it cannot be rebuilt "
            "without running its code. Pass a fresh original model."
        )
    library = source.partition(":")[0].lower()
    if library == "timm":
        args = _without_timm_files(args)
    for key, value in args.items():
        if not _is_plain(value):
            raise InputError(
                f"The stored argument {key}={value!r} of {source} is not a plain number, name or "
                "list, so it is not trusted. Pass a fresh original model."
            )
    if library != "torchvision":
        return _build(source, args)
    with _torchvision_loads_nothing():
        return _build(source, args)


@contextmanager
def _torchvision_loads_nothing() -> Iterator[None]:
    """Turns off torchvision's downloading and loading of weights, for which it has no option.

    Leaving out `weights` would not do, as it also sets the classes, input size and kind of norm.
    """
    weights_class = import_extra("torchvision").models.WeightsEnum
    module_class: Any = nn.Module
    download, load = weights_class.get_state_dict, module_class.load_state_dict
    weights_class.get_state_dict = lambda *_, **__: {}
    module_class.load_state_dict = lambda *_, **__: None
    try:
        yield
    finally:
        weights_class.get_state_dict, module_class.load_state_dict = download, load


def _without_timm_files(args: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in args.items() if key not in _TIMM_LOADING_ARGS}
    for key in _TIMM_CONFIG_ARGS:
        if isinstance(kept.get(key), Mapping):
            kept[key] = {name: kept[key][name] for name in _TIMM_SHAPE_KEYS if name in kept[key]}
    return kept


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return bool(_PLAIN_NAME.fullmatch(value))
    return value is None or isinstance(value, int | float)


def _build(source: str, args: Mapping[str, Any]) -> nn.Module:
    if source == IN_MEMORY:
        raise InputError(f"This job's model was passed from Python. Set model.source to {_FORMS}.")
    if (location := hf_location(source)) is not None:
        with seeded(0):
            model = load_pretrained(location, args)
    elif library_and_name := split_library(source):
        advice = (
            "Check model.args. Where pretrained weights cannot be downloaded, give model.weights, "
            "or set model.random_weights=true."
        )
        with seeded(0), blamed_on_input(f"Building {source}", advice):
            model = _from_library(*library_and_name, args)
    elif split_callable(source):
        model = call_user_code(source, args, "model")
    else:
        is_weights = source.endswith((".pt", ".pth", ".th", ".safetensors"))
        hint = " A file of weights goes in model.weights." if is_weights else ""
        raise InputError(f"model.source {source!r} names no model. Write {_FORMS}.{hint}")
    if not isinstance(model, nn.Module):
        raise InputError(f"{source} returned a {type(model).__name__}. Return a torch.nn.Module.")
    return unwrap(model).cpu().eval()


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `DataParallel` or `torch.compile`."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrap(inner)


def _from_library(library: str, name: str, args: Mapping[str, Any]) -> nn.Module:
    if library == "zoo":
        return catalog.build(name, **args)
    if library == "torchvision":
        models = import_extra(library).models
        _check_listed(library, name.lower(), models.list_models())
        return models.get_model(name, **args)
    timm = import_extra(library)
    if ":" not in name and not timm.is_model(name):
        _check_listed(library, name, timm.list_models())
    return timm.create_model(name, **args)


def _check_listed(library: str, name: str, names: list[str]) -> None:
    if name not in names:
        hint = did_you_mean(name, names, count=3) or f" See {library}'s list_models()."
        raise InputError(f"{library} has no model {name!r}.{hint}")
