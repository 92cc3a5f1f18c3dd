"""A training's logs as tables."""

from collections.abc import Sequence
from typing import Any

from automl.records.spreadsheet import csv_bytes
from automl.records.training import Activity, LegLog, Reading, samples_per_second

_AT_EVALUATION = ("score", "divergence", "samples_per_second")


def history_table(legs: Sequence[LegLog]) -> bytes:
    def row(leg: LegLog, reading: Reading) -> list[Any]:
        figures = (leg.score, leg.divergence, samples_per_second([leg]))
        is_evaluated = reading.step == leg.stop
        return [*reading.model_dump().values(), *(f if is_evaluated else None for f in figures)]

    rows = (row(leg, reading) for leg in legs for reading in leg.readings)
    return csv_bytes([*Reading.model_fields, *_AT_EVALUATION], rows)


def activity_table(legs: Sequence[LegLog]) -> bytes:
    rows = (list(row.model_dump().values()) for leg in legs for row in leg.activity)
    return csv_bytes(Activity.model_fields, rows)
