"""work/identity.json: which model, data and settings a run belongs to."""

import math
from typing import Any

from automl.records.record import Record

WORK_FOLDER = "work"
IDENTITY_FILE = f"{WORK_FOLDER}/identity.json"
LEDGER_JOURNAL = f"{WORK_FOLDER}/ledger"
FILES_FOLDER = f"{WORK_FOLDER}/files"


class Identity(Record):
    architecture: str
    weights: str
    data: str
    outputs: tuple[float, ...]
    """A few of the model's outputs, which show a change of code that the weights do not."""
    slots: tuple[str, ...]
    settings: dict[str, Any]
    """Those that the result depends on, by `key.path`."""

    def difference(self, other: "Identity") -> str | None:
        scale = max(map(abs, self.outputs), default=0.0)
        same_outputs = len(self.outputs) == len(other.outputs) and all(
            math.isclose(mine, theirs, abs_tol=1e-3 * scale)
            for mine, theirs in zip(self.outputs, other.outputs, strict=True)
        )
        sameness = {
            "the model's architecture": self.architecture == other.architecture,
            "the model's weights": self.weights == other.weights,
            "the data": self.data == other.data,
            "what the model computes": same_outputs and self.slots == other.slots,
        }
        return next((name for name, same in sameness.items() if not same), None)
