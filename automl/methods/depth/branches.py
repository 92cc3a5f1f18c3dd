"""Residual branches and the blocks that hold them, read from one forward pass.

A *branch* is all that is computed only to be added back to its own input, as `f` is in `x + f(x)`.
A *block* is the repeated module around one or more of them, such as a transformer's layer.
"""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from automl.analysis.dataflow import Dataflow, Step
from automl.analysis.layers import ADDITIONS
from automl.data.batch import Batch
from automl.models.cloning import unique_state
from automl.models.edits import Remove, is_within

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Branch:
    """What one slot removes: a residual branch, or a whole block."""

    name: str
    edits: tuple[Remove, ...]
    block: str | None
    addition: tuple[int, int] | None = None
    """Which of the pass's additions it ends in, and as which operand. None for a whole block."""
    simpler: Remove | None = None
    """Removes the block that holds this branch alone, which may come to the same."""
    frozen: str | None = None
    """Why it cannot be removed."""

    def holds(self, name: str) -> bool:
        """Whether the module or tensor of this name goes with it."""
        return any(is_within(name, edit.target) for edit in self.edits)


@dataclass(frozen=True)
class _Signature:
    """What a placeholder needs to know of a module's call."""

    keeps_shape: bool
    tuple_length: int | None
    passes: list[int | str | None]


class _Graph:
    """One forward pass, with what each module ran and returned."""

    def __init__(self, model: nn.Module, example: Batch) -> None:
        self.modules = dict(model.named_modules())
        self.signatures: dict[str, _Signature] = {}
        with ExitStack() as hooks:
            for name, module in self.modules.items():
                hook = partial(self._note, name)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            flow = Dataflow.of(model, example)
        self._flow, self.steps = flow, flow.steps
        self.order = {step: index for index, step in enumerate(flow.steps)}
        self.once = {name for name, calls in flow.module_calls.items() if len(calls) == 1}
        self.last_steps = {name: step for step in flow.steps for name in step.modules}

    def _note(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        arguments = {**dict(enumerate(args)), **kwargs}
        given = {key: each for key, each in arguments.items() if isinstance(each, Tensor)}
        is_tuple = type(output) is tuple and len(output) > 0
        first, *rest = output if is_tuple else [output]
        if given and isinstance(first, Tensor):
            passes = [next((key for key in given if given[key] is each), None) for each in rest]
            self.signatures[name] = _Signature(
                first.shape == next(iter(given.values())).shape,
                len(output) if is_tuple else None,
                passes if any(key is not None for key in passes) else [],
            )

    def feeding_only(self, addition: Step, operand: Tensor) -> set[Step]:
        """The steps whose results reach nothing but this operand of the addition."""
        found: set[Step] = set()
        waiting = [-self.order[each] for each in addition.sources if each.output is operand]
        while waiting:
            step = self.steps[-heapq.heappop(waiting)]  # Readers come before what they read.
            ends = (addition,) if step.output is operand else ()
            if step not in found and all(each in found or each in ends for each in step.readers):
                found.add(step)
                for source in step.sources:
                    heapq.heappush(waiting, -self.order[source])
        return found

    def covering(self, steps: Sequence[Step]) -> list[str]:
        """The outermost modules that run once and end in one of these steps."""
        own = set(steps)
        ending = (
            (name for name in step.modules if name in self.once and self.last_steps[name] in own)
            for step in steps
        )
        return list(dict.fromkeys(filter(None, (next(names, None) for names in ending))))

    def block_around(self, addition: Step) -> str | None:
        """The innermost item of a container that runs the addition; a repeated one if any is."""
        items = []
        for name in filter(None, reversed(addition.modules)):
            parent = self.modules[name.rpartition(".")[0]]
            if isinstance(parent, _CONTAINERS):
                kinds = [type(each) for each in parent.children()]
                items.append((kinds.count(type(self.modules[name])) == 1, name))
        name = min(items, key=lambda item: item[0])[1] if items else addition.modules[-1]
        is_usable = name in self.once and name in self.signatures
        return name if name and is_usable and self.signatures[name].keeps_shape else None

    def removal(self, name: str, leaves: Literal["identity", "zeros"], cache: bool) -> Remove:
        signature = self.signatures[name]
        return Remove(
            target=name,
            leaves=leaves,
            tuple_length=signature.tuple_length,
            passes=signature.passes,
            cache_layer=self.cache_layer(name) if cache else None,
        )

    def cache_layer(self, name: str) -> int | None:
        """Where transformers keeps the keys and values of the attention inside this module."""
        indices = (getattr(each, "layer_idx", None) for each in self.modules[name].modules())
        return next((index for index in indices if type(index) is int), None)

    def matrices(self, name: str) -> int:
        return sum(each.ndim > 1 for each in self.modules[name].parameters())

    def state_of(self, names: Sequence[str]) -> set[int]:
        return {id(each) for name in names for each in unique_state(self.modules[name]).values()}


@dataclass(frozen=True)
class _Found:
    addition: Step
    place: tuple[int, int]
    steps: list[Step]
    modules: list[str]
    block: str | None


def find_branches(model: nn.Module, example: Batch, *, whole_blocks: bool) -> list[Branch]:
    """The innermost branches whose shortcut is the identity, or their blocks, as they run."""
    graph = _Graph(model, example)
    found = list(_residual_sums(graph))
    sums = {each.addition for each in found}
    found = [each for each in found if sums.isdisjoint(each.steps)]
    if whole_blocks:
        names = [name for name in dict.fromkeys(each.block for each in found) if name]
        names = [n for n in names if not any(other.startswith(f"{n}.") for other in names)]
        return [Branch(name, (graph.removal(name, "identity", True),), name) for name in names]
    return [_branch(graph, each, found) for each in found]


def _residual_sums(graph: _Graph) -> Iterator[_Found]:
    additions = (step for step in graph.steps if step.operation in ADDITIONS)
    for number, addition in enumerate(additions):
        operands = addition.arguments
        if len(operands) != 2 or operands[0].shape != operands[1].shape:
            continue
        for side in (0, 1):
            steps = sorted(
                graph.feeding_only(addition, operands[side]), key=graph.order.__getitem__
            )
            reads = [any(each is operands[1 - side] for each in step.arguments) for step in steps]
            steps = steps[reads.index(True) :] if any(reads) else []
            modules = [name for name in graph.covering(steps) if name in graph.signatures]
            if any(map(graph.matrices, modules)):
                block = graph.block_around(addition)
                yield _Found(addition, (number, side), steps, modules, block)
                break


def _branch(graph: _Graph, found: _Found, others: Sequence[_Found]) -> Branch:
    block, modules = found.block, found.modules
    siblings = [each for each in others if each.block == block] if block else [found]
    # Cross-attention shares its number with the self-attention before it, which alone counts.
    cached = (n for each in siblings for n in each.modules if graph.cache_layer(n) is not None)
    attention = next(cached, None)
    edits = tuple(graph.removal(name, "zeros", name == attention) for name in modules)
    if block and len(siblings) == 1:
        inner = [f"{block}.{name}" for name, _ in graph.modules[block].named_children()]
        is_bare = graph.state_of(inner) == graph.state_of(modules)
        simpler = graph.removal(block, "identity", True) if is_bare else None
        return Branch(block, edits, block, found.place, simpler)
    weighty = [name for name in modules if graph.matrices(name)]
    name = weighty[0]
    while name and not all(is_within(each, name) for each in weighty):
        name = name.rpartition(".")[0]
    is_shared = any(is_within(n, name) for e in others if e is not found for n in e.modules)
    return Branch(weighty[0] if is_shared or not name else name, edits, block, found.place)
