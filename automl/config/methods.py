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
    """How the channels that stay are chosen. The last three are slow."""
    group_steps: NonNegativeInt = 0
    """Steps of training after each lot of groups is cut, before `finetune.steps`."""
    groups_at_once: PositiveInt = 1
    """The groups in such a lot."""
    min: Fraction = 0.0
    """The least share of every group to keep. One channel always stays."""
    max: Fraction = 1.0
    """The greatest share to keep."""
    multiple: PositiveInt = 1
    """Widths are multiples of this, or whole. Runtimes are slow at odd ones."""
    bounds: dict[str, ShareBounds] = Field(default_factory=dict)
    """`min` and `max` by pattern, such as `{"layer3.*": {min: 0.5}}`."""
    pins: dict[str, Fraction] = Field(default_factory=dict)
    """Fixed shares by pattern, such as `{conv1: 1}`."""


class RankSettings(_Bounded):
    """`rank`: the ranks that layers may be factorised to, as shares of their full ranks."""

    min: Fraction = 0.0
    """The least share of its full rank that a layer keeps."""
    max: Fraction = 1.0
    """The greatest. Below 1, every layer that is large enough to gain is factorised."""
    multiple: PositiveInt = 1
    """Ranks are multiples of this, doubled until a layer has at most 64 to choose from."""
    bounds: dict[str, ShareBounds] = Field(default_factory=dict)
    """`min` and `max` by pattern, such as `{"layer1.*": {min: 0.2}}`."""
    pins: dict[str, Fraction] = Field(default_factory=dict)
    """Fixed shares by pattern, such as `{fc: 1}`."""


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
    """The fewest bits of a layer's weights."""
    max: WidthOrFloat = MAX_BITS
    """The most, up to 8. At 32, the search may also leave any layer in float."""
    first_and_last: WidthOrFloat | Literal["search", "auto"] = "auto"
    """Those two layers' bits, or 32 for float. `auto` is 8, but `search` for a language model or
    where `within` lowers the size."""
    bounds: dict[str, WidthBounds] = Field(default_factory=dict)
    """`min` and `max` by pattern, such as `{"layer1.*": {min: 4}}`."""
    pins: dict[str, WidthOrFloat] = Field(default_factory=dict)
    """Fixed bits by pattern, or 32 for float. Only a pattern with `:` matches activations."""
    range: RangeKind | GroupSize | Auto = "auto"
    """The weights that share levels; a number is a group along a row. `auto` is `channel`, or 64
    for a language model."""
    bucket: PositiveInt = 256
    """The weights in a range, for `range: bucket`."""
    feedback: bool = True
    """Whether the columns still to be rounded make up for each one's error, as in GPTQ."""
    layer_steps: NonNegativeInt = 0
    """Straight-through steps for each layer, against its original outputs."""
    delay: NonNegativeInt = 0
    """Steps of fine-tuning in float, before the weights are rounded."""
    fold_norms: bool = False
    """Whether weights are quantised as folded with their batch norm, which a runtime with one scale
    for each tensor needs."""
    matrices: bool = True
    """Whether embeddings, recurrent weights and `nn.MultiheadAttention` get slots too."""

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
    """The bits of layers' inputs, or 32 for float. `search` wants `budget.bitops`. The last two are
    8 bits: with each call's own range, or with zero points of 0."""
    clip: bool = True
    """Whether a range is clipped for the least error, or spans its least and greatest weight."""
    reduce_range: bool = True
    """Whether weights that meet 8-bit activations stay between -64 and 64, so that no processor's
    integer kernels overflow."""


class CodebookSettings(QuantisationSettings):
    """`codebook`: non-uniform quantisation, where each weight is an index into a table."""

    range: RangeKind | GroupSize = "tensor"
    """The weights that share a codebook; a number is a group along a row."""
    start: CodebookStart = "kmeans"
    """How the first values are found."""
    train: Literal["both", "weights", "codebook"] = "both"
    """What fine-tuning moves."""

    @model_validator(mode="after")
    def _delay_trains_weights(self) -> Self:
        if self.delay and self.train == "codebook":
            raise ValueError("a delay trains the weights, which `train: codebook` would throw away")
        return self
