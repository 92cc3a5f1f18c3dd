"""How much each layer's outputs matter, from backward passes of a loss with random labels."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from automl.analysis.blocks import (
    Block,
    backward_by_blocks,
    even_spans,
    find_blocks,
    joined_blocks,
)
from automl.analysis.calls import (
    LayerCall,
    LayerInterceptor,
    output_rows,
)
from automl.analysis.layers import Layer, predicts_tokens
from automl.data.batch import Batch
from automl.models.cloning import share_model
from automl.models.torch_state import half_precision, seeded
from automl.task.objective import Objective, noisy_squared_error
from automl.task.outputs import side_outputs

_IMPORTANCE_SAMPLES = (32, 256)
_IMPORTANCE_FLOPS = 2.5e11
"""A large model gets fewer samples, each of which has many positions."""
_IMPORTANCE_OUTPUTS = 2048
"""Each token that a tagger labels counts as a sample, and so many are enough."""
_GRAPH_BYTES = 256 * 2**20
_GRAPH_BYTES_PER_OUTPUT = 16
"""About what a backward pass holds for each number that a layer gives."""
_SQUARED_AT_ONCE = 2**22
_COUPLED_WIDTHS, _COUPLING_BYTES = (1024, 512, 256, 128, 64), 2**29
"""Outputs are coupled in the widest blocks that fit. The narrowest still hold a usual head."""
_COUPLING_SHRINKAGE = 10
"""Towards the diagonal, with as many tokens as a block has outputs."""
_LEAST_LENGTH = 0.1
"""Of the mean. Longer gradients count alike, or a few tokens would decide all the couplings."""


class Importance(NamedTuple):
    """What the backward passes show, by layer. Only a language model has the last two."""

    outputs: dict[str, Tensor]
    positions: dict[str, Tensor]
    """The harm of an error at each position."""
    couplings: dict[str, Tensor]


class Collector(LayerInterceptor):
    """Sees the layers that get statistics."""

    @staticmethod
    def sees(layer: Layer) -> bool:
        return layer.repairable or layer.kind == "linear"


class _GradientCollector(Collector):
    def __init__(self, model: nn.Module, layers: Sequence[Layer]) -> None:
        super().__init__(model, layers)
        self.squares: dict[str, Tensor] = {}
        self.by_position: dict[str, list[Tensor]] = {}
        """For the layers that have a list here, the gradients' squared lengths in each call."""
        self.widths: dict[str, int] = {}
        """For the layers whose outputs' couplings are wanted, those of their blocks."""
        self._products: dict[str, Tensor] = {}
        self._tokens = Counter[str]()

    def on_layer(self, call: LayerCall) -> Tensor:
        output, layer, real = call.run(), call.layer, call.real

        def record(gradient: Tensor) -> None:
            rows = output_rows(layer, gradient, real)
            pieces = rows.split(max(_SQUARED_AT_ONCE // rows.shape[1], 1))
            squares = torch.stack([piece.square().sum(0) for piece in pieces]).sum(0)
            self.squares[layer.name] = self.squares.get(layer.name, 0) + squares
            if layer.name in self.by_position:
                lengths = torch.linalg.vector_norm(output_rows(layer, gradient), dim=1)
                self.by_position[layer.name].append(lengths.square())
            if layer.name in self.widths:
                self._couple(layer.name, rows)

        if not torch.is_grad_enabled():
            return output
        output.requires_grad_().register_hook(record)
        return output.clone()  # A later operation may work in place.

    def _couple(self, name: str, rows: Tensor) -> None:
        squares, width = torch.linalg.vector_norm(rows, dim=1).square(), self.widths[name]
        lengths = squares.lerp(squares.mean(), _LEAST_LENGTH).sqrt().clamp_min(1e-30)
        dtype = half_precision(rows.device, on_cpu=True) or rows.dtype
        units = (rows / lengths.unsqueeze(1)).to(dtype)
        blocks = units.view(len(rows), -1, width).transpose(0, 1).contiguous()
        if name not in self._products:
            self._products[name] = rows.new_zeros(len(blocks), width, width)
        self._products[name] += blocks.mT @ blocks
        self._tokens[name] += len(rows)

    def couplings(self) -> dict[str, Tensor]:
        """It can be asked for once. The shrinkage is far more than half precision loses."""
        found = {}
        for name, tokens in self._tokens.items():
            products = self._products.pop(name)
            strength = _COUPLING_SHRINKAGE * self.widths[name] / tokens
            products.diagonal(dim1=1, dim2=2).mul_(1 + strength)
            found[name] = products.bfloat16()
        return found


def _coupled_widths(layers: Sequence[Layer]) -> dict[str, int]:
    outputs = {each.name: each.weight_shape[0] for each in layers if each.kind == "linear"}
    for widest in _COUPLED_WIDTHS:
        widths = {
            name: next(n for n in range(widest, 0, -1) if count % n == 0)
            for name, count in outputs.items()
        }
        if 4 * sum(outputs[name] * width for name, width in widths.items()) <= _COUPLING_BYTES:
            break
    return widths


def _importance_samples(layers: Sequence[Layer]) -> int:
    """The most samples that calibration backpropagates through."""
    flops = max(sum(math.prod(layer.weight_shape) * layer.positions for layer in layers), 1)
    fewest, most = _IMPORTANCE_SAMPLES
    if layers and layers[-1].kind == "linear":
        fewest = min(fewest, math.ceil(_IMPORTANCE_OUTPUTS / max(layers[-1].positions, 1)))
    return min(max(int(_IMPORTANCE_FLOPS / flops), fewest, 2), most)


def measure_importance(
    model: nn.Module,
    layers: Sequence[Layer],
    objective: Objective,
    batches: Sequence[Batch],
    skips_padding: bool,
) -> Importance:
    def loss(piece: Batch, outputs: Any) -> Tensor:
        sides = sum(map(noisy_squared_error, side_outputs(outputs)))
        return objective.noisy_loss(outputs, piece) + sides

    frozen = share_model(model).requires_grad_(False)
    affordable = int(_GRAPH_BYTES / max(_graph_bytes(layers), 1))
    # Going block by block costs another forward pass, so it is for where one sample is too much.
    blocks = [Block(None, None, (), 1)] if affordable else find_blocks(frozen, layers, batches[0])
    size = min(max(affordable, 2), 16)
    blocks = joined_blocks(blocks, _GRAPH_BYTES // size, _graph_bytes)
    pieces = [batch.slice(*span) for batch in batches for span in even_spans(len(batch), size)]
    collector, samples = _GradientCollector(frozen, layers), 0
    if weighs := predicts_tokens(model, layers):
        collector.by_position = {e.name: [] for e in layers if e.calls == 1 and e.has_fixed_rows}
        inner = [e for e in layers[:-1] if e.name in collector.by_position and not e.expert]
        collector.widths = _coupled_widths(inner)
    with seeded(0, next(frozen.parameters()).device):
        for piece in pieces:
            collector.tokens = piece.token_mask if skips_padding else None
            backward_by_blocks(frozen, blocks, piece.inputs, partial(loss, piece), collector)
            if (samples := samples + len(piece)) >= _importance_samples(layers) and not weighs:
                break
    harms = {n: torch.cat(e) for n, e in collector.by_position.items() if len(e) == len(pieces)}
    return Importance(
        {name: squares / samples for name, squares in collector.squares.items()},
        {name: own * (own.count_nonzero() / own.sum()) for name, own in harms.items() if own.any()},
        collector.couplings(),
    )


def _graph_bytes(layers: Sequence[Layer]) -> float:
    """What a backward pass through these layers holds for one sample."""
    return _GRAPH_BYTES_PER_OUTPUT * sum(e.positions * e.weight_shape[e.output_dim] for e in layers)
