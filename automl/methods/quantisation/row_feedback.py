"""Error feedback between rows: a row's error is made up for by the rows still to come.

Later layers read a layer's outputs together, as attention does a head's, so their errors can
cancel. This is the output side of YAQA (Tseng et al., 2025), around any way of rounding rows.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from automl.repair.least_squares import block_shares, cholesky

_TURNS = 8
"""Rows of one turn cannot make up for each other, but each turn sweeps the columns again."""
_DAMPING = 0.01


def round_in_turns(
    weights: Tensor, couplings: Tensor, rounded: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Calls `rounded` with each turn's rows and their moved weights, for what they become.

    `couplings` is as in `LayerStatistics`. It returns each row's place among those of all turns.
    """
    blocks, width, _ = couplings.shape
    sizes = torch.linalg.vector_norm(weights.float(), dim=1).clamp_min(1e-12).view(blocks, width)
    # A row's error follows its size. Those that harm most go first, with most rows to make up.
    harms = couplings * sizes.unsqueeze(1) * sizes.unsqueeze(2)
    backwards = harms.diagonal(dim1=1, dim2=2).argsort(dim=1, stable=True)
    harms = harms.take_along_dim(backwards[:, None], 2).take_along_dim(backwards[..., None], 1)
    order = backwards.flip(1)
    upper = cholesky(harms / harms.amax((1, 2), keepdim=True).clamp_min(1e-30), _DAMPING)
    upper = upper.float().flip(1, 2) / sizes.gather(1, order).unsqueeze(2)
    order += width * torch.arange(blocks, device=order.device).unsqueeze(1)
    errors = torch.empty(blocks, width, weights.shape[1], device=weights.device)
    turns, step = [], -(-width // _TURNS)
    for start in range(0, width, step):
        own, done = slice(start, start + step), slice(start)
        turns.append(rows := order[:, own].flatten())
        wanted = weights.index_select(0, rows).float().view(blocks, -1, weights.shape[1])
        moved = torch.baddbmm(wanted, block_shares(upper, own).mT, errors[:, done]).flatten(0, 1)
        errors[:, own] = wanted - rounded(rows, moved).view(wanted.shape)
    return torch.cat(turns).argsort()
