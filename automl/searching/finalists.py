"""Finalists: policies built and fine-tuned as they would be delivered."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from automl.config.schema import Job
from automl.config.section import number
from automl.methods.method import leaders_of
from automl.models.precision import is_large
from automl.runs.artifacts import Artifact
from automl.runs.policy import Policy, values_of
from automl.runs.result import Origin, Timing
from automl.runs.state import FILES_FOLDER
from automl.runs.storage.store import MemoryStore
from automl.runs.work_results import Finetuned, Scores
from automl.searching.context import RunContext, worst_if_none
from automl.searching.correction import Fidelity
from automl.searching.stages import TRAINING
from automl.training.logs import TrainingLogger
from automl.training.loop import Training, run_trainings
from automl.training.state import Checkpoint, TrainState
from automl.workers.candidates import Build, Draft, Round
from automl.workers.finetune import Finetune

_TRIAL_STEPS, _INTERVALS_WHEN_CUT = 8, 4
_BRIEF_SHARE, _CHEAP_FLOPS = 4, 1e12


@dataclass(frozen=True)
class Finalist:
    """A model that may be delivered: its policy, its weights and its scores."""

    origin: Origin
    policy: Policy
    untuned: Artifact
    weights: Artifact
    """The best so far on the reward samples, which may be the untuned ones."""
    scores: Scores
    steps: int = 0
    """The length of the fine-tuning that the weights come from."""
    diverged: bool = False
    exploded: bool = False
    """Whether the loss grew hugely, but stayed finite, on the way to these weights."""
    start: Artifact | None = None
    """The weights that training starts from, where those are not the untuned ones."""
    notes: tuple[str, ...] = ()
    """What the report says about its fine-tuning."""
    timing: Timing | None = None
    """Its measured latency, where a budget asks for that."""
    is_draft: bool = False
    """Whether it has had only the screen's repair, of a job that has a better one."""
    refit_harms: bool = False

    @property
    def values(self) -> tuple[int, ...]:
        return values_of(self.policy)

    @property
    def fidelity(self) -> Fidelity:
        if self.steps:
            return Fidelity.TRAINED
        return Fidelity.SCREENED if self.is_draft else Fidelity.BUILT

    def reward(self, context: RunContext) -> float | None:
        return context.reward(self.values, self.scores, final=True)


def finalist_steps(job: Job) -> int:
    """How long a finalist is fine-tuned before it enters the race."""
    wanted = min(job.delivery_steps, job.finetune.finalist_steps)
    return max(wanted, number(job.search.candidate_steps))


def brief_steps(context: RunContext) -> int:
    """The length of the recovery that shows whether it pays: all of it, where that costs little."""
    settings = context.job.finetune
    steps = number(settings.recovery)
    is_cheap = steps * settings.batch_size * context.space.original["flops"] <= _CHEAP_FLOPS
    return (
        steps
        if is_cheap or context.workload.recipe.tunes_scales
        else math.ceil(steps / _BRIEF_SHARE)
    )


def build_work(job: Job, policy: Policy, *, is_draft: bool) -> Build:
    return Draft(policy) if is_draft and job.repair.final == "sequential" else Build(policy)


def build_finalists(
    context: RunContext, entrants: Sequence[tuple[Origin, Policy]], *, is_draft: bool = False
) -> list[Finalist]:
    """Builds each policy. One that gives NaN is left out."""
    works = [build_work(context.job, policy, is_draft=is_draft) for _, policy in entrants]
    works = [_with_rounded_layers(context, each) for each in works]
    return [
        Finalist(
            origin,
            each.policy,
            untuned=each.files["weights"],
            weights=each.files["weights"],
            scores=each.scores,
            start=each.files.get("start"),
            is_draft=isinstance(work, Draft),
            refit_harms=each.refit_harms,
        )
        for (origin, _), work, each in zip(entrants, works, context.gather(works), strict=True)
        if each is not None and each.scores.divergence is not None
    ]


def _with_rounded_layers(context: RunContext, work: Build) -> Build:
    """Has all the workers round a large model's layers. The pool keeps each, at each value."""
    space, workers = context.space, context.deadline.workers if context.deadline else 1
    is_spread = workers > 1 and space.is_guided and is_large(context.workload.model)
    if not is_spread or context.job.repair.final == "none" or context.pool.has(work):
        return work
    together = defaultdict[tuple[int, int], list[int]](list)
    for index, (leader, choice) in enumerate(
        zip(leaders_of(space.slots), work.policy, strict=True)
    ):
        if choice.value != space.slots[index].full:
            together[leader, choice.value].append(index)
    rounded = context.gather([Round(tuple(own), value) for (_, value), own in together.items()], 0)
    return replace(work, rounded=tuple(f for each in rounded if each for f in each.files.values()))


