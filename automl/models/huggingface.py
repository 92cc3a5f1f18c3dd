"""Models of the transformers library: from safetensors only, and with no code but its own."""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from automl.config.inputs import split_library
from automl.errors import InputError, did_you_mean, import_extra
from automl.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, is_adapter
from automl.models.dequantising import in_float, loading_settings
from automl.models.experts import with_split_experts
from automl.models.frozen_norms import with_real_norms
from automl.models.origins import Origin, note_origin
from automl.models.plain_linear import with_plain_linears
from automl.models.torch_state import seeded
from automl.models.user_code import blamed_on_input
from automl.runs.model_card import CARD_FILE, WEIGHTS_FILE

_CONFIG_FILE = "config.json"
_MISSING = "_automl_missing_weights"
_GENERATION, _QUANTISATION = "generation_config", "quantization_config"
# Each of these can name code or a pickle to fetch, such as an attention kernel on the hub.
_UNSAFE_KEYS = ("_implementation", "auto_map", "custom_pipelines", "transformers_weights")
_UNUSED_KEYS = (*_UNSAFE_KEYS, _QUANTISATION)
"""A quantiser may fetch kernels too, so one is named only where it is known to be undone."""
_OWN_CODE = "Its own code is never run: build it in a file.py:callable if you trust it."


def hf_location(source: str) -> str | None:
    """The hub name or the folder, if the source is a transformers model."""
    if library_and_name := split_library(source):
        return library_and_name[1] if library_and_name[0] == "hf" else None
    has_config = Path(source, _CONFIG_FILE).is_file() or is_adapter(source)
    # A model folder has a config for the loaders of its ONNX file.
    is_ours = all(Path(source, name).is_file() for name in (CARD_FILE, WEIGHTS_FILE))
    return source if Path(source).is_absolute() and has_config and not is_ours else None


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The transformers module, with its warnings and progress bars off for the block."""
    transformers = import_extra("transformers", "hf")
    log = transformers.utils.logging
    level, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield transformers
    finally:
        log.set_verbosity(level)
        if had_bars:
            log.enable_progress_bar()


def load_pretrained(location: str, args: Mapping[str, Any]) -> nn.Module:
    """Loads a model from the hub or a folder.

    `args` are `revision`, `architecture` (a class of the library) and keys of the config. For a
    PEFT adapter they apply to its base model, which `base` may name.
    """
    origin = Origin(location, str(args.get("revision", "main")))
    if (folder := _adapter_folder(*origin)) is None:
        return _load(location, args, None)
    adapter, changes = Adapter.read(folder, origin), dict(args)
    base = str(changes.pop("base", None) or adapter.config.get("base_model_name_or_path") or "")
    if not base or (base.startswith((".", "/")) and not Path(base).is_dir()):
        raise InputError(
            f"The base model of the adapter in {location} is not at {base!r}. "
            "Set model.args.base to its name or its folder."
        )
    changes["revision"] = adapter.config.get("revision") or "main"
    return _load(base, changes, adapter)


def _adapter_folder(location: str, revision: str) -> Path | None:
    """Where the adapter's files are, if the location holds one and no whole model."""
    if Path(location).is_dir():
        is_whole = Path(location, _CONFIG_FILE).is_file() and any(
            Path(location).glob("model*.safetensors")
        )
        return Path(location) if is_adapter(location) and not is_whole else None
    with quiet_transformers() as transformers:
        for name in (_CONFIG_FILE, ADAPTER_CONFIG, ADAPTER_WEIGHTS[0]):
            with suppress(OSError, ValueError):  # Loading the model says what is wrong.
                file = transformers.utils.cached_file(location, name, revision=revision)
                if name != ADAPTER_CONFIG:
                    return None if name == _CONFIG_FILE else Path(file).parent
    return None


def _load(location: str, args: Mapping[str, Any], adapter: Adapter | None) -> nn.Module:
    changes = dict(args)
    revision = str(changes.pop("revision", "main"))
    advice = "Check the name, the network, and that the model has safetensors weights."
    with quiet_transformers() as transformers, blamed_on_input(f"Loading {location}", advice):
        stored, _ = transformers.PreTrainedConfig.get_config_dict(location, revision=revision)
        if not stored:
            raise InputError(f"{location} has no {_CONFIG_FILE}, so it is no transformers model.")
        if adapter is not None:
            changes.setdefault("architecture", adapter.architecture(stored.get("model_type", "")))
            changes |= {"num_labels": adapter.classes} if adapter.classes else {}
        if architecture := changes.pop("architecture", None):
            stored["architectures"] = [architecture]
        model_class, config = _class_and_config(transformers, stored, location)
        if quantised := _harmless(stored.get(_QUANTISATION)):
            setattr(config, _QUANTISATION, loading_settings(quantised, location))
        for key, value in changes.items():
            if not hasattr(config, key):
                hint = did_you_mean(key, [*config.to_dict(), "revision", "architecture"])
                raise InputError(f"model.args.{key} is not a setting of {location}.{hint}")
            setattr(config, key, value)
        with redirect_stderr(io.StringIO()) if quantised else nullcontext():  # Progress bars.
            model, report = model_class.from_pretrained(
                location,
                config=config,
                revision=revision,
                use_safetensors=True,
                use_kernels=False,  # They are code from the hub, fetched once it is on a GPU.
                dtype="auto",
                output_loading_info=True,
            )
            model = in_float(model) if quantised else model
    note_origin(model, Origin(location, revision))
    if adapter is not None:
        adapter.merge_into(model)
    missing = set(report["missing_keys"]) - set(adapter.tensors if adapter else ())
    setattr(model, _MISSING, sorted(missing))
    return model


