"""model/model.json: what is needed to load a model folder."""

from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from automl.runs.migrations import FORMAT
from automl.runs.record import Part, Record

CARD_FILE = "model.json"
SOURCE_FILE = "source.json"
"""Beside the model folder: its card with the paths and arguments that are not for sharing."""
WEIGHTS_FILE = "weights.safetensors"


PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class DenseLayer(Part):
    """A linear layer after the pooling."""

    inputs: PositiveInt
    outputs: PositiveInt
    bias: bool
    activation: Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"]
    residual: bool = False
    """Whether its input is added to its output, through a projection if their widths differ."""


class PoolingCard(Part):
    """How an embedding model makes one vector of its tokens' outputs."""

    modes: tuple[PoolingMode, ...] = Field(min_length=1)
    dense: tuple[DenseLayer, ...] = ()
    normalise: bool = False
    truncate: PositiveInt | None = None
    """How many of the vector's first values are kept."""
    longest: PositiveInt | None = None
    """The most tokens that the model was trained on."""
    lower_case: bool = False
    include_prompt: bool = True
    """Two settings by which sentence-transformers prepares a text, kept for the hf format."""


class ModelCard(Record):
    """Says how to rebuild a compressed model's architecture, and how to prepare its inputs."""

    NEWEST_FORMAT: ClassVar[int] = FORMAT

    format: int = FORMAT
    source: str
    """Builds the uncompressed architecture, which the weights file then edits and resizes."""
    args: dict[str, Any]
    withheld: tuple[str, ...] = ()
    """The arguments that were left out, whole or in part, as they may be private."""
    preprocessing: dict[str, Any]
    transformers: dict[str, Any] | None = None
    """The config of such a model, so that it is rebuilt without its source."""
    pooling: PoolingCard | None = None
