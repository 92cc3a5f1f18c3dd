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
    """`file.py:callable`, `timm:NAME`, `torchvision:NAME`, `hf:NAME`, `zoo:NAME`, or a folder."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for what builds the model."""
    weights: str | None = None
    """A safetensors or `torch.save` file, or a PEFT adapter's folder."""
    random_weights: bool = False
    """Whether a library model's weights may be random where the job names none."""
    original: str | None = None
    """For a model folder of a user's own class: what builds it uncompressed, given `args`."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type of the results. `auto` is the model's own."""
    fold: bool = True
    """Whether weight norm, spectral norm and pruning hooks become plain weights."""
    keep: Literal["auto", "frozen"] | list[str] = "auto"
    """The constants, which nothing changes: small frozen layers, all frozen ones, or these
    names."""
    inherit: bool = True
    """Whether the zeros and the quantisation that the model came with are kept."""


class DataSettings(Section):
    """`data`: where the samples are, and how images and text are preprocessed."""

    source: str | None = None
    """A file, a folder, or a callable that returns the samples. A language model needs none."""
    own_text: Annotated[float, Field(ge=0, lt=1)] | Auto = "auto"
    """The share of a language model's text that it writes itself. `auto` is half, or more where
    `source` is short."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the `source`."""
    mean: list[float] | None = None
    """Subtracted from the pixels: one value, or one for each channel. Unset, the model's own."""
    std: list[PositiveFloat] | None = None
    """Then divides the pixels, in the same form."""
    size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    """A side, or height and width. Unset, the model's own, or else that of most images, or 224."""
    resize: PositiveInt | None = None
    """The shorter side before the crop, such as 256 for a `size` of 224."""
    crop: bool | None = None
    """Whether images are scaled to cover `size` and cropped at the centre, as they are unless the
    model says otherwise, or are stretched."""
    interpolation: Literal["bilinear", "bicubic"] | None = None
    """How images are scaled. Unset, the model's own way, or else `bilinear`."""
    channels: Literal[1, 3] | None = None
    """Of the images. Unset, a folder of grey images has 1."""
    layout: Literal["auto", "channels_first", "channels_last"] = "auto"
    """The order of axes in array files. `auto` goes by their shape."""
    classes: list[str] | None = None
    """The class names in label order. Unset, the model's own, or what its predictions bear out."""
    columns: list[str] | None = Field(default=None, min_length=1, max_length=2)
    """A table's input column, or two for a pair of texts, by name or by number from 1."""
    label: str | PositiveInt | Literal[False] | None = None
    """The label's column. `false` ignores all labels, and `filename` takes an image's class from
    its name."""
    tokenizer: str | None = None
    """`hf:NAME` or a folder, in place of the model's own."""
    length: PositiveInt | Literal["most"] | None = None
    """The tokens that every text is padded or cut to. Unset, it holds the longest text, within the
    model's limit; `most` holds 99% of them, in at most 512."""
    pack: bool | None = None
    """Whether a language model's texts are joined and cut into sequences of `length`. Unset,
    running text and documents are."""
    seed: NonNegativeInt = 0
    """Of the samples' order, and so of what is held out."""
