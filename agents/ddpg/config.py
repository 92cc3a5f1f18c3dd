"""DDPG's hyper-parameters. Each of RLlib's own settings is either honoured or refused."""

from itertools import product
from numbers import Real
from typing import Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils import force_list

from automl.ray_private import changed_settings

from .learner import DDPGLearner
from .module import DDPGModule

_RATES = ("actor_lr", "critic_lr", "tau", "noise", "noise_decay")
_COUNTS = {
    "hidden": 1,
    "replay_capacity": 1,
    "warmup_episodes": 0,
    "random_episodes": 0,
    "updates_per_episode": 1,
}
"""Each with its least value."""
_HONOURED = (
    *("env", "env_config", "seed", "explore", "gamma", "grad_clip", "grad_clip_by"),
    *("train_batch_size", "train_batch_size_per_learner", "log_gradients", "log_sys_usage"),
    *("callbacks_class", "callbacks_on_algorithm_init"),
    *("callbacks_on_train_result", "callbacks_on_checkpoint_loaded"),
    *("metrics_num_episodes_for_smoothing", "min_time_s_per_iteration"),
    *("min_sample_timesteps_per_iteration", "num_cpus_for_main_process", "placement_strategy"),
)
"""Of RLlib's settings."""
_ENV_RUNNER_HOOKS = (
    *("on_environment_created", "on_sample_end"),
    *("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end"),
)
_INSTEAD = {
    "lr": "Set actor_lr and critic_lr.",
    "minibatch_size": "Set train_batch_size_per_learner.",
    "num_epochs": "Set updates_per_episode.",
    "model_config": "Set hidden.",
}


class DDPGConfig(AlgorithmConfig):
    """DDPG's hyper-parameters: `DDPGConfig().environment(...).training(tau=0.01).build_algo()`.

    Besides what RLlib accepts, the environment may be a function from `env_config` to an instance.
    It plays and learns in one process, so RLlib's settings for env runners, remote learners,
    evaluation and connectors are refused.

    Attributes:
        gamma: The discount.
        train_batch_size_per_learner: Transitions in each gradient step.
        actor_lr: Adam's rate for the actor.
        critic_lr: Adam's rate for the critic.
        tau: How far the target networks move towards the trained ones in each gradient step.
        hidden: The width of each network's two hidden layers.
        noise: The exploration noise's first standard deviation, as a share of the action range.
        noise_decay: The factor on the noise for each episode after the warm-up.
        replay_capacity: How many of the latest transitions are learnt from.
        warmup_episodes: Episodes to gather before the first update.
        random_episodes: How many of the first episodes take uniformly random actions.
        updates_per_episode: Gradient steps after each episode. None is one for each of its steps.
    """

    def __init__(self, algo_class: type | None = None) -> None:
        from .algorithm import DDPG

        super().__init__(algo_class=algo_class or DDPG)
        self.actor_lr = 2e-3
        self.critic_lr = 4e-3
        self.tau = 0.02
        self.hidden = 64
        self.noise = 0.1
        self.noise_decay = 1.0
        self.replay_capacity = 100_000
        self.warmup_episodes = 5
        self.random_episodes = 5
        self.updates_per_episode: int | None = None

        self.gamma = 0.98
        self.train_batch_size = 128
        self.lr: Any = None
        self.log_sys_usage = False
        # The learner stops at a loss that is not finite, so RLlib need not search the gradients.
        self.torch_skip_nan_gradients = True

    def training(self, **settings: Any) -> Self:
        """Sets any of the attributes above, or RLlib's own training settings."""
        for name in (*_RATES, *_COUNTS):
            if name in settings:
                setattr(self, name, settings.pop(name))
        super().training(**settings)
        return self

    def validate(self) -> None:
        # To count a trial's resources, Tune has RLlib derive a config for evaluation from this.
        for name in () if self.in_evaluation else changed_settings(self, type(self)()):
            if name not in (*_RATES, *_COUNTS, *_HONOURED):
                advice = _INSTEAD.get(name, "Leave it at its default.")
                raise ValueError(f"DDPG does not use the setting {name}. {advice}")
        # RLlib also takes a function that makes the callbacks, so only an instance shows the class.
        classes = [type(make()) for make in force_list(self.callbacks_class)]
        for callbacks, hook in product(classes, _ENV_RUNNER_HOOKS):
            if getattr(callbacks, hook) is not getattr(RLlibCallback, hook):
                raise ValueError(f"DDPG has no env runners to call {hook}. Wrap the environment.")
        for name, least in (_COUNTS | {"train_batch_size_per_learner": 1}).items():
            value = getattr(self, name)
            is_open = value is None and name == "updates_per_episode"
            if not is_open and (not isinstance(value, int) or value < least):
                raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")
        for name in _RATES:
            if not (isinstance(value := getattr(self, name), Real) and 0 < float(value) <= 1):
                raise ValueError(f"{name} must be above 0 and at most 1, not {value!r}")
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, not {self.gamma!r}")
        super().validate()

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(module_class=DDPGModule)

    def get_default_learner_class(self) -> type[DDPGLearner]:
        return DDPGLearner
