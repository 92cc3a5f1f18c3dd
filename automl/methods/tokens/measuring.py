"""Measures the divergence of merges, without running again the blocks that they leave alone."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from automl.analysis.blocks import even_spans
from automl.analysis.padding import runs_by_length
from automl.data.batch import Batch, run_model
from automl.models.cloning import share_model
from automl.models.edits import Merge, apply_edit
from automl.task.objective import TEMPERATURE, Objective

_BATCH = 16
_LEAST, _FAILED = 1e-9, 1e6


class _Pass(NamedTuple):
    """The original's pass over one batch."""

    batch: Batch
    reference: Any
    results: dict[str, Any]


class Meter:
    """Compares merges in one stack of blocks with the original, on the same samples."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        samples: Batch,
        blocks: Sequence[str],
        starts: Collection[str],
    ) -> None:
        """It keeps what each block among `starts` is given, so that a pass can begin there."""
        self._model, self._objective, self._blocks = model, objective, blocks
        self._kept = [number for number, name in enumerate(blocks[1:]) if name in starts]
        self._passes = [self._recorded(batch) for batch in _batches(model, samples)]

    def _recorded(self, batch: Batch) -> _Pass:
        results: dict[str, Any] = {}
        with ExitStack() as hooks:
            for name in (self._blocks[number] for number in self._kept):
                hook = partial(_record, results, name)
                hooks.enter_context(self._model.get_submodule(name).register_forward_hook(hook))
            outputs = run_model(self._model, batch.inputs)
        return _Pass(batch, self._objective.reference(outputs, batch, TEMPERATURE), results)

    def divergence(self, edit: Merge) -> float:
        apply_edit(merged := share_model(self._model), edit)
        last = max((n for n in self._kept if self._blocks[n] not in edit.shares), default=-1)
        divergences = []
        for batch, reference, results in self._passes:
            for name in self._blocks[: last + 1]:
                recalled = partial(_recalled, results[self._blocks[last]])
                vars(merged.get_submodule(name))["forward"] = recalled
            outputs = run_model(merged, batch.inputs)
            divergences.append(float(self._objective.divergence(outputs, reference, TEMPERATURE)))
        mean = np.average(divergences, weights=[len(each.batch) for each in self._passes])
        return float(np.clip(np.nan_to_num(mean, nan=_FAILED), _LEAST, _FAILED))


def _batches(model: nn.Module, samples: Batch) -> list[Batch]:
    """Texts of like length go together and lose their padding, if the model allows."""
    spans, mask = even_spans(len(samples), _BATCH), samples.token_mask
    if mask is None or not runs_by_length(model, samples):
        return [samples.slice(*span) for span in spans]
    ends, order = (mask.shape[1] - mask.flip(1).int().argmax(1)).sort(stable=True)

    def batch(start: int, stop: int) -> Batch:
        own, length = samples.select(order[start:stop].tolist()), int(ends[stop - 1])
        return Batch({name: each[:, :length] for name, each in own.inputs.items()}, own.target)

    return [batch(*span) for span in spans]


def _record(results: dict[str, Any], name: str, block: nn.Module, args: Any, result: Any) -> None:
    results[name] = _recalled(result)


def _recalled(result: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A copy, as the next block may write into what it is given."""
    return Batch(result).map(Tensor.clone).inputs
