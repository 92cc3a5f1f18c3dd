"""The DDPG algorithm behind the search's `Agent` protocol."""

from collections.abc import Mapping
from typing import Any, cast

import gymnasium

from .algorithm import DDPG
from .config import SETTINGS, DDPGConfig

_FINAL_NOISE_SHARE = 0.2


class DDPGAgent:
    """Runs DDPG on a live environment, with its noise timed to the length of the search."""

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        *,
        seed: int,
        episodes: int,
        lag: int,
        settings: Mapping[str, float | int],
    ) -> None:
        if unknown := sorted(set(settings) - set(SETTINGS)):
            raise ValueError(f"unknown DDPG settings {unknown}; choose from {', '.join(SETTINGS)}")
        config = DDPGConfig().environment(lambda _: env).debugging(seed=seed)
        config.training(lag=lag, noise_decay=_FINAL_NOISE_SHARE ** (1 / max(episodes, 1)))
        self._algorithm = cast(DDPG, config.training(**settings).build_algo())

    def run_episode(self) -> None:
        self._algorithm.train()

    def learnt_actions(self) -> list[float]:
        return [action.item() for action in self._algorithm.noiseless_actions()]

    def close(self) -> None:
        self._algorithm.stop()
