"""The one place that knows every method."""

from automl.analysis.layers import find_layers
from automl.errors import InputError
from automl.job.schema import Job
from automl.methods.channels.method import Channels
from automl.space.plan import CostModel
from automl.space.space import Space
from automl.task.task import Task

# In the order in which they are applied, whatever order the job names them in.
_METHODS = (Channels,)


def make_space(job: Job, task: Task) -> Space:
    layers = find_layers(task.model, task.example)
    if not layers:
        raise InputError("The model has no convolution or linear layer to compress.")
    methods = [method(job, task, layers) for method in _METHODS if method.name in job.compress]
    return Space(methods, layers, CostModel(task.model, layers, task.example))
