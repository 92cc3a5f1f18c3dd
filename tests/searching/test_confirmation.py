from dataclasses import replace

import numpy as np
import pytest
from building import evaluator_of, noise
from torch import nn

from automl.runs.work_results import BatchScores, Scores
from automl.searching.confirmation import confirmed, gain_over
from automl.searching.context import RunContext
from automl.searching.finalists import build_finalists
from automl.searching.progress import ProgressTracker
from automl.workers.work import LocalPool


@pytest.fixture(scope="module")
def context():
    model = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 4))
    samples = {"screening": 8, "reward": 64}
    evaluator = evaluator_of(model, noise(6), samples=samples, task={"score": "top1"})
    return RunContext(evaluator.workload, LocalPool(evaluator), ProgressTracker())


@pytest.fixture(scope="module")
def finalists(context):
    policy = context.space.policy
    return build_finalists(context, [("prior", policy([4])), ("agent", policy([16]))])


def with_divergences(finalist, divergences):
    batches = [BatchScores(4, None, each) for each in divergences]
    return replace(finalist, scores=Scores(divergence=np.mean(divergences), batches=batches))


def with_scores(finalist, scores):
    left_out = [np.delete(scores, batch).mean() for batch in range(len(scores))]
    changes = {"score": np.mean(scores), "left_out": left_out}
    return replace(finalist, scores=finalist.scores.model_copy(update=changes))


def test_a_wider_model_gains_on_the_samples_that_no_rung_used(context, finalists):
    prior, agent = finalists
    gain = gain_over(context, agent, prior)
    assert (gain.unused, gain.samples + context.recheck([4]).samples) == (True, 64)
    assert gain.share > 2 * gain.error > 0
    assert confirmed(context, finalists) == [agent]


def test_a_lead_on_the_searched_samples_alone_is_not_confirmed(context, finalists):
    prior = with_divergences(finalists[0], [1.0] * 16)
    agent = with_divergences(finalists[1], [0.5] * 8 + [1.0, 1.2] * 4)
    gain = gain_over(context, agent, prior)
    assert (gain.share, gain.error) == pytest.approx((-0.1, 0.1 / 7**0.5))
    assert confirmed(context, [prior, agent]) == [prior]


@pytest.mark.parametrize(
    ("divergences", "scores", "stands"),
    [
        ([1.4, 1.5] * 8, [0.7, 0.92] * 8, False),
        ([1.4, 1.5] * 8, [0.85, 0.87] * 8, True),
        ([0.7, 1.4] * 8, [0.7, 0.92] * 8, True),
        ([1.4, 1.5] * 8, [0.8, 0.82], True),
    ],
    ids=["lucky score", "clearly better score", "as close", "no sampling error"],
)
def test_a_lucky_score_does_not_outweigh_a_clear_divergence(
    context, finalists, divergences, scores, stands
):
    prior = with_scores(with_divergences(finalists[0], [1.0] * 16), [0.8] * 16)
    uniform = replace(finalists[1], origin="uniform")
    uniform = with_scores(with_divergences(uniform, divergences), scores)
    assert confirmed(context, [prior, uniform]) == [prior, uniform][: 1 + stands]


def test_screening_ranks_by_the_soft_divergence(context):
    work = context.screen([4])
    [scores] = context.gather([work])
    assert context.reward(work.values, scores) == -scores.soft_divergence != -scores.divergence
