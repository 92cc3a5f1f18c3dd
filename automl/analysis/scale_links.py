"""Where a layer's input channels can be scaled for free, as an earlier module can undo it.

If scaling a module's output channel and unscaling some layers' inputs changes nothing, then any
loss has the same derivative by both factors. One backward pass so finds every such link, through
gates and shared attention heads, with no rule for an operation or a family.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from automl.analysis.layers import Layer
from automl.data.batch import Batch, run_model, tensors_in
from automl.models.cloning import share_model
from automl.models.constants import constant_modules
from automl.models.edits import is_within
from automl.models.torch_state import seeded

_SOURCES_TRIED = 8
_MOST_ERROR = 1e-3
_NORM_OFFSETS = (0.0, 1.0)


class Link(NamedTuple):
    """A norm or linear layer, and all the layers that its outputs reach in proportion."""

    source: str
    readers: tuple[str, ...]
    channels: Tensor
    """For each of the readers' columns, the source's output behind it."""
    offset: float = 0.0
    """What a norm adds to its weight before it multiplies, as Gemma's add 1."""


@contextmanager
def _scaled(
    model: nn.Module, outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor]
) -> Iterator[None]:
    """Multiplies the named modules' outputs, and others' inputs, by these factors."""
    with ExitStack() as hooks:
        for name, factors in outputs.items():
            hook = partial(lambda by, _, __, output: output * by.to(output.device), factors)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
        for name, factors in inputs.items():
            hook = partial(lambda by, _, args: (args[0] * by.to(args[0].device),), factors)
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(hook))
        yield


def find_links(model: nn.Module, layers: Sequence[Layer], sample: Batch) -> list[Link]:
    """The links among the model's norms and its layers but the last, in the order of the pass."""
    model = share_model(model).requires_grad_(False)
    names = {each.name for each in layers[:-1] if not each.expert}
    calls, idle = _calls(model, names, sample)
    idle -= {each.name for each in layers}  # Experts that this sample happens not to reach.
    sizes = {name: model.get_submodule(name).get_parameter("weight").shape for name in calls}
    given = {name: torch.ones(size[0], requires_grad=True) for name, size in sizes.items()}
    taken = {name: torch.ones(sizes[name][1], requires_grad=True) for name in names & calls.keys()}
    with seeded(0), torch.enable_grad(), _scaled(model, given, taken):
        outputs = [e for e in tensors_in(run_model(model, sample.inputs)) if e.requires_grad]
        if not outputs:
            return []
        torch.autograd.backward(outputs, list(map(torch.randn_like, outputs)))
    readers, order, links = defaultdict[int, list[str]](list), list(calls), dict[str, Link]()
    for name in filter(taken.__contains__, order):
        readers[id(calls[name])].append(name)
    for own in readers.values():
        wanted = torch.stack([_gradient(taken[name]) for name in own]).sum(0)
        for source in order[: order.index(own[0])][: -_SOURCES_TRIED - 1 : -1]:
            # A layer that only other inputs reach, such as pictures, may read this source too.
            if any(is_within(each, source.rpartition(".")[0]) for each in idle):
                continue
            channels = _channels(_gradient(given[source]), wanted)
            if channels is not None and source not in links:
                module = model.get_submodule(source)
                offset = 0.0 if source in names else _norm_offset(module, calls[source])
                if offset is not None:
                    links[source] = Link(source, tuple(own), channels, offset)
                break
    return list(links.values())


@torch.no_grad()
def keeps_outputs(
    model: nn.Module, links: Sequence[Link], scales: Sequence[Tensor], sample: Batch
) -> bool:
    """Whether the links hold when their sources are divided by these scales. A clamp may not."""
    pairs = list(zip(links, scales, strict=True))
    given = {link.source: 1 / own for link, own in pairs}
    taken = {name: own[link.channels] for link, own in pairs for name in link.readers}
    before = tensors_in(run_model(model, sample.inputs))
    with _scaled(model, given, taken):
        after = tensors_in(run_model(model, sample.inputs))
    return all(
        a.equal(b) or _agree(a.nan_to_num(neginf=0), b.nan_to_num(neginf=0))
        for a, b in zip(before, after, strict=True)
    )


@torch.no_grad()
def _calls(model: nn.Module, layers: set[str], sample: Batch) -> tuple[dict[str, Tensor], set[str]]:
    """The inputs of the layers and norms that run once, in order, and the layers that never run."""
    seen, tied = defaultdict[str, list[Any]](list), defaultdict[int, int](int)
    for _, parameter in model.named_parameters(remove_duplicate=False):
        tied[id(parameter)] += 1

    def record(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        weight = module.get_parameter("weight")
        is_plain = len(args) == 1 and not kwargs and isinstance(output, Tensor)
        is_plain = is_plain and tied[id(weight)] == 1
        seen[name].append(args[0] if is_plain and output.shape[-1] == len(weight) else None)

    watched = {
        name: module
        for name, module in model.named_modules()
        if isinstance(weight := getattr(module, "weight", None), nn.Parameter)
        and (weight.ndim == 1 or isinstance(module, nn.Linear))
    }
    with ExitStack() as hooks:
        for name, module in watched.items():
            hooks.enter_context(
                module.register_forward_hook(partial(record, name), with_kwargs=True)
            )
        run_model(model, sample.inputs)
    linear = {name for name, module in watched.items() if isinstance(module, nn.Linear)}
    wanted = layers | (watched.keys() - linear - set(constant_modules(model)))
    once = {name: own[0] for name, own in seen.items() if len(own) == 1 and own[0] is not None}
    return {name: each for name, each in once.items() if name in wanted}, linear - seen.keys()


def _gradient(factors: Tensor) -> Tensor:
    return torch.zeros_like(factors) if factors.grad is None else factors.grad


def _agree(first: Tensor, second: Tensor) -> bool:
    return bool((first.float() - second.float()).norm() < _MOST_ERROR * first.float().norm())


def _channels(given: Tensor, taken: Tensor) -> Tensor | None:
    """The source's last outputs, if their derivatives are the readers', summed over any copies."""
    for channels in _layouts(len(taken)):
        count = int(channels[-1]) + 1
        if count <= len(given) and _agree(given[-count:], torch.bincount(channels, taken)):
            return channels + len(given) - count
    return None


def _layouts(columns: int) -> Iterator[Tensor]:
    """Each column has its own channel, or several heads in a row have the same."""
    yield (each := torch.arange(columns))
    divisors = [n for n in range(2, columns // 2 + 1) if columns % n == 0]
    for head, copies in product(divisors, repeat=2):
        if columns % (head * copies) == 0:
            yield each // (head * copies) * head + each % head


@torch.no_grad()
def _norm_offset(norm: nn.Module, inputs: Tensor) -> float | None:
    """None if its parameters cannot double its outputs."""
    own = dict(norm.named_parameters())
    run: Callable[[dict[str, Tensor]], Tensor] = partial(functional_call, norm, args=inputs)
    for offset in _NORM_OFFSETS if own.keys() <= {"weight", "bias"} else ():
        doubled = {name: 2 * each + offset * (name == "weight") for name, each in own.items()}
        if _agree(2 * norm(inputs), run(doubled)):
            return offset
    return None
