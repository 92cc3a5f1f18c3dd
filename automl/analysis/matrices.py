"""Weight matrices that are no layer's: embedding tables, recurrent weights, attention projections.

Torch reads them inside one fused operation, so they are neither cut nor refitted. They do take
bits and zeros. Each is described by a `Layer` that is not `refittable`.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from automl.analysis.dataflow import Dataflow, Step
from automl.analysis.layers import Layer
from automl.analysis.statistics import (
    BLOCK_COLUMNS,
    LayerStatistics,
    Moments,
    Statistics,
    column_blocks,
)
from automl.data.batch import Batch, run_model
from automl.models.cloning import share_model
from automl.models.constants import constants_of
from automl.models.huggingface import is_transformers_model
from automl.models.torch_state import seeded
from automl.task.objective import Objective, noisy_squared_error
from automl.task.outputs import side_outputs

_SMALLEST_TABLE = 0.0025
"""Of the model's parameters. A smaller table, as of token types, is sensitive and saves little."""
_GRADIENT_SAMPLES = 32
_SAMPLES_AT_ONCE = 2


def matrices_in(
    flow: Dataflow, model: nn.Module, layers: Sequence[Layer], samples: int
) -> list[Layer]:
    """The matrices that a forward pass reads. One that is tied to a layer is that layer's."""
    names = (*(layer.weight_name for layer in layers), *constants_of(model))
    taken = {id(model.get_parameter(name)) for name in names}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    found: dict[int, tuple[str, str, Tensor]] = {}
    for kind, name in _candidates(model):
        if id(weight := parameters[name]) not in taken:
            found.setdefault(id(weight), (kind, name, weight))
    return [
        Layer(
            name=name.removesuffix(".weight"),
            kind=kind,
            weight_shape=tuple(weight.shape),
            groups=1,
            stride=1,
            positions=sum(_positions(kind, step) for step in uses) / samples,
            calls=len(uses),
            exclusive=False,
            has_bias=False,
            norm=None,
            residual=False,
            rectified=False,
            parameter=name,
        )
        for kind, name, weight in found.values()
        if (uses := flow.uses(weight))
    ]


def other_weights(flow: Dataflow, model: nn.Module, known: Sequence[Layer]) -> list[str]:
    """The names of the weights that are neither a layer's nor a matrix, such as a router's.

    Where all of them together are as few as a small table, they are left out as biases are.
    So is a whole model inside this one that the data never runs, as text leaves a vision tower.
    """
    taken = {id(model.get_parameter(each.weight_name)) for each in known}
    running = (f"{name}." for name in flow.module_calls)
    around = {name[: end + 1] for name in running for end, c in enumerate(name) if c == "."}
    for name, module in model.named_modules():
        if name and is_transformers_model(module) and f"{name}." not in around:
            taken |= set(map(id, module.parameters()))
    sizes = {
        name: each.numel()
        for name, each in model.named_parameters()
        if id(each) not in taken and each.squeeze().ndim > 1
    }
    is_few = sum(sizes.values()) < _SMALLEST_TABLE * sum(p.numel() for p in model.parameters())
    return [] if is_few else list(sizes)


def _candidates(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Each matrix's kind and the name of its parameter."""
    smallest = _SMALLEST_TABLE * sum(each.numel() for each in model.parameters())
    for prefix, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            # With max_norm, a lookup rescales the rows in place.
            is_wanted = module.max_norm is None and module.weight.numel() >= smallest
            is_wanted = is_wanted and not is_bias_table(prefix)
            kind, pattern = "embedding", "weight" if is_wanted else ""
        elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
            kind, pattern = "recurrent", r"weight_\w+"
        elif isinstance(module, nn.MultiheadAttention):
            kind, pattern = "attention", r"\w+_proj[._]weight"
        else:
            continue
        names = (name for name, _ in module.named_parameters() if re.fullmatch(pattern, name))
        yield from ((kind, f"{prefix}.{name}".lstrip(".")) for name in names)


def is_bias_table(name: str) -> bool:
    """Whether an embedding of this name holds attention's biases, with a column for each head."""
    return "bias" in name.removesuffix(".weight").rpartition(".")[2]


def _positions(kind: str, step: Step) -> int:
    """The tokens that pass through one call. A table is looked up, not multiplied."""
    return 0 if kind == "embedding" else step.output.shape[:-1].numel()


def matrix_statistics(
    model: nn.Module, matrices: Sequence[Layer], objective: Objective, samples: Batch
) -> Statistics:
    """How much an error in each matrix matters, from the gradients G of a noisy loss.

    The Fisher information is taken as a product of a factor for the columns, GᵀG, and one for the
    rows, as in Shampoo (Gupta et al., 2018). The first stands in for the moments of a layer's
    inputs, which a fused operation does not show.
    """
    if not matrices:
        return {}
    frozen = share_model(model).requires_grad_(False)
    weights = [frozen.get_parameter(each.weight_name).requires_grad_() for each in matrices]
    blocks = [column_blocks(each.columns, 1, BLOCK_COLUMNS // 2) for each in matrices]
    rows = [weight.new_zeros(len(weight)) for weight in weights]
    columns = [
        [weight.new_zeros(part.stop - part.start, part.stop - part.start) for part in parts]
        for weight, parts in zip(weights, blocks, strict=True)
    ]
    samples = samples.slice(0, _GRADIENT_SAMPLES)
    for gradients in _gradients(frozen, weights, objective, samples):
        for gradient, by_row, products, parts in zip(gradients, rows, columns, blocks, strict=True):
            squares = gradient.square().sum(1)
            by_row += squares
            reached = gradient[squares > 0]  # A few tokens reach few of a table's rows.
            for product, part in zip(products, parts, strict=True):
                product.addmm_(reached[:, part].T, reached[:, part])
    statistics = {}
    for matrix, by_row, products in zip(matrices, rows, columns, strict=True):
        if (total := by_row.sum()) > 0:
            if matrix.kind == "embedding":
                by_row.fill_(total / len(by_row))  # Rows that no sample looked up matter too.
                products = [product.diagonal().diag() for product in products]
            seconds = tuple((product / total).unsqueeze(0) for product in products)
            moments = Moments(by_row.new_zeros(1, matrix.columns), seconds)
            statistics[matrix.statistics_key] = LayerStatistics(moments, by_row / len(samples))
    return statistics


def _gradients(
    model: nn.Module, weights: Sequence[Tensor], objective: Objective, samples: Batch
) -> Iterator[list[Tensor]]:
    with seeded(0, weights[0].device), _without_cudnn():
        for piece in samples.chunks(_SAMPLES_AT_ONCE):
            with torch.enable_grad():
                outputs = run_model(model, piece.inputs)
                sides = sum(map(noisy_squared_error, side_outputs(outputs)))
                loss = objective.noisy_loss(outputs, piece) + sides
            if loss.requires_grad:
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                yield [each.to_dense() for each in gradients]


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its recurrent kernels have no backward pass in evaluation.

    `cudnn.flags` would also reset the flags of precision and determinism.
    """
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled
