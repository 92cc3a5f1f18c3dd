"""Every setting of a job, with its default."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from automl.agents.registry import AGENTS
from automl.config.budget import Budget
from automl.config.execution import ClusterSettings, LatencySettings, TimeLimit, WorkerSettings
from automl.config.inputs import DataSettings, ModelSettings
from automl.config.methods import (
    BitsSettings,
    ChannelSettings,
    CodebookSettings,
    MethodName,
    RankSettings,
)
from automl.config.section import Auto, Fraction, Section, number
from automl.config.sparsity import SparsitySettings
from automl.config.structure import DepthSettings, ResolutionSettings, TokensSettings
from automl.config.sweep import SweepSettings
from automl.config.task import TaskSettings
from automl.config.training import FinetuneSettings

Repair = Literal["none", "cached", "sequential"]
ExportFormat = Literal["pt2", "onnx", "hf", "gguf"]
_Rate = Annotated[float, Field(gt=0, le=1)]
if TYPE_CHECKING:
    AgentName = str
else:
    AgentName = Literal[tuple(AGENTS)]

MOST_CALIBRATION, MOST_REWARD = 1024, 4096
LAG = 8
"""The episodes in flight, unless a job has more workers than these would keep busy."""


class SampleSettings(Section):
    """How many samples each stage uses, at most. `auto` follows from the model's cost."""

    calibration: PositiveInt | Auto = "auto"
    """Training samples for the layers' statistics and for repair."""
    screening: PositiveInt | Auto = "auto"
    """Validation samples for a probe or an episode."""
    reward: PositiveInt | Auto = "auto"
    """Validation samples on which built models are compared."""
    test: PositiveInt | Auto | None = "auto"
    """Test samples for the report. `null` is the whole split."""
    batch_size: PositiveInt = 64
    """The samples that are scored at once."""

    @property
    def most_calibration(self) -> int:
        """What is set aside of the data, which is the same whatever the model."""
        return MOST_CALIBRATION if self.calibration == "auto" else self.calibration

    @property
    def most_reward(self) -> int:
        return MOST_REWARD if self.reward == "auto" else self.reward


class RepairSettings(Section):
    """How the weights of a model that may be delivered are refitted."""

    final: Repair = "sequential"
    """The kind of repair."""
    reconstruct: NonNegativeInt = 0
    """Passes of gradient reconstruction that `sequential` repair gives every later branch."""
    equalise: bool = True
    """Scales a language model's channels for rounding. The original's adapters then do not fit."""

    @property
    def equalises(self) -> bool:
        return self.equalise and self.final != "none"


class DdpgSettings(Section):
    """DDPG's preset, and overrides of its values, which `agents/ddpg/agents.py` gives."""

    preset: Literal["dyna", "amc"] = "dyna"
    """`dyna` learns mostly from simulated episodes. `amc` is the agent of AMC (He et al., 2018)."""
    simulations: PositiveInt | None = None
    """Simulated episodes for each draw of the surrogate: 6. `amc` has none."""
    gamma: Annotated[float, Field(ge=0, le=1)] | None = None
    """The discount: 0.9, or 1 for `amc`."""
    warmup_episodes: NonNegativeInt | None = None
    """Rewards before the first update: 0, or for `amc` a quarter, up to 100, which are random."""
    noise: _Rate | None = None
    """Exploration noise, as a share of the action range: 0.1, or 0.5 for `amc`."""
    noise_decay: _Rate | None = None
    """Its factor for each draw: 1. For `amc`, 0.95 for each episode."""
    actor_lr: _Rate | None = None
    """Adam's rate for the actor: 0.003, or 0.0001 for `amc`."""
    critic_lr: _Rate | None = None
    """Adam's rate for the critic: 0.01, or 0.001 for `amc`."""
    updates_per_episode: PositiveInt | None = None
    """Updates after each reward: 4, or for `amc` one for each slot."""
    batch_size: PositiveInt | None = None
    """Transitions in an update: 256, or 64 for `amc`."""
    hidden: PositiveInt | None = None
    """The width of the two hidden layers: 32, or 300 for `amc`."""
    tau: _Rate | None = None
    """How far the target networks follow in an update: 0.1, or 0.01 for `amc`."""
    replay_episodes: PositiveInt | None = None
    """The latest draws that are learnt from: 12. For `amc`, 100 episodes."""

    @model_validator(mode="after")
    def _only_dyna_simulates(self) -> Self:
        if self.preset == "amc" and self.simulations is not None:
            raise ValueError("the amc preset simulates no episodes. Remove simulations")
        return self


