"""Token merging while a model runs: what a `Merge` edit does inside a transformer's blocks.

After a block's attention, the tokens that were attended to least join the kept token whose key is
most like theirs (Liang et al., 2022; Bolya et al., 2023). A token's *size* is the number of tokens
that it stands for, and later attention adds its logarithm. Padding has size 0.

No block's code is changed. Its attention call and the residual sum after it are intercepted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

WHOLE = 100
"""Shares are in percent of the tokens that the model began with."""
ATTENTION = "scaled_dot_product_attention"
SUMS = frozenset({"add", "add_", "__add__", "__radd__", "__iadd__"})
MASKED = -1e4
"""Added to the score of padding. Half precision holds it."""
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_CARRIED = "_automl_tokens"
_TINY = 1e-12


class Rule(NamedTuple):
    """How all the blocks of one stack pick and join tokens."""

    leading: int
    """So many tokens at the start, such as class and register tokens, stay as they are."""
    by_first: bool
    """Whether the first token's attention ranks the others, and not that of the mean query."""
    drops: bool
    """Whether a token that leaves adds nothing to the one that it joins."""
    restores: bool
    """Whether the last block gives each original token the value of the one that it joined."""

    def kept(self, count: Any, share: int) -> Any:
        """How many of so many tokens stay. `count` may be a number, a traced size or a tensor."""
        if share == 0:
            return self.leading
        least = max(self.leading + 1, 2)  # A trace cannot follow a size that may be 1.
        return (count * share + least * (WHOLE - share)) // WHOLE


class _Tokens(NamedTuple):
    """What a block must know of the tokens that it is given. It travels on their tensor."""

    count: int
    """Before any merge, with padding."""
    share: int = WHOLE
    lengths: Tensor | None = None
    """[sample, 1]: the same without padding, if there may be any."""
    sizes: Tensor | None = None
    """[sample, token]. None while all are 1."""
    homes: Tensor | None = None
    """[sample, original token]: where each is now. It is kept only to restore them."""


def attention_arguments(args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call of torch's attention, all by keyword."""
    return dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {})


def visible(mask: Tensor) -> Tensor:
    """Where an attention mask, boolean or additive, lets a query see a key."""
    return mask if mask.dtype == torch.bool else mask > MASKED / 10


def stream_in(args: Any, kwargs: Any) -> Tensor:
    """A block's tokens: the first tensor among its arguments."""
    return next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))


def stream_out(result: Any) -> Any:
    return result[0] if type(result) is tuple else result


def with_stream(result: Any, stream: Tensor) -> Any:
    """A block's result, with other tokens."""
    return (stream, *result[1:]) if type(result) is tuple else stream


class MergingForward:
    """Stands in for one block's `forward`, which keeps the block's class and its weights' names."""

    def __init__(
        self, block: nn.Module, rule: Rule, share: int, *, is_first: bool, is_last: bool
    ) -> None:
        self._block, self._rule, self._share = block, rule, share
        self._is_first, self._is_last = is_first, is_last

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = stream_in(args, kwargs)
        tokens = _Tokens(given.shape[1]) if self._is_first else getattr(given, _CARRIED, None)
        if tokens is None:
            raise RuntimeError("A block that merges tokens must get the last one's own output.")
        with _BlockPass(self._rule, self._share, tokens, self._is_first) as running:
            result = type(self._block).forward(self._block, *args, **kwargs)
        stream, tokens = stream_out(result), running.tokens
        if not self._is_last:
            setattr(stream, _CARRIED, tokens)
        elif tokens.homes is not None:
            return with_stream(result, _rows(stream, tokens.homes))
        return result


