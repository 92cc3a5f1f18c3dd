"""The `finetune` section and its subsections."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from automl.config.execution import Duration
from automl.config.inputs import ModelSettings
from automl.config.section import Auto, Fraction, Section, number

PositiveFraction = Annotated[float, Field(gt=0, le=1)]


class AugmentSettings(Section):
    """`finetune.augment`: random crops and flips of training images."""

    pad: NonNegativeInt = 0
    """Pixels of the mean colour that are added on each side before a random crop."""
    flip: bool = False
    """Whether half of the images are flipped left to right."""
    resized_crop: PositiveFraction | None = None
    """The least share of the area, such as 0.08, for a random crop with a ratio between 3/4 and
    4/3, which is scaled back to full size."""

    @property
    def is_on(self) -> bool:
        return bool(self.pad or self.flip or self.resized_crop)


class PlateauSettings(Section):
    """`finetune.plateau`: lowers the rate, or stops, after evaluations without a new best."""

    lower_after: PositiveInt | None = None
    """After each so many evaluations without a new best, the rate is multiplied by `factor`."""
    stop_after: PositiveInt | None = None
    """After so many, training stops."""
    factor: PositiveFraction = 0.1
    """What `lower_after` multiplies the rate by."""
    threshold: NonNegativeFloat = 1e-4
    """The least gain in reward that makes a new best."""


class MonitorSettings(Section):
    """`finetune.monitor`: which layers' activation sparsity is recorded in training, how often."""

    every: PositiveInt | None = None
    """Steps between measurements of the activations' zeros. Setting it turns the monitor on."""
    layers: Annotated[list[str], Field(min_length=1)] = ["*"]
    """Their names, with `*` as a wildcard."""
    samples: Annotated[int, Field(ge=2)] = 8
    """How many are run each time."""
    block: PositiveInt | tuple[PositiveInt, PositiveInt] = 4
    """A side, or height and width, over the last two axes. A vector's blocks lie along it."""
    threshold: Fraction | None = None
    """The share of zeros at which a layer is first measured at every step."""
    interval: PositiveInt = 20
    """For how many steps that lasts."""
    animate: str | None = None
    """The layer whose input is animated, in at most 300 evenly spaced frames."""
    channel: NonNegativeInt = 0
    """The first sample's feature map to animate."""

    @model_validator(mode="after")
    def _is_on_if_set(self) -> Self:
        changed = self.model_dump(exclude_defaults=True)
        if changed and self.every is None:
            raise ValueError(f"{min(changed)} is set but the monitor is off. Set `every`, as in 50")
        return self


class FinetuneSettings(Section):
    """`finetune`: the length, optimiser, schedule, distillation and checkpoints of training."""

    steps: NonNegativeInt | Auto = "auto"
    """Of the delivered model; 0 is no training at all. With `auto` it recovers, or if the job has
    other settings here, `thorough` trains it by those."""
    epochs: PositiveFloat | None = None
    """In place of `steps`. An epoch leaves out its last, partial batch."""
    recovery: NonNegativeInt | Auto = "auto"
    """The most steps of recovery, which is the training of a job that gives no `steps`. With a
    number, the other settings here change its recipe."""
    finalist_steps: NonNegativeInt = 300
    """The most steps that every build gets before the winner is chosen."""
    time_limit: Duration | None = None
    """For each model, without evaluations, such as `90s`. Training stops where its schedule is."""
    batch_size: PositiveInt = 64
    """The samples of one step, however they are divided."""
    micro_batches: PositiveInt = 1
    """The passes that a step is split into, to save memory. Batch norms see one at a time."""
    workers: PositiveInt = 1
    """How many train the delivered model together, under Ray Train."""
    optimizer: Literal["sgd", "nesterov", "adam"] = "nesterov"
    """`adam` has decoupled weight decay."""
    lr: PositiveFloat | Auto = "auto"
    """The peak rate. At a batch of 64, `auto` is 0.005, or 0.05 for a model without weights; for
    Adam, 0.0002 or 0.001."""
    lr_batch: PositiveInt | None = None
    """The batch size that `lr` is meant for. Like `auto`, it then scales with `batch_size`:
    linearly, or for Adam by the square root."""
    retrain: bool = False
    """Whether `lr: auto` gives the higher rate to a trained or compressed model too."""
    momentum: Fraction = 0.9
    """The optimiser's momentum."""
    weight_decay: NonNegativeFloat = 1e-4
    """Of weights, but not of biases and norms."""
    clip: PositiveFloat | None = 5.0
    """The gradient's largest norm, or `null` for no limit."""
    warmup: Fraction = 0.05
    """The share of the steps over which the rate rises to its peak."""
    schedule: Literal["cosine", "steps", "constant"] = "cosine"
    """What the rate does after that. `cosine` goes down to 0."""
    milestones: list[Fraction] = [0.5, 0.75]
    """For `schedule: steps`, the shares of the training at which the rate falls."""
    decay: PositiveFraction = 0.1
    """What the rate is multiplied by at each milestone."""
    plateau: PlateauSettings = PlateauSettings()
    teacher: ModelSettings | None = None
    """A model to distil from in place of the original, with the same inputs and shapes of
    outputs."""
    distill: Fraction | Auto = "auto"
    """The weight of the divergence from the teacher. `auto` is 0.9, or 0 in `automl train` without
    a `teacher`."""
    label_weight: NonNegativeFloat | Auto = "auto"
    """The weight of the task's loss. `auto` is 1 - `distill`."""
    temperature: PositiveFloat = 4.0
    """Of the class probabilities that are distilled."""
    augment: AugmentSettings = AugmentSettings()
    warm_start: str | None = None
    """A weights file or a run to start from. A search refuses it."""
    freeze_norms: NonNegativeInt | None = None
    """The step from which batch norms keep their statistics."""
    checkpoint_every: PositiveInt = 500
    """Steps in an interval, which ends with an evaluation and a checkpoint."""
    keep: Literal["best", "last"] = "best"
    """The interval that is delivered. `last` skips those that ended in NaN, and the report warns if
    its loss exploded or its score clearly fell."""
    log_every: PositiveInt = 10
    """Steps between rows of the training's history."""
    monitor: MonitorSettings = MonitorSettings()
    seed: NonNegativeInt = 0
    """Of the batches, augmentation and dropout."""

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if number(self.steps) and self.epochs:
            raise ValueError("steps and epochs both give the length. Set steps=0 or epochs=null")
        if number(self.recovery) and (number(self.steps) or self.epochs):
            raise ValueError("recovery takes the place of steps and epochs. Set recovery=0")
        if self.batch_size % (parts := self.workers * self.micro_batches):
            raise ValueError(
                f"a batch of {self.batch_size} cannot be shared evenly by {self.workers} "
                f"worker(s) in {self.micro_batches} micro-batch(es). Make batch_size a multiple "
                f"of {parts}"
            )
        if self.teacher is not None and self.distill == 0:
            raise ValueError("distill is 0, so the teacher would be ignored. Remove one of them")
        changed = self.model_dump(include={"milestones", "decay"}, exclude_defaults=True)
        if changed and self.schedule != "steps":
            raise ValueError(f"only schedule=steps uses {min(changed)}. Set that too")
        return self
