import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from agent_tasks import TARGETS, search

each_agent = pytest.mark.parametrize("name", ["ddpg", "random", "cem", "tpe"])


@each_agent
def test_the_seed_alone_decides_the_history(name):
    history = search(name, 20, seed=1).history
    assert search(name, 20, seed=1).history == history
    assert search(name, 20, seed=1, deferred=False).history == history
    assert search(name, 20, seed=2).history != history


@each_agent
@pytest.mark.parametrize("lag", [1, 3])
def test_a_reward_is_collected_only_when_the_lag_requires_it(name, lag):
    expected = []
    for episode in range(8):
        if episode >= lag:
            expected.append(("collect", episode - lag))
        expected.append(("start", episode))
    assert search(name, 8, lag=lag).events == expected


@each_agent
def test_replaying_into_a_fresh_agent_continues_identically(name):
    history = search(name, 26).history
    assert search(name, 26, recorded=history[:17]).history == history


@pytest.mark.parametrize("name", ["cem", "tpe"])
@pytest.mark.parametrize("prior", [None, TARGETS + 0.08 * (-1) ** np.arange(8)])
def test_a_learning_baseline_beats_random_search_although_candidates_fail(name, prior):
    def failing(episode, reward):
        return np.nan if episode < 13 or episode % 10 == 0 else reward

    own = search(name, 130, prior=prior, distort=failing)
    assert np.mean(own.errors[-20:]) < 0.6 * np.mean(search("random", 130, prior=prior).errors)


@each_agent
def test_what_it_has_learnt_is_better_than_what_it_first_tried(name):
    env = search(name, 60)
    assert ((env.learnt - TARGETS) ** 2).sum() < 0.7 * np.mean(env.errors[:8])


def test_random_search_is_uniform_or_close_to_the_suggestion():
    cold = np.array(search("random", 100).history)
    assert (cold.mean(), cold.std()) == pytest.approx((0.5, 12**-0.5), abs=0.03)
    offsets = np.array(search("random", 100, prior=TARGETS).history) - TARGETS
    assert (offsets.mean(), offsets.std()) == pytest.approx((0.0, 0.05), abs=0.01)


def test_random_search_and_the_budget_need_no_heavy_imports():
    script = (
        "import sys, automl.envs.budget, automl.envs.rewards\n"
        "assert 'gymnasium' not in sys.modules\n"
        "import automl.agents.factory, automl.agents.random_search\n"
        "assert not {'ray', 'torch'} & set(sys.modules)"
    )
    root = Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", script], cwd=root).returncode == 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ppo", {}, "ddpg, random"),
        ("random", {"lag": 0}, "lag"),
        ("ddpg", {"settings": {"batch_size": 0}}, "batch_size"),
        ("ddpg", {"settings": {"tau": 2.0}}, "tau"),
        ("ddpg", {"settings": {"gamma": 0.9}}, "gamma"),
    ],
)
def test_bad_settings_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        search(name, 1, **options)
