"""Compares finalists with each other, so that chance does not choose the one that is delivered.

The best of many episodes owes part of its lead to the samples that chose it. Both models have
scores for each batch of the reward samples, so their difference is taken in pairs, on the batches
that lie beyond those of screening and the shortlist.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from automl.envs.rewards import needs_budget
from automl.runs.result import CLEAR_ERRORS, Gain
from automl.runs.work_results import Scores
from automl.searching.context import RunContext, worst_if_none
from automl.searching.finalists import Finalist

_FEWEST_BATCHES = 4


def gain_over(context: RunContext, own: Finalist, other: Finalist) -> Gain | None:
    """How much better `own` is by the screening reward. None where that cannot be told."""
    if context.job.budget.score_drop is not None:  # There the smaller model wins.
        return None
    sizes = [batch.samples for batch in own.scores.batches]
    if len(sizes) < 2 or sizes != [batch.samples for batch in other.scores.batches]:
        return None
    mine, theirs = _rewards(context, own), _rewards(context, other)
    if mine is None or theirs is None:
        return None
    starts = np.array([0, *accumulate(sizes[:-1])])
    is_unused = (chosen := starts >= context.recheck_samples).sum() >= _FEWEST_BATCHES
    weights = (np.array(sizes) * (chosen | ~is_unused)).astype(float)
    gains, bases = weights * (np.array(mine) - theirs), weights * np.abs(theirs)
    if not bases.any():
        return None
    share, count = gains.sum() / bases.sum(), np.count_nonzero(weights)
    # The standard error of a ratio of sums.
    error = np.sqrt(np.square(gains - share * bases).sum() * count / (count - 1)) / bases.sum()
    return Gain(share=share, error=error, samples=int(weights.sum()), unused=bool(is_unused))


def confirmed(context: RunContext, finalists: Sequence[Finalist]) -> list[Finalist]:
    """The finalists that may win. One of the agent's must beat the prior on unused samples."""
    if not context.workload.effort.confirms:
        return list(finalists)
    prior = next((each for each in finalists if each.origin == "prior"), None)

    def stands(finalist: Finalist) -> bool:
        gain = gain_over(context, finalist, prior) if prior and finalist.origin == "agent" else None
        return gain is None or gain.share > 0

    standing = list(filter(stands, finalists))
    return [
        each for each in standing if not any(_outranks(context, rival, each) for rival in standing)
    ]


def _outranks(context: RunContext, own: Finalist, other: Finalist) -> bool:
    """Whether `own` is clearly closer to the original, and `other` does not clearly score better.

    On the same samples a score is far noisier than the divergence, so alone it often picks wrongly.
    """
    gain = gain_over(context, own, other) if context.job.search.reward == "accuracy" else None
    if gain is None or gain.share <= CLEAR_ERRORS * gain.error:
        return False
    mine, theirs = (worst_if_none(each.reward(context)) for each in (own, other))
    margin = own.scores.margin_from(other.scores)
    return margin is not None and theirs - mine <= margin


def _rewards(context: RunContext, finalist: Finalist) -> list[float] | None:
    batches = finalist.scores.batches
    if not needs_budget(context.job.search.reward) and any(
        batch.smooth_score is None for batch in batches
    ):
        return None
    scores = (Scores(smooth_score=b.smooth_score, divergence=b.divergence) for b in batches)
    return [context.reward(finalist.values, each) or 0.0 for each in scores]
