"""Checks each channel group by trial before it is used, and freezes those that fail.

A trial compares two copies of the model. The *cut* one has lost some channels. The *masked* one
still has them, but the weights that read them are zero. The two must compute the same.
"""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from automl.analysis.dataflow import operation_name
from automl.analysis.layers import LAYER_OPERATIONS, TRANSPOSED, Layer
from automl.data.batch import Batch, briefly, run_model, tensors_in
from automl.errors import first_line
from automl.methods.channels.cutting import Cut, cut_channels, removed_indices
from automl.methods.channels.flow import Axis
from automl.methods.channels.groups import IS_OUTPUT, Group, Untraceable, find_groups
from automl.methods.channels.parts import traced_parts
from automl.methods.culprits import culprits
from automl.models.cloning import with_parameters
from automl.models.edits import replace_tensors
from automl.models.randomised import randomised_copy
from automl.models.torch_state import seeded

_TOLERANCE = 1e-4
_NORMS = ("layer_norm", "rms_norm", "group_norm")


class Fault(NamedTuple):
    """Why a trial cut failed."""

    reason: str
    place: str
    """The module in which it showed."""


class _Result(NamedTuple):
    """The output of one layer, or of the model, in a trial."""

    place: str
    values: Tensor
    mean_square: Tensor
    """The scale of the tolerance. It includes removed channels, as those left may be near zero."""


class _Watch(TorchFunctionMode):
    """Records every layer's output in a forward pass, as an error may fade before the model's end.

    For the masked model, `remaining` has the channels that the cut leaves. Only those are then
    recorded, and norms take their statistics from only those, as in the cut model.
    """

    def __init__(self, model: nn.Module, remaining: Mapping[Axis, Tensor]) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in model.named_parameters()}
        self._remaining = remaining
        self.results: list[_Result] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operation, kwargs = operation_name(func), kwargs or {}
        watched = operation in LAYER_OPERATIONS or operation in _NORMS
        tensors = tensors_in((args, kwargs)) if watched else []
        name = self._names.get(id(tensors[1])) if len(tensors) > 1 else None
        if name is None:
            return func(*args, **kwargs)
        kept = self._remaining.get((name, int(operation in TRANSPOSED)))
        if operation in _NORMS:
            is_exact = kept is None or (operation == "group_norm" and args[1] > 1)
            return func(*args, **kwargs) if is_exact else _norm_of(kept, func, args, kwargs)
        output = func(*args, **kwargs)
        values = output.clone() if kept is None else output.index_select(1 - tensors[1].ndim, kept)
        self.results.append(_Result(name.rpartition(".")[0], values, _mean_square(output)))
        return output


