"""The actor, the critic and their target copies."""

from typing import Any

import gymnasium
import numpy as np
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.utils import make_target_network
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from .columns import START, STEP
from .network import StepNetwork

Batch = dict[str, Any]

TARGET_SLOPE = "target_slope"
TARGET_ACTIONS = "target_actions"
SLOPE = "slope"
CURVATURE = "curvature"


class DDPGModule(TorchRLModule, TargetNetworkAPI):
    """A deterministic actor, and a critic that is a parabola in the action.

    The actor adds a correction to the suggested action. The critic gives the slope and curvature of
    the action's advantage at the target actor's choice: a few hundred rewards can pin down little
    more, and the slope is all that the actor needs. Actions lie in [0, 1].
    """

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    model_config: dict[str, int]

    def setup(self) -> None:
        inputs = gymnasium.spaces.flatdim(self.observation_space)
        actions = gymnasium.spaces.flatdim(self.action_space)
        hidden = self.model_config["hidden"]
        rng = np.random.default_rng([self.model_config["seed"], 0, 2])
        # The critic leans on its perceptron less: it could memorise so few rewards.
        self.actor = StepNetwork(inputs, hidden, actions, hidden**-0.5, rng)
        self.critic = StepNetwork(inputs, hidden, 2 * actions, 1 / hidden, rng)

    def make_target_networks(self) -> None:
        self.target_actor = make_target_network(self.actor)
        self.target_critic = make_target_network(self.critic)

    def get_target_network_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.actor, self.target_actor), (self.critic, self.target_critic)]

    def forward_target(self, batch: Batch) -> Batch:
        slope, _ = _criticise(self.target_critic, batch)
        return {TARGET_ACTIONS: _act(self.target_actor, batch), TARGET_SLOPE: slope}

    def _forward(self, batch: Batch, **kwargs: Any) -> Batch:
        return {Columns.ACTIONS: _act(self.actor, batch).clamp(0.0, 1.0)}

    def _forward_train(self, batch: Batch, **kwargs: Any) -> Batch:
        slope, curvature = _criticise(self.critic, batch)
        return {
            Columns.ACTIONS: _act(self.actor, batch),
            SLOPE: slope,
            CURVATURE: curvature,
            **self.forward_target(batch),
        }


def noise_scale(actions: Tensor) -> Tensor:
    """Explore less at the bottom of the range, where a step is a large part of what is left."""
    return (2 * actions.clamp(0.02, 1.0)) ** 0.5


def _act(actor: nn.Module, batch: Batch) -> Tensor:
    return batch[START] + actor(batch[Columns.OBS], batch[STEP])


def _criticise(critic: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    slope, curvature = critic(batch[Columns.OBS], batch[STEP]).chunk(2, dim=-1)
    # The parabola always has a peak, and starts nearly flat.
    return slope, nn.functional.softplus(2 * curvature) / 20
