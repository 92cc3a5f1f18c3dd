"""Preprocessing defaults that a pretrained model states for itself. The job's settings win."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn

from automl.config.inputs import DataSettings, ModelSettings, split_library
from automl.errors import import_extra
from automl.models.huggingface import is_language_model, is_transformers_model, quiet_transformers
from automl.models.origins import TOKENIZER_FILES, origin_with, origins_of
from automl.models.pooling import pooling_of

_PIXEL_KEYS = ("mean", "std", "size", "resize", "crop", "interpolation", "channels")
LONGEST_SIDE = "longest_side"
"""Among a processor's pixels, if it keeps an image's shape and limits its longer side."""
IMAGENET_CLASSES = 1000
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_PILLOW_BICUBIC = 3

Targets = Literal["auto", "classes", "masks", "values", "none", "other"]
"""What a task takes the labels in files for. Under `none`, each text of a row is a sample."""


@dataclass(frozen=True)
class Conventions:
    """How a model expects its inputs to be prepared, and what its classes are called."""

    pixels: dict[str, Any] = field(default_factory=dict)
    """Settings of the data section, for images."""
    classes: list[str] | None = None
    tokenizer: str | None = None
    """A hub name or a folder."""
    revision: str = "main"
    length: int | None = None
    longest: int | None = None
    """The most tokens that the model has positions for."""
    arguments: tuple[str, ...] = ()
    predicts_next_token: bool = False
    lower_case: bool = False
    from_job: bool = False
    """Whether an earlier job normalised like this, whatever kind of array its inputs were."""
    targets: Targets = "auto"
    may_guess: bool = False
    """Whether the job lets it score no better than chance, as a training does."""
    is_untrained: bool = False
    pad_id: int | None = None
    """The token that its config takes for padding."""

    def filled(self, settings: DataSettings, *, normalise: bool = True) -> DataSettings:
        """The job's settings for images, with the model's in place of those left out."""
        given = {key: value for key, value in self.pixels.items() if value is not None}
        given.pop(LONGEST_SIDE, None)
        if not (normalise or self.from_job):
            given = {key: value for key, value in given.items() if key not in ("mean", "std")}
        if settings.size and given.get("resize") and given.get("size"):
            # The same share of the image is cropped at the job's size.
            shorter = settings.size if isinstance(settings.size, int) else min(settings.size)
            given["resize"] = shorter * given["resize"] // min(given["size"])
        unset = {key: value for key, value in given.items() if getattr(settings, key) is None}
        return DataSettings.model_validate(settings.model_dump() | unset)


def conventions_of(model: nn.Module, settings: ModelSettings) -> Conventions:
    """Read from the model's library: transformers, timm or torchvision."""
    if is_transformers_model(model):
        is_vision = getattr(model, "main_input_name", None) == "pixel_values"
        own = origin_with(model, *(_PROCESSOR_FILES if is_vision else TOKENIZER_FILES))
        location, revision = own or next(reversed(origins_of(model)), (None, "main"))
        pixels = _processor_pixels(location, revision) if location and is_vision else {}
        return _of_transformers(model, pixels=pixels, tokenizer=location, revision=revision)
    library, name = split_library(settings.source) or ("", "")
    # Without a tag or a download, timm's config describes weights that the model does not have.
    if library == "timm" and (settings.args.get("pretrained") or "." in name or ":" in name):
        return _of_timm(model)
    if library == "torchvision":
        return _of_torchvision(name, settings.args)
    return Conventions()


def stored_conventions(
    model: nn.Module, preprocessing: Mapping[str, Any], tokenizer: str | None
) -> Conventions:
    """Those of a model folder, which are what its own job used."""
    keys = _PIXEL_KEYS if preprocessing.get("channels") in (1, 3) else ("mean", "std")
    stored: dict[str, Any] = {
        "pixels": {key: preprocessing.get(key) for key in keys},
        "from_job": True,
        "classes": preprocessing.get("classes"),
        "length": preprocessing.get("length"),
        "tokenizer": tokenizer,
    }
    if is_transformers_model(model):
        return _of_transformers(model, **{key: each for key, each in stored.items() if each})
    return Conventions(**stored)


def _of_transformers(model: Any, **known: Any) -> Conventions:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    labels = getattr(model.config, "id2label", None) or {}
    names = [str(labels[key]) for key in sorted(labels, key=int)]
    is_named = any(name != f"LABEL_{number}" for number, name in enumerate(names))
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    # A model that also reads pictures or sound is a causal one, given text alone.
    continues_text = is_language_model(model) and model.main_input_name == "input_ids"
    found: dict[str, Any] = {
        "classes": names if is_named else None,
        "longest": _positions(model),
        "pad_id": getattr(
            model.config, "pad_token_id", getattr(_text(model), "pad_token_id", None)
        ),
        "arguments": tuple(inspect.signature(model.forward).parameters),
        "predicts_next_token": continues_text
        or any(kind.__name__ in causal for kind in type(model).__mro__),
    }
    if pooling := pooling_of(model):
        found["longest"] = pooling.card.longest or found["longest"]
        found["lower_case"] = pooling.card.lower_case
    return Conventions(**(found | known))


