import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from agent_tasks import MisjudgedChain, search

from automl.agents.registry import AGENTS
from automl.config.schema import SearchSettings
from automl.envs.budget import positions_of

AMC = {"preset": "amc", "hidden": 16, "updates_per_episode": 2}
each_agent = pytest.mark.parametrize(
    ("name", "settings"), [*((name, {}) for name in AGENTS), ("ddpg", AMC)], ids=[*AGENTS, "amc"]
)


def failing(number, reward):
    return math.nan if number < 5 or number % 10 == 0 else reward


@each_agent
def test_the_seed_alone_decides_the_history_and_all_keeps_the_budget(name, settings):
    first, again, other = (search(name, 10, seed=seed, settings=settings) for seed in (1, 1, 2))
    assert first.history == again.history != other.history
    assert all(0.97 < first.space.budget_fraction(levels) <= 1 for levels in first.proposed)


@pytest.mark.parametrize(
    ("name", "key", "default", "other"),
    [
        ("random", "noise", 0.05, 0.2),
        ("cem", "population", 12, 5),
        ("cem", "elites", 4, 1),
        ("cem", "noise", 0.06, 0.2),
        ("cem", "smoothing", 0.7, 0.0),
        ("tpe", "reach", 0.15, 0.05),
    ],
)
def test_an_agents_section_of_the_job_steers_it(name, key, default, other):
    def history(**section):
        settings = SearchSettings(agent=name, **{name: section}).agent_settings
        return search(name, 14, lag=1, settings=settings).history

    assert history() == history(**{key: default}) != history(**{key: other})


@pytest.mark.parametrize(
    "setting",
    [
        *({key: 1} for key in ("updates_per_episode", "batch_size", "hidden", "replay_episodes")),
        *({key: 0.5} for key in ("noise", "noise_decay", "actor_lr", "critic_lr", "tau", "gamma")),
        {"warmup_episodes": 2},
        {"simulations": 1},
    ],
    ids=str,
)
def test_each_of_ddpgs_keys_changes_what_it_learns(setting):
    def learnt(**section):
        settings = SearchSettings(ddpg=section).agent_settings
        return search("ddpg", 4, lag=1, settings=settings).networks["critic.4.bias"]

    assert learnt(**setting) != learnt()


def test_random_search_takes_only_its_own_noise():
    ddpg = {"noise": 0.2, "tau": 0.1}
    assert SearchSettings(agent="random", ddpg=ddpg).agent_settings == {}
    own = SearchSettings(agent="random", ddpg=ddpg, random={"noise": 0.1})
    assert own.agent_settings == {"noise": 0.1}
    assert SearchSettings(agent="cem", ddpg=ddpg).agent_settings == {}


@pytest.mark.parametrize("name", ["ddpg", "surrogate", "evolution", "cem", "tpe"])
@pytest.mark.parametrize("guided", [True, False])
def test_a_learning_agent_improves_although_candidates_fail(name, guided):
    episodes = 30 if name in ("ddpg", "surrogate") else 80
    own, blind = (search(n, episodes, guided=guided, distort=failing) for n in (name, "random"))
    assert (
        np.mean(own.rewards[-10:]) > max(np.mean(blind.rewards), np.mean(own.rewards[:10])) + 0.05
    )


@pytest.mark.slow
def test_ddpg_beats_evolution_and_itself_with_networks_that_never_learn():
    def late_rewards(name, **settings):
        return np.mean(search(name, 40, task=MisjudgedChain(24), settings=settings).rewards[-10:])

    rivals = late_rewards("evolution"), late_rewards("ddpg", warmup_episodes=99)
    assert late_rewards("ddpg") > max(rivals) + 0.03


def test_saved_networks_improve_another_models_policy_at_once():
    networks = search("ddpg", 25, task=MisjudgedChain(12)).networks

    def first_rewards(**saved):
        task = MisjudgedChain(24, budget=0.3, seed=1)
        task.parts = lambda levels: task.scales * MisjudgedChain.parts(task, levels)
        task.reward = lambda levels: math.log(sum(task.parts(task.start)) / sum(task.parts(levels)))
        return np.mean(search("ddpg", 4, task=task, **saved).rewards)

    assert first_rewards(networks=networks) > 1.5 * first_rewards() > 0


def test_random_search_is_close_to_a_good_start():
    task = search("random", 60)
    actions = np.array([positions_of(task.space, levels) for levels in task.history])
    assert (actions - positions_of(task.space, task.start)).std() == pytest.approx(0.05, abs=0.01)


def test_the_job_the_budget_and_random_search_need_no_heavy_imports():
    script = (
        "import sys, automl.config.schema, automl.envs.budget, automl.envs.rewards\n"
        "import automl.agents.baselines\n"
        "assert not {'gymnasium', 'ray', 'torch'} & set(sys.modules)"
    )
    root = Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", script], cwd=root).returncode == 0


def test_what_is_unknown_or_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match="ddpg, surrogate, random"):
        search("ppo", 1)
    with pytest.raises(ValueError, match="amc preset simulates no episodes"):
        SearchSettings(ddpg={"preset": "amc", "simulations": 2})
