"""Repair at a smaller input size, where only the head can be compared with the original's.

The head is corrected first. The original, resized and so corrected, then gives all other layers
their targets. Fitting them to the original's own feature maps, resampled, does more harm than good:
the maps do not match cell by cell, so the fit blurs them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from automl.analysis.blocks import even_spans
from automl.analysis.calls import LayerCall, LayerInterceptor
from automl.analysis.layers import Layer
from automl.data.batch import Batch, run_model
from automl.models.edits import Resize, resized_copy
from automl.repair.candidate import Candidate

_BATCH = 16
_FEWEST_SAMPLES = 16
_DAMPINGS = (1e-3, 1e-2, 1e-1, 1, 10, 1e2, 1e6)
"""Relative to the mean eigenvalue. The last leaves only the gain and the offsets."""


@dataclass(frozen=True)
class HeadCorrection:
    """The affine map of a head's outputs `y` to `gain * y + y @ right @ left + offsets`."""

    gain: Tensor
    right: Tensor
    left: Tensor
    offsets: Tensor

    @classmethod
    def fitted(cls, actual: Tensor, wanted: Tensor, *, intercept: bool) -> "HeadCorrection | None":
        """One gain for all outputs, and a ridge regression on the rest, damped by leave-one-out.

        With more outputs than samples, as ImageNet has, the regression would mostly learn noise.
        Outputs that do not vary give None.
        """
        actual, wanted = actual.double(), wanted.double()
        means = [each.mean(0) * intercept for each in (actual, wanted)]
        actual, wanted = actual - means[0], wanted - means[1]
        if not 0 < (energy := actual.square().sum()) < math.inf:
            return None
        gain = (actual * wanted).sum() / energy
        errors = wanted - gain * actual
        bases, values, directions = torch.linalg.svd(actual, full_matrices=False)
        products, squares = bases.T @ errors, values.square()

        def left_out_error(damping: float) -> float:
            shares = squares / (squares + damping)
            leverages = bases.square() @ shares + intercept / len(actual)
            residuals = errors - bases * shares @ products
            return float((residuals / (1 - leverages).unsqueeze(1)).square().sum())

        damping = min((each * float(squares.mean()) for each in _DAMPINGS), key=left_out_error)
        right = directions.T * (values / (squares + damping))
        offsets = means[1] - gain * means[0] - means[0] @ right @ products
        return cls(*(each.float() for each in (gain, right, products, offsets)))

    def write(self, head: Any) -> None:
        weight = head.weight.flatten(1)
        head.weight.copy_(self._linear(weight.T).T.reshape(head.weight.shape))
        if head.bias is not None:
            head.bias.copy_(self._linear(head.bias) + self.offsets)

    def _linear(self, outputs: Tensor) -> Tensor:
        return self.gain * outputs + outputs @ self.right @ self.left


class _HeadOutputs(LayerInterceptor):
    def __init__(self, model: nn.Module, head: Layer) -> None:
        super().__init__(model, [head])
        self.rows: list[Tensor] = []

    def on_layer(self, call: LayerCall) -> Tensor:
        output = call.run()
        self.rows.append(output.flatten(1).clone())
        return output


class ResizedRepair:
    """Corrects the head of a model that reads smaller images, and gives its other layers a target.

    The head is the last layer, if that gives one row of outputs for each sample.
    """

    def __init__(self, original: nn.Module, layers: Sequence[Layer], samples: Batch) -> None:
        self._original, self._samples = original, samples
        self._head = layers[-1] if _is_head(layers) and len(samples) >= _FEWEST_SAMPLES else None
        self._corrections: dict[str, HeadCorrection | None] = {}

    @torch.no_grad()
    def repair(self, candidate: Candidate) -> None:
        """Corrects a resized candidate's head, as the reference's is."""
        resized = candidate.resized
        if resized and self._head and (correction := self._correction(resized.edit)):
            for part in candidate.parts_of(self._head)[-1:]:
                if candidate.kept_outputs(part) is None:
                    correction.write(candidate.model.get_submodule(part.name))

    @torch.no_grad()
    def reference(self, edit: Resize) -> nn.Module:
        """The original at this size, with its head corrected."""
        model = resized_copy(self._original, edit)
        if self._head and (correction := self._correction(edit)):
            correction.write(model.get_submodule(self._head.name))
        return model

    def _correction(self, edit: Resize) -> HeadCorrection | None:
        assert self._head is not None
        if edit.patches:  # A vision transformer's outputs stay as sharp, and a fit would blur them.
            return None
        if (key := edit.model_dump_json()) not in self._corrections:
            actual = self._outputs(resized_copy(self._original, edit))
            self._corrections[key] = HeadCorrection.fitted(
                actual, self._wanted, intercept=self._head.has_bias
            )
        return self._corrections[key]

    @cached_property
    def _wanted(self) -> Tensor:
        return self._outputs(self._original)

    def _outputs(self, model: nn.Module) -> Tensor:
        assert self._head is not None
        with _HeadOutputs(model, self._head) as watcher:
            for span in even_spans(len(self._samples), _BATCH):
                run_model(model, self._samples.slice(*span).inputs)
        return torch.cat(watcher.rows)


def _is_head(layers: Sequence[Layer]) -> bool:
    last = layers[-1] if layers else None
    return bool(last and last.refittable and last.calls == last.positions == last.groups == 1)
