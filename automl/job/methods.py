"""The section of each compression method."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from automl.job.section import Section

MethodName = Literal["channels"]
Share = Annotated[float, Field(ge=0, le=1)]


class ShareBounds(Section):
    """What is left out comes from the method's own `min` and `max`."""

    min: Share | None = None
    max: Share | None = None


class ChannelSettings(Section):
    selector: Literal["greedy", "magnitude"] = "greedy"
    min: Share = 0.0
    max: Share = 1.0
    multiple: PositiveInt = 1
    bounds: dict[str, ShareBounds] = Field(default_factory=dict)
    pins: dict[str, Share] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self
