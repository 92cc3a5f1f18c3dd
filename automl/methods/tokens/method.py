"""Token merging as a method: a slot is a block, and its value the tokens left after its attention.

A value is a percentage of the original tokens. It also holds for the blocks that follow, until one
has a lower value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from automl.analysis.layers import Layer
from automl.analysis.statistics import Statistics
from automl.config.schema import Job
from automl.data.batch import Batch, briefly
from automl.errors import InputError
from automl.methods.cost import Plan
from automl.methods.method import COMPUTE, HeaderUse, Method, MethodStats, Slot
from automl.methods.patterns import match_patterns
from automl.methods.tokens import curves
from automl.methods.tokens.measuring import Meter
from automl.methods.tokens.proof import prove_stacks, with_padding
from automl.methods.tokens.stacks import Block, Stack, find_stacks
from automl.models.edits import Merge, apply_edit
from automl.models.merging import WHOLE, most_leaving
from automl.repair.candidate import Candidate
from automl.runs.policy import Choice
from automl.task.task import Task

_SHARES = (2, 4, 6, 8, 10, 12, 15, 18, 21, *range(25, WHOLE + 1, 5))
_READ_ONLY = 0
"""The value at which a last block goes on with only the tokens that the outputs read."""
_MEASURED_WORK, _FEWEST_SAMPLES, _MOST_SAMPLES = 2e11, 24, 128
"""Calibration takes as many samples as have so many multiplications between them."""
_EDIT_BYTES, _BLOCK_BYTES = 190, 10
_NO_STACK = "it has no run of blocks with a self-attention that can be intercepted"


class _Style(NamedTuple):
    """What calibration picks for a stack, and a policy keeps. Both are as in `Rule`."""

    by_first: bool
    drops: bool


class Tokens(Method):
    """Merges or drops the tokens that are attended to least (Goyal et al., 2020; Liang et al.,
    2022; Bolya et al., 2023), with a share for each block (Chen et al., 2023)."""

    name = "tokens"
    makes = "merged tokens"
    lowers = COMPUTE
    unit = "percent"
    measure = "flops"
    speed_advice = "On a few tokens, layers are limited by reading their weights, which stay."

    def __init__(self, job: Job, task: Task, layers: Sequence[Layer]) -> None:
        self._settings, self._objective, self._layers = job.tokens, task.objective, layers
        example = with_padding(task.once(briefly))
        self._stacks = prove_stacks(task.model, example, find_stacks(task.model, layers, example))
        blocks = {b.name: (stack, b) for stack in self._stacks for b in stack.merging}
        self._reading = {s.merging[-1].name for s in self._stacks if not s.rule.restores}
        pins = match_patterns("tokens.pins", self._settings.pins, dict.fromkeys(blocks, ()))
        self.slots = [self._slot(*each, pins.get(name)) for name, each in blocks.items()]
        self._by_name = {slot.name: slot for slot in self.slots}

    def _slot(self, stack: Stack, block: Block, pin: float | None) -> Slot:
        shares = [each for each in _SHARES if each >= self._settings.min * WHOLE]
        shares = [_READ_ONLY, WHOLE] if block.name in self._reading else shares
        names = tuple(self._layers[row].name for row in block.rows_before or block.rows)
        values = np.array([WHOLE] if stack.frozen else shares)
        slot = Slot(self.name, block.name, names, WHOLE, values, values / WHOLE, stack.frozen)
        if pin is not None:
            values = np.array([self.from_ratio(slot, pin)])
            slot = replace(slot, values=values, positions=values / WHOLE)
        return replace(slot, is_repaired=False, chain=stack.name)

    @property
    def recorded_settings(self) -> dict[str, Any]:
        return {"merge": self._settings.merge}

    @property
    def header_use(self) -> HeaderUse:
        names = [len(block.name) + _BLOCK_BYTES for each in self._stacks for block in each.blocks]
        return HeaderUse(fixed=_EDIT_BYTES * len(self._stacks) + sum(names))

    def write(self, values: NDArray[np.int64], plan: Plan) -> None:
        given, modules = dict(zip(self._by_name, values.tolist(), strict=True)), plan.layout.modules
        for stack in self._stacks:
            shares = stack.shares(given, lambda name: not plan.module_stays[modules.row(name)])
            _write(stack, shares, plan)

    def _styles(self, stack: Stack) -> list[_Style]:
        """Only where the outputs read other tokens too may the first be a poor judge of them."""
        by_first = [True] * stack.rule.by_first + [False] * stack.rule.restores
        drops = [False, True] if self._settings.merge == "auto" else [not self._settings.merge]
        return [_Style(*each) for each in product(by_first, drops)]

    def calibrate(self, model: nn.Module, statistics: Statistics, samples: Batch) -> MethodStats:
        """Tries each style in the middle block, and then measures the best in a few blocks."""
        stats: dict[str, Any] = {}
        for stack in (each for each in self._stacks if not each.frozen):
            stats |= self._calibrated(model, stack, samples)
        return {key: torch.tensor(each) for key, each in stats.items()}

    def _calibrated(self, model: nn.Module, stack: Stack, samples: Batch) -> dict[str, Any]:
        names = [each.name for each in stack.merging if each.name not in self._reading]
        trials, blocks = curves.trials(len(names)), [each.name for each in stack.blocks]
        work = sum(each.size * each.positions for each in self._layers)
        wanted = int(np.clip(_MEASURED_WORK / work, _FEWEST_SAMPLES, _MOST_SAMPLES))
        some = samples.resized(min(max(len(samples), 2), wanted))
        meter = Meter(model, self._objective, some, blocks, {names[n] for n, _ in trials})

        @cache
        def alone(style: _Style, number: int, share: int) -> float:
            return meter.divergence(_edit(stack, stack.shares({names[number]: share}), style))

        style = min(self._styles(stack), key=lambda e: alone(e, *trials[0]) * alone(e, *trials[1]))
        rows = curves.fitted({each: alone(style, *each) for each in trials}, len(names))
        # The curves are of single steps, and a search takes many small ones.
        shares = curves.gradual(rows)
        together = _edit(stack, stack.shares(dict(zip(names, shares, strict=True))), style)
        rows[:, 0] *= meter.divergence(together) / curves.expected_of_all(rows, shares)
        return {f"{stack.name}:style": style, **dict(zip(names, rows, strict=True))}

    def errors(self, slot: Slot, method_stats: MethodStats) -> NDArray[np.float64]:
        if slot.name in self._reading:
            return np.zeros(len(slot.values))
        return curves.expected(method_stats[slot.name].tolist(), slot.values)

    def apply(
        self, choices: Sequence[Choice], candidate: Candidate, method_stats: MethodStats
    ) -> list[Choice]:
        """Repair fits layers token by token, so the tokens are merged after it."""
        given, settled = {each.slot: each for each in choices}, dict[str, tuple[int, ...]]()
        values = {name: each.value for name, each in given.items()}
        for stack in self._stacks:
            if shares := stack.shares(values, candidate.is_replaced):
                kept = (given[name].kept for name in shares if name in given)
                style = next(filter(None, kept), None) or method_stats[f"{stack.name}:style"]
                style = _Style(*map(bool, style))
                candidate.after_repair.append(partial(apply_edit, edit=_edit(stack, shares, style)))
                settled |= {n: tuple(map(int, style)) for n in shares if 0 < shares[n] < WHOLE}
        return [each.model_copy(update={"kept": settled.get(each.slot)}) for each in choices]

    def report_notes(self, choices: Sequence[Choice]) -> Iterator[str]:
        if not self._stacks:
            yield f"The model keeps all its tokens, as {_NO_STACK}."
        values = {each.slot: each.value for each in choices}
        for stack in self._stacks:
            kept = (each.kept for each in choices if self._by_name[each.slot].chain == stack.name)
            if stack.frozen:
                yield f"{stack.name} keeps all its tokens, as {stack.frozen}."
            elif style := next(filter(None, kept), None):
                left = np.minimum.accumulate([values[each.name] for each in stack.merging])
                shown = ", ".join(f"{each}%" if each else "only those read" for each in left)
                yield (
                    f"The tokens left after each block of {stack.name} are: {shown}. The others "
                    f"are {'dropped' if style[1] else 'merged into them'}."
                    + " At the end, each token takes the value of the one that stood for it."
                    * stack.rule.restores
                )

    def check(self, choice: Choice) -> None:
        self._require_share(self._by_name[choice.slot], choice.value)
        stack = next(each for each in self._stacks if each.name == self._by_name[choice.slot].chain)
        if choice.kept and choice.kept not in self._styles(stack):
            raise InputError(
                f'{choice.slot} cannot merge as its "kept" says. Remove that to choose anew.'
            )

    def _require_share(self, slot: Slot, share: int) -> int:
        if share != WHOLE and slot.frozen:
            raise InputError(f"{slot.name} cannot merge tokens, as {slot.frozen}. Keep all (1).")
        if slot.name in self._reading and share not in (_READ_ONLY, WHOLE):
            raise InputError(
                f"{slot.name} is the last block, so merging there gains nothing. Give 0 to go on "
                "with only the tokens that the outputs read, or 1 to keep all."
            )
        if slot.name not in self._reading and not 0 < share <= WHOLE:
            raise InputError(f"{slot.name} cannot keep {share}% of the tokens. Give 0.01 to 1.")
        return share

    def to_ratio(self, choice: Choice) -> str:
        return f"{choice.value / WHOLE:g}"

    def from_ratio(self, slot: Slot, ratio: float) -> int:
        return self._require_share(slot, round(ratio * WHOLE))


def _write(stack: Stack, shares: dict[str, int], plan: Plan) -> None:
    """A stack that drops its tokens is costed as one that merges them, which is a little more."""
    count = whole = round(plan.positions[stack.merging[0].rows[0]] / stack.sequences)
    left, modules = WHOLE, plan.layout.modules
    for block in (each for each in stack.blocks if each.name in shares):
        before, share = count, shares[block.name]
        count = min(stack.rule.kept(whole, share), count)
        plan.positions[list(block.rows_before)] *= before / whole
        plan.positions[list(block.rows_after)] *= count / whole
        if block.attention:
            work = (before + block.projections) / (whole + block.projections)
            plan.module_flop_scales[modules.row(block.attention)] *= work * before / whole
            plan.module_tokens[modules.within(block.attention)] *= before / whole
        if _READ_ONLY < share < WHOLE:
            plan.merges[row := block.rows[0]] = True
            is_exact = before > count and not stack.is_masked
            leaving = before - count if is_exact else most_leaving(whole, left - share)
            width, left = plan.sizes[row, 1], share
            compared = before**2 if stack.rule.restores else leaving * count
            plan.merge_flops += stack.sequences * (compared + leaving**2) * width


def _edit(stack: Stack, shares: dict[str, int], style: _Style) -> Merge:
    return Merge(shares=shares, **stack.rule._asdict() | style._asdict())
