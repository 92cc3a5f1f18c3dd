"""A model as a chain of blocks that can be run one at a time, over cached activations.

A block begins where a module is entered with all that the rest of the model needs of the layers
before it. To run a block, the model's own `forward` is called: a dry run leads up to that module,
the cached activations are put into its arguments, and the pass ends where the next block begins.
So masks, rotary tables and the code between modules need no special care.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from automl.analysis.calls import LayerInterceptor
from automl.analysis.counting import largest_activation
from automl.analysis.dry_run import DryRun
from automl.analysis.layers import ADDITIONS, LAYER_OPERATIONS, Layer
from automl.data.batch import Batch, run_model, tensors_in

_MOST_BLOCKS = 40
"""Each block's dry run passes through all the blocks before it."""
_TRIAL_SAMPLES = (2, 9)
_PIECE_BYTES = 16 * 2**20


class Boundary(NamedTuple):
    """The entry of a module, at which a forward pass can be stopped and taken up again."""

    module: str
    carried: tuple[int, ...]
    """Which of the tensors among its arguments hold what earlier layers computed."""
    axes: tuple[int, ...]
    """The axis along which each of those holds the samples."""


@dataclass(frozen=True)
class Block:
    """The part of a forward pass between two boundaries. None is the model's own start or end."""

    start: Boundary | None
    stop: Boundary | None
    layers: tuple[Layer, ...]
    activation_bytes: int
    """Of its largest tensor, for one sample."""

    def joined(self, following: "Block") -> "Block":
        largest = max(self.activation_bytes, following.activation_bytes)
        return Block(self.start, following.stop, self.layers + following.layers, largest)


class _Reached(BaseException):
    """Ends a forward pass. It is no `Exception`, which the model's own code might catch."""


def run_between(
    model: nn.Module,
    inputs: Any,
    start: Boundary | None,
    carried: Sequence[Tensor],
    stop: Boundary | None,
) -> Any:
    """Takes a pass up at `start`, and returns what it carries at `stop`, or the model's outputs.

    The pass may overwrite `carried`, unless that wants gradients.
    """
    dry, found = DryRun(), list[Tensor]()

    def resume(boundary: Boundary, module: nn.Module, args: Any, kwargs: Any) -> None:
        dry.is_active = False
        # In place, as the caller may hold the same tensor for a shortcut.
        for blank, value in zip(_carried(boundary, args, kwargs), carried, strict=True):
            source: Any = torch.empty_like(value) if value.requires_grad else value
            blank.set_(source)
            if value.requires_grad:
                blank.copy_(value)

    def halt(boundary: Boundary, module: nn.Module, args: Any, kwargs: Any) -> None:
        found.extend(_carried(boundary, args, kwargs))
        raise _Reached

    with ExitStack() as stack:
        for boundary, hook in ((start, resume), (stop, halt)):
            if boundary is not None:
                stack.enter_context(_on_entry(model, boundary, hook))
        if start is not None:
            stack.enter_context(dry)
        try:
            return run_model(model, inputs)
        except _Reached:
            return found


def recording(
    model: nn.Module, boundary: Boundary, record: Callable[[list[Tensor]], None]
) -> RemovableHandle:
    """Shows `record` what each pass carries at the boundary. The pass may then overwrite that."""
    return _on_entry(model, boundary, lambda b, _, args, kwargs: record(_carried(b, args, kwargs)))


def _on_entry(model: nn.Module, boundary: Boundary, hook: Callable[..., None]) -> RemovableHandle:
    register = model.get_submodule(boundary.module).register_forward_pre_hook
    return register(partial(hook, boundary), prepend=True, with_kwargs=True)


def _carried(boundary: Boundary, args: Any, kwargs: Any) -> list[Tensor]:
    tensors = tensors_in((args, kwargs))
    return [tensors[index] for index in boundary.carried]