def _norm_of(kept: Any, func: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
    source, size, *rest = args
    dim, size = (1, size) if operation_name(func) == "group_norm" else (-1, [len(kept)])
    rest, kwargs = Batch((rest, kwargs)).map(lambda parameter: parameter[kept]).inputs
    normalised = func(source.index_select(dim, kept), size, *rest, **kwargs)
    return torch.zeros_like(source).index_copy_(dim, kept, normalised)


class Prover:
    """Runs trials, each of which compares a cut model with a masked one.

    It works on a copy with random parameters. Trained values would hide errors: a zero head or a
    tiny layer scale silences a whole branch.
    """

    def __init__(self, model: nn.Module, example: Batch) -> None:
        self._model = randomised_copy(model)
        with seeded(0):
            self._example = example.map(
                lambda each: each + torch.randn_like(each) if each.is_floating_point() else each
            )

    @torch.no_grad()
    def fault(self, cuts: Sequence[Cut]) -> Fault | None:
        """What is wrong with making these cuts together, if anything."""
        cut = with_parameters(self._model)
        try:
            remaining = cut_channels(cut, cuts)
            actual = self._results(cut, {})
            expected = self._results(self._masked(cuts), remaining)
        except Exception as error:  # The model's own code may raise anything.
            return _raised("the model fails when it is cut", error, cut)
        if len(actual) != len(expected):
            return Fault("cutting it changes which layers run", "")
        for mine, theirs in zip(actual, expected, strict=True):
            if mine.values.shape != theirs.values.shape:
                return Fault("cutting it changes the shape of the outputs", mine.place)
            error_square = _mean_square(mine.values - theirs.values)
            if not error_square <= _TOLERANCE**2 * theirs.mean_square:
                reason = "the cut model does not compute what the masked model does"
                return Fault(reason, mine.place)
        return None

    def training_fault(self, cuts: Sequence[Cut]) -> Fault | None:
        """What goes wrong when the cut model runs in training mode, if anything.

        The traced graph lacks branches that run only then, such as auxiliary classifiers.
        """
        fault = self._train(cuts)
        return fault if fault and self._trains_whole else None

    @cached_property
    def _trains_whole(self) -> bool:
        """Whether the uncut model runs in training mode. A detector does not: it needs targets."""
        return self._train([]) is None

    @torch.no_grad()
    def _train(self, cuts: Sequence[Cut]) -> Fault | None:
        cut = with_parameters(self._model).train()
        try:
            cut_channels(cut, cuts)
            with seeded(0):
                run_model(cut, self._example.map(torch.clone).inputs)
        except Exception as error:
            return _raised("the model fails in training when it is cut", error, cut)
        return None

    def _masked(self, cuts: Sequence[Cut]) -> nn.Module:
        consumed = {(m.tensor, m.dim) for group, _ in cuts for m in group.members if m.consumes}
        masked, removed = with_parameters(self._model), removed_indices(cuts)
        weights: dict[str, Tensor] = {}
        for name, dim in consumed & removed.keys():
            weight = weights.get(name, masked.get_parameter(name))
            weights[name] = weight.index_fill(dim, torch.tensor(removed[name, dim]), 0)
        replace_tensors(masked, weights)
        return masked

    def _results(self, model: nn.Module, remaining: Mapping[Axis, Tensor]) -> list[_Result]:
        inputs = self._example.map(torch.clone).inputs
        with seeded(0), _Watch(model, remaining) as watch:
            outputs = tensors_in(run_model(model, inputs))
        finite = [each.float().nan_to_num(torch.nan, 0, 0) for each in outputs]
        return watch.results + [_Result("", each, _mean_square(each)) for each in finite]


def _mean_square(values: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(values)
    if norm.isinf():
        norm = torch.linalg.vector_norm(values, dtype=torch.float64)
    return norm.double().square() / max(values.numel(), 1)


def _raised(what: str, error: Exception, model: nn.Module) -> Fault:
    cause = first_line(error)
    names = {id(module): name for name, module in model.named_modules()}
    selves = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    return Fault(f"{what}: {cause}", next((names[e] for e in reversed(selves) if e in names), ""))


_Check = Callable[[Sequence[Cut]], Fault | None]
_UNPROVABLE = "with random weights the model fails, varies or gives NaN, so no cut can be proved"


def proved_groups(model: nn.Module, layers: Sequence[Layer], example: Batch) -> list[Group]:
    """The model's groups, with those that cannot be cut correctly marked as frozen.

    Of a model that cannot be traced, they are the groups inside the parts that can.
    """
    try:
        found = find_groups(model, layers, example)
    except Untraceable:
        groups = _groups_in_parts(model, layers, example)
        if all(group.frozen for group in groups):
            raise
        return groups
    return prove_groups(Prover(model, briefly(model, example)), found)


def _groups_in_parts(model: nn.Module, layers: Sequence[Layer], example: Batch) -> list[Group]:
    parts, groups = traced_parts(model, example), []
    for group in find_groups(parts.model, layers, parts.example) if parts.has_any else ():
        is_outside = any(member.tensor in parts.read_outside for member in group.members)
        if group.frozen == IS_OUTPUT or (is_outside and not group.frozen):
            group = replace(group, frozen="it meets code that cannot be traced")
        groups.append(group)
    return prove_groups(Prover(parts.model, parts.example), groups) if groups else []


def prove_groups(prover: Prover, groups: Sequence[Group]) -> list[Group]:
    """The same groups, with enough of them frozen that every trial passes."""
    trials = _trials(prover, [group for group in groups if not group.frozen and group.width > 1])
    faults: dict[str, str] = {}
    passed = 0
    for check, trial in cycle(trials):
        # A group may have passed only with one that is now frozen, so all trials are run again.
        while found := _culprits(check, [cut for cut in trial if cut[0].name not in faults]):
            if not faults and prover.fault([]):
                return [replace(group, frozen=group.frozen or _UNPROVABLE) for group in groups]
            faults, passed = faults | found, 0
        passed += 1
        if passed == len(trials):
            break
    return [replace(group, frozen=group.frozen or faults.get(group.name)) for group in groups]


def _trials(prover: Prover, groups: Sequence[Group]) -> list[tuple[_Check, list[Cut]]]:
    """The trials to run, each a check and the cuts that it is given.

    1. Every group loses its first units. This breaks code that slices at a fixed offset, which a
       random cut may pass by luck.
    2. Every group keeps only its last unit, in evaluation and in training mode.
    3. Subsets of the groups lose random units. For any two groups, some subset has one without the
       other. This finds groups that work only while their widths agree, in log(n) trials.
    """
    random = np.random.default_rng(0)

    def cut(group: Group, order: NDArray[np.int64]) -> Cut:
        # An odd number goes, so that code which splits channels evenly cannot pass.
        gone = int(random.integers(group.width // 4, group.width // 2 + 1)) | 1
        return group, sorted(order[min(gone, group.width - 1) :].tolist())

    subsets = [
        [cut(g, random.permutation(g.width)) for code, g in enumerate(groups, 1) if code >> bit & 1]
        for bit in range(len(groups).bit_length())
    ]
    lopsided = [cut(group, np.arange(group.width)) for group in groups]
    least: list[Cut] = [(group, [group.width - 1]) for group in groups]
    first = [(prover.fault, lopsided), (prover.fault, least), (prover.training_fault, least)]
    return [*first, *((prover.fault, cuts) for cuts in subsets)]


def _culprits(check: _Check, cuts: list[Cut]) -> dict[str, str]:
    """A group that makes these cuts fail, with the reason; empty if they pass.

    The groups nearest to the module where the fault showed are tried first.
    """
    fault = check(cuts) if cuts else None
    if fault is None:
        return {}
    place = fault.place
    while not (near := [cut for cut in cuts if _touches(cut[0], place)]):
        place = place.rpartition(".")[0]
    found = chain(culprits(check, near), culprits(check, cuts))
    (group, _), fault = next(found, (near[0], fault))
    return {group.name: fault.reason}


def _touches(group: Group, module: str) -> bool:
    return not module or any(member.tensor.startswith(f"{module}.") for member in group.members)
