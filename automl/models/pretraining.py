"""Where a library model's weights come from: its library, the job or, if asked for, chance."""

import logging
from typing import Any

from torch import nn

from automl.config.inputs import ModelSettings, split_library
from automl.errors import InputError
from automl.models.adapters import is_adapter
from automl.models.huggingface import hf_location, missing_weights
from automl.models.state_matching import first_few

_PRETRAINED: dict[str, dict[str, Any]] = {
    "timm": {"pretrained": True},
    "torchvision": {"weights": "DEFAULT"},
}
_WEIGHT_ARGS = ("pretrained", "weights", "checkpoint_path")


def with_library_weights(settings: ModelSettings) -> ModelSettings:
    """The settings with the arguments that fetch the library's weights, unless the job has a say.

    timm's models on the hub are built by timm, whose config says how to read images.
    """
    if (location := hf_location(settings.source) or "").startswith("timm/"):
        args = {"pretrained": True, **settings.args}
        return settings.model_copy(update={"source": location.replace("/", ":", 1), "args": args})
    has_say = settings.random_weights or settings.args.keys() & _WEIGHT_ARGS
    if has_say or _has_whole_file(settings):
        return settings
    args = settings.args | _PRETRAINED.get(_library(settings), {})
    return settings.model_copy(update={"args": args})


def has_weights(settings: ModelSettings) -> bool:
    """Whether settings from `with_library_weights` name any weights."""
    named = (settings.weights, hf_location(settings.source), *map(settings.args.get, _WEIGHT_ARGS))
    return any(named)


def require_weights(model: nn.Module, settings: ModelSettings, *, may_be_random: bool) -> None:
    """Raises InputError if some of a library model's weights are random, and nobody asked."""
    if _has_whole_file(settings):
        return
    if _library(settings) == "zoo" and not (may_be_random or settings.random_weights):
        raise InputError(
            f"{settings.source} comes without weights. Give them in model.weights (`automl train` "
            "makes some), or set model.random_weights=true."
        )
    if not (missing := missing_weights(model) or _new_head(model, settings)):
        return
    lack = f"{settings.source} has no weights for {first_few(missing)}"
    # An encoder's pooler only feeds a second output, and many checkpoints are saved without it.
    is_spare = all(name.startswith("pooler.") for name in missing)
    if not (may_be_random or settings.random_weights or is_spare):
        raise InputError(
            f"{lack}, which would be random. Check model.args, give all the weights in "
            "model.weights, or set model.random_weights=true."
        )
    logging.getLogger(__name__).warning("%s, which start at random.", lack)


def _library(settings: ModelSettings) -> str:
    return (split_library(settings.source) or ("", ""))[0]


def _has_whole_file(settings: ModelSettings) -> bool:
    return settings.weights is not None and not is_adapter(settings.weights)


def _new_head(model: Any, settings: ModelSettings) -> list[str]:
    """Given another number of classes, timm drops the classifier's weights without a word."""
    if _library(settings) != "timm" or not settings.args.get("pretrained"):
        return []
    config = model.pretrained_cfg
    trained = config.get("num_classes", 0) - config.get("label_offset", 0)
    is_kept = model.num_classes in (0, trained, config.get("num_classes"))
    if is_kept or settings.args.get("checkpoint_path"):
        return []
    return [f"a classifier of {model.num_classes} classes"]
