"""The `sparsity` section: unstructured, block and N:M weight pruning."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from automl.config.section import Auto, Section
from automl.errors import InputError

WHOLE_DIMENSION = -1


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    return pattern


def _is_block(block: tuple[int, int]) -> tuple[int, int]:
    if any(side < 1 and side != WHOLE_DIMENSION for side in block):
        raise ValueError("a block's sides are at least 1, or -1 for the whole dimension")
    return block


def _is_n_of_m(written: str) -> str:
    match = re.fullmatch(r"(\d+|[nN]):(\d+)", written)
    if match is None or not 0 < (int(match[1]) if match[1].isdigit() else 1) < int(match[2]):
        raise ValueError(f"{written!r} is not N of every M. Write 2:4, or N:4 to search for N")
    return written.upper()


Sparsity = Annotated[float, Field(ge=0, lt=1)]
Pattern = Annotated[str, AfterValidator(_compiles)]
Block = Annotated[tuple[int, int], AfterValidator(_is_block)]
StepOrShare = NonNegativeInt | Annotated[float, Field(ge=0, le=1)]
"""A whole number is a step, and one with a decimal point a share of the training."""


def _is_not_one(when: float) -> float:
    if isinstance(when, int) and when == 1:
        raise ValueError("1 would be the first step. Write 1.0 for the end of the training")
    return when


EndStepOrShare = Annotated[StepOrShare, AfterValidator(_is_not_one)]


def step_of(when: float, steps: int) -> int:
    """The step that a `StepOrShare` means in a training of `steps`."""
    return when if isinstance(when, int) else round(when * steps)


def progress(begin: float, end: float, step: int, steps: int) -> float:
    """How far `step` lies between `begin` and `end`, from 0 to 1."""
    first, last = step_of(begin, steps), step_of(end, steps)
    return 1.0 if step >= last else max(step - first, 0) / max(last - first, 1)


class GradualSettings(Section):
    """`sparsity.gradual`: the schedule of gradual magnitude pruning (Zhu and Gupta, 2017)."""

    initial: Sparsity = 0.0
    """The sparsity at `begin`."""
    begin: StepOrShare = 0.1
    """When the sparsity starts to rise."""
    end: EndStepOrShare = 0.5
    """When it reaches the policy's."""
    exponent: PositiveFloat = 3.0
    """The sparsity is `final + (initial - final) * (1 - progress) ** exponent`."""
    first: StepOrShare = 0
    """When masks are first updated."""
    last: EndStepOrShare | None = None
    """When they are last updated, if not at the end."""
    frequency: PositiveInt = 10
    """Steps between updates."""
    threshold_decay: Sparsity = 0.0
    """The old threshold's share in the new one."""


class PenaltySettings(Section):
    """`sparsity.penalty`: the regulariser's weight and schedule, for variational dropout and L0."""

    weight: PositiveFloat | Auto = "auto"
    """Of the KL divergence or expected count of weights. `auto` steers each layer to its target."""
    begin: StepOrShare = 0
    """When the penalty starts to rise."""
    end: EndStepOrShare = 0.5
    """When it is at its full weight."""
    settle: EndStepOrShare = 0.7
    """From then on the mask is fixed, and the survivors train without noise."""
    lr: PositiveFloat | Auto = "auto"
    """Adam's rate for the gates. `auto` is 100 / steps, within 0.001 and 0.5."""


class SparsitySettings(Section):
    """`sparsity`: the sparsity allowed in each layer, its pattern, and how masks are trained."""

    min: Sparsity = 0.0
    """The least sparsity that a search or an allocation gives a layer."""
    max: Sparsity = 0.99
    """The greatest."""
    target: Sparsity | None = None
    """A sparsity to allocate without a search."""
    allocation: Literal["uniform", "log-size", "global"] = "uniform"
    """How `target` is spread: alike, by the logarithm of a layer's size, or by one threshold on
    magnitude. The last two meet it, or else `budget.nonzeros`, over the whole model."""
    by_name: dict[Pattern, Sparsity] = Field(default_factory=dict)
    """Fixed sparsities by regular expression, such as `{layer3: 0.9}`."""
    first_and_last: Sparsity | Literal["search"] = "search"
    """Those two layers' sparsity; 0 leaves them dense."""
    block: Block = (1, 1)
    """The inputs and outputs that are pruned as one; -1 is the whole dimension."""
    blocks: dict[Pattern, Block] = Field(default_factory=dict)
    """`block` by regular expression."""
    pooling: Literal["mean", "max"] = "mean"
    """How a block's magnitude follows from its weights'."""
    n_of_m: Annotated[str, AfterValidator(_is_n_of_m)] | None = None
    """Such as `"2:4"`, along the input channels. `"N:4"` searches each layer's N."""
    training: Literal["fixed", "gradual", "variational-dropout", "l0", "scratch"] = "fixed"
    """Whether fine-tuning keeps the repaired model's mask, learns one, or starts from new
    weights."""
    gradual: GradualSettings = GradualSettings()
    penalty: PenaltySettings = PenaltySettings()
    matrices: bool = True
    """Whether embeddings, recurrent weights and `nn.MultiheadAttention` get slots too."""

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        if self.n_of_m and (self.blocks or self.block != (1, 1)):
            raise ValueError("n_of_m and blocks are two different patterns. Keep one of them")
        if self.n_of_m and (self.allocation != "uniform" or self.gradual.threshold_decay):
            raise ValueError("n_of_m leaves no room for an allocation or a threshold_decay")
        return self

    @property
    def run(self) -> int | None:
        """The M of N:M."""
        return int(self.n_of_m.partition(":")[2]) if self.n_of_m else None

    @property
    def fixed_by_run(self) -> float | None:
        """The sparsity of N:M, unless N is searched for."""
        kept = (self.n_of_m or "").partition(":")[0]
        return 1 - int(kept) / self.run if self.run and kept.isdigit() else None

    @property
    def is_structured(self) -> bool:
        return bool(self.n_of_m or self.blocks or self.block != (1, 1))

    def require_schedule(self, steps: int) -> None:
        """Raises InputError unless the schedule is in order for a training of `steps`."""
        if self.training == "fixed":
            return
        if not steps:
            raise InputError(
                f"sparsity.training={self.training} needs steps to train for. Set finetune.steps."
            )
        orders = {
            "gradual": [("gradual", "begin", "end"), ("gradual", "first", "last")],
            "scratch": [],
        }.get(self.training, [("penalty", "begin", "end"), ("penalty", "end", "settle")])
        for section, *keys in orders:
            times = [getattr(getattr(self, section), key) for key in keys]
            begin, end = (steps if each is None else step_of(each, steps) for each in times)
            if end < begin:
                raise InputError(
                    f"sparsity.{section} ends before it begins: {keys[1]} is step {end} and "
                    f"{keys[0]} is step {begin} of {steps}. A whole number is a step, and one "
                    "with a decimal point a share of the training."
                )
