"""Agents by name. Each is imported only when asked for, because RLlib takes seconds to load."""

from collections.abc import Mapping
from typing import Any

import gymnasium

from .protocol import Agent


def make_agent(
    name: str,
    env: gymnasium.Env[Any, Any],
    *,
    seed: int,
    episodes: int,
    lag: int,
    settings: Mapping[str, float | int],
) -> Agent:
    """Make the agent for a search of about `episodes` episodes.

    `settings` override DDPG's hyper-parameters; random search reads `noise`, and the others none.
    """
    if name == "ddpg":
        from .ddpg.agent import DDPGAgent

        return DDPGAgent(env, seed=seed, episodes=episodes, lag=lag, settings=settings)
    if name == "random":
        from .random_search import RandomSearch

        return RandomSearch(env, seed=seed, lag=lag, noise=settings.get("noise"))
    if name == "cem":
        from .cross_entropy import CrossEntropy

        return CrossEntropy(env, seed=seed, lag=lag)
    if name == "tpe":
        from .tpe import Tpe

        return Tpe(env, seed=seed, lag=lag)
    raise ValueError(f"unknown agent {name!r}; choose from ddpg, random, cem, tpe")
