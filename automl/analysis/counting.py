"""Counts of a model's FLOPs, parameters and activation sizes."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from automl.data.batch import Batch, call_arguments, run_model, tensors_in
from automl.models.calling import call_with

_Result = TypeVar("_Result")


class _LargestResult(TorchFunctionMode):
    nbytes = 1

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.nbytes = max([self.nbytes, *(tensor.nbytes for tensor in tensors_in(result))])
        return result


class _Unfused(TorchFunctionMode):
    """Keeps oneDNN from fusing an LSTM. Convolutions keep it: without, each group is a call."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.lstm:
            return func(*args, **(kwargs or {}))
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return func(*args, **(kwargs or {}))


def on_one_input(measure: Callable[[Batch], _Result], example: Batch) -> tuple[_Result, int]:
    """A measurement, and the number of samples that it was taken on: one, if the model allows.

    Work that a batch shares, such as a product of two weights, is then counted in full.
    """
    try:
        return measure(example.slice(0, 1)), 1
    except Exception:  # A model that calls `squeeze()` may raise anything.
        return measure(example), len(example)


def count_flops(model: nn.Module, example: Batch) -> int:
    """Multiply-accumulates of convolutions and matrix products, for one input."""
    counter, samples = on_one_input(partial(_counted, model), example)
    return int(counter.get_total_flops()) // (2 * samples)


def flops_by_module(model: nn.Module, example: Batch) -> dict[str, float]:
    """`count_flops`, split among the modules that compute any: each without those inside it."""
    counter, samples = on_one_input(partial(_counted, model), example)
    whole = {
        # The counter starts each name with the model's class.
        name.partition(".")[2]: sum(counts.values()) / (2 * samples)
        for name, counts in counter.get_flop_counts().items()
        if "." in name
    }
    own = {**whole, "": float(int(counter.get_total_flops()) // (2 * samples))}
    for name, flops in whole.items():
        outer = name.rpartition(".")[0]
        while outer not in own:
            outer = outer.rpartition(".")[0]
        own[outer] -= flops
    return own


@torch.no_grad()
def _counted(model: nn.Module, example: Batch) -> FlopCounterMode:
    # The counter's hooks fail on a view of a parameter that wants gradients, as a learned query is.
    detached = {name: parameter.detach() for name, parameter in model.named_parameters()}
    # The counter has no formula for fused attention or LSTMs. A function mode unfuses layers.
    with sdpa_kernel(SDPBackend.MATH), _Unfused(), FlopCounterMode(display=False) as counter:
        call_with(model, detached, *call_arguments(example.inputs))
    return counter


def count_params(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@torch.no_grad()
def largest_activation(model: nn.Module, example: Batch) -> int:
    """The bytes of the largest intermediate result, for one input."""
    with _LargestResult() as largest:
        run_model(model, example.inputs)
    return max(largest.nbytes // len(example), 1)
