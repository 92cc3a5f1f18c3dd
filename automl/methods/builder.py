"""Turns a policy into a model."""

from collections.abc import Callable, Iterable, Mapping

from cachetools import LRUCache
from torch import Tensor, nn

from automl.analysis.statistics import Statistics
from automl.analysis.stored_statistics import StoredStatistics, are_large, pack_statistics
from automl.config.schema import Repair
from automl.data.batch import Batch
from automl.methods.method import MethodStats
from automl.methods.space import Space
from automl.models.attachments import remove_attachments
from automl.models.cloning import share_model
from automl.models.precision import stays_packed
from automl.repair.cached import CachedRepair
from automl.repair.candidate import Candidate, Resized, TrainingHooks
from automl.repair.constraints import CachedConstraints
from automl.repair.equalising import Equaliser, measure_scales
from automl.repair.resized import ResizedRepair
from automl.repair.sequential import THOROUGH, SequentialRepair
from automl.runs.policy import Policy

CalibrationStats = Mapping[str, Tensor]
"""The layers' statistics and every method's own, in one flat mapping that can be stored."""

_STATISTICS, _SCALES = "statistics", "equalising"
_FEW_SAMPLES = 64
"""For what a method or the cheap repair measures on a candidate itself."""
_KEPT_REPAIRS = 2
"""Each may hold its targets, and each input size needs its own."""


def calibration_stats(
    space: Space, model: nn.Module, statistics: Statistics, samples: Batch
) -> CalibrationStats:
    """Runs every method's calibration, and packs the results with the layers' statistics."""
    parts = {method.name: method.calibrate(model, statistics, samples) for method in space.methods}
    if space.equalises:
        parts[_SCALES] = measure_scales(model, space.layers, statistics, samples.slice(0, 1))
    return {
        f"{owner}/{key}": tensor
        for owner, tensors in {_STATISTICS: pack_statistics(statistics), **parts}.items()
        for key, tensor in tensors.items()
    }


def stats_of(stats: CalibrationStats, owner: str) -> MethodStats:
    """The part of the calibration stats that belongs to one method."""
    prefix = f"{owner}/"
    return {key.removeprefix(prefix): stats[key] for key in stats if key.startswith(prefix)}


class Builder:
    """Builds compressed models from one original: copies it, applies each method, and repairs.

    A copy shares the weights that it leaves unchanged. Solved layers and a small model's targets
    are kept between builds, so a worker makes one builder and reuses it.
    """

    def __init__(
        self,
        original: nn.Module,
        space: Space,
        load_stats: Callable[[], CalibrationStats],
        samples: Batch,
        reconstruct: int = 0,
        at_once: int = _FEW_SAMPLES,
    ) -> None:
        """`reconstruct` is the job's. Memory allows `at_once` samples through the whole model."""
        longer = THOROUGH._replace(joint_passes=reconstruct, reconstructs=True)
        self._config = longer if reconstruct else THOROUGH
        self._original, self._space = original, space
        stats = load_stats()
        self._method_stats = {method.name: stats_of(stats, method.name) for method in space.methods}
        self._equaliser = Equaliser(stats_of(stats, _SCALES))
        self._has_large_stats = are_large(stats)
        del stats
        self._statistics = statistics = StoredStatistics(
            lambda: stats_of(load_stats(), _STATISTICS)
        )
        self._cached = CachedRepair(original, space.layers, statistics)
        kinds = {each.kind: each for method in space.methods for each in method.attachments}
        self._constraints = CachedConstraints(statistics, kinds)
        self._blind_constraints = CachedConstraints({}, kinds)
        self._samples, few = samples, samples.slice(0, _FEW_SAMPLES)
        self._few_samples = few.slice(0, at_once)
        self._resized = {
            "cached": ResizedRepair(original, space.layers, few),
            "sequential": ResizedRepair(original, space.layers, samples),
        }
        self._sequential = LRUCache[str, SequentialRepair](_KEPT_REPAIRS)

    def build(
        self, policy: Policy, repair: Repair, training_hooks: TrainingHooks | None = None
    ) -> tuple[nn.Module, Policy]:
        """A new model, and the policy with all that the methods picked filled in.

        With `training_hooks`, it is the model that fine-tuning starts from.
        """
        candidate, settled = self._applied(policy, repair, training_hooks)
        is_refitted = repair == "sequential" and candidate.needs_refit
        sequential = self._sequential_repair(candidate.resized) if is_refitted else None
        constrained = [
            layer
            for layer in (*candidate.layers, *self._space.matrices)
            if layer.name in candidate.constraints
            and not (sequential and sequential.reaches(layer))
        ]
        if repair == "none":
            self._blind_constraints.impose(candidate, constrained)
        else:
            self._cached.repair(candidate)
            self._resized[repair].repair(candidate)
            self._constraints.impose(candidate, constrained)
        if self._has_large_stats and (sequential or stays_packed(self._original)):
            self._make_room()
        if sequential:
            sequential.repair(candidate)
        for change in candidate.after_repair:
            change(candidate.model)
        return candidate.model, settled

    def solve(self, policy: Policy) -> list[bytes]:
        """The layers that a policy rounds, as another worker's `adopt` takes them."""
        candidate, _ = self._applied(policy, "cached", None)
        layers = [each for each in self._space.weights if each.name in candidate.constraints]
        return self._constraints.dump(self._constraints.impose(candidate, layers))

    def adopt(self, layers: Iterable[bytes]) -> None:
        self._constraints.adopt(layers)

    def _applied(
        self, policy: Policy, repair: Repair, training_hooks: TrainingHooks | None
    ) -> tuple[Candidate, Policy]:
        candidate = Candidate(
            share_model(self._original),
            self._space.layers,
            training_hooks,
            self._few_samples,
            is_repaired=repair != "none",
        )
        # What an earlier compression attached would not fit the new shapes and values.
        remove_attachments(candidate.model)
        settled = tuple(
            choice
            for method, choices in self._space.by_method(policy)
            for choice in method.apply(choices, candidate, self._method_stats[method.name])
        )
        self._space.inherited.apply(candidate)
        if candidate.is_repaired:
            self._equaliser.apply(candidate)
        return candidate, settled

    def _make_room(self) -> None:
        """Drops what cached repair keeps. What follows needs the most memory, and none of that."""
        for each in (self._statistics, self._cached, self._constraints):
            each.release()

    def _sequential_repair(self, resized: Resized | None) -> SequentialRepair:
        """The repair that fits a candidate to the original at the candidate's input size."""
        if (key := repr(resized and resized.edit)) not in self._sequential:
            model, layers = self._original, self._space.layers
            if resized:
                model = self._resized["sequential"].reference(resized.edit)
                layers = tuple(resized.layers)
            self._sequential[key] = SequentialRepair(model, layers, self._samples, self._config)
        return self._sequential[key]
