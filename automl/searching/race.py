"""The race: the incumbent is the model that would be delivered now, until one clearly beats it.

Two models have scores for each batch of the reward samples, so their difference is taken in pairs.
The best of many episodes owes part of its lead to the screening samples, which are left out.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import numpy as np

from automl.envs.rewards import log_scale, needs_budget
from automl.errors import AutomlError
from automl.runs.result import CLEAR_ERRORS, Gain, Origin
from automl.runs.work_results import FEWEST_BATCHES, BatchScores, Scores, paired_error
from automl.searching.context import RunContext
from automl.searching.finalists import Finalist

_GAIN_THAT_PAYS = 0.03
"""What a brief recovery must take off the divergence."""

Preference = Callable[[Finalist, Finalist], bool | None]
"""Whether the goal itself prefers the first model or the second. None leaves it to the reward."""


class Race:
    """Holds the incumbent, and the best finalist of each origin for the report."""

    def __init__(self, context: RunContext, prefers: Preference) -> None:
        self._context, self._prefers = context, prefers
        self._incumbent: Finalist | None = None
        self.rivals: dict[Origin, Finalist] = {}
        self.entered: list[Finalist] = []

    @property
    def incumbent(self) -> Finalist:
        if self._incumbent is None:
            raise AutomlError("Every model that was built failed or gave NaN.")
        return self._incumbent

    def enter(self, finalists: Iterable[Finalist]) -> None:
        for finalist in finalists:
            self.entered.append(finalist)
            if self._incumbent is None or self.beats(finalist, self._incumbent):
                self._incumbent = finalist
                self._context.tracker.best = finalist.values
            rival = self.rivals.get(finalist.origin)
            if finalist is self._incumbent or (
                rival is not self._incumbent and (rival is None or self.beats(finalist, rival, 0))
            ):
                self.rivals[finalist.origin] = finalist

    def update(self, old: Finalist, new: Finalist) -> None:
        """Enters a model again, with more known about it."""
        self.entered = [each for each in self.entered if each is not old]
        self.rivals = {key: new if each is old else each for key, each in self.rivals.items()}
        self._incumbent = new if self._incumbent is old else self._incumbent
        self.enter([new])

    def beats(self, own: Finalist, other: Finalist, errors: float = CLEAR_ERRORS) -> bool:
        """Whether `own` is better by more than so many standard errors.

        On the same samples a score is far noisier than the divergence. So it can only veto, unless
        training may have taken the model beyond the original.
        """
        if (preferred := self._prefers(own, other)) is not None:
            return preferred
        is_retrained = own.untuned == other.untuned and own.steps > other.steps
        if is_retrained and self._context.workload.recipe.recovers:  # No choice among many.
            return (own.scores.divergence or 0.0) < (other.scores.divergence or 0.0)
        margin = own.scores.margin_from(other.scores)
        if self._context.job.search.reward == "accuracy" and margin is not None:
            lead = (own.reward(self._context) or 0.0) - (other.reward(self._context) or 0.0)
            if lead < -margin or (lead > margin and own.steps):
                return lead > 0
        gain = gain_over(self._context, own, other)
        errors *= not other.is_draft  # A draft only holds the place.
        return gain is not None and gain.share > errors * gain.error


def recovery_pays(before: Finalist, after: Finalist) -> bool:
    """Whether a brief recovery has shown that a long one is worth its time."""
    old, new = (each.scores.divergence or 0.0 for each in (before, after))
    return new < (1 - _GAIN_THAT_PAYS) * old


def gain_over(context: RunContext, own: Finalist, other: Finalist) -> Gain | None:
    """How much better `own` is by the episodes' reward. None on too few samples to tell."""
    sizes = [batch.samples for batch in own.scores.batches]
    if len(sizes) < 2 or sizes != [batch.samples for batch in other.scores.batches]:
        return None
    screened = context.workload.sample_counts["screening"]
    first = sum(start < screened for start in accumulate(sizes[:-1], initial=0))
    first = first if len(sizes) - first >= FEWEST_BATCHES else 0
    (mine, *my_rest), (theirs, *their_rest) = (
        _rewards(context, each, each.scores.batches[first:]) for each in (own, other)
    )
    # The gain is a share of the other's divergence, or of its reward where that prices the size.
    sign = 1 if context.job.search.reward == "sparsity" else -1
    ratio = math.exp(sign * (mine - theirs))
    error = ratio * paired_error(my_rest, their_rest)
    if not math.isfinite(error):
        return None
    return Gain(share=sign * (ratio - 1), error=error, samples=sum(sizes[first:]), unused=first > 0)


def _rewards(
    context: RunContext, finalist: Finalist, batches: Sequence[BatchScores]
) -> list[float]:
    """On a log scale: the reward on these batches, and then without each of them in turn."""
    name, smooth = context.job.search.reward, [each.smooth_score for each in batches]
    if None in smooth:  # Such a score is no mean over the batches, but it is known without each.
        smooth = [finalist.scores.score] * len(batches)
    sums = np.array([[1, s, b.divergence] for b, s in zip(batches, smooth, strict=True)], float)
    sums *= [[each.samples] for each in batches]
    means = [row[1:] / row[0] for row in (sums.sum(0), *(sums.sum(0) - sums))]
    left_out = finalist.scores.left_out[-len(batches) :]
    if batches[0].smooth_score is None and left_out and not needs_budget(name):
        for mean, score in zip(means[1:], left_out, strict=True):
            mean[0] = score
    scores = (Scores(smooth_score=score, divergence=divergence) for score, divergence in means)
    return [log_scale(name, context.reward(finalist.values, each)) for each in scores]
