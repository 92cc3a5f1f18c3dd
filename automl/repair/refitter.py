"""Refits a candidate's layers one after another, as a forward pass reaches them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from automl.analysis.calls import FirstReaders, LayerCall, output_rows, sample_positions
from automl.analysis.statistics import rows_wanted
from automl.models.torch_state import release_freed_memory
from automl.repair.candidate import Candidate
from automl.repair.constraints import imposed
from automl.repair.expressions import Recorder, RecordingWalk
from automl.repair.joint import Fitted, fit_jointly, run_again
from automl.repair.least_squares import InputMoments, LeastSquares, add_after_norm
from automl.repair.pairs import Pairs
from automl.repair.targets import SampledTarget, Targets, after_tail

_LARGE_BYTES = 32 * 2**20
"""Larger patches cannot reuse the heap's holes, so those are first given back."""


class RepairConfig(NamedTuple):
    """How much work a sequential repair does."""

    rows_per_column: int
    rounds: int
    """Of the fit before a ReLU, or over blocks of columns."""
    joint_passes: int
    """Over its samples, by each joint fit of a pair or of factors."""
    reconstructs: bool = False
    """Whether pairs that no method changed are fitted jointly too, and on all the samples."""
    weighs_tokens: bool = True
    """Whether, after cuts or edits, a token's error in a residual stream is divided by its norm."""


