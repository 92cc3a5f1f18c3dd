"""A model's stacks of transformer blocks, read from one forward pass.

A *stack* is a run of blocks, each of which has one self-attention and hands its tokens to the next.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from automl.analysis.dataflow import Dataflow, Step
from automl.analysis.layers import Layer
from automl.data.batch import Batch, tensors_in
from automl.models.merging import WHOLE, Rule
from automl.models.merging_blocks import (
    FUSED_ATTENTION,
    SOFTMAX,
    SUMS,
    attention_arguments,
    stream_in,
    stream_out,
    visible,
)
from automl.models.multi_head import multi_head_call, spelt_out


@dataclass(frozen=True)
class Block:
    """One block of a stack, parted where its tokens are merged. Rows are those of the layers."""

    name: str
    attention: str | None
    """The module that calls the attention. None if the block has lost it."""
    rows_before: tuple[int, ...]
    rows_after: tuple[int, ...]
    projections: float = 0.0
    """Those that are no layers, as the number of tokens at which they cost what attention does."""

    @property
    def rows(self) -> tuple[int, ...]:
        return self.rows_before + self.rows_after


@dataclass(frozen=True)
class Stack:
    """Blocks that pass one sequence of tokens on."""

    name: str
    """The module that holds them."""
    blocks: tuple[Block, ...]
    rule: Rule
    """The proof finds its leading tokens and whether it restores, and calibration the rest."""
    sequences: float = 1.0
    """For each sample, as where it is cut into windows or frames."""
    frozen: str | None = None
    """Why its tokens cannot be merged."""
    is_masked: bool = False
    """Whether its attention has a mask, so that each sample may have a length of its own."""

    @cached_property
    def merging(self) -> list[Block]:
        """The blocks that have a slot."""
        return [each for each in self.blocks if each.attention and each.rows]

    def shares(
        self, values: Mapping[str, int], is_removed: Callable[[str], bool] = lambda name: False
    ) -> dict[str, int]:
        """What the slots' values come to, as in `Merge`. Empty if no block loses a token.

        A block merges if it still has its attention, and keeps less than those before it. Where
        the last keeps only what is read, the last that still has its attention does so.
        """
        live = [b.name for b in self.merging if not is_removed(str(b.attention))]
        wanted = {name: values.get(name, WHOLE) for name in live}
        if live and values.get(self.merging[-1].name) == 0:
            wanted[live[-1]] = 0
        shares, left = dict[str, int](), WHOLE
        for block in self.blocks:
            share = wanted.get(block.name, WHOLE)
            if shares or share < left:
                shares[block.name], left = share if share < left else WHOLE, min(share, left)
        return shares


class _Call(NamedTuple):
    given: Tensor
    result: Tensor


class _OpenedFlow(Dataflow):
    """It also has the steps inside `nn.MultiheadAttention`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (call := multi_head_call(func, args, kwargs)) is None:
            return super().__torch_function__(func, types, args, kwargs)
        _, weights = func(*args, **(kwargs or {}))
        with self:
            return spelt_out(call, functional.scaled_dot_product_attention), weights


def find_stacks(model: nn.Module, layers: Sequence[Layer], example: Batch) -> list[Stack]:
    """The stacks that have at least two blocks with attention."""
    calls: dict[str, _Call] = {}
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hook = partial(_note, calls, name)
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        flow = _OpenedFlow.of(model, example)
    attentions = [step for step in flow.steps if _is_attention(step)]
    counts = Counter(name for step in attentions for name in step.modules)
    calls = {name: each for name, each in calls.items() if len(flow.module_calls[name]) == 1}
    found: dict[str, Step] = {}
    for step in attentions:
        if name := next((n for n in step.modules if n in calls and counts[n] == 1), None):
            found[name] = step
    rows = {id(model.get_parameter(each.weight_name)): row for row, each in enumerate(layers)}
    stacks: list[Stack] = []
    for names in _runs(found, calls):
        blocks = tuple(_block(name, found.get(name), flow, rows) for name in names)
        own = [(found[name], calls[name].given) for name in names if name in found]
        rule = Rule(0, by_first=False, drops=False, restores=True, is_causal=_is_causal(own[0][0]))
        if own[0][1].shape[:2] == (len(example),) * 2:  # Its two axes could not be told apart.
            return find_stacks(model, layers, example.resized(len(example) + 1))
        rule = rule._replace(tokens_first=len(own[0][0].arguments[0]) != len(own[0][1]))
        faults = (_fault(step, rule.turned(stream), rule.is_causal) for step, stream in own)
        sequences = len(rule.turned(own[0][1])) / len(example)
        name = names[0].rpartition(".")[0]
        name = names[0] if not name or any(each.name == name for each in stacks) else name
        frozen, is_masked = next(filter(None, faults), None), _mask_of(own[0][0]) is not None
        stacks.append(Stack(name, blocks, rule, sequences, frozen, is_masked))
    return [each for each in stacks if len(each.merging) > 1]


