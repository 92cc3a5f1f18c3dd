"""Budgets: a bare number is a share of the original, an absolute needs a unit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import NonNegativeFloat, ValidationInfo, field_validator

from automl.job.section import Section

_COUNT_UNITS = {"k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9}
_UNITS: Mapping[str, Mapping[str, float]] = {"flops": _COUNT_UNITS, "params": _COUNT_UNITS}
_AMOUNT = re.compile(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*([a-z%]*)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Limit:
    amount: float
    is_share: bool

    def absolute(self, original: float) -> float:
        return self.amount * original if self.is_share else self.amount


def parse_limit(measure: str, written: float | str) -> Limit:
    units = _UNITS[measure]
    advice = "write a share of the original, such as 0.5, or an amount with a unit, such as 300M"
    match = _AMOUNT.fullmatch(str(written))
    if match is None or float(match[1]) == 0:
        raise ValueError(f"{written!r} is not a positive amount: {advice}")
    amount, unit = float(match[1]), match[2].lower()
    if unit in units:
        return Limit(amount * units[unit], is_share=False)
    if unit not in ("", "%"):
        raise ValueError(f"{match[2]!r} is not a unit of {measure}: {advice}")
    share = amount / 100 if unit else amount
    if share > 1:
        raise ValueError(f"{written} is more than the whole original: {advice}")
    return Limit(share, is_share=True)


class Budget(Section):
    flops: float | str | None = None
    params: float | str | None = None
    score_drop: NonNegativeFloat | None = None

    @field_validator(*_UNITS)
    @classmethod
    def _parses(cls, written: float | str | None, info: ValidationInfo) -> float | str | None:
        if written is not None:
            parse_limit(str(info.field_name), written)
        return written

    def limits(self) -> dict[str, Limit]:
        """The limit of each cost that has one."""
        written = {measure: getattr(self, measure) for measure in _UNITS}
        return {key: parse_limit(key, value) for key, value in written.items() if value is not None}
