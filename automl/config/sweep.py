"""The schema of the `sweep` section. `grid` reads and expands it."""

from typing import Any

from pydantic import PositiveInt

from automl.config.section import Auto, Section

SweepSettings = dict[str, Any]
"""A list of values for each dotted job key, beside any of the `SweepOptions`."""


class SweepOptions(Section):
    """The keys of `sweep` that say how trials run, as opposed to the job keys that it varies."""

    early_stopping: bool = True
    """Whether trials that trail their rivals are stopped."""
    concurrent: PositiveInt | Auto = "auto"
    """The most trials at once. `auto` is up to 4, as each keeps an agent and the data in memory."""
    retry_failed: bool = False
    """Whether a resumed sweep runs its failed trials again."""


def options_of(sweep: SweepSettings | None) -> SweepOptions:
    given = {key: value for key, value in (sweep or {}).items() if key in SweepOptions.model_fields}
    return SweepOptions.model_validate(given)


def axes_of(sweep: SweepSettings | None) -> dict[str, list[Any]]:
    """The values to try for each swept job key."""
    return {key: v for key, v in (sweep or {}).items() if key not in SweepOptions.model_fields}
