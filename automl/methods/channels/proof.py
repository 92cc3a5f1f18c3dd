"""Proves that cutting a group equals ignoring it, before the group is ever used."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from automl.analysis.layers import Layer
from automl.methods.channels.cutting import Cut, cut_channels, removed_indices
from automl.methods.channels.groups import Group, find_groups
from automl.task.batch import Batch, run_model, tensors_in
from automl.task.cloning import clone_model, named_tensors
from automl.task.seeding import seeded

_TOLERANCE = 1e-4


class Prover:
    """Compares cut and masked copies of a model whose parameters are random.

    Trained values would hide errors: a zero head or a tiny layer scale silences a whole branch.
    """

    def __init__(self, model: nn.Module, example: Batch) -> None:
        self._model = _randomised(model)
        with seeded(0):
            self._example = example.map(
                lambda each: each + torch.randn_like(each) if each.is_floating_point() else each
            )

    @torch.no_grad()
    def fault(self, cuts: Sequence[Cut]) -> str | None:
        """What is wrong with making these cuts together, if anything."""
        consumed = {(m.tensor, m.dim) for group, _ in cuts for m in group.members if m.consumes}
        masked, cut = clone_model(self._model), clone_model(self._model)
        tensors, removed = named_tensors(masked), removed_indices(cuts)
        for name, dim in consumed & removed.keys():
            tensors[name].index_fill_(dim, torch.tensor(removed[name, dim]), 0)
        # An error fades on its way through a deep model, so it is also sought where it starts.
        resized = {name.rpartition(".")[0] for name, _ in removed.keys() - consumed}
        watched = sorted({name.rpartition(".")[0] for name, _ in consumed} - resized)
        expected = self._results(masked, watched)
        try:
            cut_channels(cut, cuts)
            actual = self._results(cut, watched)
        except Exception as error:  # The model's own code may raise anything.
            return f"the model fails when it is cut: {str(error).strip().splitlines()[0]}"
        if [each.shape for each in actual] != [each.shape for each in expected]:
            return "cutting it changes the shape of the outputs"
        if not all(map(_agree, actual, expected)):
            return "the cut model does not compute what the masked model does"
        return None

    def _results(self, model: nn.Module, watched: Sequence[str]) -> list[Tensor]:
        results: list[Tensor] = []

        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            results.extend(tensor.clone() for tensor in tensors_in(output))

        for name in watched:
            model.get_submodule(name).register_forward_hook(keep)
        with seeded(0):
            outputs = run_model(model, self._example.map(torch.clone).inputs)
        return results + tensors_in(outputs)


def _agree(actual: Tensor, expected: Tensor) -> bool:
    actual, expected = actual.double(), expected.double()
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())


@torch.no_grad()
def _randomised(model: nn.Module) -> nn.Module:
    copy = clone_model(model)
    with seeded(0):
        for name, parameter in copy.named_parameters():
            if sum(size > 1 for size in parameter.shape) > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            elif name.endswith("bias"):
                parameter.normal_(0.1, 0.1)
            elif parameter.is_floating_point():
                parameter.uniform_(0.5, 1.5)
        for name, buffer in copy.named_buffers():
            if name.endswith("running_var"):
                buffer.uniform_(0.5, 1.5)
            elif name.endswith("running_mean"):
                buffer.normal_(0, 0.1)
    return copy


def proved_groups(model: nn.Module, layers: Sequence[Layer], example: Batch) -> list[Group]:
    found = find_groups(model, layers, example)
    return prove_groups(Prover(model, example), found)


def prove_groups(prover: Prover, groups: Sequence[Group]) -> list[Group]:
    """The same groups, with those that fail alone or together frozen."""
    random = np.random.default_rng(0)

    def some(group: Group) -> Cut:
        # An odd number goes, so that code which splits channels evenly cannot pass by luck.
        gone = min(group.width // 2 | 1, group.width - 1)
        return group, sorted(random.permutation(group.width)[gone:].tolist())

    def last(group: Group) -> Cut:
        return group, [group.width - 1]

    faults = {g.name: g.frozen or prover.fault([some(g)]) for g in groups}
    for choose in (some, last):
        sound = [choose(group) for group in groups if not faults[group.name]]
        faults |= _clashes(prover.fault, [], sound)
    return [replace(group, frozen=faults[group.name]) for group in groups]


def _clashes(
    fault: Callable[[Sequence[Cut]], str | None], accepted: list[Cut], cuts: list[Cut]
) -> dict[str, str]:
    """Bisects for the cuts that cannot be added to the accepted ones."""
    if not cuts or (reason := fault(accepted + cuts)) is None:
        return {}
    if len(cuts) == 1:
        return {cuts[0][0].name: reason}
    first, second = cuts[: len(cuts) // 2], cuts[len(cuts) // 2 :]
    clashes = _clashes(fault, accepted, first)
    passed = [cut for cut in first if cut[0].name not in clashes]
    return clashes | _clashes(fault, accepted + passed, second)
