"""The section that says how outputs are trained and scored."""

import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import PositiveFloat, field_validator, model_validator

from automl.config.inputs import IN_MEMORY, is_uri, split_callable
from automl.config.section import Section
from automl.errors import did_you_mean

SCORES = ("auto", "top1", "top5", "miou", "psnr", "mse", "perplexity", "neighbours")
CODE_KEYS = ("score", "loss", "divergence")
_OTHER_NAMES = {
    "accuracy": "top1",
    "meaniou": "miou",
    "ppl": "perplexity",
    "neighbors": "neighbours",
}


class TaskSettings(Section):
    """`task`: the score, the training loss, and the divergence from the original's outputs."""

    score: str = "auto"
    """A built-in score, such as `top5`, `miou` or `psnr`, or your own as `file.py:callable`."""
    higher_is_better: bool | None = None
    """Needed for your own score, unless it has an attribute of this name."""
    is_share: bool = False
    """Whether your own score lies between 0 and 1, and is shown as a percentage."""
    loss: str | None = None
    """`file.py:callable` for training on labels, in place of cross-entropy or squared error."""
    divergence: str | None = None
    """`file.py:callable` that says how far outputs are from the original's."""
    ignore_label: int | None = None
    """A label that counts in no loss or score, as -100 never does. Unset, 255 in masks with up to
    255 classes."""
    peak: PositiveFloat = 1.0
    """The largest pixel value, for `psnr`."""
    allow_chance: bool = False
    """Whether to search even if the original scores near chance."""
    pooling: Literal["auto", "none", "mean", "cls", "max", "lasttoken"] = "auto"
    """How an embedding model pools its tokens. `auto` is the model's own way."""

    @property
    def follows_own_pooling(self) -> bool:
        """Whether a model's own pooling applies. Other scores and a user's code get its tokens."""
        is_built_in = self.loss is None and self.divergence is None
        return self.pooling == "auto" and (
            self.score == "neighbours" or (self.score == "auto" and is_built_in)
        )

    @field_validator("score")
    @classmethod
    def _known_score(cls, written: str) -> str:
        if _names_code(written):
            return written
        name = re.sub(r"[\s_-]", "", written.lower())
        if (name := _OTHER_NAMES.get(name, name)) not in SCORES:
            hint = did_you_mean(name, SCORES).rstrip("?")
            raise ValueError(f"must be {', '.join(SCORES)} or file.py:callable.{hint}".rstrip("."))
        return name

    @field_validator("loss", "divergence")
    @classmethod
    def _is_code(cls, written: str | None) -> str | None:
        if written is not None and not _names_code(written):
            raise ValueError("must be file.py:callable or package.module:callable")
        return written

    @model_validator(mode="after")
    def _describes_own_score(self) -> Self:
        if self.score in SCORES and (self.higher_is_better is not None or self.is_share):
            raise ValueError("higher_is_better and is_share describe a score of your own")
        return self


def _names_code(written: str) -> bool:
    return written == IN_MEMORY or is_uri(written) or split_callable(written) is not None


def split_task_code(section: Any) -> tuple[Any, dict[str, Any]]:
    """Splits a `task` section given from Python into what can be stored, and its callables."""
    if not isinstance(section, Mapping):
        return section, {}
    code = {
        key: section[key]
        for key in CODE_KEYS
        if callable(section.get(key)) or hasattr(section.get(key), "compute")
    }
    return {**section, **dict.fromkeys(code, IN_MEMORY)}, code
