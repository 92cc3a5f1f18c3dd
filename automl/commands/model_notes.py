"""What a report says about the model that was given: what was kept, folded or replaced."""

from collections.abc import Iterator, Sequence

from torch import nn

from automl.methods.quantisation.weight_method import listed
from automl.methods.space import Space
from automl.models.constants import constants_of
from automl.models.folding import folded_weights


def model_notes(model: nn.Module, space: Space, values: Sequence[int]) -> Iterator[str]:
    if constants := constants_of(model):
        names = dict.fromkeys(
            name.removesuffix(".weight").removesuffix(".bias") for name in constants
        )
        yield (
            f"Left exactly as they are, as constants: {listed(list(names))}. "
            "model.keep=[] lets them be compressed and trained too."
        )
    others = [name for name in space.other_weights if name not in constants]
    if others and any(method.measure in ("bytes", "nonzeros") for method in space.methods):
        yield f"Neither quantised nor masked, and counted as they are stored: {listed(others)}."
    if folded := folded_weights(model):
        yield (
            "Weight norm, spectral norm, pruning hooks or parametrisations were folded into plain "
            f"weights: {listed(folded)}. The model no longer has them."
        )
    if values:
        yield from space.inherited.report_notes(space.plan(values))
