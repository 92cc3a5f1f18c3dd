"""What a traced file stores beside a model's weights."""

from typing import NamedTuple

from torch import nn

from automl.analysis.dataflow import Dataflow
from automl.data.batch import Batch, tensors_in

_FUSED = ("attention", "lstm", "gru", "rnn_", "transformer")
_STEPS_FOR_EACH_TENSOR = 6
"""An operation with such a name becomes many, more of them the more tensors it takes."""


class Graph(NamedTuple):
    """The size of a model's graph, as far as a forward pass shows it."""

    steps: int
    constant_bytes: int
    """Of the tensors that the model reads and does not save, such as a table of positions."""

    @classmethod
    def of(cls, model: nn.Module, example: Batch) -> "Graph":
        steps = Dataflow.of(model, example).steps
        saved = {id(each) for each in model.state_dict(keep_vars=True).values()}
        held = (vars(module) for module in model.modules())
        tensors = {id(each): each for own in held for each in tensors_in(list(own.values()))}
        read = {id(each) for step in steps for each in step.arguments}
        fused = (step for step in steps if any(name in step.operation for name in _FUSED))
        count = len(steps) + _STEPS_FOR_EACH_TENSOR * sum(len(step.arguments) for step in fused)
        return cls(count, sum(tensors[each].nbytes for each in (read - saved) & set(tensors)))
