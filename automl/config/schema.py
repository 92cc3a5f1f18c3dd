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
    screening: PositiveInt | Auto = "auto"
    reward: PositiveInt | Auto = "auto"
    test: PositiveInt | Auto | None = "auto"
    """None is the whole split."""
    batch_size: PositiveInt = 64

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
    reconstruct: NonNegativeInt = 0
    """Passes of gradient reconstruction that `sequential` repair gives every later branch."""


class DdpgSettings(Section):
    """DDPG's preset, and overrides of its values, which `agents/ddpg/agents.py` gives."""

    preset: Literal["dyna", "amc"] = "dyna"
    simulations: PositiveInt | None = None
    gamma: Annotated[float, Field(ge=0, le=1)] | None = None
    warmup_episodes: NonNegativeInt | None = None
    noise: _Rate | None = None
    noise_decay: _Rate | None = None
    actor_lr: _Rate | None = None
    critic_lr: _Rate | None = None
    updates_per_episode: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    hidden: PositiveInt | None = None
    tau: _Rate | None = None
    replay_episodes: PositiveInt | None = None

    @model_validator(mode="after")
    def _only_dyna_simulates(self) -> Self:
        if self.preset == "amc" and self.simulations is not None:
            raise ValueError("the amc preset simulates no episodes. Remove simulations")
        return self


class RandomSettings(Section):
    """Overrides of random search's defaults, which `RandomSearch` gives and explains."""

    noise: _Rate | None = None


class CemSettings(Section):
    """Overrides of the cross-entropy method's defaults, which `CrossEntropy` gives and explains."""

    population: PositiveInt | None = None
    elites: PositiveInt | None = None
    noise: _Rate | None = None
    smoothing: Fraction | None = None


class TpeSettings(Section):
    """Overrides of TPE's defaults, which `Tpe` gives and explains."""

    reach: _Rate | None = None


class SearchSettings(Section):
    """The agent, its reward, and how long it searches."""

    agent: AgentName = "ddpg"
    episodes: NonNegativeInt | Auto = "auto"
    patience: PositiveInt | Auto | None = "auto"
    """Episodes without a gain that pays, after which no new round begins. None never stops."""
    seed: NonNegativeInt = 0
    reward: Literal["accuracy", "flops", "sparsity", "fidelity"] = "accuracy"
    tolerance: Fraction = 0.15
    candidate_steps: NonNegativeInt | Auto = "auto"
    prior: bool = True
    start_from: str | None = None
    lag: PositiveInt | Auto = "auto"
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
    """`auto` is the one that such a model is served in."""
    opset: Annotated[int, Field(ge=18)] = 18
    batch_size: PositiveInt | None = None
    free_axes: bool = True
    ort_operators: bool | Auto = "auto"
    """Whether model.onnx may use the n-bit operators that only ONNX Runtime has."""
    vllm: bool | Literal["fast", Auto] = "auto"
    """Whether an hf folder must load in vLLM, or also run on its fast kernels."""
    float_gguf: str | None = None
    """The model as a GGUF file in float, whose names and settings model.gguf then takes."""


class Job(Section):
    """A job file: the model, its data, how to compress it, and where to run."""

    format: Literal[3] = 3
    name: str | None = None
    model: ModelSettings
    data: DataSettings = DataSettings()
    task: TaskSettings = TaskSettings()
    compress: Annotated[list[Literal[MethodName, Auto]], Field(min_length=1)] = ["auto"]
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
    latency: LatencySettings = LatencySettings()
    samples: SampleSettings = SampleSettings()
    repair: RepairSettings = RepairSettings()
    search: SearchSettings = SearchSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    workers: WorkerSettings = WorkerSettings()
    time_limit: TimeLimit | None = None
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
