"""The rules that say which channels of an operation's inputs and output must be cut together.

A rule takes a node of the graph and returns the label map of its result (see `flow`). It *joins*
channels that must go together, and *freezes* those that cannot be cut. An operation that has no
rule freezes every channel that reaches it.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node

from automl.analysis.matrices import is_bias_table
from automl.methods.channels import broadcasting, moving_rules
from automl.methods.channels.broadcasting import Operand, broadcast
from automl.methods.channels.flow import (
    Flow,
    along,
    argument,
    describe,
    fixed_by,
    kept_constant,
    operation_of,
    shape_of,
    varying_dims,
)

Rule = Callable[[Flow, Node], Any]


def per_channel(flow: Flow, node: Node, dim: int = 1) -> Tensor:
    """The rule for batch norm, PReLU and the like: their parameters are cut with the channels."""
    source, *parameters = node.all_input_nodes
    channels = flow.channel_labels(source, dim, node)
    for parameter in parameters:
        if shape_of(parameter) == channels.shape:
            flow.units.join(channels, flow.axis_labels(parameter, 0), fixed_by(node))
    return along(channels, dim, len(shape_of(node)))


def layer_norm(flow: Flow, node: Node) -> Tensor | None:
    """The rule for layer norm and RMS norm, whose channels can be cut if it spans nothing else."""
    dims = list(range(-len(argument(node, 1, "normalized_shape")), 0))
    labels = flow.labels(node.all_input_nodes[0])
    if labels is not None and list(varying_dims(labels)) == dims == [-1]:
        return _over_remaining_channels(flow, node, -1)
    return _over_fixed_size(flow, node, dims)


def group_norm(flow: Flow, node: Node) -> Tensor | None:
    """The rule for group norm: it loses whole groups, so that the others keep their statistics."""
    groups = argument(node, 1, "num_groups")
    if groups == 1 or len(node.all_input_nodes) == 1:
        return _over_remaining_channels(flow, node, 1)
    labels = per_channel(flow, node)
    by_group = labels.reshape(groups, -1)
    flow.units.join(by_group, by_group[:, :1], fixed_by(node))
    return labels


def _over_remaining_channels(flow: Flow, node: Node, dim: int) -> Tensor | None:
    """Lets a norm across channels be cut, after which it normalises over those that remain.

    It needs a weight, as that weight's shape is how a loaded model learns the norm's new width.
    """
    parameters = node.all_input_nodes[1:]
    if not parameters or not all(map(flow.tensor_name, parameters)):
        flow.freeze_inputs(node, f"{describe(node)} normalises it and has no weight of its own")
        return None
    flow.normalising.add((str(flow.tensor_name(parameters[0])), 0))
    return per_channel(flow, node, dim)


def _over_fixed_size(flow: Flow, node: Node, dims: list[int]) -> Tensor | None:
    """Keeps all that a norm normalises together, and its parameters, at their sizes."""
    source, *parameters = node.all_input_nodes
    reason = f"{describe(node)} normalises across its channels"
    for parameter in parameters:
        flow.freeze(parameter, reason)
    return flow.coarsened(flow.labels(source), dims, reason)


def _layer(flow: Flow, node: Node) -> Tensor | None:
    """The rule for a layer: its inputs join the weight's columns, and its rows are new channels."""
    source, weight = argument(node, 0, "input"), argument(node, 1, "weight")
    name, operation = flow.tensor_name(weight), operation_of(node)
    if name is not None and name in flow.constants:
        flow.freeze_inputs(node, kept_constant(name))
        return None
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
        flow.units.join(inputs.unsqueeze(1), outputs.view(groups, -1), fixed_by(node))
    else:
        # Every group of a grouped convolution has to lose the same offsets.
        columns = flow.axis_labels(weight, input_dim)
        flow.units.join(inputs.reshape(groups, -1), columns, fixed_by(node))
        flow.units.join(outputs.view(groups, -1), outputs.view(groups, -1)[0], fixed_by(node))
        flow.consumed.add((name, input_dim))
        flow.produced.append((name, output_dim))
    if (bias := argument(node, 2, "bias")) is not None:
        flow.units.join(outputs, flow.axis_labels(bias, 0), fixed_by(node))
    return along(outputs, dim, len(shape_of(node)))


def _embedding(flow: Flow, node: Node) -> Tensor | None:
    """The rule for an embedding. Only a table of position biases is cut, by a column a head."""
    table = argument(node, 0, "weight")
    if not is_bias_table(flow.tensor_name(table) or ""):
        unknown(flow, node)
        return None
    return along(flow.axis_labels(table, 1), -1, len(shape_of(node)))


def _zeros(flow: Flow, node: Node) -> Tensor | None:
    """The rule for `torch.zeros`, which gets heads where it is a bias of attention.

    T5's cross-attention layers share one, of shape [1, head, query, key], so they lose heads alike.
    """
    shape = shape_of(node)
    if len(shape) != 4 or shape[0] != 1 or "attention" not in describe(node).lower():
        return None
    return along(flow.units.fresh(shape[1]), 1, 4)


