"""A worker's state, and the scoring of models."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from automl.analysis.calls import LayerInterceptor
from automl.analysis.layers import layers_of
from automl.analysis.norms import align_norms, fold_norms
from automl.analysis.padding import real_tokens, run_by_length, runs_by_length
from automl.data.batch import Batch, run_model, tensors_in
from automl.export.format import Runner
from automl.export.weights_file import restore_weights
from automl.memory import cache_bytes
from automl.methods.builder import Builder, CalibrationStats
from automl.models.attachments import attachments_of
from automl.models.cloning import share_model
from automl.models.offloading import offloading
from automl.models.placing import moved
from automl.models.seq2seq import CachedSteps, RereadingSteps, Steps
from automl.models.tensors import views_of
from automl.models.torch_state import autocast, half_precision, release_freed_memory
from automl.models.upcasting import Upcast
from automl.runs.artifacts import Artifact
from automl.runs.work_results import BatchScores, Scores
from automl.task.classification import Classification
from automl.task.detections import Detections
from automl.task.objective import TEMPERATURE, Decoder, Decodes, Objective
from automl.task.outputs import has_nan, main_output, stored_output
from automl.task.top_logits import TokenReference
from automl.task.user_objective import UserObjective
from automl.training.batches import (
    DistillationBatch,
    DistillationBatches,
    Feed,
    Shard,
    batches_per_shard,
)
from automl.training.trainer import Trainer
from automl.workers.devices import offloads
from automl.workers.groups import Ran, by_group
from automl.workers.paired import Answers, ExpectedLoss, TextKinds
from automl.workers.workload import Workload

_ALIGNING_SAMPLES, _ALIGNING_UNTRAINED = 256, 48
"""A job that does not train aligns norms only for whoever may train its result."""
_SHARED_BYTES = 2**19
_FEWEST_BATCHES = 16
"""Of all the reward or test samples. Their spread gives the error of a difference in score."""


class Evaluator:
    """The workload on one device, with all that work needs to build, train and score models.

    It keeps what many pieces of work share, such as the original's outputs on the reward samples.
    `builder` exists once `adopt` has been given the calibration statistics.
    """

    def __init__(self, workload: Workload, feed: Feed, device: torch.device) -> None:
        self.workload, self.device, self.feed = workload, device, feed
        self._offloads = offloads(workload.model, workload.job, device)
        self.weights_device = torch.device("cpu") if self._offloads else device
        self.original = moved(share_model(workload.model), self.weights_device, runs_on=device)
        self._is_mixed = workload.job.workers.precision == "mixed"
        self.calibration = self.place(workload.calibration)
        self._reward = self.place(workload.reward)
        # Only the placed samples are kept, so that a worker does not hold them twice.
        self.workload = replace(workload, calibration=self.calibration, reward=self._reward)
        self._references: dict[tuple[int, int], Any] = {}
        self._reference_room = cache_bytes("references")  # The rest are computed anew.

    def fetching(self) -> AbstractContextManager[Any]:
        """The context that work must run in, so that offloaded weights reach the device."""
        return offloading(self.device) if self._offloads else nullcontext()

    def place(self, batch: Batch) -> Batch:
        """The batch on this device, in the layout that convolutions run fastest in."""
        if self.device.type == "cuda":
            batch = batch.map(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)
        return self.workload.laid_out(batch.to(self.device))

    def adopt(self, stats: Artifact) -> None:
        """Takes the calibration statistics, from which candidates are built."""
        self._stats = stats
        self.release()

    @cached_property
    def builder(self) -> Builder:
        load = partial(_stats_on, self.device, self._stats)
        space, reconstruct = self.workload.space, self.workload.job.repair.reconstruct
        at_once = self.workload.repair_samples
        return Builder(self.original, space, load, self.calibration, reconstruct, at_once)

    def release(self) -> None:
        """Frees what only building and screening need. It is made again if they go on."""
        vars(self).pop("builder", None)
        release_freed_memory()

    @property
    def repair_samples(self) -> Batch:
        """As many calibration samples as can go through the model at once."""
        return self.calibration.slice(0, self.workload.repair_samples)

    def restore(self, weights: Artifact | None) -> nn.Module:
        """A model with these weights, or a copy of the original."""
        model = share_model(self.original)
        if weights is not None:
            restore_weights(model, weights.read())
        return model

    def folded(self, model: nn.Module) -> nn.Module:
        """Speeds the model up for scoring, in place; it can no longer be trained or saved."""
        fold_norms(model, layers_of(model, self.workload.space.layers))
        return model

    def run(self, model: nn.Module, inputs: Any) -> Any:
        """A forward pass for scoring."""
        run = partial(self._run_whole, model)
        return run_by_length(run, inputs) if self.trims_padding else run(inputs)

    @cached_property
    def trims_padding(self) -> bool:
        """Whether texts are scored in groups of like length. A GPU gains more by large batches."""
        is_worth = self.device.type == "cpu" and self._skips_padding
        ignores = self._ignores_padding
        return is_worth and runs_by_length(self.original, self.calibration, ignores_padding=ignores)

    @property
    def _ignores_padding(self) -> bool:
        """Whether the objective says that it reads no padded token's output."""
        return getattr(self.workload.objective, "ignores_padding", False)

    def _run_whole(self, model: nn.Module, inputs: Any) -> Any:
        with self._scoring(model, inputs):
            return run_model(model, inputs)

    def _scoring(self, model: nn.Module, inputs: Any) -> AbstractContextManager[Any]:
        if not (self._skips_padding or self._has_upcast_weights):
            return nullcontext()
        tokens = Batch(inputs).token_mask if self._skips_padding else None
        return LayerInterceptor(model, layers_of(model, self.workload.space.layers), tokens)

    @cached_property
    def _has_upcast_weights(self) -> bool:
        return any(isinstance(each, Upcast) for each in self.original.parameters())

    @cached_property
    @torch.no_grad()
    def _skips_padding(self) -> bool:
        """Whether padded tokens can be skipped: not if each token has an output to score."""
        mask = real_tokens(self.original, self.workload.space.layers, self.calibration)
        if mask is None or self._ignores_padding:
            return mask is not None
        outputs = tensors_in(run_model(self.original, self.calibration.slice(0, 2).inputs))
        return all(each.ndim <= 2 and each.shape[1:] != mask.shape[1:] for each in outputs)

    def align(self, model: nn.Module) -> None:
        """Brings batch norms' statistics up to date, as training needs."""
        count = _ALIGNING_SAMPLES if self.workload.job.delivery_steps else _ALIGNING_UNTRAINED
        align_norms(model, self.calibration.slice(0, count))

    def trainer(self, model: nn.Module, steps: int) -> Trainer:
        objective, recipe = self.workload.objective, self.workload.recipe
        return Trainer(model, objective, recipe, steps, self.device, self._is_mixed)

    @cached_property
    def training_batches(self) -> DistillationBatches:
        workload = self.workload
        taught = workload.recipe.distill > 0 or workload.example.target is None
        teacher: Runner | nn.Module | None = None
        if taught:
            other = workload.recipe.teacher
            teacher = self._teacher if other is None else other.on(self.device)
        return DistillationBatches(
            self.feed,
            workload.recipe,
            workload.example,
            teacher,
            self.place,
            self.device,
            workload.objective,
            self._is_mixed,
        )

    @torch.no_grad()
    def reward_scores(self, model: nn.Module, samples: int | None = None) -> Scores:
        """Scores on the first reward samples, or on all of them and then batch by batch too."""
        # Half precision would drown the small errors of quantisation, and blur the race.
        is_rough = samples is not None and not attachments_of(model)

        dtype = half_precision(self.device) if is_rough and self._is_mixed else None

        def run(inputs: Any) -> Any:
            with autocast(self.device, dtype):
                return self.run(model, inputs)

        return self._scores(run, self._reward_batches(samples), by_batch=samples is None)

    @torch.no_grad()
    def original_scores(self) -> Scores:
        """The original's scores on all the reward samples."""
        return self._scores(None, self._reward_batches(None), by_batch=True)

    def test_score(self, runner: Runner) -> float | None:
        return self.test_scores(runner).score

    @torch.no_grad()
    def test_scores(
        self, runner: Runner | None, *, as_given: bool = False, steps: Steps | None = None
    ) -> Scores:
        """Scores on the test split; with no runner, the original's.

        `as_given` leaves inputs as the data yields them. `steps` generates with a cache.
        """
        pairs = self._test_pairs(as_given=as_given)
        if runner is None:
            return self._scores(None, pairs, decoder=self._original_decoder)
        steps = steps or partial(RereadingSteps, lambda inputs: stored_output(runner(inputs)))
        return self._scores(runner, pairs, decoder=Decoder(runner, steps))

    def _test_pairs(self, *, as_given: bool = False) -> Iterator[DistillationBatch]:
        size = max(self.workload.test_samples // _FEWEST_BATCHES, 2)
        batches = (batch for whole in self._test_batches() for batch in whole.chunks(size))
        for index, batch in enumerate(batches):
            reference = self._kept_reference((-1, index), batch)
            yield DistillationBatch(batch if as_given else self.place(batch), reference)

    @property
    def _original_decoder(self) -> Decoder:
        def placed(use: Any, inputs: Any) -> Any:
            return use(self._teacher, self.place(Batch(inputs)).inputs)

        return Decoder(partial(placed, self.run), partial(placed, CachedSteps), is_original=True)

    def _to_score(
        self, outputs: Any, target: Any, batch: Batch, decoder: Decoder | None
    ) -> tuple[Any, Any]:
        """What a metric gets. Without labels, a real decoding is held against the original's."""
        objective = self.workload.objective
        if isinstance(objective, UserObjective) and objective.own_score is None:
            objective = objective.base
        if not isinstance(objective, Decodes):
            return outputs, target
        written = objective.decoded(outputs, batch if decoder else batch.to(self.device), decoder)
        if decoder is None or batch.target is not None:
            return written, target
        if decoder.is_original:
            return written, written
        return written, objective.decoded(outputs, batch, self._original_decoder)

    @cached_property
    def _teacher(self) -> nn.Module:
        return self.folded(share_model(self.original))

    @cached_property
    def _for_reward(self) -> Objective:
        return self._calibrated(self._reward_batches(None))

    @cached_property
    def _for_test(self) -> Objective:
        """The reward samples may be ones that the model was trained on, and so is right about."""
        return self._calibrated(self._test_pairs())

    def _calibrated(self, batches: Iterable[DistillationBatch]) -> Objective:
        """The objective, told by these samples' labels how far to trust the original."""
        objective = self.workload.objective
        if not isinstance(objective, Classification | Detections) or self._reward.target is None:
            return objective
        return objective.calibrated(
            (own, b.target) for b, own, _ in batches if b.target is not None
        )

    def _reference(self, batch: Batch) -> Any:
        return self.workload.objective.reference(self._original_outputs(batch), batch)

    def _original_outputs(self, batch: Batch, reference: Any = None) -> Any:
        if reference is None or isinstance(reference, TokenReference):
            return _outputs(partial(self.run, self._teacher), batch)
        return reference

    def _kept_reference(self, key: tuple[int, int], batch: Batch) -> Any:
        if (reference := self._references.get(key)) is None:
            reference = self._reference(self.place(batch))
            if (needed := Batch(reference).nbytes) <= self._reference_room:
                self._references[key] = reference
                self._reference_room -= needed
        return reference

    def _reward_batches(self, wanted: int | None) -> Iterator[DistillationBatch]:
        samples, size = (
            min(wanted or len(self._reward), len(self._reward)),
            self.workload.batch_size,
        )
        if wanted is None:
            size = min(size, max(samples // _FEWEST_BATCHES, 2))
        for start in range(0, samples, size):
            span = (start, min(start + size, samples))
            batch = self._reward.slice(*span)
            yield DistillationBatch(batch, self._kept_reference(span, batch))

    def _test_batches(self) -> Iterator[Batch]:
        size, left = self.workload.batch_size, self.workload.test_samples
        length, count = batches_per_shard(self.workload.example, size), math.ceil(left / size)
        coming = self.feed(Shard("test", 0, min(length, count), size))
        for following in range(length, count + length, length):
            arrived = coming
            if following < count:
                coming = self.feed(Shard("test", following, min(length, count - following), size))
            for batch in arrived():
                if left > 0:
                    yield batch.slice(0, left)
                left -= len(batch)

    def _ran(self, runner: Runner | None, batches: Iterable[DistillationBatch]) -> Iterator[Ran]:
        for batch, reference, _ in batches:
            if runner is None:
                yield Ran(batch, self._original_outputs(batch, reference), reference)
            else:
                yield Ran(batch, _outputs(runner, batch), reference)

    def _scores(
        self,
        runner: Runner | None,
        training_batches: Iterable[DistillationBatch],
        *,
        by_batch: bool = False,
        decoder: Decoder | None = None,
    ) -> Scores:
        """Only the test split comes with a `decoder`."""
        is_test = decoder is not None
        objective, count, is_smooth = self.workload.objective, 0, False
        metric, sizes, rows = objective.new_metric(), [], []
        loss = ExpectedLoss(
            self._for_test if is_test else self._for_reward if by_batch else objective
        )
        answers, kinds = Answers(objective), TextKinds(objective, self.workload.test_kinds)
        totals = torch.zeros(3, dtype=torch.float64, device=self.device)
        for batch, outputs, reference in by_group(self._ran(runner, training_batches)):
            judged = Batch(outputs, batch.target).to(self.device)
            outputs, target = judged.inputs, judged.target
            # A user's code may raise on these. A built-in score is spared the wait for the device.
            if isinstance(objective, UserObjective) and _has_diverged(outputs):
                return Scores()
            target = objective.stand_in_target(reference) if target is None else target
            row = torch.zeros_like(totals)
            if (smooth := objective.smooth_score(outputs, target)) is not None:
                row[0], is_smooth = smooth, True
            if reference is not None:
                # A language model's many tokens make its divergence steady as it is.
                is_plain = is_test or isinstance(reference, TokenReference)
                row[1] = objective.divergence(outputs, reference, 1.0 if is_plain else TEMPERATURE)
                if by_batch or is_test:
                    loss.add(outputs, reference, batch)
                if is_test and runner is not None:
                    answers.add(outputs, reference, batch)
                    kinds.add(outputs, reference, batch)
            row[2] = has_nan(outputs)
            totals += row * len(batch)
            sizes.append(len(batch))
            rows.append(row)
            metric.add(*self._to_score(outputs, target, batch, decoder), len(batch))
            count += len(batch)
        # With a built-in score, the first wait for the device.
        smooth_score, divergence, broken = (totals / count).tolist()
        score = math.nan if broken else metric.result()
        batches = [
            BatchScores(size, row[0] if is_smooth else None, row[1])
            for size, row in zip(sizes, torch.stack(rows).tolist(), strict=True)
        ]
        left_out = metric.left_out() if (is_test or by_batch) and not broken else []
        expected, margin = loss.result()
        return Scores.of(
            score,
            smooth_score if is_smooth else score,
            divergence,
            expected_loss=expected,
            expected_loss_margin=margin,
            agreement=answers.agreement(),
            changed=answers.changed(),
            text_kinds=kinds.result(),
            batches=batches if by_batch else (),
            left_out=left_out if all(map(math.isfinite, left_out)) else (),
        )


def _stats_on(device: torch.device, stats: Artifact) -> CalibrationStats:
    """Large tensors stay where they were read, which in a Ray worker is its node's object store."""
    views = views_of(stats.read()).items()
    return {name: each.to(device, copy=each.nbytes < _SHARED_BYTES) for name, each in views}


def _has_diverged(outputs: Any) -> bool:
    """Side outputs may be infinite on purpose, as masked logits are."""
    is_broken = any(each.isnan().any() for each in tensors_in(outputs))
    return is_broken or bool(main_output(outputs).isinf().any())


def _outputs(runner: Runner, batch: Batch) -> Any:
    """A last batch of one is doubled, as a model that calls `squeeze()` would lose its axis."""
    if len(batch) > 1 or isinstance(batch.inputs, list):
        return runner(batch.inputs)
    two = runner(batch.resized(2).inputs)
    if isinstance(two, torch.Tensor) and two.shape[:1] == (2,):
        return two[:1]
    return _halved(two, runner(batch.resized(3).inputs))


def _halved(two: Any, three: Any) -> Any:
    """Cuts what grows with the batch: a list of two may hold two samples, or two heads."""

    def cut(own: Any, other: Any) -> Any:
        if not (_is_sequence(own) or (isinstance(own, torch.Tensor) and own.ndim)):
            return own
        if len(own) != len(other):
            return own[: len(own) // 2]
        return type(own)(map(_halved, own, other)) if _is_sequence(own) else own

    return tree_map(cut, two, three, is_leaf=_is_sequence)


def _is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple)
