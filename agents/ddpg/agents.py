"""DDPG as a search's agent, in two presets: `dyna`, the default, and `amc`."""

import copy
import math
from collections import deque
from collections.abc import Container
from itertools import islice
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np
import torch

from automl.envs.compression import CompressionEnv
from automl.envs.protocol import Levels
from automl.envs.refinement import Neighbourhood, RefinementEnv
from automl.errors import InputError

from ..protocol import Agent, Networks, SearchProblem
from .algorithm import DDPG, DDPGConfig, Rollout

_NETWORKS = ("actor", "critic")
_DRAWS = 3
"""The most that are tried for one under which a new policy is better than the best so far."""
_CHECKED = 2
"""Of a draw's policies, how many have their reward predicted in full."""


def make_ddpg(
    problem: SearchProblem, *, seed: int, episodes: int, preset: str = "dyna", **settings: Any
) -> Agent:
    """The agent of a preset. `settings` are those of `search.ddpg`, and override the preset's."""
    presets = {"dyna": DynaAgent, "amc": AmcAgent}
    if preset not in presets:
        raise ValueError(f"unknown DDPG preset {preset!r}; choose from {', '.join(presets)}")
    return cast(Agent, presets[preset](problem, seed=seed, episodes=episodes, **settings))


class _DdpgAgent(Agent):
    """What both presets share: an RLlib algorithm, which starts from the saved networks."""

    def _build(
        self,
        problem: SearchProblem,
        env: gymnasium.Env[Any, Any],
        seed: int,
        transitions: int,
        settings: dict[str, Any],
    ) -> None:
        """`transitions` is the number that are stored for each episode."""
        if (first := problem.networks.get("actor.0.weight")) is not None:
            settings["hidden"] = len(first)
        settings["replay_capacity"] = settings.pop("replay_episodes") * transitions
        settings["train_batch_size_per_learner"] = settings.pop("batch_size")
        config = DDPGConfig().environment(lambda _: env).debugging(seed=seed).training(**settings)
        self._ddpg = cast(DDPG, config.build_algo())
        if problem.networks:
            self._load(problem.networks)

    def _load(self, networks: Networks) -> None:
        shapes = {name: tensor.shape for name, tensor in self.networks().items()}
        if shapes != {name: tensor.shape for name, tensor in networks.items()}:
            raise InputError(
                "The networks in search.start_from do not fit this release's agent. Start from "
                "another run, or choose another search.agent, which takes only its policy."
            )
        tensors = {name: torch.tensor(array) for name, array in networks.items()}
        targets = {f"target_{name}": tensor for name, tensor in tensors.items()}
        self._ddpg.module.load_state_dict(tensors | targets)

    def networks(self) -> Networks:
        state = self._ddpg.module.state_dict()
        return {name: state[name].numpy().copy() for name in state if name.startswith(_NETWORKS)}

    def close(self) -> None:
        self._ddpg.stop()


class _Proposal(NamedTuple):
    levels: Levels
    env: RefinementEnv
    rollout: Rollout
    before: float
    """The predicted reward of the policy that the episode began with."""
    gain: float


