"""DDPG as an RLlib algorithm, on environments that are no search."""

import math
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback

from automl.agents.ddpg.algorithm import DDPG, DDPGConfig
from automl.errors import AutomlError


class Delayed(gymnasium.Env):
    """Three steps. Only the first action matters, and its reward comes with the last step."""

    observation_space = gymnasium.spaces.Box(-4.0, 4.0, (2,), np.float32)
    action_space = gymnasium.spaces.Box(0.0, 4.0, (1,), np.float32)

    def __init__(self, config=None):
        self._config = config or {}

    def reset(self, *, seed=None, options=None):
        self._step = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self._first, self._step = self._first if self._step else action.item(), self._step + 1
        ended, cut_off = self._step == 3, self._config.get("cut_off", False)
        reward = self._config.get("top", 1.0) - abs(self._first - 3) if ended else 0.0
        observation = np.array([self._step % 3, (self._first - 2) * (not ended)], np.float32)
        return observation, reward, ended and not cut_off, ended and cut_off, {}


def build(env_config=None, **settings):
    settings = {"hidden": 32, "train_batch_size_per_learner": 32, "tau": 0.2} | settings
    config = DDPGConfig().environment(Delayed, env_config=env_config or {}).debugging(seed=5)
    return config.training(**settings).build_algo()


def trained(algorithm, episodes):
    for _ in range(episodes):
        algorithm.train()
    return algorithm


def weights(algorithm):
    return np.concatenate([each.ravel() for each in algorithm.get_module().get_state().values()])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cut_off", "value"), [(False, 0.8**2), (True, 0.8**2 / (1 - 0.8**3))], ids=["ends", "cut off"]
)
def test_bellman_targets_carry_a_late_reward_back_to_the_first_action(cut_off, value):
    settings = {"warmup_episodes": 40, "random_episodes": 50, "updates_per_episode": 60}
    settings |= {"actor_lr": 7e-4, "critic_lr": 0.01, "tau": 0.3}
    module = trained(build({"cut_off": cut_off}, gamma=0.8, **settings), 46).get_module()
    action = module.act(torch.zeros(2))
    assert 2 + 2 * action.item() == pytest.approx(3, abs=0.3)
    assert module.critic(torch.cat([torch.zeros(2), action])).item() == pytest.approx(
        value, rel=0.2
    )


@pytest.mark.slow
def test_learns_pendulum():
    algorithm = DDPGConfig().environment("Pendulum-v1").debugging(seed=10).build_algo()
    envs = [gymnasium.make("Pendulum-v1") for _ in range(10)]
    rollouts = trained(algorithm, 20).play(envs, [0.0] * len(envs))
    assert np.mean([sum(each.rewards) for each in rollouts]) > -500  # Random play gets -1,200.


@pytest.fixture(scope="module")
def usual():
    return weights(trained(build(), 7))


@pytest.mark.parametrize(
    "setting",
    [
        {"gamma": 0.5},
        {"actor_lr": 0.1},
        {"critic_lr": 0.1},
        {"tau": 1.0},
        {"noise": 0.4},
        {"noise_decay": 0.1},
        {"replay_capacity": 3},
        {"warmup_episodes": 2},
        {"random_episodes": 0},
        {"updates_per_episode": 1},
        {"train_batch_size_per_learner": 8},
        {"grad_clip": 1e-3},
    ],
    ids=str,
)
def test_a_setting_is_honoured(usual, setting):
    assert not np.array_equal(weights(trained(build(**setting), 7)), usual)


def test_the_seed_decides_all_and_global_random_state_is_left_alone(usual):
    before = torch.get_rng_state().numpy(), np.random.get_state()
    np.testing.assert_equal(weights(trained(build(), 7)), usual)
    np.testing.assert_equal((torch.get_rng_state().numpy(), np.random.get_state()), before)


class OnEpisodes(RLlibCallback):
    def on_episode_end(self, **_):
        pass


def test_the_algorithms_own_callbacks_are_called():
    calls = []

    class Recorded(RLlibCallback):
        def on_algorithm_init(self, **_):
            calls.append("init")

        def on_train_result(self, **_):
            calls.append("result")

    trained(DDPGConfig().environment(Delayed).callbacks(Recorded).build_algo(), 1)
    assert calls == ["init", "result"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.training(lr=0.01), "lr. Set actor_lr and critic_lr"),
        (lambda config: config.training(num_epochs=3), "Set updates_per_episode"),
        (lambda config: config.env_runners(num_env_runners=2), "num_env_runners"),
        (lambda config: config.evaluation(evaluation_interval=1), "evaluation_interval"),
        (lambda config: config.environment(clip_rewards=True), "clip_rewards"),
        (lambda config: config.update_from_dict({"n_step": 3}), "n_step"),
        (lambda config: config.callbacks(OnEpisodes), "no env runners to call on_episode_end"),
        (lambda config: config.training(gamma=1.5), "gamma must be"),
        (lambda config: config.training(hidden=0), "hidden must be"),
        (lambda config: config.environment("CartPole-v1"), "bounded Box"),
    ],
)
def test_what_cannot_be_honoured_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        change(DDPGConfig().environment(Delayed)).build_algo()


def test_a_loss_that_is_not_finite_is_an_error():
    with pytest.raises(AutomlError, match=r"critic_loss is (nan|inf)"):
        trained(build({"top": math.inf}), 5)


def test_a_checkpoint_continues_identically(tmp_path):
    first = trained(build(replay_capacity=18), 8)
    second = DDPG.from_checkpoint(first.save_to_path(tmp_path))
    np.testing.assert_equal(weights(trained(second, 4)), weights(trained(first, 4)))
    assert second.train()["training_iteration"] == 13


def test_runs_under_tune_and_restores_from_its_checkpoint(shared_ray, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_DISABLE_SIGINT_HANDLER", "1")  # Tune never takes it away again.
    config = DDPGConfig().environment("Pendulum-v1").debugging(seed=1)
    config.training(warmup_episodes=1, updates_per_episode=2, tau=tune.grid_search([0.3]))
    run = tune.RunConfig(
        storage_path=str(tmp_path),
        stop={"training_iteration": 2},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
        verbose=0,
    )
    [result] = tune.Tuner(DDPG, param_space=config, run_config=run).fit()
    assert result.metrics["num_env_steps_sampled_lifetime"] == 400
    here = trained(config.training(tau=0.3).build_algo(), 2)
    restored = DDPG.from_checkpoint(result.checkpoint.path)
    assert weights(restored) == pytest.approx(weights(here), abs=1e-5)


@pytest.mark.slow
def test_trains_silently_and_without_ray(tmp_path):
    script = (
        "import ray\n"
        "from automl.agents.ddpg.algorithm import DDPGConfig\n"
        "config = DDPGConfig().environment('Pendulum-v1')\n"
        "algorithm = config.training(warmup_episodes=1, updates_per_episode=2).build_algo()\n"
        "assert 'critic_loss' in algorithm.train()['learners']['default_policy']\n"
        "algorithm.stop()\n"
        "assert not ray.is_initialized()"
    )
    variables = os.environ | {"HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())
