"""The section that says how a model is trained."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from automl.job.section import Auto, Fraction, Section


class FinetuneSettings(Section):
    steps: NonNegativeInt = 0
    finalist_steps: NonNegativeInt = 300
    batch_size: PositiveInt = 64
    optimizer: Literal["sgd", "nesterov", "adam"] = "nesterov"
    lr: PositiveFloat | Auto = "auto"
    momentum: Fraction = 0.9
    weight_decay: NonNegativeFloat = 1e-4
    warmup: Fraction = 0.05
    distill: Fraction | Auto = "auto"
    temperature: PositiveFloat = 4.0
    freeze_norms: NonNegativeInt | None = None
    checkpoint_every: PositiveInt = 500
    seed: NonNegativeInt = 0