def _is_attention(step: Step) -> bool:
    return step.operation == FUSED_ATTENTION or (step.operation, step.output.ndim) == (SOFTMAX, 4)


def _note(calls: dict[str, _Call], name: str, _: Any, args: Any, kwargs: Any, result: Any) -> None:
    if any(isinstance(each, Tensor) for each in (*args, *kwargs.values())) and tensors_in(result):
        given, result = stream_in(args, kwargs), stream_out(result)
        if isinstance(result, Tensor) and given.ndim == 3 and given.shape == result.shape:
            calls[name] = _Call(given, result)


def _runs(found: dict[str, Step], calls: dict[str, _Call]) -> Iterator[list[str]]:
    """Siblings that read each other's result. One that has no attention may stand among them."""
    parents = {name.rpartition(".")[0] for name in found}
    runs: list[list[str]] = []
    for name, call in calls.items():
        if name and name.rpartition(".")[0] in parents:
            if runs and calls[runs[-1][-1]].result is call.given:
                runs[-1].append(name)
            else:
                runs.append([name])
    for run in runs:
        if own := [index for index, name in enumerate(run) if name in found]:
            yield run[own[0] :]


def _arguments(step: Step) -> dict[str, Any]:
    named = {key: each for key, each in step.options.items() if isinstance(key, str)}
    return attention_arguments([e for key, e in step.options.items() if key not in named], named)


def _mask_of(step: Step) -> Tensor | None:
    return _arguments(step).get("attn_mask") if step.operation == FUSED_ATTENTION else None


def _block(name: str, attention: Step | None, flow: Dataflow, rows: dict[int, int]) -> Block:
    steps = [step for step in flow.steps if name in step.modules]

    def rows_in(some: Sequence[Step]) -> tuple[int, ...]:
        read = (id(each) for step in some for each in step.arguments)
        return tuple(dict.fromkeys(rows[each] for each in read if each in rows))

    if attention is None:
        return Block(name, None, (), rows_in(steps))
    later = enumerate(steps[(start := steps.index(attention)) :], start)
    sums = (n for n, s in later if s.operation in SUMS and [e.ndim for e in s.arguments] == [3, 3])
    end = next(sums, len(steps))
    block = Block(name, attention.modules[-1], rows_in(steps[:end]), rows_in(steps[end:]))
    if attention.operation != FUSED_ATTENTION:
        return block
    linears = (s for s in steps if (s.operation, s.modules) == ("linear", attention.modules))
    weights = sum(s.arguments[1].numel() for s in linears if not rows_in([s]))
    _, heads, _, width = (1, 1, 1, *attention.arguments[1].shape)[-4:]
    return replace(block, projections=weights / (2 * heads * width))


def _is_causal(attention: Step) -> bool:
    """Whether the first token sees less than the last."""
    call = _arguments(attention) if attention.operation == FUSED_ATTENTION else {}
    if (mask := call.get("attn_mask")) is None or mask.ndim < 2:
        return bool(call.get("is_causal"))
    return not torch.equal(mask[..., 0, :], mask[..., -1, :])


def _fault(attention: Step, stream: Tensor, is_causal: bool) -> str | None:
    """Why this attention needs the tokens' places, if that shows in its arguments."""
    parts = attention.arguments[:2]
    parts = parts if attention.operation == FUSED_ATTENTION else [parts[0], parts[0].mT]
    if {(each.ndim, len(each), each.shape[-2]) for each in parts} != {(4, *stream.shape[:2])}:
        return "its attention does not run over all of a block's tokens"
    if (mask := _mask_of(attention)) is not None:
        if mask.ndim != 4 or (mask.dtype != torch.bool and mask[visible(mask)].any()):
            return "its attention adds a bias that depends on the tokens' places"
        plain = (seen := visible(mask))[:, :1, -1:].expand_as(seen)
        if not torch.equal(seen, plain.tril() if is_causal else plain):
            return "its attention is local, so each token sees other ones"
    return None if _is_causal(attention) == is_causal else "only some of its attention is causal"