class RandomSettings(Section):
    """Overrides of random search's defaults, which `RandomSearch` gives and explains."""

    noise: _Rate | None = None
    """The standard deviation round the prior, as a share of the action range: 0.05."""


class CemSettings(Section):
    """Overrides of the cross-entropy method's defaults, which `CrossEntropy` gives and explains."""

    population: PositiveInt | None = None
    """Episodes in a generation: 12."""
    elites: PositiveInt | None = None
    """How many of the best it is refitted to: 4."""
    noise: _Rate | None = None
    """The first standard deviation: 0.06 with the prior, else 0.15."""
    smoothing: Fraction | None = None
    """The share of the old standard deviation that a refit keeps: 0.7."""


class TpeSettings(Section):
    """Overrides of TPE's defaults, which `Tpe` gives and explains."""

    reach: _Rate | None = None
    """How far it looks on either side of the prior: 0.15."""


class SearchSettings(Section):
    """The agent, its reward, and how long it searches."""

    agent: AgentName = "ddpg"
    """What proposes the policies."""
    episodes: NonNegativeInt | Auto = "auto"
    """How many policies it proposes. `auto` follows the effort."""
    patience: PositiveInt | Auto | None = "auto"
    """Episodes without a gain that pays, after which no new round begins. `null` never stops."""
    seed: NonNegativeInt = 0
    """Of the agent's proposals."""
    reward: Literal["accuracy", "flops", "sparsity", "fidelity"] = "accuracy"
    """What the search maximises. `fidelity` never looks at labels."""
    tolerance: Fraction = 0.15
    """The error below which the `flops` reward counts only FLOPs."""
    candidate_steps: NonNegativeInt | Auto = "auto"
    """Steps of fine-tuning before each reward. The delivered model gets at least as many."""
    prior: bool = True
    """Whether the agent starts from the prior, or knows nothing of the slots' sensitivity."""
    start_from: str | None = None
    """A run, or its `agent.safetensors`, whose agent this one starts from."""
    lag: PositiveInt | Auto = "auto"
    """Episodes in flight; more workers than this sit idle. `auto` is at least 8."""
    ddpg: DdpgSettings = DdpgSettings()
    random: RandomSettings = RandomSettings()
    cem: CemSettings = CemSettings()
    tpe: TpeSettings = TpeSettings()

    @property
    def preset(self) -> str | None:
        return self.ddpg.preset if self.agent == "ddpg" else None

    @property
    def agent_settings(self) -> dict[str, Any]:
        """What the job sets in the chosen agent's section."""
        section: Section = getattr(self, self.agent, Section())
        return section.model_dump(exclude_none=True)


class ExportSettings(Section):
    """The files that the delivered model is written as."""

    formats: list[Literal[ExportFormat, Auto]] = ["pt2", "onnx"]
    """`auto`, given alone, is `hf` for a language model and else `onnx`. One that cannot be written
    fails the run."""
    opset: Annotated[int, Field(ge=18)] = 18
    """Of `model.onnx`."""
    batch_size: PositiveInt | None = None
    """Fixes the batch size of `model.onnx` and `model.pt2`."""
    free_axes: bool = True
    """Whether their other sizes are free, or fixed at those of the job's data."""
    ort_operators: bool | Auto = "auto"
    """Whether `model.onnx` may use ONNX Runtime's own operators. `auto` allows them if linear
    layers and embeddings hold most parameters, unless `bits.activations` is `symmetric`."""
    vllm: bool | Literal["fast", Auto] = "auto"
    """Whether an `hf` folder must load in vLLM, or also run on its fast kernels."""
    float_gguf: str | None = None
    """The model as a GGUF file in float, whose names and settings `model.gguf` then takes."""


