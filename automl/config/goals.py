"""The options of `automl compress` and `automl submit`, as sections of a job."""

from typing import Any

DEFAULT_GOAL = "1%"


def goal_sections(
    *,
    within: float | str | None = None,
    speedup: float | str | None = None,
    size: int | str | None = None,
    to: str | None = None,
    effort: str | None = None,
) -> dict[str, Any]:
    """With no goal it is to lose at most `DEFAULT_GOAL`, in the format that suits the model."""
    goals = {"within": within, "speedup": speedup, "size": size}
    budget = {name: value for name, value in goals.items() if value is not None}
    sections = {"budget": budget or {"within": DEFAULT_GOAL}, "export": {"formats": [to or "auto"]}}
    return sections if effort is None else sections | {"effort": effort}
