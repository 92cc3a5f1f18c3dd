"""The agents by name. Each is imported only when it is made, as RLlib takes seconds to load.

A new agent is one entry in `AGENTS`, which also makes it a choice for `search.agent`. If it has
settings, they are a section of the same name in `automl.config.schema.SearchSettings`.
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .protocol import Agent, SearchProblem


AGENTS: Mapping[str, str] = MappingProxyType(
    {
        "ddpg": "automl.agents.ddpg.agents:make_ddpg",
        "surrogate": "automl.agents.thompson:SurrogateSearch",
        "random": "automl.agents.baselines:RandomSearch",
        "evolution": "automl.agents.baselines:Evolution",
        "cem": "automl.agents.baselines:CrossEntropy",
        "tpe": "automl.agents.tpe:Tpe",
    }
)
"""Each is `module:callable`, called as `callable(problem, seed=..., episodes=..., **settings)`."""


def make_agent(
    name: str,
    problem: "SearchProblem",
    *,
    seed: int,
    episodes: int,
    settings: Mapping[str, Any],
) -> "Agent":
    """Makes the agent for a search of about `episodes` episodes. `settings` override its own."""
    if name not in AGENTS:
        raise ValueError(f"unknown agent {name!r}; choose from {', '.join(AGENTS)}")
    agent: Agent = resolve_name(AGENTS[name])(problem, seed=seed, episodes=episodes, **settings)
    return agent
