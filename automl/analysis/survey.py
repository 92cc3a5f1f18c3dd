"""What one forward pass shows of a task's model, recorded once for all that ask."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from torch import nn

from automl.analysis.counting import flops_by_module, on_one_input
from automl.analysis.dataflow import Dataflow
from automl.analysis.layers import Layer, layers_in, require_few_layers
from automl.analysis.matrices import matrices_in
from automl.data.batch import Batch, tensors_in
from automl.task.task import Task

_FUSED = ("attention", "lstm", "gru", "rnn_", "transformer")
_STEPS_FOR_EACH_TENSOR = 6
"""An operation with such a name becomes many, more of them the more tensors it takes."""


class Graph(NamedTuple):
    """What a traced file stores beside a model's weights, as far as a forward pass shows it."""

    steps: int
    constant_bytes: int
    """Of the tensors that the model reads and does not save, such as a table of positions."""


class Survey(NamedTuple):
    """A model's layers, its other matrices, its FLOPs and its graph. It keeps no activation."""

    layers: list[Layer]
    matrices: list[Layer]
    graph: Graph
    module_flops: Mapping[str, float]
    """As `flops_by_module` gives them."""
    flow: Dataflow
    """The pass itself, without its values."""
    activation_bytes: int
    """Of the largest intermediate result, for one input."""

    @property
    def flops(self) -> int:
        return round(sum(self.module_flops.values()))


def survey_of(task: Task) -> Survey:
    return task.once(_record)


def _record(model: nn.Module, example: Batch) -> Survey:
    require_few_layers(model)
    flow, samples = on_one_input(partial(Dataflow.of, model), example)
    layers = layers_in(flow, model, example.slice(0, samples))
    matrices, graph = matrices_in(flow, model, layers, samples), _graph(flow, model)
    flow.drop_values(model)
    weights = set(map(id, flow.stored.values()))
    activations = (s.output for s in flow.steps if not weights.issuperset(map(id, s.arguments)))
    largest = max(max((each.nbytes for each in activations), default=0) // samples, 1)
    return Survey(layers, matrices, graph, flops_by_module(model, example), flow, largest)


def _graph(flow: Dataflow, model: nn.Module) -> Graph:
    saved = {id(each) for each in model.state_dict(keep_vars=True).values()}
    held = (vars(module) for module in model.modules())
    tensors = {id(each): each for own in held for each in tensors_in(list(own.values()))}
    read = {id(each) for step in flow.steps for each in step.arguments}
    fused = (step for step in flow.steps if any(name in step.operation for name in _FUSED))
    count = len(flow.steps) + _STEPS_FOR_EACH_TENSOR * sum(len(step.arguments) for step in fused)
    return Graph(count, sum(tensors[each].nbytes for each in (read - saved) & set(tensors)))
