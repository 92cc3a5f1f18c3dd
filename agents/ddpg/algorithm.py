"""DDPG as an RLlib algorithm."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from numpy.typing import NDArray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_LEARNER_GROUP, DEFAULT_MODULE_ID
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_list
from ray.rllib.utils.checkpoints import Checkpointable
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    EPISODE_RETURN_MEAN,
    LEARNER_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from automl.ray_private import InProcessAlgorithm, loopback_address, without_rllib_notices

from .config import DDPGConfig
from .module import DDPGModule
from .replay import TransitionBuffer

__all__ = ["DDPG", "DDPGConfig", "Rollout"]

Components = str | Collection[str] | None
Vector = NDArray[np.float32]

_PLAYING, _LEARNING = 0, 1
"""The streams of random numbers."""


class Rollout(NamedTuple):
    """An episode as it was played. Its rewards may be corrected before it is learnt from."""

    observations: list[Vector]
    actions: list[Vector]
    """In [-1, 1]."""
    rewards: list[float]
    ending: dict[str, Any]
    """The last step's `info`, and `terminated`."""


class DDPG(InProcessAlgorithm, Algorithm):
    """Deep deterministic policy gradient, for episodic tasks with a bounded Box of actions.

    Lillicrap et al. 2016, "Continuous Control with Deep Reinforcement Learning", with truncated
    normal noise for exploration. `DDPGConfig` lists the parameters.

    `train()` plays an episode and learns from it. A caller whose rewards arrive later uses `play`
    and `learn` itself. Either way all runs in this process, so Ray need not be running, and every
    random number follows from the seed.
    """

    config: DDPGConfig
    metrics: MetricsLogger

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with without_rllib_notices(), loopback_address():
            super().__init__(*args, **kwargs)

    @classmethod
    def get_default_config(cls) -> DDPGConfig:
        return DDPGConfig()

    def setup(self, config: Any) -> None:
        self._seed = config.seed or 0
        env = self.env_creator(EnvContext(config.env_config, worker_index=0))
        if env is None:
            raise ValueError("DDPG needs an environment: call DDPGConfig.environment()")
        box = env.action_space
        if not isinstance(box, gymnasium.spaces.Box) or not box.is_bounded():
            raise ValueError(f"the action space must be a bounded Box, not {box}")
        self._env, self._box = env, box
        self._replay = TransitionBuffer(config.replay_capacity)
        self._counts = {"played": 0, "learnt": 0}

        spec = config.get_rl_module_spec(
            spaces={DEFAULT_MODULE_ID: (self._env.observation_space, box)}
        )
        spec.model_config = {"hidden": config.hidden, "seed": self._seed}
        # Given a seed, RLlib's learner would reseed the whole process.
        unseeded = config.copy(copy_frozen=False).debugging(seed=None)
        self._learners = unseeded.build_learner_group(rl_module_spec=spec.as_multi_rl_module_spec())
        (module,) = self._learners.foreach_learner(lambda learner: learner.module)
        self.module: DDPGModule = module.get()[DEFAULT_MODULE_ID]

        # What the base class expects its own setup to have left behind.
        self.learner_group = self._learners
        self.env_runner_group = None
        self.callbacks = [callbacks() for callbacks in force_list(config.callbacks_class)]
        self.finish_setup()
        given = {"algorithm": self, "metrics_logger": self.metrics}
        functions = config.callbacks_on_algorithm_init
        make_callback("on_algorithm_init", self.callbacks, functions, kwargs=given)

    def training_step(self) -> None:
        [rollout] = self.play([self._env], [float(self.config.explore)])
        self.learn([rollout])
        steps, mean = (
            (ENV_RUNNER_RESULTS, key)
            for key in (NUM_ENV_STEPS_SAMPLED_LIFETIME, EPISODE_RETURN_MEAN)
        )
        window = self.config.metrics_num_episodes_for_smoothing
        self.metrics.log_value(steps, len(rollout.actions), reduce="lifetime_sum")
        self.metrics.log_value(mean, sum(rollout.rewards), reduce="mean", window=window)

    def play(
        self, envs: Sequence[gymnasium.Env[Any, Any]], noise_factors: Sequence[float]
    ) -> list[Rollout]:
        """Plays an episode in each environment, side by side, with its multiple of the noise."""
        rng = np.random.default_rng([self._seed, _PLAYING, self._counts["played"]])
        firsts = [self._flat(env.reset(seed=int(rng.integers(2**31)))[0]) for env in envs]
        rollouts = [Rollout([first], [], [], {}) for first in firsts]
        factors = np.array(noise_factors)
        while running := [n for n, rollout in enumerate(rollouts) if not rollout.ending]:
            observations = np.stack([rollouts[n].observations[-1] for n in running])
            actions = self._explore(observations, factors[running], rng)
            for n, action, scaled in zip(running, actions, self._scaled(actions), strict=True):
                observation, reward, terminated, truncated, info = envs[n].step(scaled)
                rollouts[n].observations.append(self._flat(observation))
                rollouts[n].actions.append(action)
                rollouts[n].rewards.append(float(reward))
                if terminated or truncated:
                    rollouts[n].ending.update(info, terminated=bool(terminated))
        self._counts["played"] += 1
        return rollouts

    def learn(self, rollouts: Sequence[Rollout]) -> None:
        """Stores the rollouts, which count as one episode, and after the warm-up updates."""
        config = self.config
        self._replay.add([_as_episode(rollout) for rollout in rollouts])
        self._counts["learnt"] += 1
        if self._counts["learnt"] < config.warmup_episodes:
            return
        size = config.train_batch_size_per_learner
        updates = config.updates_per_episode or len(rollouts[0].actions)
        rng = np.random.default_rng([self._seed, _LEARNING, self._counts["learnt"]])
        batch = self._replay.transitions(updates * size, rng).as_multi_agent()
        with torch.enable_grad():
            results = self._learners.update(batch=batch, minibatch_size=size)
        self.metrics.aggregate(results, key=LEARNER_RESULTS)

    @torch.no_grad()
    def _explore(
        self, observations: Vector, factors: NDArray[np.float64], rng: np.random.Generator
    ) -> Vector:
        config = self.config
        # `forward_inference` would spend ten times as long on switching the module's mode.
        means = self.module.act(torch.from_numpy(observations)).numpy()
        if self._counts["played"] < config.random_episodes and factors.all():
            return rng.uniform(-1.0, 1.0, means.shape).astype(np.float32)
        decay = config.noise_decay ** max(self._counts["played"] - config.warmup_episodes, 0)
        spreads = 2 * config.noise * decay * factors[:, None]
        actions = rng.normal(means, spreads)
        while (outside := np.abs(actions) > 1).any():
            actions[outside] = rng.normal(means, spreads)[outside]
        return actions.astype(np.float32)

    def _flat(self, observation: Any) -> Vector:
        if not isinstance(observation, np.ndarray):
            observation = gymnasium.spaces.flatten(self._env.observation_space, observation)
        return np.array(observation, dtype=np.float32).ravel()

    def _scaled(self, actions: Vector) -> NDArray[Any]:
        box = self._box
        shares = (actions.reshape(-1, *box.shape) + 1) / 2
        return (box.low + shares * (box.high - box.low)).astype(box.dtype)

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> DDPGModule | None:
        return self.module if module_id == DEFAULT_MODULE_ID else None

    def get_state(
        self, components: Components = None, *, not_components: Components = None, **kwargs: Any
    ) -> dict[str, Any]:
        """All that a newly built algorithm needs to carry on exactly as this one would."""
        state = {"counts": self._counts, "replay": self._replay.get_state()}
        if self.includes_component(COMPONENT_LEARNER_GROUP, components, not_components):
            state[COMPONENT_LEARNER_GROUP] = self._learners.get_state()
        # RLlib returns views of the live weights and lists.
        return copy.deepcopy(state) | {"iteration": self.iteration}

    def set_state(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)
        self._counts = state["counts"]
        self._replay.set_state(state["replay"])
        self.restore_iteration(state["iteration"])
        if COMPONENT_LEARNER_GROUP in state:
            self._learners.set_state(state[COMPONENT_LEARNER_GROUP])

    def get_checkpointable_components(self) -> list[tuple[str, Any]]:
        return [(COMPONENT_LEARNER_GROUP, self._learners)]

    def restore_from_path(self, path: Any, *args: Any, **kwargs: Any) -> None:
        # Skips the base class's hand-over of the weights to env runners.
        Checkpointable.restore_from_path(self, path, *args, **kwargs)

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        """There are none to restore."""
        return []


def _as_episode(rollout: Rollout) -> SingleAgentEpisode:
    terminated = rollout.ending["terminated"]
    return SingleAgentEpisode(
        observations=rollout.observations,
        actions=rollout.actions,
        rewards=list(rollout.rewards),
        terminated=terminated,
        truncated=not terminated,
        len_lookback_buffer=0,
    ).to_numpy()
