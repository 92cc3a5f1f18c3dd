"""Quantised weights in the compressed-tensors layout, which transformers and vLLM read.

Each group of a row has a scale and, below 8 bits, a whole zero point. A linear layer's integers are
packed densely. An embedding's take a byte each, as transformers cannot tie or initialise a packed
one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from automl.config.methods import MAX_BITS
from automl.export.hf.experts import EXPERTS_TARGET, Parts, fused_layers, stored_parts
from automl.methods.cost import Amounts
from automl.methods.quantisation.levels import Grid, in_ranges
from automl.methods.quantisation.weights import GroupWeights
from automl.models.attachments import attachments_of, weight_of
from automl.models.hf_config import skeleton
from automl.models.pooling import pooling_of
from automl.models.precision import dtypes_of

_WORD_BITS = 32


class Scheme(NamedTuple):
    """What the layers of one of the config's groups have in common."""

    bits: int
    group_size: int
    is_packed: bool
    is_symmetric: bool
    """Whether it has no zero points, without which alone vLLM's fast kernels take 8 bits."""
    of_experts: bool
    """Fused experts have a group of their own, and no zero points."""


@dataclass(frozen=True)
class Quantised:
    """One weight's integers, and the modules that read it: two, if a head is tied."""

    modules: list[str]
    scheme: Scheme
    indices: Tensor
    zeros: Tensor
    scales: Tensor

    def parted(self, parts: Parts) -> Iterator["Quantised"]:
        """An expert's layer as the matrices that a checkpoint has for it."""
        expert = self.modules[0].rpartition(".")[0]
        for name, rows in parts.items():
            own = {key: getattr(self, key)[rows] for key in ("indices", "zeros", "scales")}
            yield replace(self, modules=[f"{expert}.{name}"], **own)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """What takes the place of the modules' weight in the file."""
        bits, first = self.scheme.bits, self.modules[0]
        # The layout's integers are signed, and with no zero point their 0 stands for zero.
        middle = int(self.zeros[0, 0]) if self.scheme.is_symmetric else 1 << bits - 1
        signed, zeros = ((e.short() - middle).to(torch.int8) for e in (self.indices, self.zeros))
        if self.scheme.is_packed:
            from compressed_tensors.compressors import pack_to_int32

            yield f"{first}.weight_packed", pack_to_int32(signed, bits, 1).contiguous()
            if not self.scheme.is_symmetric:
                yield f"{first}.weight_zero_point", pack_to_int32(zeros, bits, 0).contiguous()
            yield f"{first}.weight_scale", self.scales
            yield f"{first}.weight_shape", torch.tensor(self.indices.shape)
            return
        yield f"{first}.weight", signed
        for module in self.modules:
            if not self.scheme.is_symmetric:
                yield f"{module}.weight_zero_point", zeros.clone()
            yield f"{module}.weight_scale", self.scales.clone()


def packed_bytes(rows: Amounts, columns: Amounts, zeros: Amounts, bits: Amounts) -> Amounts:
    """What packed weights and their zero points take, with so many of those in each row."""
    words = rows * np.ceil(columns * bits / _WORD_BITS) + np.ceil(rows * bits / _WORD_BITS) * zeros
    return np.asarray(4 * words)


def scale_dtype(model: nn.Module, *, on_load: bool) -> torch.dtype:
    """Dequantising on load computes in the scales' type, which must then be the model's."""
    return dtypes_of(model).usual if on_load else Grid.stored_as


def readers_of(model: nn.Module) -> dict[int, list[str]]:
    """By the id of a weight, the modules that have it."""
    readers: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        readers.setdefault(id(parameter), []).append(name.rpartition(".")[0])
    return readers


def takes_a_byte(model: nn.Module, modules: list[str]) -> bool:
    """Whether the weight of these modules must stay unpacked in a model that is kept packed."""
    return len(modules) > 1 or isinstance(model.get_submodule(modules[0]), nn.Embedding)


def is_dequantised_on_load(model: Any) -> bool:
    """Whether transformers must unpack the weights as it loads them, which takes one scheme.

    It otherwise does so when the model is first called. sentence-transformers goes round that call,
    and some models' own initialisation fails on a layer that has no `weight`.
    """
    if pooling_of(model):
        return True
    trial = skeleton(model, {})
    for module in trial.modules():
        vars(module).pop("_is_hf_initialized", None)
    for modules in readers_of(trial).values():
        layer = trial.get_submodule(modules[0])
        if isinstance(layer, nn.Linear) and not takes_a_byte(trial, modules):
            layer._parameters.pop("weight", None)
    try:
        with torch.no_grad():
            trial.initialize_weights()
    except AttributeError:
        return True
    return False


def quantised_weights(model: nn.Module, *, on_load: bool) -> list[Quantised]:
    """The model's weights that the layout holds."""
    readers, quantisable, found = readers_of(model), quantisable_modules(model), []
    fused = fused_layers(model)
    dtypes = [scale_dtype(model, on_load=each) for each in (on_load, True)]
    for attachment in (each for each in attachments_of(model) if isinstance(each, GroupWeights)):
        weight, grid = weight_of(model, attachment.target), attachment.levels
        if attachment.target not in quantisable:
            continue
        assert isinstance(grid, Grid)
        modules, size = readers[id(weight)], attachment.range_size
        steps, offsets = (each.view(len(weight), -1) for each in grid.table.unbind(1))
        is_fused = attachment.target in fused
        is_packed = on_load or not takes_a_byte(model, modules)
        is_symmetric = is_fused or (grid.bits == MAX_BITS and bool((offsets == grid.limit).all()))
        found.append(
            Quantised(
                modules,
                Scheme(grid.bits, size, is_packed, is_symmetric, is_fused),
                grid.indices(in_ranges(weight.detach(), size)).to(torch.uint8).view(weight.shape),
                zeros=(offsets / grid.stride).to(torch.uint8),
                scales=(steps * grid.stride).to(dtypes[is_fused]),
            )
        )
    # Only a model that came quantised, and was not searched for this format, can be otherwise.
    dense, experts = ([e for e in found if e.scheme.of_experts == each] for each in (False, True))
    centred = [each for each in experts if (each.zeros == 1 << each.scheme.bits - 1).all()]
    dense = dense if not on_load or len({each.scheme for each in dense}) == 1 else []
    is_held = len(centred) == len(fused) and len({each.scheme for each in experts}) == 1
    return dense + experts if is_held else dense


def quantisable_modules(model: nn.Module) -> set[str]:
    """The stock model's linear layers and embeddings, and experts that are stored one by one."""
    modules = (stock := skeleton(model, {})).named_modules(remove_duplicate=False)
    experts = stored_parts(stock) if fused_layers(model) else {}
    return {name for name, each in modules if isinstance(each, nn.Linear | nn.Embedding)} | {
        *experts
    }


def quantization_config(targets: Mapping[Scheme, list[str]], *, on_load: bool) -> dict[str, Any]:
    """The config's entry, with a group for each scheme and the modules that have it."""
    groups: list[dict[str, Any]] = [
        {
            "targets": [EXPERTS_TARGET] if scheme.of_experts else names,
            "format": "pack-quantized" if scheme.is_packed else "naive-quantized",
            "weights": {
                "type": "int",
                "num_bits": scheme.bits,
                "symmetric": scheme.is_symmetric,
                "strategy": "group",
                "group_size": scheme.group_size,
            },
        }
        for scheme, names in sorted(targets.items())
    ]
    formats = {each["format"] for each in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": each for number, each in enumerate(groups)},
        "ignore": [],
        **({"dequantize": True} if on_load else {}),
    }
