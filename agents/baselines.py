"""Random search, evolution and the cross-entropy method: the baselines that need only NumPy."""

import math
from collections.abc import Container

import numpy as np

from automl.envs.budget import positions_of
from automl.envs.moves import swap
from automl.envs.protocol import Levels

from .protocol import Agent, SearchProblem

_COLD_SPREAD = 0.15
_GUIDED_SPREAD = 0.06


class RandomSearch(Agent):
    """Random search (Bergstra and Bengio 2012, "Random Search for Hyper-Parameter Optimization").

    Actions are normal round the start if that is a good guess, and otherwise uniform.

    Args:
        problem: What to search.
        seed: Decides every random number.
        episodes: The length of the search, which makes no difference to this agent.
        noise: The standard deviation round the start, as a share of the action range.
    """

    def __init__(
        self, problem: SearchProblem, *, seed: int, episodes: int, noise: float = 0.05
    ) -> None:
        self._problem, self._noise, self._rng = problem, noise, np.random.default_rng(seed)

    def ask(self, tried: Container[Levels]) -> Levels:
        problem, rng = self._problem, self._rng
        start = positions_of(problem.space, problem.start)
        actions = rng.normal(start, self._noise) if problem.is_guided else rng.random(len(start))
        return problem.policy(actions)

    def tell(self, levels: Levels, reward: float) -> None:
        """It learns nothing."""


class Evolution(Agent):
    """Evolution by single swaps (Sieberling et al. 2024, "EvoPress").

    Each proposal is the best policy so far with one slot a step up and another a step down.

    Args:
        problem: What to search.
        seed: Decides every random number.
        episodes: The length of the search, which makes no difference to this agent.
    """

    def __init__(self, problem: SearchProblem, *, seed: int, episodes: int) -> None:
        self._problem, self._rng = problem, np.random.default_rng(seed)
        self._parent, self._best = problem.start, -math.inf
        for levels, reward in problem.surrogate.rewards.items():
            self.tell(levels, reward)

    def ask(self, tried: Container[Levels]) -> Levels:
        problem = self._problem
        if problem.start not in tried:
            return problem.start
        return swap(problem.space, self._parent, self._rng, spends=problem.spends_leftover)

    def tell(self, levels: Levels, reward: float) -> None:
        if reward > self._best:
            self._parent, self._best = levels, reward


class CrossEntropy(Agent):
    """The cross-entropy method (de Boer et al. 2005, "A Tutorial on the Cross-Entropy Method").

    Each slot's action is drawn from a normal distribution of its own, which is refitted to the
    best episodes after every generation.

    Args:
        problem: What to search.
        seed: Decides every random number.
        episodes: The length of the search, which makes no difference to this agent.
        population: The episodes in a generation.
        elites: How many of the best episodes so far the distributions are fitted to.
        noise: The first standard deviation, as a share of the action range. By default it is
            0.06 where the start is a good guess, and 0.15 elsewhere.
        smoothing: The share of the old deviation that a refit keeps. A few elites underestimate
            it, so without smoothing it would vanish before the mean has arrived.
    """

    def __init__(
        self,
        problem: SearchProblem,
        *,
        seed: int,
        episodes: int,
        population: int = 12,
        elites: int = 4,
        noise: float | None = None,
        smoothing: float = 0.7,
    ) -> None:
        self._problem, self._rng = problem, np.random.default_rng(seed)
        self._population, self._elite_count, self._smoothing = population, elites, smoothing
        self._means = np.array(positions_of(problem.space, problem.start))
        spread = noise or (_GUIDED_SPREAD if problem.is_guided else _COLD_SPREAD)
        self._spreads = np.full_like(self._means, spread)
        self._generation: list[tuple[Levels, float]] = []
        self._elites = list(problem.surrogate.rewards.items())

    def ask(self, tried: Container[Levels]) -> Levels:
        return self._problem.policy(self._rng.normal(self._means, self._spreads))

    def tell(self, levels: Levels, reward: float) -> None:
        self._generation.append((levels, reward))
        if len(self._generation) == self._population:
            self._refit()

    def _refit(self) -> None:
        scored = [each for each in self._elites + self._generation if not math.isnan(each[1])]
        self._elites = sorted(scored, key=lambda each: -each[1])[: self._elite_count]
        self._generation = []
        if self._elites:
            actions = np.array([positions_of(self._problem.space, e) for e, _ in self._elites])
            # About the old mean, so that the spread stays wide along a slope.
            found = np.sqrt(np.square(actions - self._means).mean(0))
            self._spreads = found + self._smoothing * (self._spreads - found)
            self._means = actions.mean(0)