class _BlockPass(TorchFunctionMode):
    """One call of a block. Its attention sees the sizes, and the sum after that is merged."""

    def __init__(self, rule: Rule, share: int, tokens: _Tokens, is_first: bool) -> None:
        super().__init__()
        self._rule, self._share, self.tokens, self._is_first = rule, share, tokens, is_first
        self._attended: dict[str, Any] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == ATTENTION:
            call = self._with_sizes(attention_arguments(args, kwargs))
            self._attended = call if self._share < WHOLE else None
            return func(*(call[each] for each in _ARGUMENTS[:3]), **_options(call))
        result = func(*args, **(kwargs or {}))
        if self._attended and name in SUMS and all(getattr(e, "ndim", 0) == 3 for e in args):
            call, self._attended = self._attended, None
            return self._merged(result, call)
        return result

    def _with_sizes(self, call: dict[str, Any]) -> dict[str, Any]:
        query, mask, sizes = call["query"], call.get("attn_mask"), self.tokens.sizes
        if not self._is_first:
            return call | {"attn_mask": None if sizes is None else _bias(sizes).to(query.dtype)}
        if mask is not None:
            real = visible(mask[:, 0, -1]).expand(query.shape[0], -1)
            lengths = real.sum(1, keepdim=True)
            self.tokens = self.tokens._replace(lengths=lengths, sizes=real.float())
        return call

    def _merged(self, stream: Tensor, call: dict[str, Any]) -> Tensor:
        rule, tokens = self._rule, self.tokens
        kept = rule.kept(tokens.count, self._share)
        if self._share == 0:
            return stream[:, :kept]
        if isinstance(kept, int) and kept >= stream.shape[1] and tokens.lengths is None:
            return stream
        keys = call["key"].detach().transpose(1, 2).float()
        attention = _attention(call, keys, tokens.sizes, rule.by_first)
        parts = _parted(attention, tokens, rule, self._share)
        stream, tokens = _joined(stream, keys, attention, parts, tokens, rule)
        self.tokens = tokens._replace(share=self._share)
        return stream


def _options(call: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in call.items() if name not in _ARGUMENTS[:3]}


def _bias(sizes: Tensor) -> Tensor:
    return sizes.log().clamp_min(MASKED)[:, None, None]


def _attention(call: dict[str, Any], keys: Tensor, sizes: Tensor | None, by_first: bool) -> Tensor:
    """[sample, token]: what one query gives each token, summed over the heads."""
    queries = call["query"].detach().transpose(1, 2).float()
    if by_first:
        query = queries[:, :1]
    elif sizes is None:
        query = queries.mean(1, keepdim=True)
    else:
        shares = sizes / sizes.sum(1, keepdim=True).clamp_min(1)
        query = (queries * shares[:, :, None, None]).sum(1, keepdim=True)
    scores = (keys * (query * (call.get("scale") or keys.shape[-1] ** -0.5))).sum(-1).mT
    scores = scores if sizes is None else scores + _bias(sizes).squeeze(1)
    return scores.softmax(-1).sum(1)


class _Parts(NamedTuple):
    """The tokens that stay and those that leave, as [sample, place], the most attended first."""

    staying: Tensor
    leaving: Tensor
    stays: Tensor | None = None
    leaves: Tensor | None = None
    """Where lengths vary, each sample needs only some of its places. These two say which."""


