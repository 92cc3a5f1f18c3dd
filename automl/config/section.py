"""The base of every section of a job."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

Auto = Literal["auto"]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """A section of a job: an immutable pydantic model that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def number(setting: int | Auto | None) -> int:
    """A count of a resolved job. One that is still open, or is turned off, is 0."""
    return setting if isinstance(setting, int) else 0


_S = TypeVar("_S", bound=Section)


def with_settings(section: _S, settings: Mapping[str, Any]) -> _S:
    """A copy with these values, by `key.path`. They are not validated."""
    for key, value in settings.items():
        name, _, rest = key.partition(".")
        inner = with_settings(getattr(section, name), {rest: value}) if rest else value
        section = section.model_copy(update={name: inner})
    return section
