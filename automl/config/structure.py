"""The `depth`, `resolution` and `tokens` sections."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from automl.config.section import Auto, Fraction, Section


class DepthSettings(Section):
    """`depth`: what one slot removes, and the slots that are not searched."""

    unit: Literal["branch", "block"] | Auto = "auto"
    """What one slot removes. `auto` is `block` for `hf` and `gguf`, which hold only whole
    blocks."""
    pins: dict[str, Annotated[int, Field(ge=0, le=1)]] = Field(default_factory=dict)
    """By pattern, 1 to keep or 0 to remove, such as `{"model.layers.0.*": 1}`."""


class ResolutionSettings(Section):
    """`resolution`: the inner sizes on offer, as pixels of the shorter side, and how to shrink."""

    min: Fraction = 0.35
    """The least share of the side to keep."""
    max: Fraction = 1.0
    """The greatest."""
    multiple: PositiveInt | Auto = "auto"
    """Sides are multiples of this. `auto` is 8 for 224 pixels, 1 for 32, or a transformer's
    patch."""
    size: PositiveInt | None = None
    """A fixed side, in pixels."""
    crop: bool | Auto = "auto"
    """Whether a crop does half of the shrinking. `auto` takes the way with less divergence."""


class TokensSettings(Section):
    """`tokens`: the shares of the tokens on offer, and what becomes of the others."""

    min: Fraction = 0.04
    """The least share of the tokens to keep."""
    merge: bool | Auto = "auto"
    """Whether a token that leaves is merged or dropped. `auto` takes the way with less
    divergence."""
    pins: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=dict)
    """Fixed shares by pattern, such as `{"blocks.[0-2]": 1}`."""
