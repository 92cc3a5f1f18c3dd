"""DDPG's control: the same surrogate and the same moves, with no network."""

from collections.abc import Container

import numpy as np

from automl.envs.protocol import Levels
from automl.envs.refinement import Neighbourhood

from .protocol import Agent, SearchProblem

_DRAWS = 3


class SurrogateSearch(Agent):
    """Thompson sampling (Thompson 1933) on the surrogate: DDPG's search without its networks.

    Under weights drawn from the surrogate, each slot of the best policy so far takes the move of
    the highest advantage, where DDPG asks its actor.

    Args:
        problem: What to search.
        seed: Decides every random number.
        episodes: The length of the search, which makes no difference to this agent.
    """

    def __init__(self, problem: SearchProblem, *, seed: int, episodes: int) -> None:
        self._problem, self._rng = problem, np.random.default_rng([seed, 2])
        self._near: Neighbourhood | None = None

    def ask(self, tried: Container[Levels]) -> Levels:
        problem, surrogate = self._problem, self._problem.surrogate
        if problem.start not in tried:
            return problem.start
        if self._near is None or self._near.centre != surrogate.best:
            space, spends = problem.space, problem.spends_leftover
            self._near = Neighbourhood(space, surrogate.best, surrogate.parts, spends=spends)
        near = self._near
        for _ in range(_DRAWS):
            gains = near.gains(surrogate.draw(self._rng))
            moves = (gains - near.price(gains) * near.costs).argmax(1)
            levels = near.policy(near.balanced(moves, gains, 1.0 - near.fraction), gains)
            if levels not in tried:
                break
        return levels

    def tell(self, levels: Levels, reward: float) -> None:
        """The surrogate has been told."""