def even_spans(count: int, size: int) -> list[tuple[int, int]]:
    """Runs of `size` samples or a few more. None is one sample, whose axis `squeeze()` takes."""
    pieces = max(count // max(size, 2), 1)
    return list(pairwise(count * index // pieces for index in range(pieces + 1)))


@dataclass
class _Piece:
    start: int
    stop: int
    boundary: Boundary | None = None
    carried: Sequence[Tensor] = ()


class Activations:
    """The samples on their way through one model, block after block.

    They move in small pieces, and a piece moves only when a block asks for it. So the many samples
    that a network's last layers need are never held at the size of its first.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        samples: Batch,
        tokens: Tensor | None,
        activation_bytes: int,
    ) -> None:
        """`tokens` marks the real ones, and `activation_bytes` is the largest of any block."""
        self._model, self._layers, self._samples, self._tokens = model, layers, samples, tokens
        spans = even_spans(len(samples), _PIECE_BYTES // activation_bytes)
        self._pieces = [_Piece(start, stop) for start, stop in spans]

    def rounded(self, count: int) -> int:
        """The most samples, up to `count`, that are whole pieces; and at least one piece."""
        return max([self._pieces[0].stop, *(p.stop for p in self._pieces if p.stop <= count)])

    def run(self, block: Block, count: int, watcher: LayerInterceptor) -> None:
        """Runs a block, later than any before, on the first `rounded(count)` samples at once."""
        count = self.rounded(count)
        pieces = [piece for piece in self._pieces if piece.stop <= count]
        for piece in pieces:
            if piece.boundary != block.start:
                plain = LayerInterceptor(self._model, self._layers)
                piece.carried = self._move(piece, block.start, plain)
        parts = zip(*(piece.carried for piece in pieces), strict=True)
        axes = block.start.axes if block.start else ()
        together = _Piece(0, count, block.start, list(map(torch.cat, parts, axes)))
        del parts
        for piece in pieces:
            piece.carried = ()
        results = self._move(together, block.stop, watcher)
        if block.stop is not None:
            for piece in pieces:
                piece.boundary = block.stop
                piece.carried = _share(results, block.stop, piece.start, piece.stop, count)

    def _move(self, piece: _Piece, stop: Boundary | None, watcher: LayerInterceptor) -> Any:
        inputs = self._samples.slice(piece.start, piece.stop).inputs
        watcher.tokens = None if self._tokens is None else self._tokens[piece.start : piece.stop]
        with watcher:
            return run_between(self._model, inputs, piece.boundary, piece.carried, stop)


def _share(
    tensors: Sequence[Tensor], boundary: Boundary, start: int, stop: int, count: int
) -> list[Tensor]:
    """The part of some of `count` samples. Each may have several rows, such as its windows."""
    rows = [
        tensor.shape[axis] // count for tensor, axis in zip(tensors, boundary.axes, strict=True)
    ]
    return [
        tensor.narrow(axis, start * each, (stop - start) * each)
        for tensor, axis, each in zip(tensors, boundary.axes, rows, strict=True)
    ]


def backward_by_blocks(
    model: nn.Module,
    blocks: Sequence[Block],
    inputs: Any,
    loss: Callable[[Any], Tensor],
    watcher: LayerInterceptor,
) -> None:
    """Backpropagates with one block's graph at a time: gradient checkpointing (Chen et al., 2016).

    `watcher` sees each layer run once with gradients on, and before that possibly once without.
    """
    starts: list[Sequence[Tensor]] = [()]
    with torch.no_grad(), watcher:
        for block in blocks[:-1]:
            given = [each.clone() for each in starts[-1]]
            starts.append(run_between(model, inputs, block.start, given, block.stop))
    following: Sequence[Tensor] = ()
    for block in reversed(blocks):
        given = [each.requires_grad_(each.is_floating_point()) for each in starts.pop()]
        with torch.enable_grad():
            with watcher:
                results = run_between(model, inputs, block.start, given, block.stop)
            if block.stop is None:
                ends: list[tuple[Tensor, Tensor | None]] = [(loss(results), None)]
            else:
                pairs = zip(results, following, strict=True)
                ends = [(end, each.grad) for end, each in pairs if each.grad is not None]
            ends = [(end, gradient) for end, gradient in ends if end.requires_grad]
            torch.autograd.backward([end for end, _ in ends], [grad for _, grad in ends])
        following = given


def joined_blocks(
    blocks: Sequence[Block], room: int, size: Callable[[Sequence[Layer]], float]
) -> list[Block]:
    """As few blocks as there is room for, as each costs a dry run."""
    joined = [blocks[0]]
    for block in blocks[1:]:
        fits = size(joined[-1].layers + block.layers) <= room
        joined.append(joined.pop().joined(block) if fits else block)
    return joined


def one_block(model: nn.Module, layers: Sequence[Layer], samples: Batch) -> list[Block]:
    """The whole model as a chain of one."""
    return [Block(None, None, tuple(layers), largest_activation(model, samples.slice(0, 2)))]


@torch.no_grad()
def find_blocks(model: nn.Module, layers: Sequence[Layer], samples: Batch) -> list[Block]:
    """The model's blocks, proved by running them in turn. It is one block if that fails."""
    try:
        few, more = (_Trace.of(model, layers, samples.resized(n)) for n in _TRIAL_SAMPLES)
        blocks = _propose(few, more, layers)
        is_proved = len(blocks) > 1 and _replays(model, blocks, samples.resized(2))
    except Exception:  # The model's own code may raise anything at a blank.
        is_proved = False
    return blocks if is_proved else one_block(model, layers, samples)


def _replays(model: nn.Module, blocks: Sequence[Block], two: Batch) -> bool:
    """Compares the blocks, at each boundary and at the end, with one whole pass.

    That pass has the samples in the other order, to show that the boundaries' axes part them.
    """
    carried: Any = ()
    swapped, mine, theirs = two.select([1, 0]), list[Tensor](), list[Tensor]()

    def note(carried: list[Tensor]) -> None:
        theirs.extend(each.clone() for each in carried)

    boundaries = [block.stop for block in blocks if block.stop is not None]
    for start, stop in pairwise([None, *boundaries]):
        assert stop is not None
        carried = run_between(model, two.inputs, start, carried, stop)
        halves = (_share(carried, stop, first, first + 1, 2) for first in (1, 0))
        mine += map(torch.cat, zip(*halves, strict=True), stop.axes)
    last = [each.clone() for each in mine[-len(carried) :]]
    mine += tensors_in(run_between(model, swapped.inputs, boundaries[-1], last, None))
    with ExitStack() as stack:
        for boundary in boundaries:
            stack.enter_context(recording(model, boundary, note))
        outputs = tensors_in(run_model(model, swapped.inputs))
    pairs = zip(mine, theirs + outputs, strict=True)
    finite = ([each.float().nan_to_num(torch.nan, 0, 0) for each in pair] for pair in pairs)
    return all(a.shape == b.shape and (a - b).norm() <= 1e-3 * b.norm() for a, b in finite)


@dataclass(eq=False)
class _Value:
    """A blank, from the step that made it to the last that read it."""

    made: int
    awaits_sum: bool
    """Whether it is on its way to a residual sum, until which repair puts its layer off."""
    read: int = -1


@dataclass
class _Entry:
    module: str
    step: int
    """How many steps came before it."""
    arguments: list[tuple[_Value | None, torch.Size]]


class _Trace(DryRun):
    """When each module is entered, and how long each result is needed, in one dry run."""

    def __init__(self, weights: dict[int, Layer]) -> None:
        super().__init__()
        self._weights = weights
        self.values: list[_Value] = []
        self.entries: list[_Entry] = []
        self.step_bytes: list[int] = []
        self.layer_steps: dict[str, int] = {}

    @classmethod
    def of(cls, model: nn.Module, layers: Sequence[Layer], batch: Batch) -> "_Trace":
        trace = cls({id(model.get_submodule(layer.name).weight): layer for layer in layers})
        with ExitStack() as stack:
            for name, module in model.named_modules():
                hook = partial(trace._enter, name)
                handle = module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
                stack.enter_context(handle)
            with trace:
                outputs = run_model(model, batch.inputs)
        trace.on_skipped("output", tensors_in(outputs), [])
        return trace

    def on_skipped(self, operation: str, read: list[Tensor], written: list[Tensor]) -> None:
        step, awaits_sum = len(self.step_bytes), False
        for tensor in read:
            if value := self.blanks.get(tensor):
                value.read = step
                awaits_sum |= value.awaits_sum and operation not in ADDITIONS
            elif layer := self._weights.get(id(tensor)):
                self.layer_steps.setdefault(layer.name, step)
                awaits_sum |= layer.residual and operation in LAYER_OPERATIONS
        for tensor in written:
            self.blanks[tensor] = _Value(step, awaits_sum)
            self.values.append(self.blanks[tensor])
        touched = [*written, *(tensor for tensor in read if tensor in self.blanks)]
        self.step_bytes.append(max((t.numel() * t.dtype.itemsize for t in touched), default=0))

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        arguments = [(self.blanks.get(t), t.shape) for t in tensors_in((args, kwargs))]
        self.entries.append(_Entry(name, len(self.step_bytes), arguments))


def _propose(few: _Trace, more: _Trace, layers: Sequence[Layer]) -> list[Block]:
    """Between any two layers, the first of the boundaries that carry least, if there is any.

    An inner module's entry would miss what a candidate's hook on an outer one does to the input.
    """
    # A dry run routes every row to one expert, which stands for the others.
    roles = {e.role: few.layer_steps[e.name] for e in layers if e.name in few.layer_steps}
    steps = {layer.name: roles[layer.role] for layer in layers}
    best = dict[int, tuple[int, int, Boundary]]()
    for entry, boundary in _boundaries(few, more):
        earlier = [layer for layer in layers if steps[layer.name] < entry.step]
        later = {layer.name: layer for layer in layers if steps[layer.name] >= entry.step}
        if earlier and later and not any(_is_paired(e, later) for e in earlier):
            size = sum(entry.arguments[index][1].numel() for index in boundary.carried)
            if len(earlier) not in best or size < best[len(earlier)][0]:
                best[len(earlier)] = (size, entry.step, boundary)
    chosen = [(step, boundary) for _, step, boundary in best.values()]
    # Counted from the end, so that the head stays a block of its own.
    chosen = chosen[:: -max(math.ceil(len(chosen) / _MOST_BLOCKS), 1)][::-1]
    ends: list[tuple[int, Boundary | None]] = [(0, None), *chosen, (len(few.step_bytes), None)]
    return [
        Block(
            start,
            stop,
            tuple(layer for layer in layers if first <= steps[layer.name] < last),
            max(max(few.step_bytes[first:last]) // _TRIAL_SAMPLES[0], 1),
        )
        for (first, start), (last, stop) in pairwise(ends)
    ]


def _is_paired(layer: Layer, later: dict[str, Layer]) -> bool:
    """Whether repair may fit the layer together with one of the later ones."""
    return layer.feeds in later and layer.groups == later[layer.feeds].groups == 1


def _boundaries(few: _Trace, more: _Trace) -> Iterator[tuple[_Entry, Boundary]]:
    calls = Counter(entry.module for entry in few.entries)
    for entry, other in zip(few.entries, more.entries, strict=True):
        places = {value: index for index, (value, _) in enumerate(entry.arguments)}
        needed = [value for value in few.values if value.made < entry.step <= value.read]
        is_whole = all(value in places and not value.awaits_sum for value in needed)
        if calls[entry.module] > 1 or not needed or not is_whole:
            continue
        carried = tuple(places[value] for value in needed)
        axes = [_sample_axis(entry.arguments[i][1], other.arguments[i][1]) for i in carried]
        if None not in axes:
            yield entry, Boundary(entry.module, carried, tuple(axis or 0 for axis in axes))


def _sample_axis(few: torch.Size, more: torch.Size) -> int | None:
    """The one axis that grows with the samples, and in proportion."""
    axes = [axis for axis, sizes in enumerate(zip(few, more, strict=True)) if len(set(sizes)) > 1]
    if len(axes) != 1 or few[axes[0]] * _TRIAL_SAMPLES[1] != more[axes[0]] * _TRIAL_SAMPLES[0]:
        return None
    return axes[0]