def missing_weights(model: nn.Module) -> list[str]:
    """The weights that `load_pretrained` did not find, and which are therefore random."""
    return list(getattr(model, _MISSING, ()))


def stored_config(model: Any) -> dict[str, Any]:
    """What `build_from_config` needs."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    if model.can_generate():
        config[_GENERATION] = json.loads(model.generation_config.to_json_string())
    return {**config, "architectures": [type(model).__name__]}


def build_from_config(stored: Mapping[str, Any]) -> nn.Module:
    """The architecture without its weights. The config may come from an untrusted file."""
    advice = "Install the release of transformers that the config names."
    with quiet_transformers() as transformers, seeded(0), blamed_on_input("Rebuilding", advice):
        own = {key: value for key, value in stored.items() if key != _GENERATION}
        model_class, config = _class_and_config(transformers, own, "The stored model")
        model = model_class(config).float()
        if settings := stored.get(_GENERATION):
            model.generation_config = transformers.GenerationConfig.from_dict(_harmless(settings))
        return model


def _class_and_config(transformers: Any, stored: Mapping[str, Any], where: str) -> tuple[Any, Any]:
    names = stored.get("architectures")
    if not names:
        raise InputError(
            f"{where} does not name its class. Set model.args.architecture to one, such as "
            "BertForSequenceClassification."
        )
    found = getattr(transformers, str(names[0]), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise InputError(f"{where} is a {names[0]}, which transformers lacks. {_OWN_CODE}")
    model_class: Any = found
    return model_class, model_class.config_class.from_dict(_harmless(stored))


def _harmless(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {
        key: _harmless(each)
        for key, each in value.items()
        if not any(unsafe in str(key) for unsafe in _UNUSED_KEYS)
    }


def is_transformers_model(module: nn.Module) -> bool:
    return any(_is_theirs(each, "PreTrainedModel") for each in type(module).__mro__)


def has_head(model: nn.Module, head: str) -> bool:
    """Whether it is a transformers model for this purpose, such as `TokenClassification`."""
    names = (each.__name__ for each in type(model).__mro__)
    return is_transformers_model(model) and any(each.endswith(f"For{head}") for each in names)


def computed_buffer_dtypes(model: nn.Module) -> dict[str, torch.dtype]:
    """The float32 buffers that transformers computes and never narrows, as rotary frequencies."""
    saved = model.state_dict().keys()
    return {
        name: buffer.dtype
        for owner, module in model.named_modules()
        if is_transformers_model(module)
        for name, buffer in module.named_buffers(owner)
        if buffer.dtype == torch.float32 and name not in saved
    }


def is_language_model(model: Any) -> bool:
    """Whether it is a transformers model that continues a text."""
    is_theirs = is_transformers_model(model)
    return is_theirs and model.can_generate() and not model.config.is_encoder_decoder


def make_compressible(model: nn.Module) -> nn.Module:
    """In place: GPT-2's `Conv1D` and fused experts become `Linear`s; caches and hub kernels go."""
    linears: dict[nn.Module, nn.Linear] = {}
    for parent in list(model.modules()):
        config = getattr(parent, "config", None) if is_transformers_model(parent) else None
        if config is not None and getattr(config, "use_cache", False):
            config.use_cache = False
        if config is not None and getattr(parent, "use_kernels", False):
            cast(Any, parent).use_kernels = False
        for name, child in list(parent.named_children()):
            if is_transposed_linear(child):
                setattr(parent, name, linears.setdefault(child, _as_linear(child)))
    return with_real_norms(with_plain_linears(with_split_experts(model)))


def is_transposed_linear(module: nn.Module) -> bool:
    return _is_theirs(type(module), "Conv1D")


def _is_theirs(kind: type, name: str) -> bool:
    """By name, so that other models need no import of the library."""
    return kind.__name__ == name and kind.__module__.startswith("transformers.")


def _as_linear(layer: Any) -> nn.Linear:
    inputs, outputs = layer.weight.shape
    linear = nn.Linear(inputs, outputs, device="meta")
    linear.weight = nn.Parameter(layer.weight.detach().T.contiguous(), layer.weight.requires_grad)
    linear.bias = layer.bias
    return linear.train(layer.training)
