"""The `channels`, `bits` and `codebook` sections."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from automl.config.section import Auto, Fraction, Section

MethodName = Literal[
    "channels", "depth", "resolution", "tokens", "rank", "sparsity", "bits", "codebook"
]


class ShareBounds(Section):
    """`channels.bounds`, `rank.bounds`: the least and most to keep, in place of `min` and `max`."""

    min: Fraction | None = None
    max: Fraction | None = None


class _Bounded(Section):
    """A section with a `min` that may not exceed its `max`."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        low, high = (getattr(self, end) for end in ("min", "max"))
        if low > high:
            raise ValueError(f"min ({low}) is above max ({high})")
        return self


class ChannelSettings(_Bounded):
    """`channels`: how channel pruning selects channels, and the widths that it may leave."""

    selector: Literal["greedy", "magnitude", "lasso", "proximal", "discriminative"] = "greedy"
    group_steps: NonNegativeInt = 0
    groups_at_once: PositiveInt = 1
    min: Fraction = 0.0
    max: Fraction = 1.0
    multiple: PositiveInt = 1
    bounds: dict[str, ShareBounds] = Field(default_factory=dict)
    pins: dict[str, Fraction] = Field(default_factory=dict)


class RankSettings(_Bounded):
    """`rank`: the ranks that layers may be factorised to, as shares of their full ranks."""

    min: Fraction = 0.0
    max: Fraction = 1.0
    multiple: PositiveInt = 1
    bounds: dict[str, ShareBounds] = Field(default_factory=dict)
    pins: dict[str, Fraction] = Field(default_factory=dict)


MIN_BITS, MAX_BITS, FLOAT_BITS = 2, 8, 32


def _known_width(bits: int) -> int:
    if bits != FLOAT_BITS and not MIN_BITS <= bits <= MAX_BITS:
        raise ValueError(
            f"give {MIN_BITS} to {MAX_BITS} bits, or {FLOAT_BITS} for float, not {bits}"
        )
    return bits


Width = Annotated[int, Field(ge=MIN_BITS, le=MAX_BITS)]
WidthOrFloat = Annotated[int, AfterValidator(_known_width)]
RangeKind = Literal["tensor", "channel", "bucket"]
GroupSize = Annotated[int, Field(ge=2)]
CodebookStart = Literal["kmeans", "quantile", "uniform"]


class WidthBounds(Section):
    """`bits.bounds`, `codebook.bounds`: a layer's range of bits, in place of `min` and `max`."""

    min: Width | None = None
    max: Width | None = None


class QuantisationSettings(_Bounded):
    """What `bits` and `codebook` share: the bit widths allowed, and how weights are rounded."""

    min: Width = MIN_BITS
    max: WidthOrFloat = MAX_BITS
    """At 32, the search may also leave any layer in float."""
    first_and_last: WidthOrFloat | Literal["search", "auto"] = "auto"
    bounds: dict[str, WidthBounds] = Field(default_factory=dict)
    pins: dict[str, WidthOrFloat] = Field(default_factory=dict)
    range: RangeKind | GroupSize | Auto = "auto"
    bucket: PositiveInt = 256
    feedback: bool = True
    layer_steps: NonNegativeInt = 0
    delay: NonNegativeInt = 0
    fold_norms: bool = False
    matrices: bool = True

    @property
    def has_groups(self) -> bool:
        """Whether each row is divided into groups, with a range for each."""
        return isinstance(self.range, int)

    def range_size(self, weights: int, columns: int) -> int:
        """How many consecutive weights share one set of quantisation levels.

        Groups divide the row. They may be as small as half of `range`, or else are the whole row.
        """
        if isinstance(self.range, int):
            sizes = range(min(self.range, columns), (self.range - 1) // 2, -1)
            return next((size for size in sizes if columns % size == 0), columns)
        return {"tensor": weights, "bucket": min(self.bucket, weights)}.get(self.range, columns)


class BitsSettings(QuantisationSettings):
    """`bits`: uniform quantisation of weights and, optionally, activations."""

    activations: WidthOrFloat | Literal["search", "dynamic", "symmetric"] = FLOAT_BITS
    """The last two are 8 bits: with each call's own range, or with zero points of 0."""
    clip: bool = True
    reduce_range: bool = True


class CodebookSettings(QuantisationSettings):
    """`codebook`: non-uniform quantisation, where each weight is an index into a table."""

    range: RangeKind | GroupSize = "tensor"
    start: CodebookStart = "kmeans"
    train: Literal["both", "weights", "codebook"] = "both"

    @model_validator(mode="after")
    def _delay_trains_weights(self) -> Self:
        if self.delay and self.train == "codebook":
            raise ValueError("a delay trains the weights, which `train: codebook` would throw away")
        return self
