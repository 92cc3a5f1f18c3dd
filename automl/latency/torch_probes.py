"""A probe as calls of torch."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from automl.latency.probes import Op, Probe


def torch_probe(probe: Probe, device: torch.device) -> Callable[[], list[Tensor]]:
    steps = [(_function(op, device), op.sources) for op in probe.ops]
    last_readers = {source: index for index, op in enumerate(probe.ops) for source in op.sources}

    def run() -> list[Tensor]:
        values: dict[int, Tensor] = {}
        for index, (function, sources) in enumerate(steps):
            values[index] = function(*(values[each] for each in sources))
            for each in sources:
                if last_readers[each] == index:
                    values.pop(each, None)
        return list(values.values())

    return run


def _function(op: Op, device: torch.device) -> Callable[..., Tensor]:
    full, axes = partial(torch.full, device=device), len(op.stride)
    weight = full(op.weight, 1 / math.prod(op.weight[1:]))
    match op.kind:
        case "input":
            values = full(op.shape, 0.5)
            return lambda: values
        case "linear":
            return partial(functional.linear, weight=weight, bias=full(op.shape[-1:], 0.1))
        case "conv" | "transposed":
            name = f"conv{axes}d" if op.kind == "conv" else f"conv_transpose{axes}d"
            geometry = {"stride": op.stride, "padding": op.padding, "groups": op.groups}
            bias = full(op.shape[1:2], 0.1)
            return partial(getattr(functional, name), weight=weight, bias=bias, **geometry)
        case "pool":
            pool = getattr(functional, f"max_pool{axes}d")
            return lambda x: pool(x, op.window, op.stride, op.padding)
        case "reshape" | "transpose":
            return lambda x: x.reshape(op.shape)
        case "resize":
            mode = ("linear", "bilinear", "trilinear")[len(op.shape) - 3]
            return lambda x: functional.interpolate(x, op.shape[2:], mode=mode)
        case "add" | "mul":
            combine = getattr(torch, op.kind)
            return lambda x, other=0.9: combine(x, other)
    return _plain_function(op, full)


def _plain_function(op: Op, full: Callable[..., Tensor]) -> Callable[..., Tensor]:
    match op.kind:
        case "mean":
            return lambda x: x.sum_to_size(op.shape)
        case "batch_norm":
            moments = full(op.shape[1:2], 0.9)
            return lambda x: functional.batch_norm(x, moments, moments, moments, moments)
        case "layer_norm":
            gains = full(op.shape[-1:], 0.9)
            return lambda x: functional.layer_norm(x, op.shape[-1:], gains, gains)
        case "softmax":
            return partial(torch.softmax, dim=-1)
        case "attention":
            return functional.scaled_dot_product_attention
        case "product":
            return torch.matmul
        case "copy":
            return torch.clone
    activation: Callable[..., Tensor] = getattr(functional, op.kind)
    return activation
