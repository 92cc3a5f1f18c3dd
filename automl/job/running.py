"""The settings that say what a job may take: workers and time."""

import re
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from automl.job.section import Auto, Section

_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT = r"(\d+\.?\d*|\.\d+) ?(s|min|m|h|d) ?"


def _seconds(written: Any) -> Any:
    if not isinstance(written, str):
        return written
    text = written.strip().lower()
    if re.fullmatch(f"(?:{_AMOUNT})+", text):
        return sum(float(n) * _UNIT_SECONDS[unit] for n, unit in re.findall(_AMOUNT, text))
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{written!r} is not a time. Write seconds, or 90s, 10m or 2h") from None


Duration = Annotated[PositiveFloat, BeforeValidator(_seconds)]
TimeLimit = Duration


class WorkerSettings(Section):
    count: PositiveInt | Auto = "auto"
    gpus_per_worker: NonNegativeFloat | Auto = "auto"
    threads: PositiveInt = 1
    resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    start_timeout: Duration = 600.0
    work_timeout: Duration = 3600.0
    retries: NonNegativeInt = 2

    @model_validator(mode="after")
    def _ray_can_give_it(self) -> Self:
        for name, key in (("CPU", "threads"), ("GPU", "gpus_per_worker")):
            if name in self.resources:
                raise ValueError(f"{name} is not a custom resource. Use workers.{key}")
        for name, amount in {"gpus_per_worker": self.gpus_per_worker, **self.resources}.items():
            if amount != "auto" and amount > 1 and amount % 1:
                raise ValueError(f"{name} is {amount:g}. Give a share below 1 or a whole number")
        return self