def fine_tune(
    context: RunContext, finalists: Sequence[Finalist], steps: int, stage: str
) -> list[Finalist]:
    """Trains each from its untuned weights, for as many of the steps as the stage has time for.

    In the stage `TRAINING` the one model gets all of `finetune.workers`. In any other, finalists
    are trained side by side with one each.
    """
    if not (steps and finalists):
        return list(finalists)
    settings, is_final = context.job.finetune, stage == TRAINING
    workers, interval = settings.workers if is_final else 1, settings.checkpoint_every
    if (wanted := steps) > (steps := _affordable(context, finalists, steps, is_final)):
        if steps <= max(each.steps for each in finalists):
            return list(finalists)
        interval = min(interval, math.ceil(steps / _intervals_when_cut(context)))
    context.begin(stage, steps * len(finalists))

    def intervals() -> Iterator[tuple[int, int]]:
        for start in range(0, steps, interval):
            stop = min(start + interval, steps)
            is_done = all(each.state.step >= stop for each in trainings)
            if not (is_done or context.has_time(_steps_cut(wanted), {Finetune.kind: stop - start})):
                return
            yield start, stop

    def train(states: Sequence[TrainState], start: int, stop: int) -> Iterator[Finetuned | None]:
        works = [Finetune.after(each, stop, steps, settings, workers) for each in states]
        for future in [context.pool.submit(work) for work in works]:
            yield context.collect(future, stop - start)
        if skipped := len(finalists) - len(states):
            context.tracker.advance(skipped * (stop - start))

    trainings = [_training(context, each, steps, is_final) for each in finalists]
    run_trainings(trainings, intervals(), train, settings)
    return [
        _trained(context, finalist, training.state, training.close(steps, settings))
        for finalist, training in zip(finalists, trainings, strict=True)
    ]


def _affordable(
    context: RunContext, finalists: Sequence[Finalist], steps: int, is_final: bool
) -> int:
    """The steps that there is time for. Fewer get a whole, shorter learning-rate schedule."""
    deadline, weights = context.deadline, finalists[0].start or finalists[0].untuned
    if deadline is None or deadline.limit is None:
        return steps

    def choose() -> int:
        if any(_training(context, each, steps, is_final).state.step for each in finalists):
            return steps  # It began under another limit, and a shorter one would start anew.
        trial = Finetune(weights, None, 0, _TRIAL_STEPS, _TRIAL_STEPS)
        rounds, spare = math.ceil(len(finalists) / deadline.workers), deadline.spare()
        if 4 * rounds * deadline.seconds({Finetune.kind: steps}) < spare:
            return steps
        if spare <= 0:
            return 0
        began = deadline.elapsed
        [tuned] = context.gather([trial], 0)
        if tuned is None or tuned.log is None:
            return steps
        # Each interval also loads, saves and scores the model.
        overhead, step = (
            deadline.elapsed - began - tuned.log.seconds,
            tuned.log.seconds / trial.stop,
        )
        seconds = deadline.spare() / rounds - (_intervals_when_cut(context) + 1) * overhead
        step += overhead / context.job.finetune.checkpoint_every
        # At the trial's own rate, which is mostly overhead, the steps would not seem to fit.
        deadline.correct(Finetune.kind, step)
        return min(max(int(seconds / step), 0), steps)

    if (count := deadline.decide(f"{steps} steps from {weights.digest[:12]}", choose)) < steps:
        deadline.cuts[_steps_cut(steps)] = None
    return count


def _intervals_when_cut(context: RunContext) -> int:
    """Recovery is short, and worth little before its rate has fallen."""
    return 1 if context.workload.recipe.recovers else _INTERVALS_WHEN_CUT


def _steps_cut(wanted: int) -> str:
    return f"all {wanted:,} steps of fine-tuning"


def _training(context: RunContext, finalist: Finalist, steps: int, is_final: bool) -> Training:
    digest = hashlib.sha256(repr(finalist.values).encode()).hexdigest()
    name = "final" if is_final else f"finalist-{finalist.origin}-{digest[:6]}"
    weights = finalist.start or finalist.untuned
    store = MemoryStore() if context.checkpoint else context.store  # `apply` keeps no other files.
    file = f"{FILES_FOLDER}/{name}-{weights.digest[:12]}-{steps}.zip"

    def reward(scores: Scores) -> float:
        if context.workload.recipe.recovers:
            return -math.inf if scores.divergence is None else -scores.divergence
        return worst_if_none(context.reward(finalist.values, scores, final=True))

    return Training(
        weights,
        finalist.scores,
        reward,
        TrainingLogger(context.store, name),
        (is_final and context.checkpoint) or Checkpoint(store, {}, file),
    )


def _trained(
    context: RunContext, finalist: Finalist, state: TrainState, notes: Sequence[str]
) -> Finalist:
    finalist = replace(finalist, diverged=finalist.diverged or state.diverged)
    if state.kept is not None:
        weights = state.files["kept"]
        if context.checkpoint is None:  # A search may train many, so it holds none in memory.
            weights = weights.saved(context.store, f"{FILES_FOLDER}/{weights.digest[:20]}.weights")
        finalist = replace(
            finalist, weights=weights, scores=state.kept, steps=state.step, exploded=state.exploded
        )
    elif finalist.steps:
        return finalist  # An earlier, shorter fine-tuning was better, and its notes stand.
    return replace(finalist, notes=(" ".join(notes),) if notes else ())