def _text(model: Any) -> Any:
    """The config of the model's language part, which may be nested in its own."""
    return getattr(model.config, "text_config", None) or model.config


def _positions(model: Any) -> int | None:
    """RoBERTa and its kin number their tokens from after the padding's position."""
    count = getattr(_text(model), "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return count if count is None or padding is None else count - padding - 1


def use_padding(model: Any, pad_id: int) -> None:
    """Tells a classifier that reads the last real token what the texts are padded with."""
    is_classifier = type(model).__name__.endswith("ForSequenceClassification")
    if is_classifier and is_transformers_model(model):
        config = model.config.get_text_config()
        # Such classifiers call their head `score`. An encoder's own padding token is built in.
        if hasattr(model, "score") or getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = pad_id


def _processor_pixels(location: str, revision: str) -> dict[str, Any]:
    with quiet_transformers() as transformers:
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(
                location, revision=revision, trust_remote_code=False
            )
        except (OSError, ValueError):  # The model comes without one.
            return {}
    settings = processor.to_dict()
    pixels: dict[str, Any] = {}
    if settings.get("do_normalize"):
        mean, std = (settings[key] for key in ("image_mean", "image_std"))
        mean, std = ([each] if isinstance(each, int | float) else each for each in (mean, std))
        pixels |= {"mean": mean, "std": std, "channels": 3 if len(mean) == 3 else None}
    if settings.get("do_resize"):
        is_bicubic = settings.get("resample") == _PILLOW_BICUBIC
        pixels |= {"interpolation": "bicubic" if is_bicubic else "bilinear", **_sizes(settings)}
    return pixels


def _sizes(processor: Mapping[str, Any]) -> dict[str, Any]:
    size = dict(processor.get("size") or {})
    shorter = size.get("shortest_edge")
    if processor.get("do_center_crop") and (crop := dict(processor.get("crop_size") or {})):
        side = max(shorter or size.get("height") or 0, min(crop["height"], crop["width"]))
        return {"size": (crop["height"], crop["width"]), "resize": side}
    if size.get("height"):
        return {"size": (size["height"], size["width"]), "crop": False}
    if shorter and processor.get("crop_pct"):  # ConvNeXt's, which stops cropping at 384 pixels.
        if shorter >= 384:
            return {"size": (shorter, shorter), "crop": False}
        return {"size": (shorter, shorter), "resize": int(shorter / processor["crop_pct"])}
    if shorter and size.get("longest_edge"):
        return {"size": (shorter, shorter), LONGEST_SIDE: size["longest_edge"]}
    return {"size": (shorter, shorter)} if shorter else {}


def _of_timm(model: Any) -> Conventions:
    data = import_extra("timm").data
    config = data.resolve_model_data_config(model)
    channels, *size = config["input_size"]
    first = next((each for each in model.modules() if isinstance(each, nn.Conv2d)), None)
    size = list(getattr(getattr(model, "patch_embed", None), "img_size", None) or size)
    pixels = {
        "size": tuple(size),
        "resize": max(int(min(size) / config["crop_pct"]), min(size)),
        "crop": config.get("crop_mode") != "squash",
        "interpolation": "bicubic" if config["interpolation"] == "bicubic" else "bilinear",
    }
    if channels in (1, 3) and (first is None or first.in_channels == channels):
        pixels |= {"mean": config["mean"], "std": config["std"], "channels": channels}
    classes = model.pretrained_cfg.get("label_names")
    if classes and len(classes) != model.num_classes:  # The head was replaced.
        classes = None
    if not classes and model.num_classes == IMAGENET_CLASSES:
        classes = data.ImageNetInfo().label_names()
    return Conventions(pixels, list(classes) if classes else None)


def _of_torchvision(name: str, args: Mapping[str, Any]) -> Conventions:
    chosen = args.get("weights") or ("IMAGENET1K_V1" if args.get("pretrained") else None)
    if not chosen:
        return Conventions()
    weights = import_extra("torchvision").models.get_model_weights(name).verify(chosen)
    preset = weights.transforms()
    pixels = {key: getattr(preset, key, None) for key in ("mean", "std")}
    resize: list[int] = getattr(preset, "resize_size", None) or []
    if len(resize) == 1:
        side = getattr(preset, "crop_size", resize)[0]
        pixels |= {"size": (side, side), "resize": resize[0], "channels": 3}
        pixels["interpolation"] = preset.interpolation.value
    return Conventions(pixels, weights.meta.get("categories"))