def _elementwise(flow: Flow, node: Node) -> Tensor | None:
    sources = [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), Tensor)]
    return broadcast(flow, node, [Operand(flow.labels(each), shape_of(each)) for each in sources])


def _gated(flow: Flow, node: Node) -> Tensor:
    """The rule for GLU: a channel of the first half is cut with its gate in the second."""
    dim = argument(node, 1, "dim", -1)
    values, gates = flow.channel_labels(argument(node, 0, "self"), dim, node).chunk(2)
    flow.units.join(values, gates, fixed_by(node))
    return along(values, dim, len(shape_of(node)))


def _unchanged(flow: Flow, node: Node) -> Any:
    return flow.labels(argument(node, 0, "self"))


def _across(flow: Flow, node: Node, dims: list[int]) -> Any:
    """The rule for an operation that sums or pools along `dims`: nothing there is cut alone."""
    reason = f"{describe(node)} works across its channels"
    labels = flow.coarsened(flow.labels(argument(node, 0, "self")), dims, reason)
    if labels is None:
        return None
    result = node.meta["val"]
    if isinstance(result, Tensor):
        return labels if result.ndim == labels.ndim else labels.squeeze(dims)
    return [labels if part.ndim == labels.ndim else labels.squeeze(dims) for part in result]


def _reduced(flow: Flow, node: Node) -> Any:
    dims = argument(node, 2 if "norm" in operation_of(node) else 1, "dim")
    if isinstance(dims, Node):  # max and min of two tensors
        return _elementwise(flow, node)
    everything = list(range(len(shape_of(argument(node, 0, "self")))))
    if dims is None or isinstance(dims, bool) or dims == []:
        return _across(flow, node, everything)
    return _across(flow, node, [dims] if isinstance(dims, int) else dims)


def _spatial(axes: int) -> Rule:
    return lambda flow, node: _across(flow, node, list(range(-axes, 0)))


def unknown(flow: Flow, node: Node) -> None:
    """The rule of last resort, which freezes the operation's inputs."""
    flow.freeze_inputs(node, f"there is no rule for {describe(node)}")


def _ignored(flow: Flow, node: Node) -> None:
    return None


_NAMES: tuple[tuple[Rule, str], ...] = (
    (_layer, "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"),
    (layer_norm, "layer_norm rms_norm"),
    (group_norm, "group_norm"),
    (per_channel, "batch_norm instance_norm prelu"),
    (
        _unchanged,
        "alias clone contiguous detach dropout feature_dropout alpha_dropout to _to_copy type_as "
        "feature_alpha_dropout zeros_like ones_like full_like empty_like",
    ),
    (
        _elementwise,
        "add sub rsub mul div neg abs pow square sqrt rsqrt exp log log1p erf sin cos sign clamp "
        "clamp_min clamp_max clip maximum minimum where addcmul gt lt ge le relu relu6 leaky_relu "
        "elu selu celu gelu silu mish sigmoid tanh hardtanh hardsigmoid hardswish softplus "
        "log_sigmoid threshold reciprocal masked_fill round floor ceil eq ne lerp expm1 "
        "multiply divide true_divide subtract nan_to_num hardshrink softshrink rrelu",
    ),
    (_gated, "glu"),
    (_embedding, "embedding"),
    (_zeros, "zeros"),
    (
        moving_rules.moved,
        "view _unsafe_view reshape flatten unflatten squeeze unsqueeze permute transpose t mT "
        "movedim moveaxis swapaxes swapdims expand expand_as view_as reshape_as slice narrow "
        "select unbind split split_with_sizes stack roll flip channel_shuffle repeat tile unfold "
        "pixel_unshuffle",
    ),
    (moving_rules.concatenated, "cat concat concatenate"),
    (moving_rules.chunked, "chunk"),
    (moving_rules.pixel_shuffled, "pixel_shuffle"),
    (moving_rules.item, "getitem"),
    (moving_rules.indexed, "index"),
    (broadcasting.added_at, "index_add"),
    (moving_rules.padded, "pad constant_pad_nd"),
    (broadcasting.attention, "scaled_dot_product_attention"),
    (broadcasting.matrix_product, "matmul bmm baddbmm"),
    (broadcasting.einsum, "einsum"),
    (
        _reduced,
        "mean sum amax amin max min std var var_mean std_mean logsumexp softmax log_softmax norm "
        "linalg_vector_norm",
    ),
    (_ignored, "_assert_tensor_metadata new_zeros new_ones new_full new_empty"),
    (_spatial(1), "upsample_linear1d"),
    (_spatial(2), "upsample_bilinear2d upsample_bicubic2d"),
    (_spatial(3), "upsample_trilinear3d"),
)
_POOLS = (
    "max_pool avg_pool adaptive_avg_pool adaptive_max_pool upsample_nearest _upsample_nearest_exact"
)


def operation_rules() -> Mapping[str, Rule]:
    """Each known operation's rule, by name."""
    rules = {name: rule for rule, names in _NAMES for name in names.split()}
    pools = {f"{pool}{axes}d": _spatial(axes) for pool in _POOLS.split() for axes in (1, 2, 3)}
    return rules | pools