class Refitter:
    """Fits each layer to its target, and then imposes the layer's constraints.

    A layer that is to be fitted jointly with later ones waits for them, and so does its constraint,
    which that fit would undo.
    """

    def __init__(self, candidate: Candidate, config: RepairConfig) -> None:
        self._candidate, self._config = candidate, config
        self._is_disturbed = False
        self._weighs_tokens = config.weighs_tokens and bool(candidate.kept or candidate.edits)
        self._waiting: dict[str, list[Fitted]] = {}
        """By the original layer whose outputs they wait for."""
        self._readers, self._recorder = FirstReaders(), Recorder()
        self._latest: tuple[tuple[str, int, int, bool], LeastSquares] | None = None

    def walk(self, pairs: Pairs, targets: Targets) -> RecordingWalk:
        """A context in which a forward pass refits the layers that it meets."""
        model, layers = self._candidate.model, self._candidate.layers
        return RecordingWalk(model, layers, partial(self._visit, pairs, targets), self._recorder)

    def disturb(self, *_: object) -> None:
        """From here on, the candidate's activations are not the original's."""
        self._is_disturbed = True

    def forget(self) -> None:
        """Frees the regression that was kept for a following layer with the same inputs."""
        self._latest = None

    def _visit(
        self, pairs: Pairs, targets: Targets, call: LayerCall, shortcut: Tensor | None
    ) -> None:
        candidate, layer = self._candidate, call.layer
        constrained = layer.name in candidate.constraints
        if constrained or (layer.weight_name, layer.input_dim) in candidate.kept:
            self.disturb()
        awaited = pairs.awaits(layer, candidate, disturbed=self._is_disturbed)
        source = self._recorder.source_of(call)
        if layer.outputs_of is None:  # Nothing to fit it to; the layers after it make up.
            if awaited:
                self._wait(awaited, [Fitted(call, self._measure(targets, call), source)])
            elif constrained:
                self._constrain(call, self._measure(targets, call))
            return
        chain = self._waiting.pop(layer.outputs_of, [])
        # A transposed convolution's constraint is already imposed, and a fit would undo it.
        is_free = layer.refittable or not constrained
        if not (awaited or chain or (self._is_disturbed and is_free)):
            return
        chain.append(Fitted(call, self._refit(targets, call, shortcut), source if chain else None))
        moved = len(chain) > 1 and pairs.ends_a_fit(layer) and self._fit(targets, chain, shortcut)
        own = [each for each in chain if each.call.layer.original_name == layer.original_name]
        self._settle(targets, chain, shortcut, len(chain) - len(own) * bool(awaited), moved=moved)
        if awaited:
            self._wait(awaited, [own[0]._replace(source=None), *own[1:]])

    def _wait(self, awaited: str, parts: Sequence[Fitted]) -> None:
        self._waiting.setdefault(awaited, []).extend(parts)
        self._recorder.followed.add(parts[-1].name)

    def _fit(self, targets: Targets, chain: Sequence[Fitted], shortcut: Tensor | None) -> bool:
        self.forget()
        layer, model = chain[-1].call.layer, self._candidate.model
        target = targets.whole.get(layer.original_name) or self._sampled(
            targets, layer.original_name
        )
        target = target.of_outputs(self._candidate.kept_outputs(layer))
        return fit_jointly(model, chain, shortcut, target, self._config.joint_passes)

    def _settle(
        self,
        targets: Targets,
        chain: Sequence[Fitted],
        shortcut: Tensor | None,
        done: int,
        *,
        moved: bool,
    ) -> None:
        """Constrains the chain's first `done` layers in turn, and updates all its layers' inputs.

        `moved` says that a joint fit has changed their weights.
        """
        is_rounded = False
        for index, fitted in enumerate(chain):
            call, moments = fitted.call, fitted.moments
            constrained = index < done and fitted.name in self._candidate.constraints
            if fitted.source and (moved or is_rounded):
                run_again(fitted, chain)
                self.forget()
                # After a joint fit, only the last layer should still give the original's outputs.
                if fitted is chain[-1] and (is_rounded or constrained):
                    moments = self._refit(targets, call, shortcut)
                elif call.layer.outputs_of and not moved:
                    moments = self._refit(targets, call, None)
                elif constrained:
                    moments = self._measure(targets, call)
            if constrained:
                self._constrain(call, moments)
                is_rounded = True

    def _refit(self, targets: Targets, call: LayerCall, shortcut: Tensor | None) -> InputMoments:
        model, layer = self._candidate.model, call.layer
        kept = self._candidate.kept.get((layer.weight_name, layer.output_dim))
        target = self._sampled(targets, layer.original_name).of_outputs(kept)
        regression = self._regression(call, target.positions, target.row_scales)
        weight = layer.by_output(call.arguments["weight"]).flatten(1)
        actual = regression.outputs(weight.unflatten(0, (call.groups, -1)))
        actual = actual.transpose(0, 1).flatten(1)
        if (bias := call.arguments.get("bias")) is not None:
            actual += bias
        beside = None if shortcut is None else output_rows(layer, shortcut, target.positions)
        actual, wanted = (
            each.unflatten(1, (call.groups, -1)).transpose(0, 1)
            for each in (after_tail(model, layer, actual, beside), target.rows())
        )
        rounds = self._config.rounds
        change, offsets = regression.solve(actual, wanted, rounds, rectified=layer.rectified)
        add_after_norm(model, call, change, offsets)
        return regression.moments

    def _measure(self, targets: Targets, call: LayerCall) -> InputMoments:
        """The moments of a layer's inputs, without a fit."""
        layer = call.layer
        if name := layer.inputs_of or layer.outputs_of:
            known = self._sampled(targets, name)
            return self._regression(call, known.positions, known.row_scales).moments
        self.forget()
        rows = rows_wanted(layer, self._config.rows_per_column)
        moments = self._regression(call, sample_positions(call, rows, seed=0), None).moments
        self.forget()
        return moments

    def _sampled(self, targets: Targets, name: str) -> SampledTarget:
        target = targets.sampled[name]
        return target if self._weighs_tokens else target._replace(row_scales=None)

    def _regression(
        self, call: LayerCall, positions: Tensor, row_scales: Tensor | None
    ) -> LeastSquares:
        layer = call.layer
        key = (self._readers.of(call), id(positions), id(row_scales), layer.has_intercept)
        if self._latest is None or self._latest[0] != key:
            self.forget()
            if 4 * len(positions) * layer.columns > _LARGE_BYTES:
                release_freed_memory()
            patches, intercept = call.patches(positions), layer.has_intercept
            regression = LeastSquares(
                patches, layer.kernel, intercept=intercept, row_scales=row_scales
            )
            self._latest = key, regression
        return self._latest[1]

    def _constrain(self, call: LayerCall, moments: InputMoments) -> None:
        candidate, layer = self._candidate, call.layer
        inputs, thorough = (moments.blocks, moments.mean[:, 0]), self._config.rounds > 1
        imposed(candidate, layer, *inputs, thorough=thorough).write(candidate, layer)
