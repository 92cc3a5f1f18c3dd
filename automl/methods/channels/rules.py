"""How each operation carries channels from its inputs to its output.

An operation without a rule freezes every channel that reaches it: nothing is guessed.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from automl.methods.channels.flow import Flow, argument, describe, operation_of, shape_of
from automl.methods.channels.units import FIXED, along, compact, varying_dims

Rule = Callable[[Flow, Node], Any]


def _fixed_by(node: Node) -> str:
    return f"{describe(node)} joins it to channels of a fixed size, such as padding or the input"


def _layer(flow: Flow, node: Node) -> Tensor | None:
    source, weight = argument(node, 0, "input"), argument(node, 1, "weight")
    name, operation = flow.tensor_name(weight), operation_of(node)
    if name is None or name not in flow.layer_weights:
        flow.freeze_inputs(node, f"the weight of {describe(node)} is not a layer's parameter")
        return None
    dim = -1 if operation == "linear" else 1 - len(shape_of(weight))
    groups = 1 if operation == "linear" else argument(node, 6, "groups", 1)
    transposed = "transpose" in operation
    if transposed and groups > 1:
        flow.freeze_inputs(node, f"{describe(node)} is both transposed and grouped")
        return None
    output_dim, input_dim = (1, 0) if transposed else (0, 1)
    inputs, outputs = flow.channel_labels(source, dim, node), flow.axis_labels(weight, output_dim)
    if groups > 1 and shape_of(weight)[1] == 1:
        flow.units.join(inputs.unsqueeze(1), outputs.view(groups, -1), _fixed_by(node))
    else:
        # Every group of a grouped convolution has to lose the same offsets.
        columns = flow.axis_labels(weight, input_dim)
        flow.units.join(inputs.reshape(groups, -1), columns, _fixed_by(node))
        flow.units.join(outputs.view(groups, -1), outputs.view(groups, -1)[0], _fixed_by(node))
        flow.consumed.add((name, input_dim))
        flow.produced.append((name, output_dim))
    if (bias := argument(node, 2, "bias")) is not None:
        flow.units.join(outputs, flow.axis_labels(bias, 0), _fixed_by(node))
    return along(outputs, dim, len(shape_of(node)))


def _per_channel(flow: Flow, node: Node) -> Tensor:
    """Batch norm and its like: each further tensor has a value for every channel, or just one."""
    source, *parameters = node.all_input_nodes
    channels = flow.channel_labels(source, 1, node)
    for parameter in parameters:
        if shape_of(parameter) == channels.shape:
            flow.units.join(channels, flow.axis_labels(parameter, 0), _fixed_by(node))
    return along(channels, 1, len(shape_of(node)))


def _elementwise(flow: Flow, node: Node) -> Tensor | None:
    sources = [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), Tensor)]
    maps = {source: flow.labels(source) for source in sources}
    tracked = [labels for labels in maps.values() if labels is not None]
    if not tracked:
        return None
    dims = varying_dims(tracked[0])
    if any(varying_dims(labels) != dims for labels in tracked):
        flow.freeze_inputs(node, f"{describe(node)} mixes channels of different axes")
        return None
    for source, labels in maps.items():
        shape = shape_of(source)
        if labels is not None:
            flow.units.join(tracked[0], labels, _fixed_by(node))
        elif any(-dim <= len(shape) and shape[dim] > 1 for dim in dims):
            flow.units.freeze(tracked[0], _fixed_by(node))
    return tracked[0].reshape([1] * (len(shape_of(node)) - tracked[0].ndim) + [*tracked[0].shape])


def _unchanged(flow: Flow, node: Node) -> Any:
    return flow.labels(argument(node, 0, "self"))


def _moved(flow: Flow, node: Node) -> Any:
    """Operations that only move elements are run on the labels themselves."""
    if all(flow.labels(source) is None for source in node.all_input_nodes):
        return None

    def full_labels(source: Node) -> Tensor:
        labels = flow.labels(source)
        labels = torch.tensor(FIXED, dtype=torch.int32) if labels is None else labels
        return labels.expand(shape_of(source)).contiguous()

    operation: Any = node.target
    moved = operation(*map_arg(node.args, full_labels), **map_arg(node.kwargs, full_labels))
    return compact(moved) if isinstance(moved, Tensor) else [compact(part) for part in moved]


def _item(flow: Flow, node: Node) -> Tensor | None:
    parts = flow.labels(argument(node, 0, "self"))
    return None if parts is None else parts[argument(node, 1, "index")]


def _padded(flow: Flow, node: Node) -> Tensor | None:
    source, amounts = argument(node, 0, "self"), argument(node, 1, "pad")
    labels = flow.labels(source)
    if labels is None:
        return None
    on_channels = [
        amount if -1 - index // 2 in varying_dims(labels) else 0
        for index, amount in enumerate(amounts)
    ]
    is_constant = operation_of(node) != "pad" or argument(node, 2, "mode", "constant") == "constant"
    if any(on_channels) and not is_constant:
        flow.freeze(source, f"{describe(node)} repeats its channels")
        return None
    return torch.nn.functional.pad(labels, on_channels, value=FIXED)


def _across(flow: Flow, node: Node, dims: list[int]) -> Any:
    """An operation that combines elements along `dims`, which must then hold no channels."""
    source = argument(node, 0, "self")
    labels = flow.labels(source)
    if labels is None:
        return None
    dims = [dim % labels.ndim - labels.ndim for dim in dims]
    if varying_dims(labels) & set(dims):
        flow.freeze_inputs(node, f"{describe(node)} works across its channels")
        return None
    result = node.meta["val"]
    if isinstance(result, Tensor):
        return labels if result.ndim == labels.ndim else labels.squeeze(dims)
    return [labels if part.ndim == labels.ndim else labels.squeeze(dims) for part in result]


def _reduced(flow: Flow, node: Node) -> Any:
    dims = argument(node, 1, "dim")
    if isinstance(dims, Node):  # max and min of two tensors
        return _elementwise(flow, node)
    everything = list(range(len(shape_of(argument(node, 0, "self")))))
    if dims is None or isinstance(dims, bool) or dims == []:
        return _across(flow, node, everything)
    return _across(flow, node, [dims] if isinstance(dims, int) else dims)


def _spatial(axes: int) -> Rule:
    return lambda flow, node: _across(flow, node, list(range(-axes, 0)))


def _normalised(flow: Flow, node: Node) -> None:
    flow.freeze_inputs(node, f"{describe(node)} normalises across its channels")


def unknown(flow: Flow, node: Node) -> None:
    flow.freeze_inputs(node, f"there is no rule for {describe(node)}")


def _ignored(flow: Flow, node: Node) -> None:
    return None


_NAMES: tuple[tuple[Rule, str], ...] = (
    (_layer, "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"),
    (_per_channel, "batch_norm instance_norm prelu"),
    (
        _unchanged,
        "alias clone contiguous detach dropout feature_dropout alpha_dropout to _to_copy type_as "
        "feature_alpha_dropout zeros_like ones_like",
    ),
    (
        _elementwise,
        "add sub rsub mul div neg abs pow square sqrt rsqrt exp log log1p erf sin cos sign clamp "
        "clamp_min clamp_max clip maximum minimum where addcmul gt lt ge le relu relu6 leaky_relu "
        "elu selu celu gelu silu mish sigmoid tanh hardtanh hardsigmoid hardswish softplus "
        "log_sigmoid threshold reciprocal masked_fill round",
    ),
    (
        _moved,
        "view _unsafe_view reshape flatten unflatten squeeze unsqueeze permute transpose t movedim "
        "swapaxes expand expand_as view_as reshape_as slice narrow select unbind split chunk "
        "split_with_sizes cat concat concatenate stack roll flip channel_shuffle",
    ),
    (_item, "getitem"),
    (_padded, "pad constant_pad_nd"),
    (_reduced, "mean sum amax amin max min std var softmax log_softmax"),
    (_normalised, "layer_norm group_norm rms_norm"),
    (_ignored, "_assert_tensor_metadata"),
    (_spatial(1), "upsample_linear1d"),
    (_spatial(2), "upsample_bilinear2d upsample_bicubic2d"),
    (_spatial(3), "upsample_trilinear3d"),
)
_POOLS = ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool", "upsample_nearest")


def operation_rules() -> Mapping[str, Rule]:
    rules = {name: rule for rule, names in _NAMES for name in names.split()}
    return rules | {f"{pool}{axes}d": _spatial(axes) for pool in _POOLS for axes in (1, 2, 3)}
