"""DDPG's hyper-parameters."""

from typing import Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from .learner import DDPGLearner
from .module import DDPGModule

_COUNTS = (
    "lag",
    "warmup_episodes",
    "updates_per_episode",
    "batch_size",
    "hidden",
    "replay_episodes",
)
_RATES = ("noise", "noise_decay", "actor_lr", "critic_lr", "tau")
SETTINGS = (*_COUNTS, *_RATES)
_COLD_NOISE = 0.15
_GUIDED_NOISE = 0.06
_LEAST_NOISE_SHARE = 0.1


class DDPGConfig(AlgorithmConfig):
    """Configures `DDPG`: `DDPGConfig().environment(...).training(lag=4).build_algo()`.

    Besides what RLlib accepts, the environment may be a function from `env_config` to an instance.

    Attributes:
        lag: Episode k is proposed from the rewards of the episodes up to k - lag.
        warmup_episodes: Rewards to gather before the first update.
        noise: First deviation of the exploration noise, as a share of the action range. None
            chooses it by whether the environment makes suggestions.
        noise_decay: Factor on the noise per episode, until a tenth of it is left.
        actor_lr: The actor's step, in units of the present noise.
        critic_lr: Adam's rate for the critic.
        updates_per_episode: Gradient steps after each new reward.
        batch_size: Whole episodes in each gradient step.
        hidden: Width of the networks' hidden layer.
        tau: How far the target networks move towards the trained ones in each gradient step.
        replay_episodes: How many of the latest episodes are learnt from.
    """

    def __init__(self, algo_class: type | None = None) -> None:
        from .algorithm import DDPG  # which in turn names this class as its default config

        super().__init__(algo_class=algo_class or DDPG)
        self.lag = 1
        self.warmup_episodes = 8
        self.noise: float | None = None
        self.noise_decay = 0.992
        self.actor_lr = 0.12
        self.critic_lr = 0.02
        self.updates_per_episode = 4
        self.batch_size = 32
        self.hidden = 32
        self.tau = 0.5
        self.replay_episodes = 48
        self.num_env_runners = 0
        self.log_sys_usage = False
        # Rewards are ranked before use, so gradients are finite and need no search for NaN.
        self.torch_skip_nan_gradients = True

    def training(self, **settings: Any) -> Self:
        """Set any of the attributes above, or RLlib's own training settings."""
        for name in SETTINGS:
            if name in settings:
                setattr(self, name, settings.pop(name))
        super().training(**settings)
        return self

    def validate(self) -> None:
        super().validate()
        for name in _COUNTS:
            value, least = getattr(self, name), 0 if name == "warmup_episodes" else 1
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
        for name in _RATES:
            value = getattr(self, name)
            if not (0 < value <= 1 if value is not None else name == "noise"):
                raise ValueError(f"{name} must be above 0 and at most 1, not {value!r}")
        if self.num_env_runners or self.num_learners or self.evaluation_interval:
            raise ValueError("DDPG plays and learns in one process, without evaluation runners")

    def noise_at(self, episode: int, *, guided: bool) -> float:
        """The exploration noise's deviation in an episode with or without suggestions."""
        first = self.noise or (_GUIDED_NOISE if guided else _COLD_NOISE)
        return first * max(self.noise_decay**episode, _LEAST_NOISE_SHARE)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=DDPGModule)

    def get_default_learner_class(self) -> type[DDPGLearner]:
        return DDPGLearner
