"""Rules for normalisation."""

from torch import Tensor
from torch.fx import Node

from automl.methods.channels.flow import Flow, argument, describe, fixed_by, shape_of
from automl.methods.channels.units import along, varying_dims


def per_channel(flow: Flow, node: Node, dim: int = 1) -> Tensor:
    """Batch norm and its like: each further tensor has a value for every channel, or just one."""
    source, *parameters = node.all_input_nodes
    channels = flow.channel_labels(source, dim, node)
    for parameter in parameters:
        if shape_of(parameter) == channels.shape:
            flow.units.join(channels, flow.axis_labels(parameter, 0), fixed_by(node))
    return along(channels, dim, len(shape_of(node)))


def layer_norm(flow: Flow, node: Node) -> Tensor | None:
    dims = list(range(-len(argument(node, 1, "normalized_shape")), 0))
    labels = flow.labels(node.all_input_nodes[0])
    if labels is not None and list(varying_dims(labels)) == dims == [-1]:
        return _over_remaining_channels(flow, node, -1)
    return _over_fixed_size(flow, node, dims)


def group_norm(flow: Flow, node: Node) -> Tensor | None:
    """Whole groups go, which leaves the statistics of the others as they were."""
    groups = argument(node, 1, "num_groups")
    if groups == 1 or len(node.all_input_nodes) == 1:
        return _over_remaining_channels(flow, node, 1)
    labels = per_channel(flow, node)
    by_group = labels.reshape(groups, -1)
    flow.units.join(by_group, by_group[:, :1], fixed_by(node))
    return labels


def _over_remaining_channels(flow: Flow, node: Node, dim: int) -> Tensor | None:
    """Only a norm with a weight shows, in its weights file, how wide it has become."""
    parameters = node.all_input_nodes[1:]
    if not parameters or not all(map(flow.tensor_name, parameters)):
        flow.freeze_inputs(node, f"{describe(node)} normalises it and has no weight of its own")
        return None
    flow.normalising.add((str(flow.tensor_name(parameters[0])), 0))
    return per_channel(flow, node, dim)


def _over_fixed_size(flow: Flow, node: Node, dims: list[int]) -> Tensor | None:
    source, *parameters = node.all_input_nodes
    reason = f"{describe(node)} normalises across its channels"
    for parameter in parameters:
        flow.freeze(parameter, reason)
    return flow.coarsened(flow.labels(source), dims, reason)
