"""Whether a job's language model writes text for itself, and how much."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from automl.config.schema import Job
from automl.config.section import number
from automl.data.loading import NO_DATA, Data
from automl.data.own_text import SPLITS, OwnText, data_of, mixed_with, own_text
from automl.data.sequences import USUAL_LENGTH
from automl.data.tokens import TextTransform, load_tokenizer
from automl.errors import InputError
from automl.models.conventions import Conventions
from automl.runs.storage.store import Store
from automl.searching.progress import ProgressTracker
from automl.workers.devices import gpu_or_cpu

_STEP = 8
"""Counts are multiples of this, which holds each kind of text in its share."""


class _Amount(NamedTuple):
    work: float
    """Multiply-accumulates for writing all the texts."""
    fewest: int
    most: int
    most_reward: int
    """The test gets up to twice as many."""


_AMOUNTS = {
    "quick": _Amount(3.4e12, 64, 96, 16),
    "standard": _Amount(7.8e12, 64, 256, 16),
    "thorough": _Amount(3.6e13, 192, 1024, 64),
}


def planned_texts(job: Job, effort: str, weights: int, length: int) -> dict[str, int]:
    """How many texts each split is to have, for a model of so many weights."""
    amount, samples = _AMOUNTS[effort], job.samples

    def within(wanted: float, least: int, most: int) -> int:
        return min(max(int(wanted) // _STEP * _STEP, least), most)

    total = within(amount.work / (weights * length), amount.fewest, amount.most)
    reward = within(total / 6, _STEP, amount.most_reward)
    test = within(total / 4, _STEP, 2 * amount.most_reward)
    return {
        "train": max(total - reward - test, number(samples.calibration)),
        "reward": number(samples.reward) or reward,
        "test": number(samples.test) or test,
    }


@dataclass(frozen=True)
class Writer:
    """A job's language model, as a source of data."""

    job: Job
    model: nn.Module
    effort: str
    run: Store | None
    tracker: ProgressTracker

    def alone(self, conventions: Conventions) -> Data:
        settings = self.job.data
        if settings.own_text == 0:
            raise InputError("With data.own_text=0 the job has no text. Set data.source to some.")
        if conventions.tokenizer is None and settings.tokenizer is None:
            raise InputError(
                f"The model comes with no tokenizer, so it cannot write its own text. {NO_DATA} "
                "Or set data.tokenizer to hf:NAME or to a tokenizer's folder."
            )
        tokenizer = load_tokenizer(settings, conventions)
        text, _ = TextTransform.fitted(tokenizer, [], settings, conventions, USUAL_LENGTH)
        text.require_next_token()
        own = self._written(tokenizer, self._planned(text.length), text.length)
        return data_of(own, text, self.job.samples.most_calibration)

    def mixed_with(self, data: Data) -> Data:
        """At `auto`, the own text is half, and also makes up for what the given text lacks."""
        share, length = self.job.data.own_text, data.preprocessing["length"]
        first = data.train.batch(range(min(len(data.train), _STEP)))
        if first.token_mask is not None:  # Padded to the longest, which says little of the others.
            length = min(length, USUAL_LENGTH)
        planned, given, counts = self._planned(length), {}, {}
        for name in SPLITS:
            wanted = round(planned[name] * (0.5 if share == "auto" else 1 - share))
            given[name] = min(max(wanted, 1), len(getattr(data, name)))
            is_short = share != "auto" and given[name] < wanted
            whole = given[name] * planned[name] / wanted if is_short else planned[name]
            counts[name] = max(round(whole) - given[name], 1)
        own = self._written(data.tokenizer, counts, length)
        return mixed_with(data, own, given, self.job.samples.most_calibration)

    def _planned(self, length: int) -> dict[str, int]:
        weights = sum(each.numel() for each in self.model.parameters())
        return planned_texts(self.job, self.effort, weights, length)

    def _written(self, tokenizer: object, counts: Mapping[str, int], length: int) -> OwnText:
        has_gpu = self.job.workers.gpus_per_worker != 0 and torch.cuda.device_count() > 0
        device = gpu_or_cpu()[0] if has_gpu else torch.device("cpu")
        seed = self.job.data.seed
        return own_text(self.model, tokenizer, counts, length, seed, device, self.run, self._show)

    def _show(self, done: int, total: int) -> None:
        if done:
            self.tracker.advance(done - self.tracker.status.done)
        else:
            self.tracker.begin("writing text", total)
