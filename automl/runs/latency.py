"""latency.json: how long a model's layers take on one device, at many widths."""

from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from automl.runs.migrations import FORMAT, upgraded_latency_table
from automl.runs.record import Part, Record

LATENCY_FILE = "latency.json"

Milliseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Precision = Literal["float", "integer weights", "integer", "dynamic"]
"""`integer` has fixed ranges for its activations, and `dynamic` takes each call's own."""


class LatencyTarget(Part):
    """The runtime, device, batch size and threads that a latency is measured with."""

    runtime: str
    device: str
    batch_size: PositiveInt
    threads: PositiveInt


class Machine(Part):
    """The hardware and software that a latency was measured on."""

    processor: str
    system: str
    cores: int
    gpu: str | None = None
    runtime_version: str


class LayerTimes(Part):
    """One layer's latency over a grid of output and input widths."""

    outputs: Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    inputs: Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    """The first two dimensions of the weight, ascending."""
    ms: tuple[tuple[Milliseconds, ...], ...]
    """A row for each of `outputs`."""
    positions: tuple[PositiveInt, ...] = ()
    """Where the input may be resized: the layer's positions at each size, ascending."""
    resized_ms: tuple[Milliseconds, ...] = ()
    """The widest layer's time at each of `positions`."""

    @model_validator(mode="after")
    def _is_grid(self) -> Self:
        if [len(row) for row in self.ms] != [len(self.inputs)] * len(self.outputs):
            raise ValueError("ms needs a row for each of outputs and a column for each of inputs")
        if len(self.resized_ms) != len(self.positions):
            raise ValueError("resized_ms needs an entry for each of positions")
        axes = self.outputs, self.inputs, self.positions
        if any(b <= a for axis in axes for a, b in pairwise(axis)):
            raise ValueError("outputs, inputs and positions must ascend")
        return self


class OperationTime(Part):
    """The latency in the original of an operation that is no layer, such as a norm."""

    kind: str
    module: str
    layer: str
    """The layer whose positions it has and, if `is_cut`, whose outputs."""
    is_cut: bool
    is_product: bool
    power: Literal[1, 2]
    """Of the positions, to which its time is proportional."""
    ms: Milliseconds


class MergeTime(Part):
    """The latency of merging tokens in one block."""

    layer: str
    """The block's first."""
    ms: tuple[Milliseconds, Milliseconds]
    """A fixed part, and one in proportion to the tokens, at the original's number of them."""


class LinkTime(Part):
    """The latency of taking what one layer hands to the next to int8 and back."""

    source: str | None
    """None for the model's input."""
    reader: str
    ms: Milliseconds


class ModelTime(Part):
    """The latency of one whole model."""

    values: tuple[int, ...]
    """One for each slot."""
    ms: Milliseconds


class LatencyTable(Record):
    """Measured latencies of layers and whole models, from which a policy's is predicted."""

    NEWEST_FORMAT: ClassVar[int] = FORMAT

    target: LatencyTarget
    machine: Machine
    architecture: str
    input_shapes: tuple[tuple[int, ...], ...]
    """Of one sample."""
    slots: tuple[str, ...]
    layers: dict[str, Annotated[dict[Precision, LayerTimes], Field(min_length=1)]]
    """A layer that may be factorised also has NAME.first and NAME.second."""
    operations: tuple[OperationTime, ...]
    links: tuple[LinkTime, ...]
    merges: tuple[MergeTime, ...] = ()
    models: Annotated[tuple[ModelTime, ...], Field(min_length=1)]
    """The original first. They account for what the parts do to each other."""
    terms: tuple[str, ...]
    """The terms of the prediction that these models can fit."""
    pull: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    """How firmly that fit is held to the plain sum of the parts."""

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, content: Any) -> Any:
        return upgraded_latency_table(content)
