"""Finds which tokens must stay, and proves that merging equal tokens changes no output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from automl.data.batch import Batch, run_model, tensors_in
from automl.errors import first_line
from automl.methods.tokens.stacks import Stack
from automl.models.attachments import remove_attachments
from automl.models.cloning import share_model
from automl.models.edits import Merge, apply_edit
from automl.models.merging import WHOLE, Rule
from automl.models.merging_blocks import stream_in, stream_out, with_stream
from automl.models.randomised import randomised_copy
from automl.models.torch_state import seeded
from automl.task.outputs import main_output

_TOLERANCE = 1e-3
_LAST_SHARE = 30
_DECODER = "its attention is causal, and a merged token would show earlier ones what follows them"


def with_padding(example: Batch) -> Batch:
    """The example, with a padded token if it has a mask, as a model may skip one that is full."""
    mask = example.inputs.get("attention_mask") if isinstance(example.inputs, Mapping) else None
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not mask.all() or mask.shape[1] < 2:
        return example
    padded = example.map(torch.clone)
    padded.inputs["attention_mask"][0, -1] = 0
    return padded


@torch.no_grad()
def prove_stacks(model: nn.Module, example: Batch, stacks: Sequence[Stack]) -> list[Stack]:
    """The stacks with the tokens that must stay, and frozen where merging would be wrong.

    It works on a copy with random parameters, in which whatever depends on a token's place shows.
    """
    if any(each.rule.is_causal for each in stacks) and _predicts_tokens(model, example):
        stacks = [
            replace(each, frozen=_DECODER) if each.rule.is_causal else each for each in stacks
        ]
    if all(each.frozen for each in stacks):
        return list(stacks)
    remove_attachments(bare := share_model(model))
    model = randomised_copy(bare)
    return [each if each.frozen else _proved(model, example, each) for each in stacks]


def _predicts_tokens(model: nn.Module, example: Batch) -> bool:
    return main_output(run_model(model, example.map(torch.clone).inputs)).ndim > 2


def _proved(model: nn.Module, example: Batch, stack: Stack) -> Stack:
    try:
        stack = replace(stack, rule=_with_ends(model, example, stack))
        return replace(stack, frozen=_fault(model, example, stack))
    except Exception as error:  # The model's own code may raise anything.
        return replace(stack, frozen=f"the model fails with fewer tokens: {first_line(error)}")


def _with_ends(model: nn.Module, example: Batch, stack: Stack) -> Rule:
    """Leading tokens are those that no input changes. The outputs may read only them."""
    first, last = (model.get_submodule(stack.blocks[end].name) for end in (0, -1))
    seen: list[Tensor] = []
    noisy = example.map(lambda each: each + _noise(each) if each.is_floating_point() else each)
    turned = stack.rule.turned
    with _on_entry(first, lambda stream: seen.append(turned(stream).clone())):
        _outputs(model, example), _outputs(model, noisy)
    if torch.equal(*seen):  # It reads texts, and two of those may begin with the same words.
        leading = int(torch.allclose(seen[0][0, 0], seen[0][-1, 0], atol=1e-5))
    else:
        leading = int(torch.isclose(seen[0], seen[1], atol=1e-5).all(2).all(0).cumprod(0).sum())
    read = max(leading, 1)

    def spoil(module: nn.Module, args: Any, result: Any) -> Any:
        stream = turned(stream_out(result))
        stream = torch.cat([stream[:, :read], _noise(stream[:, read:])], 1)
        return with_stream(result, turned(stream).contiguous())

    with last.register_forward_hook(lambda *_: None):  # Torch fuses a block that has no hook.
        expected = _outputs(model, example)
    with last.register_forward_hook(spoil):
        reads_others = stack.rule.is_causal or not _agree(_outputs(model, example), expected, 0.0)
    leading = leading if reads_others else read
    by_first = leading > 0 and not stack.rule.is_causal
    return stack.rule._replace(leading=leading, by_first=by_first, restores=reads_others)


def _fault(model: nn.Module, example: Batch, stack: Stack) -> str | None:
    """With all but the leading tokens equal, merging loses nothing, and only sizes can show."""
    own = [each.name for each in stack.blocks if each.attention]
    steps = {n: WHOLE - (WHOLE - _LAST_SHARE) * i // len(own) for i, n in enumerate(own, 1)}
    steps |= {} if stack.rule.restores else {own[-1]: 0}
    shares = {each.name: steps.get(each.name, WHOLE) for each in stack.blocks}
    merged, counts = share_model(model), list[int]()
    # Attention shows that it knows places only by the share that it gives to a token that differs.
    rule = (
        stack.rule if stack.rule.is_causal else stack.rule._replace(leading=stack.rule.leading or 1)
    )
    apply_edit(merged, Merge(shares=shares, **rule._asdict()))
    # Under causal attention, each token would get another share of the leading ones.
    start = 0 if rule.is_causal else rule.leading

    def equalise(stream: Tensor) -> None:
        stream = stack.rule.turned(stream)
        stream[:, start:] = stream[:, start : start + 1].clone()

    def count(stream: Tensor) -> None:
        counts.append(stack.rule.turned(stream).shape[1])

    def outputs(model: nn.Module) -> list[Tensor]:
        first, last = (model.get_submodule(own[end]) for end in (0, -1))
        with _on_entry(first, equalise), _on_entry(last, count):
            return _outputs(model, example)

    if not _agree(outputs(merged), outputs(model), _TOLERANCE):
        return "its blocks or its outputs depend on the tokens' places"
    if counts[0] >= counts[1]:
        return "it has too few tokens, or no residual sum follows its attention"
    try:
        _outputs(share_model(model).train(), example)
    except Exception:
        return None
    _outputs(merged.train(), example)
    return None


def _on_entry(block: nn.Module, see: Callable[[Tensor], None]) -> Any:
    return block.register_forward_pre_hook(partial(_show, see), with_kwargs=True)


def _show(see: Callable[[Tensor], None], block: nn.Module, args: Any, kwargs: Any) -> None:
    see(stream_in(args, kwargs))


def _noise(like: Tensor) -> Tensor:
    with seeded(0):
        return torch.randn_like(like)


def _outputs(model: nn.Module, example: Batch) -> list[Tensor]:
    """Without padded tokens, whose outputs mean nothing."""
    with seeded(0):
        outputs = tensors_in(run_model(model, example.map(torch.clone).inputs))
    mask = example.token_mask
    is_by_token = [mask is not None and e.ndim > 2 and e.shape[:2] == mask.shape for e in outputs]
    return [each[mask] if own else each for each, own in zip(outputs, is_by_token, strict=True)]


def _agree(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    return [each.shape for each in actual] == [each.shape for each in expected] and all(
        (mine.double() - theirs.double()).norm() <= tolerance * theirs.double().norm()
        for mine, theirs in zip(actual, expected, strict=True)
    )