class Job(Section):
    """A job file: the model, its data, how to compress it, and where to run."""

    format: Literal[3] = 3
    """The version of the settings. A run's `job.yaml` states it, and so keeps its meaning when
    defaults change."""
    name: str | None = None
    """The report's title, in place of the model's name."""
    model: ModelSettings
    data: DataSettings = DataSettings()
    task: TaskSettings = TaskSettings()
    compress: Annotated[list[Literal[MethodName, Auto]], Field(min_length=1)] = ["auto"]
    """The methods, with at most one of `bits` and `codebook`. `auto` picks those that can lower the
    costs in `budget`."""
    channels: ChannelSettings = ChannelSettings()
    depth: DepthSettings = DepthSettings()
    resolution: ResolutionSettings = ResolutionSettings()
    tokens: TokensSettings = TokensSettings()
    rank: RankSettings = RankSettings()
    sparsity: SparsitySettings = SparsitySettings()
    bits: BitsSettings = BitsSettings()
    codebook: CodebookSettings = CodebookSettings()
    budget: Budget = Budget()
    effort: Literal["quick", "standard", "thorough", Auto] = "auto"
    """How much work a search does. `auto` is `thorough` where workers have GPUs, else
    `standard`."""
    latency: LatencySettings = LatencySettings()
    samples: SampleSettings = SampleSettings()
    repair: RepairSettings = RepairSettings()
    search: SearchSettings = SearchSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    workers: WorkerSettings = WorkerSettings()
    time_limit: TimeLimit | None = None
    """For the whole search or sweep: seconds, or such as `90s`, `10m` or `1h30m`."""
    export: ExportSettings = ExportSettings()
    cluster: ClusterSettings = ClusterSettings()
    sweep: SweepSettings | None = None

    @property
    def delivery_steps(self) -> int:
        """The delivered model is fine-tuned at least as long as the candidates that were ranked."""
        return max(number(self.finetune.steps), number(self.search.candidate_steps))

    @property
    def training_steps(self) -> int:
        """The most that the delivered model is trained for, be it by recovery."""
        return max(self.delivery_steps, number(self.finetune.recovery))

    @property
    def trains_from_scratch(self) -> bool:
        return "sparsity" in self.compress and self.sparsity.training == "scratch"

    @property
    def learns_masks(self) -> bool:
        return "sparsity" in self.compress and self.sparsity.training != "fixed"

    @property
    def cut_multiple(self) -> int:
        """What widths are cut to multiples of. With no cuts it is 0, which any number divides."""
        return self.channels.multiple if "channels" in self.compress else 0

    @property
    def quantiser(self) -> str | None:
        """The method that sets the weights' levels."""
        return min({"bits", "codebook"} & set(self.compress), default=None)

    @model_validator(mode="after")
    def _trains_on_the_device(self) -> Self:
        if self.workers.offload is True and self.training_steps:
            raise ValueError(
                "workers.offload keeps the weights off the GPU, where fine-tuning needs them. "
                "Turn it off, or set finetune.steps and search.candidate_steps to 0"
            )
        return self

    @model_validator(mode="after")
    def _quick_has_no_agent(self) -> Self:
        if self.effort == "quick" and number(self.search.episodes):
            raise ValueError("effort=quick runs no episodes. Set search.episodes=auto")
        return self

    @model_validator(mode="after")
    def _methods_differ(self) -> Self:
        if len(set(self.compress)) < len(self.compress):
            raise ValueError("compress names a method twice")
        if "auto" in self.export.formats and len(self.export.formats) > 1:
            raise ValueError("auto picks the format itself. Give it alone in export.formats")
        if "auto" in self.compress and len(self.compress) > 1:
            raise ValueError("auto picks the methods itself. Give it alone in compress")
        return self
