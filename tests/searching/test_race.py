from dataclasses import replace

import numpy as np
import pytest
from building import context_of, noise
from torch import nn

from automl.config.training import FinetuneSettings
from automl.errors import AutomlError
from automl.runs.work_results import BatchScores, Scores
from automl.searching.finalists import build_finalists
from automl.searching.race import Race, gain_over
from automl.training.recipe import Recipe


@pytest.fixture(scope="module")
def context():
    model = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Linear(24, 4))
    samples = {"screening": 32, "reward": 64}
    return context_of(model, noise(6), samples=samples, task={"score": "top1"})


@pytest.fixture(scope="module")
def finalists(context):
    policy = context.space.policy
    return build_finalists(context, [("prior", policy([4])), ("agent", policy([16]))])


def raced(context, *finalists, prefers=lambda own, other: None):
    race = Race(context, prefers)
    race.enter(finalists)
    return race


def with_divergences(finalist, divergences):
    batches = [BatchScores(4, None, each) for each in divergences]
    return replace(finalist, scores=Scores(divergence=np.mean(divergences), batches=batches))


def with_scores(finalist, scores):
    left_out = [np.delete(scores, batch).mean() for batch in range(len(scores))]
    changes = {"score": np.mean(scores), "left_out": left_out}
    return replace(finalist, scores=finalist.scores.model_copy(update=changes))


def test_a_wider_model_gains_on_the_samples_that_episodes_do_not_see(context, finalists):
    prior, agent = finalists
    gain = gain_over(context, agent, prior)
    assert (gain.unused, gain.samples) == (True, 32)
    assert gain.share > 2 * gain.error > 0
    assert raced(context, prior, agent).incumbent is raced(context, agent, prior).incumbent is agent
    assert context.tracker.best == (16,)


def test_a_draft_gives_way_to_a_lead_that_is_not_clear(context, finalists):
    first = with_divergences(finalists[0], [1.0] * 16)
    second = with_divergences(finalists[1], [0.5, 1.4] * 8)
    assert raced(context, first, second).incumbent is first
    assert raced(context, replace(first, is_draft=True), second).incumbent is second


def test_a_lead_on_the_screening_samples_alone_counts_for_nothing(context, finalists):
    prior = with_divergences(finalists[0], [1.0] * 16)
    agent = with_divergences(finalists[1], [0.5] * 8 + [1.0, 1.2] * 4)
    gain = gain_over(context, agent, prior)
    assert (gain.share, gain.error) == pytest.approx((-0.1, 0.1 / 7**0.5), rel=0.01)
    assert raced(context, prior, agent).incumbent is prior


@pytest.mark.parametrize(
    ("divergences", "scores", "steps", "wins"),
    [
        pytest.param([1.0] * 2, [0.8] * 2, 0, False, id="a tie"),
        pytest.param([0.5, 1.3], [0.8] * 2, 0, False, id="a lucky divergence"),
        pytest.param([0.89, 0.91], [0.8] * 2, 0, True, id="a clear divergence"),
        pytest.param([0.89, 0.91], [0.68, 0.9], 0, True, id="and an unlucky score"),
        pytest.param([0.89, 0.91], [0.7, 0.72], 0, False, id="and a clearly worse score"),
        pytest.param([1.4, 1.5], [0.7, 0.92], 9, False, id="a lucky score"),
        pytest.param([1.4, 1.5], [0.85, 0.87], 0, False, id="a clear score, untrained"),
        pytest.param([1.4, 1.5], [0.85, 0.87], 9, True, id="a clear score, trained"),
    ],
)
def test_only_a_clear_lead_replaces_the_incumbent(
    context, finalists, divergences, scores, steps, wins
):
    prior = with_scores(with_divergences(finalists[0], [1.0] * 16), [0.8] * 16)
    agent = with_scores(with_divergences(finalists[1], divergences * 8), scores * 8)
    race = raced(context, prior, agent := replace(agent, steps=steps))
    assert race.incumbent is (agent if wins else prior)
    assert race.rivals == {"prior": prior, "agent": agent}


def test_a_models_own_recovery_needs_no_clear_lead(context, finalists):
    """`apply` keeps it too."""
    recipe = Recipe(FinetuneSettings(recovery=9))
    recovering = replace(context, workload=replace(context.workload, recipe=recipe))
    built = with_divergences(finalists[0], [1.0] * 16)
    own, other = (replace(with_divergences(each, [0.5, 1.3] * 8), steps=9) for each in finalists)
    assert raced(recovering, built, own).incumbent is own
    assert raced(recovering, built, other).incumbent is built


def test_the_report_gets_each_origins_best_though_its_lead_is_not_clear(context, finalists):
    prior = with_divergences(finalists[0], [1.0] * 16)
    poor, lucky = (with_divergences(finalists[1], each * 8) for each in ([0.6, 1.4], [0.5, 1.4]))
    race = raced(context, prior, poor, lucky, poor)
    assert (race.incumbent, race.rivals["agent"]) == (prior, lucky)


def test_the_goals_own_preference_comes_before_the_reward(context, finalists):
    def smaller(own, other):
        return own.values < other.values

    assert raced(context, *finalists[::-1], prefers=smaller).incumbent is finalists[0]


def test_a_race_that_no_model_entered_has_no_winner(context):
    with pytest.raises(AutomlError, match="failed or gave NaN"):
        _ = raced(context).incumbent
