"""A model with random parameters, on which changes of structure are proved."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from automl.models.cloning import with_parameters
from automl.models.precision import is_large
from automl.models.torch_state import seeded

_SHIFT = 16
"""Numbers between the starts of two windows, which keeps each on a cache line."""


@torch.no_grad()
def randomised_copy(model: nn.Module) -> nn.Module:
    """A copy in which every weight, bias and norm has a visible effect.

    A large model's weights overlap in memory, so a trial must replace them and never write to them.
    """
    with seeded(0):
        windows = _windows(model) if is_large(model) else {}
        copied = with_parameters(model, windows)
        done = set(map(id, windows.values()))
        for name, parameter in copied.named_parameters():
            if not parameter.is_floating_point() or id(parameter) in done:
                continue
            if _is_weight(parameter):
                _fill(parameter, parameter[0].numel())
            elif name.endswith("bias"):
                parameter.normal_(0.1, 0.1)
            else:
                parameter.uniform_(0.5, 1.5)
        for name, buffer in copied.named_buffers():
            if name.endswith("running_var"):
                buffer.uniform_(0.5, 1.5)
            elif name.endswith("running_mean"):
                buffer.normal_(0, 0.1)
    return copied


def _is_weight(parameter: Tensor) -> bool:
    return parameter.is_floating_point() and sum(size > 1 for size in parameter.shape) > 1


def _fill(values: Tensor, inputs: int) -> Tensor:
    bound = (3 / inputs) ** 0.5
    return values.uniform_(-bound, bound)


def _windows(model: nn.Module) -> dict[int, nn.Parameter]:
    """By each weight's id, a view of one run of random numbers for all with as many inputs.

    That takes little more memory than the largest weight, and nothing is widened when it runs.
    """
    alike = defaultdict[int, list[nn.Parameter]](list)
    for weight in filter(_is_weight, model.parameters()):
        alike[weight[0].numel()].append(weight)
    windows = {}
    for inputs, weights in alike.items():
        size = max(each.numel() for each in weights) + _SHIFT * len(weights)
        numbers = _fill(torch.empty(size, device=weights[0].device), inputs)
        for place, weight in enumerate(weights):
            window = numbers.narrow(0, _SHIFT * place, weight.numel()).view(weight.shape)
            windows[id(weight)] = nn.Parameter(window, weight.requires_grad)
    return windows
