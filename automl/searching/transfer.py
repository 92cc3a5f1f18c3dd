"""Saving what an agent has learnt, and carrying it over to another budget or model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from automl.agents.protocol import Networks, SearchProblem
from automl.config.schema import SearchSettings
from automl.envs.budget import bisect_budget, fit, nearest_level, positions_of, spend
from automl.envs.protocol import Levels
from automl.errors import InputError
from automl.methods.budgeted import BudgetedSpace
from automl.methods.space import Space
from automl.runs.episodes import AGENT_FILE, SavedAgent, SavedStep
from automl.runs.storage.store import Store

_SMALLEST_POSITION = 0.02
_POWERS = np.geomspace(1 / 8, 8, 129)


class SearchStart(NamedTuple):
    """The space that an agent searches, and the prior in it."""

    space: BudgetedSpace
    prior: Levels
    spends_leftover: bool = True


def save_agent(
    store: Store,
    search: SearchSettings,
    start: SearchStart,
    problem: SearchProblem,
    networks: Networks,
    episodes: int,
) -> None:
    """Writes agent.safetensors."""
    surrogate = problem.surrogate
    actions, scales = positions_of(start.space, surrogate.best), surrogate.weights.log_scales
    saved = SavedAgent(
        agent=search.agent,
        episodes=episodes,
        steps=learnt_steps(start, actions, scales.clip(-20, 20).tolist()),
        prior=search.prior,
        preset=search.preset,
        networks=dict(networks),
    )
    store.write(AGENT_FILE, saved.dump())


def learnt_steps(
    start: SearchStart, actions: Sequence[float], log_scales: Sequence[float]
) -> tuple[SavedStep, ...]:
    """For each slot, what was learnt of it, its prior position and its traits."""
    space, priors = start.space, positions_of(start.space, start.prior)
    rows = zip(space.slots, _traits(space), actions, priors, log_scales, strict=True)
    return tuple(
        SavedStep(method=s.method, slot=s.name, traits=t, action=a, prior=p, log_scale=scale)
        for s, t, a, p, scale in rows
    )


def require_same_methods(saved: SavedAgent, space: Space) -> None:
    """Raises InputError if the space has a method that the saved agent did not search."""
    known = sorted({step.method for step in saved.steps})
    if new := sorted({slot.method for slot in BudgetedSpace(space, {}).slots} - set(known)):
        raise InputError(
            f"The agent in search.start_from searched {' and '.join(known)}, and knows nothing of "
            f"{new[0]}. Give one from a search with compress=[{', '.join(new)}], or none."
        )


def with_usable_networks(saved: SavedAgent, search: SearchSettings) -> SavedAgent:
    """The saved agent, without its networks if they are those of another kind of agent."""
    if (saved.agent, saved.preset) != (search.agent, search.preset):
        return saved.model_copy(update={"networks": {}})
    first = saved.networks.get("actor.0.weight")
    if first is not None and search.ddpg.hidden not in (None, len(first)):
        raise InputError(
            f"The networks in search.start_from have {len(first)} hidden units, and "
            f"search.ddpg.hidden is {search.ddpg.hidden}. Remove that setting."
        )
    return saved


def carried_scales(saved: SavedAgent, start: SearchStart) -> list[float]:
    """The factors on the slots' errors that the saved agent found, as logarithms."""
    return [step.log_scale for step in _most_alike(saved, start.space)]


def _most_alike(saved: SavedAgent, space: BudgetedSpace) -> list[SavedStep]:
    """For each slot, the saved one of its method that is most like it."""
    return [
        min(
            (step for step in saved.steps if step.method == slot.method),
            key=lambda step: _distance(step.traits, traits),
        )
        for slot, traits in zip(space.slots, _traits(space), strict=True)
    ]


def carried_over(saved: SavedAgent, start: SearchStart, *, corrects_prior: bool) -> Levels:
    """The policy that a saved agent suggests for a new search.

    Each slot gets the action of the saved slot most like it, scaled to the new budget. With
    `corrects_prior`, what carries over is how far the agent had moved from its own prior.
    """
    space, actions = start.space, []
    priors = positions_of(space, start.prior)
    for like, prior in zip(_most_alike(saved, space), priors, strict=True):
        actions.append(prior + like.action - like.prior if corrects_prior else like.action)
    actions = [min(max(action, _SMALLEST_POSITION), 1.0) for action in actions]
    if start.spends_leftover:
        return spend(space, fit(space, _bent_to_fit(space, actions)))
    return _nearest_levels(space, actions)


def _bent_to_fit(space: BudgetedSpace, actions: Sequence[float]) -> list[float]:
    """Raises all actions to one power, so that the slots which the agent spared shrink last."""

    def bent(index: int) -> list[float]:
        return [float(action ** _POWERS[index]) for action in actions]

    last = len(_POWERS) - 1
    index = bisect_budget(
        space,
        lambda index: _nearest_levels(space, bent(index)),
        cheap=last,
        dear=-1,
        middle=lambda cheap, dear: (cheap + dear + 1) // 2,
        steps=last,
    )
    return bent(last if index is None else index)


def _nearest_levels(space: BudgetedSpace, actions: Sequence[float]) -> Levels:
    return tuple(nearest_level(*each) for each in zip(space.positions, actions, strict=True))


def _distance(saved: Mapping[str, float], own: Mapping[str, float]) -> float:
    return sum(abs(saved[name] - own[name]) for name in own if name in saved)


def _traits(space: BudgetedSpace) -> list[dict[str, float]]:
    """What each slot is like, from 0 to 1, relative to the other slots of its method."""
    layers = {layer.name: layer for layer in space.space.weights}
    traits: dict[int, dict[str, float]] = {}
    for method in dict.fromkeys(slot.method for slot in space.slots):
        slots = {index: slot for index, slot in enumerate(space.slots) if slot.method == method}
        first = [layers[slot.layers[0]] for slot in slots.values()]
        columns = {
            "place": np.arange(len(slots)) + 0.5,
            "inputs": np.array([layer.weight_shape[layer.input_dim] for layer in first]),
            "outputs": np.array([layer.weight_shape[layer.output_dim] for layer in first]),
            "kernel": np.array([layer.kernel for layer in first]),
            "stride": np.array([layer.stride for layer in first]),
            "linear": np.array([layer.kind == "linear" for layer in first]),
            "shared": np.array([len(slot.layers) > 1 for slot in slots.values()]),
            "activation": np.array([slot.name.endswith(":input") for slot in slots.values()]),
        }
        for row, index in enumerate(slots):
            traits[index] = {
                n: round(float(c[row] / max(c.max(), 1)), 4) for n, c in columns.items()
            }
    return [traits[index] for index in range(len(space.slots))]