class DynaAgent(_DdpgAgent):
    """DDPG that learns from simulated episodes as well as measured ones (Sutton 1990, "Dyna").

    The actor improves the best policy so far, in a `RefinementEnv`. For each proposal one set of
    weights is drawn from the surrogate, some episodes are simulated under it, and the best whose
    policy is new is proposed. When its reward arrives, what the surrogate had not predicted is
    added to its last step.

    Args:
        problem: What to search.
        seed: Decides every random number.
        episodes: The length of the search, which makes no difference to this agent.
        simulations: Episodes under each draw. Their noise goes from none to twice `noise`.
        settings: `batch_size`, `replay_episodes`, and the attributes of `DDPGConfig`.
    """

    def __init__(
        self,
        problem: SearchProblem,
        *,
        seed: int,
        episodes: int,
        simulations: int = 6,
        **settings: Any,
    ) -> None:
        self._problem, self._rng = problem, np.random.default_rng([seed, 2])
        self._noise_factors = np.linspace(0, 2, simulations) if simulations > 1 else np.ones(1)
        self._near = self._around(problem.start)
        self._waiting: deque[_Proposal | None] = deque()
        self._unlearnt: list[Rollout] = []
        self._is_told = False
        defaults = {
            "gamma": 0.9,
            "noise": 0.1,
            "tau": 0.1,
            "hidden": 32,
            "actor_lr": 3e-3,
            "critic_lr": 1e-2,
            "warmup_episodes": 0,
            "random_episodes": 0,
            "updates_per_episode": 4,
            "batch_size": 256,
            "replay_episodes": 12,
        }
        env = RefinementEnv(self._near, problem.surrogate.weights)
        self._build(problem, env, seed, simulations * len(problem.start), defaults | settings)

    def ask(self, tried: Container[Levels]) -> Levels:
        surrogate = self._problem.surrogate
        # A saved agent's start is new to the surrogate, and is the first proposal.
        best = surrogate.best if self._is_told else self._problem.start
        if best != self._near.centre:
            self._near = self._around(best)
        found: list[_Proposal] = []
        for _ in range(_DRAWS):
            found += self._simulate(tried)
            if any(each.gain > 0 for each in found):
                break
        proposal = max(found, key=lambda each: each.gain) if found and best in tried else None
        if proposal:  # It is learnt from once its reward is known.
            self._unlearnt = [each for each in self._unlearnt if each is not proposal.rollout]
        self._waiting.append(proposal)
        return proposal.levels if proposal else best

    def tell(self, levels: Levels, reward: float) -> None:
        proposal, self._is_told = self._waiting.popleft(), True
        if proposal and proposal.levels == levels and math.isfinite(reward):
            unexplained = reward - proposal.before - proposal.rollout.ending["gain"]
            proposal.rollout.rewards[-1] += proposal.env.reward_of(unexplained)
            self._unlearnt.append(proposal.rollout)
        if self._unlearnt:
            self._ddpg.learn(self._unlearnt)
            self._unlearnt = []

    def _around(self, levels: Levels) -> Neighbourhood:
        problem = self._problem
        return Neighbourhood(
            problem.space, levels, problem.surrogate.parts, spends=problem.spends_leftover
        )

    def _simulate(self, tried: Container[Levels]) -> list[_Proposal]:
        """Plays under one draw from the surrogate, and returns the best few new policies."""
        near, surrogate = self._near, self._problem.surrogate
        weights = surrogate.draw(self._rng)
        env, factors = RefinementEnv(near, weights), self._noise_factors.tolist()
        rollouts = self._ddpg.play([copy.copy(env) for _ in factors], factors)
        self._unlearnt += rollouts
        best_first = sorted(rollouts, key=lambda each: -each.ending["gain"])
        policies = ((near.policy(each.ending["moves"], env.gains), each) for each in best_first)
        new = islice((pair for pair in policies if pair[0] not in tried), _CHECKED)
        # The environment adds up single moves, which is wrong where two meet in one layer.
        before = surrogate.predict(near.centre, weights)
        return [
            _Proposal(levels, env, rollout, before, surrogate.predict(levels, weights) - before)
            for levels, rollout in new
        ]


class AmcAgent(_DdpgAgent):
    """DDPG as in He et al. 2018, "AMC: AutoML for Model Compression and Acceleration".

    The actor chooses each slot's action outright, in a `CompressionEnv`, and learns only from
    measured episodes. Every step gets the episode's reward less a moving average, undiscounted.

    Args:
        problem: What to search.
        seed: Decides every random number.
        episodes: The length of the search. A quarter, and at most 100, are random.
        settings: `batch_size`, `replay_episodes`, and the attributes of `DDPGConfig`.
    """

    _AVERAGING = 0.5
    _FAILURE = -1.0

    def __init__(self, problem: SearchProblem, *, seed: int, episodes: int, **settings: Any):
        prior = problem.start if problem.is_guided else None
        self._env = CompressionEnv(
            problem.space, prior=prior, spend_leftover=problem.spends_leftover
        )
        self._waiting: deque[Rollout] = deque()
        self._average: float | None = None
        warmup = settings.get("warmup_episodes", 0 if problem.networks else min(episodes // 4, 100))
        defaults = {
            "gamma": 1.0,
            "noise": 0.5,
            "noise_decay": 0.95,
            "tau": 0.01,
            "hidden": 300,
            "actor_lr": 1e-4,
            "critic_lr": 1e-3,
            "warmup_episodes": warmup,
            "random_episodes": warmup,
            "batch_size": 64,
            "replay_episodes": 100,
        }
        self._build(problem, self._env, seed, len(problem.start), defaults | settings)

    def ask(self, tried: Container[Levels]) -> Levels:
        self._waiting += self._ddpg.play([self._env], [1.0])
        return cast(Levels, self._waiting[-1].ending["levels"])

    def tell(self, levels: Levels, reward: float) -> None:
        rollout, advantage = self._waiting.popleft(), self._FAILURE
        if not math.isnan(reward):
            average = reward if self._average is None else self._average
            advantage = reward - average
            self._average = average + self._AVERAGING * advantage
        self._ddpg.learn([rollout._replace(rewards=[advantage] * len(rollout.rewards))])
