"""Token merging: which of a transformer's tokens stay, and how the others join them.

The tokens of the lowest rank join the kept token that is most like them (Liang et al., 2022; Bolya
et al., 2023). A token's *size* is the number of tokens that it stands for. Padding has size 0.
All of it traces to standard operators, for any batch and length.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

WHOLE = 100
"""Shares are in percent of the tokens that the model began with."""
MASKED = -1e4
"""Added to a score that must not count. Half precision holds it."""
_TINY, _TIE = 1e-6, 1e-5


class Rule(NamedTuple):
    """How all the blocks of one stack pick and join tokens."""

    leading: int
    """So many tokens at the start, such as class and register tokens, stay as they are."""
    by_first: bool
    """Whether the first token's attention ranks the others, and not their sizes."""
    drops: bool
    """Whether a token that leaves adds nothing to the one that it joins."""
    restores: bool
    """Whether the last block gives each original token the value of the one that it joined.

    Each token's own value then matters, so one that has a near likeness ranks lower.
    """
    is_causal: bool = False
    """Whether a token sees only those before it. They then keep their order, and the last stays."""
    tokens_first: bool = False
    """Whether the blocks pass on [token, sample, channel], as torch's own do by default."""

    def turned(self, stream: Tensor) -> Tensor:
        """A view of the blocks' tokens as [sample, token, channel], or of those as the blocks'."""
        return stream.transpose(0, 1) if self.tokens_first else stream

    def kept(self, count: Any, share: int) -> Any:
        """How many of so many tokens stay. `count` may be a number, a traced size or a tensor."""
        if share == 0:
            return self.leading
        least = max(self.leading + self.is_causal + 1, 2)  # A trace needs sizes above 1.
        return (count * share + least * (WHOLE - share)) // WHOLE


class Tokens(NamedTuple):
    """What a block must know of the tokens that it is given. It travels on their tensor."""

    whole: int
    """Their number before any merge, with padding."""
    lengths: Tensor | None = None
    """[sample, 1]: the same without padding, if there may be any. Leading tokens always count."""
    share: int = WHOLE
    sizes: Tensor | None = None
    """[sample, token]. None while all are 1."""
    homes: Tensor | None = None
    """[sample, original token]: where each is now. It is kept only to restore them."""


Seen = Callable[[], Tensor]
"""Computes [sample, token]: the attention that the first token gave each, summed over the heads."""


def most_leaving(count: Any, share: int) -> Any:
    """When a further share of so many tokens leaves. Rounding may add one; a trace needs two."""
    return count * share // WHOLE + 2


def merged(
    stream: Tensor, tokens: Tokens, seen: Seen, rule: Rule, share: int
) -> tuple[Tensor, Tokens]:
    """The [sample, token, channel] that stand for these, and what later blocks must know."""
    if share == 0:
        return stream[:, : rule.leading], tokens
    if (sizes := tokens.sizes) is None:
        sizes = stream.new_ones(stream.shape[:2], dtype=torch.float32)
    ranks, values = seen() if rule.by_first else _untied(sizes), stream.detach().float()
    if rule.restores:
        parts, targets = _by_likeness(values, sizes, ranks, tokens, rule, share)
        tokens = tokens._replace(homes=_homes(parts, targets, tokens.homes, stream.shape[1]))
    else:
        parts = _parted(ranks, tokens, rule, share)
        if not rule.drops:
            targets = _by_values(values, parts, rule.leading)
    stream, sizes = _joined(stream, sizes, parts, None if rule.drops else targets)
    is_plain = rule.drops and parts.stays is None and not rule.is_causal
    return stream, tokens._replace(share=share, sizes=None if is_plain else sizes)


def _untied(sizes: Tensor) -> Tensor:
    """Of two equal sizes, the earlier is then a little larger."""
    return sizes / (1 + _TIE * _places(sizes))


def _lengths(vectors: Tensor) -> Tensor:
    """Written out, as ONNX Runtime's own norm takes twice as long."""
    return (vectors * vectors).sum(2).clamp_min(_TINY**2).sqrt()


def _novelty(likeness: Tensor, ranks: Tensor, is_free: Tensor) -> Tensor:
    """Each token's distance from the nearest that outranks it (Rodriguez and Laio, 2014)."""
    hosts = ranks * is_free
    nearest = torch.where(hosts[:, None] > ranks[..., None], likeness, -1.0).amax(2)
    return (1 - nearest.float()).clamp_min(0)


class _Parts(NamedTuple):
    """The tokens that stay and those that leave, as [sample, place], the highest ranks first."""

    staying: Tensor
    leaving: Tensor
    stays: Tensor | None = None
    leaves: Tensor | None = None
    """Where lengths vary, each sample needs only some of its places. These two say which."""


def _parted(ranks: Tensor, tokens: Tokens, rule: Rule, share: int) -> _Parts:
    count, device = ranks.shape[1], ranks.device
    if tokens.lengths is not None and tokens.sizes is not None:
        ranks = ranks.masked_fill(tokens.sizes == 0, -1)
    # No rank comes near this, so the leading tokens stay first, and in order, even as padding.
    ranks = ranks - MASKED * (rule.leading - _places(ranks)).clamp_min(0)
    order, kept = ranks.topk(count).indices, rule.kept(tokens.whole, share)
    if isinstance(kept, int):
        kept = min(kept, count)
        if tokens.lengths is None and kept < count:
            return _Parts(order[:, :kept], order[:, kept:])
    else:  # A trace assumes that a size is above 1, and its file would refuse any other.
        kept = torch.sym_max(kept, 2)
    # A text keeps a share of its own length, whatever its batch is padded to.
    lengths = tokens.lengths
    if lengths is None:
        lengths = torch.full_like(order[:, :1], tokens.whole)
    own, places = rule.kept(lengths, share), torch.arange(kept, device=device)
    leaving = own + torch.arange(most_leaving(tokens.whole, tokens.share - share), device=device)
    stays, leaves = (places < own) & (places < lengths), leaving < count
    staying = order.gather(1, (places * (places < count)).expand(order.shape[0], -1))
    return _Parts(staying, order.gather(1, leaving * leaves), stays, leaves)


