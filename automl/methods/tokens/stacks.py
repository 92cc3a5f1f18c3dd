"""A model's stacks of transformer blocks, read from one forward pass.

A *stack* is a run of blocks, each of which has one self-attention and hands its tokens to the next.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from automl.analysis.dataflow import Dataflow, Step
from automl.analysis.layers import Layer
from automl.data.batch import Batch, tensors_in
from automl.models.merging import (
    ATTENTION,
    SUMS,
    WHOLE,
    attention_arguments,
    stream_in,
    stream_out,
    visible,
)


@dataclass(frozen=True)
class Block:
    """One block of a stack, parted where its tokens are merged. Rows are those of the layers."""

    name: str
    attention: str | None
    """The module that calls the attention. None if the block has lost it."""
    rows_before: tuple[int, ...]
    rows_after: tuple[int, ...]
    key_width: int = 0


@dataclass(frozen=True)
class Stack:
    """Blocks that pass one sequence of tokens on."""

    name: str
    """The module that holds them."""
    blocks: tuple[Block, ...]
    leading: int = 0
    restores: bool = True
    """These two are as in `Rule`, once the stack is proved."""
    frozen: str | None = None
    """Why its tokens cannot be merged."""

    @cached_property
    def merging(self) -> list[Block]:
        """The blocks that have a slot."""
        return [each for each in self.blocks if each.rows_before]

    def shares(
        self, values: Mapping[str, int], is_removed: Callable[[str], bool] = lambda name: False
    ) -> dict[str, int]:
        """What the slots' values come to, as in `Merge`. Empty if no block loses a token.

        A block merges if it still has its attention, and keeps less than those before it. Where
        the last keeps only what is read, the last that still has its attention does so.
        """
        live = [b.name for b in self.merging if b.attention and not is_removed(b.attention)]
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


def find_stacks(model: nn.Module, layers: Sequence[Layer], example: Batch) -> list[Stack]:
    """The stacks that have at least two blocks with attention."""
    calls: dict[str, _Call] = {}
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hook = partial(_note, calls, name)
            hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        flow = Dataflow.of(model, example)
    attentions = [step for step in flow.steps if step.operation == ATTENTION]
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
        own = [(_arguments(found[name]), calls[name].given) for name in names if name in found]
        faults = (_fault(*each) for each in own)
        name = names[0].rpartition(".")[0]
        name = names[0] if not name or any(each.name == name for each in stacks) else name
        stacks.append(Stack(name, blocks, frozen=next(filter(None, faults), None)))
    return [each for each in stacks if len(each.merging) > 1]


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
    width = attention.arguments[1].shape[-1]
    return Block(name, attention.modules[-1], rows_in(steps[:end]), rows_in(steps[end:]), width)


def _fault(call: dict[str, Any], stream: Tensor) -> str | None:
    """Why this attention does not treat its tokens as a set, if that shows in its arguments."""
    sizes = {(each.ndim, len(each), each.shape[-2]) for each in (call["query"], call["key"])}
    if sizes != {(4, *stream.shape[:2])}:
        return "its attention does not run over all of a block's tokens"
    if (mask := call.get("attn_mask")) is not None:
        is_plain = mask.dtype == torch.bool or not mask[visible(mask)].any()
        if not (mask.ndim == 4 and is_plain):
            return "its attention adds a bias that depends on the tokens' places"
    if call.get("is_causal") or (mask is not None and (mask != mask[:, :1, -1:]).any()):
        return "its attention is causal or local, so each token sees other ones"
    return None
