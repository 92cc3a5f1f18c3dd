"""Has a transformer's blocks merge their tokens, as a `Merge` edit asks.

No block's code is changed. Its attention and the residual sum after that are intercepted. The
attention adds the logarithm of each token's size, and so counts it as all that it stands for.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from automl.models.merging import MASKED, WHOLE, Rule, Seen, Tokens, merged, rows_at
from automl.models.multi_head import multi_head_call, spelt_out

FUSED_ATTENTION, SOFTMAX = "scaled_dot_product_attention", "softmax"
SUMS = frozenset({"add", "add_", "__add__", "__radd__", "__iadd__"})
_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_CARRIED = "_automl_tokens"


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
        given, turned = stream_in(args, kwargs), self._rule.turned
        is_first = self._is_first
        tokens = Tokens(turned(given).shape[1]) if is_first else getattr(given, _CARRIED, None)
        if tokens is None:
            raise RuntimeError("A block that merges tokens must get the last one's own output.")
        with _BlockPass(self._rule, self._share, tokens, is_first) as running:
            result = type(self._block).forward(self._block, *args, **kwargs)
        stream, tokens = stream_out(result), running.tokens
        if not self._is_last:
            setattr(stream, _CARRIED, tokens)
        elif tokens.homes is not None:
            return with_stream(result, turned(rows_at(turned(stream), tokens.homes)))
        return result


class _BlockPass(TorchFunctionMode):
    """One call of a block. Its attention sees the sizes, and the sum after that is merged."""

    def __init__(self, rule: Rule, share: int, tokens: Tokens, is_first: bool) -> None:
        super().__init__()
        self._rule, self._share, self.tokens, self._is_first = rule, share, tokens, is_first
        self._seen: Seen | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == FUSED_ATTENTION:
            return self._fused(*args, **kwargs)
        if call := multi_head_call(func, args, kwargs):
            return spelt_out(call, self._fused), None
        if name == SOFTMAX and args[0].ndim == 4:
            return self._written_out(func, args, kwargs)
        if name == "linear" and self._rule.tokens_first and args and args[0].ndim == 3:
            # The same product. Traced with the samples second, it would refuse a batch of one.
            return func(args[0].transpose(0, 1), *args[1:], **kwargs).transpose(0, 1).contiguous()
        result = func(*args, **kwargs)
        is_sum = name in SUMS and all(getattr(each, "ndim", 0) == 3 for each in args)
        if is_sum and self._seen and self._share < WHOLE:
            stream = self._rule.turned(result)
            stream, self.tokens = merged(stream, self.tokens, self._seen, self._rule, self._share)
            result, self._seen = self._rule.turned(stream), None
        return result

    def _fused(self, *args: Any, **kwargs: Any) -> Tensor:
        call = attention_arguments(args, kwargs)
        query, key, value = map(call.pop, _ARGUMENTS[:3])
        if self._is_first and (mask := call.get("attn_mask")) is not None:
            real = visible(mask[:, 0, -1]).expand(query.shape[0], -1)
            is_leading = torch.arange(real.shape[1], device=real.device) < self._rule.leading
            lengths = (real | is_leading).sum(1, keepdim=True)
            self.tokens = self.tokens._replace(lengths=lengths, sizes=real.float())
        elif not self._is_first:
            call |= {"attn_mask": self._mask(query), "is_causal": False}
        self._seen = partial(_first_row, query, key, call.get("scale"), self.tokens.sizes)
        return functional.scaled_dot_product_attention(query, key, value, **call)

    def _mask(self, query: Tensor) -> Tensor | None:
        """The model's own is for tokens that are no longer there."""
        if self.tokens.sizes is None:
            return None
        mask = _bias(self.tokens.sizes)
        if self._rule.is_causal:
            places = torch.arange(query.shape[2], device=query.device)
            mask = torch.where(places[:, None] >= places, mask, MASKED)
        return mask.to(query.dtype)

    def _written_out(self, softmax: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        scores, sizes = args[0], self.tokens.sizes
        scores = scores if sizes is None else scores + _bias(sizes).to(scores.dtype)
        shares = softmax(scores, *args[1:], **kwargs)
        self._seen = lambda: shares.detach()[:, :, 0].float().sum(1)
        return shares


def _bias(sizes: Tensor) -> Tensor:
    return sizes.log().clamp_min(MASKED)[:, None, None]


def _by_token(part: Tensor) -> Tensor:
    """Queries or keys as [sample, token, head, channel], which is how they lie in memory."""
    return part.detach().transpose(1, 2).float()


def _first_row(queries: Tensor, keys: Tensor, scale: float | None, sizes: Tensor | None) -> Tensor:
    """[sample, token]: what the first token gives each, summed over the heads."""
    query, keys = _by_token(queries)[:, :1], _by_token(keys)
    scores = (keys * (query * (scale or keys.shape[-1] ** -0.5))).sum(-1).mT
    scores = scores if sizes is None else scores + _bias(sizes).squeeze(1)
    return scores.softmax(-1).sum(1)