def _in_order(parts: _Parts, count: int) -> _Parts:
    """The tokens that stay, as they came. The places that a sample does not need remain last."""
    keys = parts.staying
    keys = keys if parts.stays is None else torch.where(parts.stays, keys, keys + count)
    order = keys.float().topk(keys.shape[1], largest=False).indices
    return parts._replace(staying=parts.staying.gather(1, order))


def _by_values(values: Tensor, parts: _Parts, leading: int) -> Tensor:
    staying = rows_at(values, parts.staying)
    likeness = rows_at(values, parts.leaving) @ staying.mT / _lengths(staying)[:, None]
    return _nearest(likeness, parts, _places(parts.staying) >= leading)


def _by_likeness(
    values: Tensor, sizes: Tensor, ranks: Tensor, tokens: Tokens, rule: Rule, share: int
) -> tuple[_Parts, Tensor]:
    """Compares all the tokens, both to rank them and to find which each one joins."""
    places, likeness = _places(sizes), (units := values / _lengths(values)[..., None]) @ units.mT
    is_free = places >= rule.leading
    if rule.is_causal:
        is_last = places == ((sizes > 0) * places).float().amax(1, keepdim=True)
        is_free = is_free & ~is_last
        ranks = ranks * _novelty(likeness, ranks, is_free) - MASKED / 2 * is_last
        parts = _in_order(_parted(ranks, tokens, rule, share), sizes.shape[1])
        is_free = is_free.gather(1, parts.staying)
    else:
        parts = _parted(ranks * _novelty(likeness, ranks, is_free), tokens, rule, share)
        is_free = _places(parts.staying) >= rule.leading
    columns = parts.staying[:, None].expand(-1, parts.leaving.shape[1], -1)
    return parts, _nearest(rows_at(likeness, parts.leaving).gather(2, columns), parts, is_free)


def _places(by_token: Tensor) -> Tensor:
    return torch.arange(by_token.shape[1], device=by_token.device)[None]


def _nearest(likeness: Tensor, parts: _Parts, is_free: Tensor) -> Tensor:
    """For each token that leaves, the place of the one that it joins."""
    is_open = is_free if parts.stays is None else is_free & parts.stays
    return (likeness + torch.where(is_open, 0.0, MASKED)[:, None]).argmax(2)


def _joined(
    stream: Tensor, sizes: Tensor, parts: _Parts, targets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each group of tokens as one, and its size. Without targets, none is joined.

    It has the direction of their mean, and the mean of their lengths (Kim et al., 2024). The mean
    itself is shorter, and what later blocks add would count for too much in it.
    """
    staying, leaving, stays, leaves = parts
    own = sizes.gather(1, staying) if stays is None else sizes.gather(1, staying) * stays
    kept = rows_at(stream, staying)
    if targets is None:
        return kept, own
    # Few tokens are joined, so only their groups are worked out: once for each that leaves.
    others = sizes.gather(1, leaving) if leaves is None else sizes.gather(1, leaving) * leaves
    others = (targets[..., None] == targets[:, None]) * others[:, None]
    added = others.sum(2)
    totals = own.gather(1, targets) + added
    others = others / (divisors := totals.clamp_min(1))[..., None]
    hosts, guests = rows_at(kept, targets).float(), rows_at(stream, leaving).float()
    hosts = hosts * (1 - added / divisors)[..., None]
    means = hosts + (others @ guests).float()
    lengths = _lengths(hosts) + (others * _lengths(guests)[:, None]).sum(2)
    groups = (means * (lengths / _lengths(means))[..., None]).to(stream.dtype)
    rows = _places(staying).expand_as(staying)
    rows = rows.scatter(1, targets, (_places(leaving) + staying.shape[1]).expand_as(targets))
    return rows_at(torch.cat([kept, groups], 1), rows), own.scatter(1, targets, totals)


def _homes(parts: _Parts, targets: Tensor, homes: Tensor | None, count: int) -> Tensor:
    """Where each original token is after this merge. Padding may be anywhere."""
    current, places = torch.arange(count, device=targets.device)[:, None], _places(parts.staying)
    if parts.stays is not None and parts.leaves is not None:
        places, targets = places * parts.stays, targets * parts.leaves
    staying, leaving = (
        ((current == sources[:, None]) * ends[:, None].float()).sum(2)
        for sources, ends in ((parts.staying, places), (parts.leaving, targets))
    )
    moves = (staying + leaving).long()
    return moves if homes is None else moves.gather(1, homes)


def rows_at(values: Tensor, indices: Tensor) -> Tensor:
    """Each sample's tokens at its own indices. Runtimes copy a table's rows whole."""
    starts = torch.arange(values.shape[0], device=values.device)[:, None] * values.shape[1]
    return functional.embedding(indices + starts, values.flatten(0, 1))
