"""The `budget` section. A number up to 1 is a share of the original, and a whole one a count."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)

from automl.config.section import Section

_COUNT_UNITS = {"k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9}
_BYTE_UNITS = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_UNITS: Mapping[str, Mapping[str, float]] = {
    "flops": _COUNT_UNITS,
    "params": _COUNT_UNITS,
    "nonzeros": _COUNT_UNITS,
    "bytes": _BYTE_UNITS,
    "bitops": {**_COUNT_UNITS, "t": 1e12},
    "latency": {"us": 1e-3, "\u00b5s": 1e-3, "\u03bcs": 1e-3, "ms": 1, "s": 1e3},
}
_MOST_PERCENT = 100
"""Up to this, a whole number is more likely a percentage without its sign than a count."""
_EXAMPLES = {"bytes": "2MB", "latency": "5ms"}
_AMOUNT = re.compile(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*([^\W\d]*|%)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Limit:
    """An upper limit on one cost, as an amount or as a share of the original model's."""

    amount: float
    is_share: bool

    def absolute(self, original: float) -> float:
        return self.amount * original if self.is_share else self.amount


def parse_limit(measure: str, written: float | str) -> Limit:
    """Reads `0.5`, `50%`, `200000` or `300M`. Pydantic reports its ValueError under the key."""
    units = _UNITS[measure]
    example = _EXAMPLES.get(measure, "300M")
    advice = (
        f"write a share of the original, such as 0.5, or an amount with a unit, such as {example}"
    )
    match = _AMOUNT.fullmatch(str(written))
    if match is None or float(match[1]) == 0:
        raise ValueError(f"{written!r} is not a positive amount: {advice}")
    amount, unit = float(match[1]), match[2].lower()
    if unit in units:
        return Limit(amount * units[unit], is_share=False)
    if unit not in ("", "%"):
        raise ValueError(f"{match[2]!r} is not a unit of {measure}: {advice}")
    if not unit and measure != "latency" and amount.is_integer() and amount > _MOST_PERCENT:
        return Limit(amount, is_share=False)
    share = amount / 100 if unit else amount
    if share > 1:
        raise ValueError(f"{written} is more than the whole original: {advice}")
    return Limit(share, is_share=True)


def _share(written: Any) -> Any:
    if isinstance(written, str) and written.strip().endswith("%"):
        return float(written.strip()[:-1]) / 100
    if isinstance(written, int | float | str) and float(written) >= 1:
        raise ValueError(f"{written} would be all of the score. For a percentage, write {written}%")
    return written


def _factor(written: Any) -> Any:
    return written.strip().rstrip("xX\u00d7") if isinstance(written, str) else written


class Budget(Section):
    """`budget`: limits on the compressed model's costs, and on the score that it may lose."""

    flops: float | str | None = None
    """Multiply-accumulates of convolutions and matrix products for one input, such as `300M`."""
    params: float | str | None = None
    """Parameters, such as `1.5M`."""
    nonzeros: float | str | None = None
    """Weights that are not masked, such as `50k`."""
    bytes: float | str | None = None
    """The size of the deployed file, whole, such as `2MB` or `512KiB`."""
    bitops: float | str | None = None
    """Multiply-accumulates times weight bits times input bits, such as `40G`."""
    latency: float | str | None = None
    """The time for one batch in `latency.runtime`, such as `2ms` or `500us`."""
    bits: Annotated[float, Field(ge=1, le=32)] | None = None
    """The mean over all weights. It is never a share."""
    score_drop: NonNegativeFloat | None = None
    """The most score to lose, in its own units. The smallest model within it wins."""
    within: Annotated[float, BeforeValidator(_share), Field(gt=0, lt=1)] | None = None
    """The goal `--within`, such as `1%`: the fastest model that loses at most so much."""
    speedup: Annotated[float, BeforeValidator(_factor), Field(ge=1)] | None = None
    """The goal `--speedup`: as `latency`, but a model that it ruins has missed its goal."""
    size: float | str | None = None
    """The goal `--size`: as `bytes`, but a model that it ruins has missed its goal."""
    file: Literal["exported", "weights", "tensors"] = "exported"
    """What `bytes` limits: the files of `export.formats`, or `weights.safetensors`. `tensors`,
    which some stored runs have, is that without its header."""

    @field_validator(*_UNITS, "size")
    @classmethod
    def _parses(cls, written: float | str | None, info: ValidationInfo) -> float | str | None:
        if written is not None:
            parse_limit("bytes" if info.field_name == "size" else str(info.field_name), written)
        return written

    @model_validator(mode="after")
    def _says_each_once(self) -> Self:
        for goal, limit in (("within", "score_drop"), ("speedup", "latency"), ("size", "bytes")):
            if None not in (getattr(self, goal), getattr(self, limit)):
                raise ValueError(f"{goal} and {limit} limit the same thing. Keep one of them")
        return self

    @property
    def holds_score(self) -> bool:
        """Whether the score decides the model's size."""
        return self.score_drop is not None or self.within is not None

    @property
    def limits_exports(self) -> bool:
        return self.bytes is not None and self.file == "exported"

    def limits(self) -> dict[str, Limit]:
        """The limit of each cost that has one."""
        written = {measure: getattr(self, measure) for measure in _UNITS}
        limits = {key: parse_limit(key, each) for key, each in written.items() if each is not None}
        return limits if self.bits is None else {**limits, "bits": Limit(self.bits, is_share=False)}