def _parted(attention: Tensor, tokens: _Tokens, rule: Rule, share: int) -> _Parts:
    count, device = attention.shape[1], attention.device
    # No sum over the heads comes near this, so the leading tokens stay first, and in order.
    ranks = attention - MASKED * (rule.leading - torch.arange(count, device=device)).clamp_min(0)
    if tokens.lengths is not None and tokens.sizes is not None:
        ranks = ranks.masked_fill(tokens.sizes == 0, -1)
    order, kept = ranks.topk(count).indices, rule.kept(tokens.count, share)
    if isinstance(kept, int):
        kept = min(kept, count)
        if tokens.lengths is None:
            return _Parts(order[:, :kept], order[:, kept:])
    # A text keeps a share of its own length, whatever its batch is padded to.
    lengths = tokens.lengths
    if lengths is None:
        lengths = torch.full_like(order[:, :1], tokens.count)
    own, places = rule.kept(lengths, share), torch.arange(kept, device=device)
    # Rounding may make one more leave, and a trace needs at least two.
    leaving = own + torch.arange(tokens.count * (tokens.share - share) // WHOLE + 2, device=device)
    stays, leaves = (places < own) & (places < lengths), leaving < count
    return _Parts(
        order.gather(1, places.expand(order.shape[0], -1)),
        order.gather(1, leaving * leaves),
        stays,
        leaves,
    )


def _joined(
    stream: Tensor, keys: Tensor, attention: Tensor, parts: _Parts, tokens: _Tokens, rule: Rule
) -> tuple[Tensor, _Tokens]:
    """Each token that stays becomes the mean of its group, weighted by attention."""
    staying, leaving, stays, leaves = parts
    sizes = torch.ones_like(attention) if tokens.sizes is None else tokens.sizes
    own_sizes = sizes.gather(1, staying) if stays is None else sizes.gather(1, staying) * stays
    merged, homes = _rows(stream, staying), None
    if rule.restores or not rule.drops:
        targets = _nearest(keys, parts, rule.leading)
        homes = _homes(parts, targets, tokens, sizes) if rule.restores else None
    if rule.drops:
        return merged, tokens._replace(sizes=None if stays is None else own_sizes, homes=homes)
    places = torch.arange(staying.shape[1], device=staying.device)
    joins = (places[:, None] == targets[:, None]).float()
    joins = joins if leaves is None else joins * leaves[:, None]
    sizes_after = own_sizes + (joins * sizes.gather(1, leaving)[:, None]).sum(2)
    own = attention.gather(1, staying).clamp_min(_TINY)[..., None]
    others = joins * attention.gather(1, leaving)[:, None]
    totals = own + others.sum(2, keepdim=True)
    own, others = ((each / totals).to(stream.dtype) for each in (own, others))
    merged = merged * own + others @ _rows(stream, leaving)
    return merged, tokens._replace(sizes=sizes_after, homes=homes)


def _nearest(keys: Tensor, parts: _Parts, leading: int) -> Tensor:
    """For each token that leaves, the place of the one that stays whose key is nearest in angle."""
    keys = keys.sum(2)
    theirs = _rows(keys, parts.staying)
    theirs = theirs / (theirs * theirs).sum(2, keepdim=True).clamp_min(_TINY).sqrt()
    likeness = _rows(keys, parts.leaving) @ theirs.mT
    is_open = torch.arange(theirs.shape[1], device=keys.device) >= leading
    is_open = is_open if parts.stays is None else (is_open & parts.stays)[:, None]
    return (likeness + torch.where(is_open, 0.0, MASKED)).argmax(2)


def _homes(parts: _Parts, targets: Tensor, tokens: _Tokens, sizes: Tensor) -> Tensor:
    """Where each original token is after this merge. Padding may be anywhere."""
    device = targets.device
    current = torch.arange(sizes.shape[1], device=device)[:, None]
    places = torch.arange(parts.staying.shape[1], device=device)[None]
    if parts.stays is not None and parts.leaves is not None:
        places, targets = places * parts.stays, targets * parts.leaves
    moves = sum(
        ((current == sources[:, None]) * ends[:, None].float()).sum(2)
        for sources, ends in ((parts.staying, places), (parts.leaving, targets))
    )
    assert isinstance(moves, Tensor)
    return moves.long() if tokens.homes is None else moves.long().gather(1, tokens.homes)


def _rows(values: Tensor, indices: Tensor) -> Tensor:
    """Each sample's tokens at its own indices. Runtimes copy a table's rows whole."""
    starts = torch.arange(values.shape[0], device=values.device)[:, None] * values.shape[1]
    return functional.embedding(indices + starts, values.flatten(0, 1))
