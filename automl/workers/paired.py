"""What a model's outputs show beside the original's on the same samples, with no labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from automl.data.batch import Batch
from automl.runs.result import TextKind
from automl.runs.work_results import ChangedAnswer, mean_and_margin
from automl.task.objective import NO_LABEL, Objective
from automl.task.outputs import main_output, mean_square
from automl.task.user_objective import UserObjective

_EXAMPLES = 6
_MOST_VECTORS = 2048
_TIE = 1e-6


class ExpectedLoss:
    """`Objective.expected_loss` over the batches of a split."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._losses: list[tuple[int, Tensor]] = []
        self._moments: list[Tensor] = []
        self._counted = 0.0

    def add(self, outputs: Any, reference: Any, batch: Batch) -> None:
        loss = self._objective.expected_loss(outputs, reference, batch.target is not None)
        if loss is None:
            return
        if loss.ndim:
            self._counted += float(loss[1])
            loss = loss[0] / len(batch)
        self._losses.append((len(batch), loss))
        if self._objective.answer == "value":
            wanted = main_output(reference)
            self._moments.append(torch.stack([wanted.mean(), mean_square(wanted - wanted.mean())]))

    def result(self) -> tuple[float | None, float | None]:
        """The loss, and half its 95% interval."""
        sizes, losses = [n for n, _ in self._losses], [float(loss) for _, loss in self._losses]
        if self._counted:
            losses = [each * sum(sizes) / max(self._counted, 1) for each in losses]
        if self._moments:
            # Each is a share of its own batch's variance, which a few samples may hardly have.
            means, variances = torch.stack(self._moments).cpu().double().T
            weights = torch.tensor(sizes).double() / sum(sizes)
            whole = weights @ (variances + (means - weights @ means).square())
            losses = (torch.tensor(losses) * variances / whole).tolist()
        return mean_and_margin(list(zip(sizes, losses, strict=True)))


class Answers:
    """How often a model gives the original's answer, and some samples on which it does not."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective.base if isinstance(objective, UserObjective) else objective
        self._counts: list[Tensor] = []
        self._pairs: list[Tensor] = []
        self._samples = self._paired = 0

    def add(self, outputs: Any, reference: Any, batch: Batch) -> None:
        objective = self._objective
        if objective.answer is None:
            return
        before, after = map(objective.stand_in_target, (reference, outputs))
        first, self._samples = self._samples, self._samples + len(batch)
        if before.shape != after.shape:  # A user's own score may take outputs of any length.
            return
        if objective.answer == "class":
            same, mask = before == after, batch.token_mask
            counts = before != NO_LABEL
            if mask is not None and mask.shape == same.shape:
                counts &= mask.to(same.device)
            same = same[counts]
            self._counts.append(torch.tensor([int(same.sum()), same.numel()]))
        is_vector = objective.answer == "neighbour" and first < _MOST_VECTORS
        if (is_vector or before.numel() == len(batch)) and first == self._paired:
            self._paired = self._samples
            self._pairs.append(torch.stack([before, after]).reshape(2, len(batch), -1).cpu())

    def agreement(self) -> float | None:
        if not self._counts:
            return None
        same, count = torch.stack(self._counts).sum(0).tolist()
        return float(same / max(count, 1))

    def changed(self) -> list[ChangedAnswer]:
        """The first classes or nearest neighbours that differ, or the values that moved most."""
        if not self._pairs:
            return []
        pairs = torch.cat(self._pairs, 1)
        before, after = _nearest(pairs) if self._objective.answer == "neighbour" else pairs[..., 0]
        moved = (after - before).abs() if before.is_floating_point() else (after != before).float()
        rows = moved.argsort(descending=True, stable=True)[:_EXAMPLES].tolist()
        return [ChangedAnswer(n, before[n].item(), after[n].item()) for n in rows if moved[n] > 0]


class TextKinds:
    """A language model's divergence and agreement on each kind of text."""

    def __init__(self, objective: Objective, kinds: Sequence[str]) -> None:
        """`kinds` are those of the samples, in the order in which they will be added."""
        self._objective = objective.base if isinstance(objective, UserObjective) else objective
        self._kinds = iter(kinds)
        self._sums: dict[str, Tensor] = {}

    def add(self, outputs: Any, reference: Any, batch: Batch) -> None:
        objective, mask = self._objective, batch.token_mask
        for row, kind in zip(range(len(batch)), self._kinds, strict=False):
            mine, theirs = (_sample_of(each, row) for each in (outputs, reference))
            same = (objective.stand_in_target(mine) == objective.stand_in_target(theirs))[0]
            same = same if mask is None else same[mask[row].to(same.device)]
            divergence = float(objective.divergence(mine, theirs))
            sums = torch.tensor([len(same), len(same) * divergence, int(same.sum())]).double()
            self._sums[kind] = self._sums.get(kind, 0) + sums

    def result(self) -> list[TextKind]:
        return [
            TextKind(kind=kind, tokens=count, divergence=max(kl / count, 0), agreement=same / count)
            for kind, (count, kl, same) in ((k, sums.tolist()) for k, sums in self._sums.items())
            if count
        ]


def _sample_of(outputs: Any, row: int) -> Any:
    return Batch(outputs).map(lambda each: each[row : row + 1] if each.ndim else each).inputs


def _nearest(vectors: Tensor) -> Tensor:
    """Each sample's nearest other by each model. One that ties with the original's counts as it."""
    units = functional.normalize(vectors.float(), dim=2)
    likeness = units @ units.mT - 3 * torch.eye(units.shape[1])
    before, after = likeness.argmax(2)
    is_tie = likeness[0].gather(1, after[:, None])[:, 0] >= likeness[0].amax(1) - _TIE
    return torch.stack([before, after.where(~is_tie, before)])
