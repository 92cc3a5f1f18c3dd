"""Indices of a few bits each, packed end to end with the lowest bit first."""

import numpy as np
import torch
from torch import Tensor


def pack_bits(indices: Tensor, bits: int) -> Tensor:
    column = indices.to("cpu", torch.uint8).reshape(-1, 1).numpy()
    digits = np.unpackbits(column, axis=1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(digits, bitorder="little"))


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    if packed.numel() != (count * bits + 7) // 8:
        raise ValueError(f"{packed.numel()} bytes do not hold {count} values of {bits} bits")
    digits = np.unpackbits(packed.cpu().numpy(), count=count * bits, bitorder="little")
    indices = np.packbits(digits.reshape(count, bits), axis=1, bitorder="little")
    return torch.from_numpy(indices.reshape(count)).long()
