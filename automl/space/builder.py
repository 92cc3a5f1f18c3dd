"""Turns a policy into a model."""

from collections.abc import Mapping

from torch import Tensor, nn

from automl.analysis.statistics import (
    Statistics,
    pack_statistics,
    unpack_statistics,
)
from automl.job.schema import Repair
from automl.records.policy import Policy
from automl.space.attachments import remove_attachments
from automl.space.cached_repair import CachedRepair
from automl.space.constraints import CachedConstraints
from automl.space.method import Draft, Findings, Workshop
from automl.space.sequential_repair import QUICK, THOROUGH, SequentialRepair, quick_samples
from automl.space.space import Space
from automl.task.batch import Batch
from automl.task.cloning import clone_model

Study = Mapping[str, Tensor]
"""The statistics and every method's findings, in one flat mapping."""

_STATISTICS = "statistics"


def study_model(space: Space, model: nn.Module, statistics: Statistics, samples: Batch) -> Study:
    parts = {method.name: method.study(model, statistics, samples) for method in space.methods}
    return {
        f"{owner}/{key}": tensor
        for owner, tensors in {_STATISTICS: pack_statistics(statistics), **parts}.items()
        for key, tensor in tensors.items()
    }


def findings_of(study: Study, owner: str) -> Findings:
    prefix = f"{owner}/"
    return {key.removeprefix(prefix): study[key] for key in study if key.startswith(prefix)}


class Builder:
    def __init__(self, original: nn.Module, space: Space, study: Study, samples: Batch) -> None:
        self._original, self._space = original, space
        self._findings = {method.name: findings_of(study, method.name) for method in space.methods}
        statistics = unpack_statistics(findings_of(study, _STATISTICS))
        self._cached = CachedRepair(original, space.layers, statistics)
        self._constraints = CachedConstraints(statistics)
        self._blind_constraints = CachedConstraints({})
        few = samples.slice(0, quick_samples(space.layers))
        self._sequential = {
            "quick": SequentialRepair(original, space.layers, few, QUICK),
            "sequential": SequentialRepair(original, space.layers, samples, THOROUGH),
        }

    def build(
        self, policy: Policy, repair: Repair, workshop: Workshop | None = None
    ) -> tuple[nn.Module, Policy]:
        """A new model, and the policy with all that the methods picked filled in.

        With a workshop, it is the model that fine-tuning starts from.
        """
        draft = Draft(clone_model(self._original), workshop)
        # What an earlier compression attached would not fit the new shapes and values.
        remove_attachments(draft.model)
        settled = tuple(
            choice
            for method, choices in self._space.by_method(policy)
            for choice in method.apply(choices, draft, self._findings[method.name])
        )
        sequential = self._sequential.get(repair)
        constrained = [
            layer
            for layer in self._space.layers
            if layer.name in draft.constraints and not (sequential and sequential.reaches(layer))
        ]
        if repair == "none":
            self._blind_constraints.impose(draft, constrained)
        else:
            self._cached.repair(draft)
            self._constraints.impose(draft, constrained)
        if sequential and (draft.kept or draft.constraints):
            sequential.repair(draft)
        for change in draft.after_repair:
            change(draft.model)
        return draft.model, settled
