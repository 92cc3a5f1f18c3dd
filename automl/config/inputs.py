"""The sections that say where the model and the data come from, and the forms of a source."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from automl.config.section import Auto, Section

LIBRARIES = ("zoo", "torchvision", "timm", "hf")
JOB_SUFFIXES = (".yaml", ".yml", ".json")
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
IN_MEMORY = "<in memory>"
"""The source recorded for a model or data passed from Python."""


def is_uri(source: str) -> bool:
    return re.match(r"[a-zA-Z][\w+.-]+://", source) is not None


def split_library(source: str) -> tuple[str, str] | None:
    """The library and the model's name in `timm:resnet50`."""
    library, colon, name = source.partition(":")
    return (library.lower(), name.strip()) if colon and library.lower() in LIBRARIES else None


def split_callable(source: str) -> tuple[str, str] | None:
    """The file or module, and the name, in `file.py:callable` or `package.module:callable`."""
    match = re.fullmatch(rf"(.+\.py|{_DOTTED}): ?({_DOTTED})", source)
    if match is None or is_uri(source) or re.fullmatch("[A-Z]", match[1]):  # A Windows drive.
        return None
    return match[1], match[2]


def names_a_model(text: str) -> bool:
    """Whether this is a model's source, where it might also be a job file's path."""
    return bool(split_library(text) or split_callable(text)) or Path(text, "config.json").is_file()


class ModelSettings(Section):
    """`model` and `finetune.teacher`: what builds the model, its arguments and its weights."""

    source: str
    args: dict[str, Any] = Field(default_factory=dict)
    weights: str | None = None
    random_weights: bool = False
    """Whether a library model's weights may be random where the job names none."""
    original: str | None = None
    """For a model folder of a user's own class: what builds it uncompressed, given `args`."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type of the results. `auto` is the model's own."""
    fold: bool = True
    """Whether weight norm, spectral norm and pruning hooks become plain weights."""
    keep: Literal["auto", "frozen"] | list[str] = "auto"
    """What nothing may change: small frozen layers, all frozen ones, or those with these names."""
    inherit: bool = True
    """Whether the zeros and the quantisation that the model came with are kept."""


class DataSettings(Section):
    """`data`: where the samples are, and how images and text are preprocessed."""

    source: str | None = None
    """A language model needs none."""
    own_text: Annotated[float, Field(ge=0, lt=1)] | Auto = "auto"
    """The share of a language model's samples that it writes itself, beside those of `source`."""
    args: dict[str, Any] = Field(default_factory=dict)
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    resize: PositiveInt | None = None
    crop: bool | None = None
    interpolation: Literal["bilinear", "bicubic"] | None = None
    channels: Literal[1, 3] | None = None
    layout: Literal["auto", "channels_first", "channels_last"] = "auto"
    classes: list[str] | None = None
    columns: list[str] | None = Field(default=None, min_length=1, max_length=2)
    label: str | PositiveInt | Literal[False] | None = None
    tokenizer: str | None = None
    length: PositiveInt | Literal["most"] | None = None
    pack: bool | None = None
    seed: NonNegativeInt = 0
