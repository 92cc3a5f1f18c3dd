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
    flip: bool = False
    resized_crop: PositiveFraction | None = None
    """The least share of an image's area that a crop covers."""

    @property
    def is_on(self) -> bool:
        return bool(self.pad or self.flip or self.resized_crop)


class PlateauSettings(Section):
    """`finetune.plateau`: lowers the rate, or stops, after evaluations without a new best."""

    lower_after: PositiveInt | None = None
    stop_after: PositiveInt | None = None
    factor: PositiveFraction = 0.1
    threshold: NonNegativeFloat = 1e-4


class MonitorSettings(Section):
    """`finetune.monitor`: which layers' activation sparsity is recorded in training, how often."""

    every: PositiveInt | None = None
    """Setting it turns the monitor on."""
    layers: Annotated[list[str], Field(min_length=1)] = ["*"]
    samples: Annotated[int, Field(ge=2)] = 8
    block: PositiveInt | tuple[PositiveInt, PositiveInt] = 4
    threshold: Fraction | None = None
    interval: PositiveInt = 20
    animate: str | None = None
    channel: NonNegativeInt = 0

    @model_validator(mode="after")
    def _is_on_if_set(self) -> Self:
        changed = self.model_dump(exclude_defaults=True)
        if changed and self.every is None:
            raise ValueError(f"{min(changed)} is set but the monitor is off. Set `every`, as in 50")
        return self


class FinetuneSettings(Section):
    """`finetune`: the length, optimiser, schedule, distillation and checkpoints of training."""

    steps: NonNegativeInt | Auto = "auto"
    epochs: PositiveFloat | None = None
    recovery: NonNegativeInt | Auto = "auto"
    """The most steps of recovery, which is the training of a job that gives no `steps`."""
    finalist_steps: NonNegativeInt = 300
    time_limit: Duration | None = None
    batch_size: PositiveInt = 64
    micro_batches: PositiveInt = 1
    workers: PositiveInt = 1
    optimizer: Literal["sgd", "nesterov", "adam"] = "nesterov"
    lr: PositiveFloat | Auto = "auto"
    lr_batch: PositiveInt | None = None
    retrain: bool = False
    momentum: Fraction = 0.9
    weight_decay: NonNegativeFloat = 1e-4
    clip: PositiveFloat | None = 5.0
    warmup: Fraction = 0.05
    schedule: Literal["cosine", "steps", "constant"] = "cosine"
    milestones: list[Fraction] = [0.5, 0.75]
    decay: PositiveFraction = 0.1
    plateau: PlateauSettings = PlateauSettings()
    teacher: ModelSettings | None = None
    distill: Fraction | Auto = "auto"
    label_weight: NonNegativeFloat | Auto = "auto"
    temperature: PositiveFloat = 4.0
    augment: AugmentSettings = AugmentSettings()
    warm_start: str | None = None
    freeze_norms: NonNegativeInt | None = None
    checkpoint_every: PositiveInt = 500
    keep: Literal["best", "last"] = "best"
    log_every: PositiveInt = 10
    monitor: MonitorSettings = MonitorSettings()
    seed: NonNegativeInt = 0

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
