"""The `depth`, `resolution` and `tokens` sections."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from automl.config.section import Auto, Fraction, Section


class DepthSettings(Section):
    """`depth`: what one slot removes, and the slots that are not searched."""

    unit: Literal["branch", "block"] | Auto = "auto"
    pins: dict[str, Annotated[int, Field(ge=0, le=1)]] = Field(default_factory=dict)


class ResolutionSettings(Section):
    """`resolution`: the inner sizes on offer, as pixels of the shorter side, and how to shrink."""

    min: Fraction = 0.35
    max: Fraction = 1.0
    multiple: PositiveInt | Auto = "auto"
    size: PositiveInt | None = None
    crop: bool | Auto = "auto"


class TokensSettings(Section):
    """`tokens`: the shares of the tokens on offer, and what becomes of the others."""

    min: Fraction = 0.04
    merge: bool | Auto = "auto"
    pins: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=dict)
