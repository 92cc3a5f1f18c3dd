"""The sections that say where the model and the data come from."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from automl.job.section import Section

IN_MEMORY = "<in memory>"
"""The source recorded for a model or data passed from Python."""


class ModelSettings(Section):
    source: str
    args: dict[str, Any] = Field(default_factory=dict)
    weights: str | None = None
    original: str | None = None
    """For a model folder of a user's own class: what builds it uncompressed, given `args`."""


class DataSettings(Section):
    source: str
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
    columns: list[str] | None = Field(None, min_length=1, max_length=2)
    label: str | PositiveInt | Literal[False] | None = None
    tokenizer: str | None = None
    length: PositiveInt | None = None
    seed: NonNegativeInt = 0
