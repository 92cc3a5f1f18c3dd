"""The surrogate, and the environment whose rewards it gives."""

import math

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from slot_spaces import ChainSpace

from automl.envs.budget import positions_of, top_up
from automl.envs.refinement import Neighbourhood, RefinementEnv
from automl.envs.surrogate import Surrogate

SPACE = ChainSpace([32] * 6, budget=0.4)
START = top_up(SPACE, [31] * 6)
SCALES = np.array([3, 1, 0.3, 1, 2, 0.5])


def parts(levels):
    return (1.05 - np.array(positions_of(SPACE, levels))) ** 3


def reward(levels):
    return -math.log(SCALES @ parts(levels))


def nearby(count, seed):
    moves = np.random.default_rng(seed).integers(-3, 4, (count, 6))
    return [top_up(SPACE, START + each) for each in moves]


def shown(rewards, **options):
    surrogate = Surrogate(SPACE, START, parts, **options)
    for levels, value in rewards:
        surrogate.observe(levels, value)
    return surrogate


def error_of(surrogate, truth=reward):
    return np.std([surrogate.predict(e, surrogate.weights) - truth(e) for e in nearby(20, 9)])


def test_it_begins_as_the_prior_and_is_corrected_by_measurements_despite_a_failure():
    assert error_of(shown([]), lambda levels: -math.log(parts(levels).sum())) < 1e-9
    failed, *policies = nearby(25, 0)
    fitted = shown([(failed, math.nan), *((each, reward(each)) for each in policies)])
    assert error_of(fitted) < 0.2 * error_of(shown([]))
    assert fitted.best == max(policies, key=reward)
    assert failed not in fitted.estimates


def test_draws_narrow_as_measurements_come_in():
    def spread(count):
        surrogate = shown((each, reward(each)) for each in [START, *nearby(count, 0)])
        rng, [policy] = np.random.default_rng(0), nearby(1, 5)
        return np.std([surrogate.predict(policy, surrogate.draw(rng)) for _ in range(50)])

    assert 0 < spread(30) < 0.4 * spread(0)


def test_a_reward_that_prices_the_size_is_learnt_too():
    policies = [tuple(START + each) for each in np.random.default_rng(0).integers(-6, 7, (30, 6))]
    rewards = [(e, 0.5 * reward(e) - 0.8 * math.log(SPACE.budget_fraction(e))) for e in policies]
    weights = shown(rewards, prices_size=True).weights
    assert (weights.power, weights.size) == pytest.approx((0.5, 0.8), abs=0.15)


def test_a_correction_overrules_the_rewards_only_in_its_own_traits():
    surrogate, trait = shown([]), np.array([1.0, 0, 0, 0, 0, -1])
    policies = nearby(30, 0)
    for levels in policies:
        surrogate.observe(levels, reward(levels))
    before = surrogate.weights.log_scales
    surrogate.correct(1.5 * trait, trait[:, None])
    after = surrogate.weights.log_scales
    assert after[0] - after[-1] == pytest.approx(3)
    assert after[1:-1] == pytest.approx(before[1:-1])
    delivered = [-math.log(np.exp(after) @ parts(levels)) for levels in policies]
    corrected = [surrogate.corrected(levels) for levels in policies]
    assert np.corrcoef(corrected, delivered)[0, 1] > 0.98


@pytest.fixture
def env():
    weights = shown([], log_scales=np.log(SCALES)).weights
    return RefinementEnv(Neighbourhood(SPACE, START, parts, spends=True), weights)


@pytest.mark.filterwarnings("error", "ignore:.*symmetric and normalized")
def test_the_environment_passes_the_gymnasium_checks(env):
    check_env(env, skip_render_check=True)


@pytest.mark.parametrize("steps", [[2] * 6, [-2] * 6, [1, 0, -1, 0, 1, -1]])
def test_any_moves_end_within_the_budget_and_gain_about_as_predicted(env, steps):
    *_, ended, _, info = [env.step([each]) for each in steps][-1]
    levels = Neighbourhood(SPACE, START, parts, spends=True).policy(info["moves"], env.gains)
    assert ended
    assert 0.98 < SPACE.budget_fraction(levels) <= 1
    assert reward(levels) - reward(START) == pytest.approx(info["gain"], abs=0.07)


def test_a_step_is_rewarded_for_giving_to_a_sensitive_slot(env):
    up = env.step([1])[1]
    env.reset()
    assert up > 0 > env.step([-1])[1]
