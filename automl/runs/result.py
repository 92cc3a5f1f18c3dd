"""result.json: every figure that a report shows."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from automl.errors import AutomlError, BudgetError
from automl.runs.latency import LatencyTarget, Machine
from automl.runs.migrations import upgraded_metric
from automl.runs.record import Part, Record

RESULT_FILE = "result.json"
REPORT_FILE = "report.html"
JOB_FILE = "job.yaml"
MODEL_FOLDER = "model"
FRONT_FOLDER = "front"
CLEAR_ERRORS = 2.0
"""A gain of so many standard errors is taken for more than chance."""

Origin = Literal["agent", "prior", "uniform", "policy", "training"]
Quantiser = Literal["quantize_dynamic", "quantize_static"]


class MetricInfo(Part):
    """What the scores measure, and how a report reads them. Each task declares its own."""

    name: str
    higher_is_better: bool
    is_share: bool
    """Whether scores lie in 0..1 and read best as percentages."""
    meaning: str = ""
    """Its entry among the report's terms."""
    large_drop: float | None = None
    """The least large loss, where the verdict's rule for all scores would misjudge it."""
    counts_answers: bool = True
    """Whether a share is one of right answers. Its losses, as an error rate's, are in points."""
    decibels: tuple[float, float] | None = None
    """For a score in decibels: an exact copy's, and the lowest that still passes for one."""
    closeness: str = ""
    """What one minus the divergence is, if that has a name."""
    changes: str = "The test samples whose output moved most."
    """The caption of the examples that changed, where answers are not classes."""

    def brief(self) -> dict[str, Any]:
        return self.model_dump(include={"name", "higher_is_better", "is_share"})

    def drop(self, before: float, after: float) -> float:
        """How much worse the score has become."""
        return before - after if self.higher_is_better else after - before


class Timing(Part):
    """A model's latency over the original's, measured in turns: the median and the quartiles."""

    original_ms: float
    share: float
    low: float
    high: float

    @property
    def ms(self) -> float:
        return self.share * self.original_ms


class LatencyBasis(Part):
    """The runtime and machine that a latency budget refers to."""

    target: LatencyTarget
    machine: Machine
    is_local: bool
    """Whether models could be timed on that machine. If not, latency is only predicted."""


class Point(Part):
    """A policy on the trade-off front, as the search saw it. front/NAME.txt is its ratio list."""

    name: str
    values: tuple[int, ...]
    cost: dict[str, float]
    score: float | None
    divergence: float
    ratios: tuple[float, ...] = ()


class Goal(Part):
    """What a job asked for by `budget.within`, `speedup` and `size`."""

    within: float | None = None
    """Points of a score that is a share, and else a share of the score."""
    speedup: float | None = None
    size: int | None = None
    nearest: dict[str, float] = {}
    """If the goal ruined the model: the `speedup` and `size` that are expected not to."""


class Figures(Part):
    """One model's scores and costs. `score` is on the test split, `reward` on reward samples."""

    score: float | None
    flops: int
    params: int
    bytes: int
    """Of the weights file, or of the result's `sized_by`."""
    bits: float = 32.0
    """The mean over all weights."""
    bitops: int = 0
    nonzeros: int = 0
    """The layers' weights that are not masked."""
    latency: float | None = None
    """In milliseconds, as predicted from the table of a latency budget."""
    timing: Timing | None = None
    score_before_finetuning: float | None = None
    """None if it was not fine-tuned."""
    finetune_steps: int = 0
    reward: float | None = None
    reward_score: float | None = None
    """The score on the reward samples."""
    values: tuple[int, ...] = ()
    """A value for each of the result's slots."""
    margin: float | None = None
    """The sampling error of the score's change from the original's: half a 95% interval."""
    divergence: float | None = None
    """On the test split."""
    expected_loss: float | None = None
    """What the paired outputs on the test split say that it loses, in the units of `within`."""
    expected_loss_margin: float | None = None
    """Half the 95% interval of that."""
    agreement: float | None = None
    """A classifier's share of answers on the test split that are the original's."""
    score_in_torch: float | None = None
    """Of the delivered model itself, whose `score` is that of its first file."""


class Baseline(Part):
    """The original's ONNX file after ONNX Runtime's own quantiser. Fields are as in `Figures`."""

    quantiser: Quantiser
    score: float
    expected_loss: float | None = None
    expected_loss_margin: float | None = None
    agreement: float | None = None
    bytes: int
    original_bytes: int
    speedup: float | None = None


class ChangedSample(Part):
    """A test sample, by its text or its file's name, with the original's answer and the new one."""

    sample: str
    before: str
    after: str
    label: str | None = None


class Provenance(Part):
    """When, where and from what a run was made. It has no paths."""

    date: str
    processor: str
    versions: dict[str, str]
    model: str
    revision: str | None = None
    """The commit on the hub."""
    weights: str
    """The start of the original's fingerprint."""
    data: str
    data_fingerprint: str
    test_split: int
    """How many samples that has, of which the run may have used fewer."""


class SlotSummary(Part):
    """A slot as a report lists it. `frozen` is the reason why it cannot be compressed."""

    method: str
    name: str
    unit: str
    full: int
    frozen: str | None = None


class ExportedFile(Part):
    """A model file that the run wrote."""

    file: str
    bytes: int
    score: float | None
    """Of the file as loaded again, on the test split."""
    margin: float | None = None
    """The sampling error of that score's difference from the model's own."""
    free_axes: tuple[str, ...] | None = None
    """The axes, beside the batch's, at which it was seen to take other sizes."""


class Latency(Part):
    """Median times of the exported files, measured in turn on one CPU thread."""

    format: str
    batch_size: int
    original_ms: float
    best_ms: float
    quartiles: tuple[float, float] | None = None
    """The lower and upper one of the speed-up, round by round."""
    against_torch: bool = False
    """Whether the original ran in PyTorch, and not as a file of this format."""
    tokens: int | None = None
    """The mean length of the batches, where texts differ in length."""
    generated: int | None = None
    """If the times are of whole generations: the mean number of tokens that they write."""


class GenerationSpeed(Part):
    """Tokens a second that a language model writes, one at a time and on one CPU thread."""

    format: str
    original: float
    best: float
    against_torch: bool = False
    """Whether the original ran in PyTorch, and not as a file of this format."""


class TextKind(Part):
    """How close a language model is to the original on one kind of test text."""

    kind: str
    tokens: int
    divergence: float
    """The mean KL divergence of those tokens."""
    agreement: float
    """The share of them at which both models find the same next token likeliest."""


class Snippet(Part):
    """Code that uses the delivered model, to be run in the run's folder."""

    title: str
    code: str


class Generation(Part):
    """What the original and the delivered language model write after one prompt."""

    prompt: str
    original: str
    best: str


class Gain(Part):
    """How much better the agent's best finalist is than the prior, on the same samples."""

    share: float
    """Of the prior's divergence, or of its reward where that prices the size."""
    error: float
    """One standard error of the share."""
    samples: int
    unused: bool
    """Whether the search had seen none of those samples. If it had, the share runs high."""


class SearchSummary(Part):
    """A search's settings and extent."""

    agent: str
    reward: str
    episodes: int
    failed_episodes: int
    seed: int
    prior: bool
    candidate_steps: int
    workers: int
    screening_rewards: dict[str, float | None]
    """Of the uniform and prior policies, comparable with the episodes' rewards."""
    stopped_early: bool = False
    """Whether it ended before its last episode, as it found no better or no new policy."""
    gain: Gain | None = None
    effort: str = "standard"


class Failure(Part):
    """Something that the job asked for and the finished run did not deliver."""

    kind: Literal["format", "budget"]
    message: str


class RunResult(Record):
    """The outcome of a finished run: the original, the baselines and the delivered model."""

    command: Literal["search", "apply", "train"]
    name: str
    metric: Annotated[MetricInfo, BeforeValidator(upgraded_metric)]
    original: Figures
    uniform: Figures | None = None
    prior: Figures | None = None
    agent: Figures | None = None
    """The agent's own best, whether or not it was delivered."""
    best: Figures
    best_from: Origin
    budget: dict[str, float] = {}
    """Absolute limits by measure, and score_drop in the score's units."""
    goal: Goal | None = None
    baseline: Baseline | None = None
    changed: tuple[ChangedSample, ...] = ()
    provenance: Provenance | None = None
    has_labels: bool = True
    """Without them, scores compare outputs with the original's."""
    sized_by: str | None = None
    """The exported file whose size `bytes` is. Only the delivered model's is measured."""
    slots: tuple[SlotSummary, ...] = ()
    exports: dict[str, ExportedFile] = {}
    latency: tuple[Latency, ...] = ()
    generation_speeds: tuple[GenerationSpeed, ...] = ()
    text_kinds: tuple[TextKind, ...] = ()
    """Of the first exported file that could be scored."""
    latency_basis: LatencyBasis | None = None
    front: tuple[Point, ...] = ()
    search: SearchSummary | None = None
    samples: dict[str, int] = {}
    """How many calibration, screening, reward and test samples were used."""
    device: str = "cpu"
    seconds: float = 0.0
    failures: tuple[Failure, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    snippets: tuple[Snippet, ...] = ()
    generations: tuple[Generation, ...] = ()
    apply_command: str | None = None
    front_command: str | None = None

    def error(self, *more: str) -> AutomlError | None:
        """The error that its failures amount to, with further sentences; None if it has none."""
        if not self.failures:
            return None
        kind = BudgetError if all(each.kind == "budget" for each in self.failures) else AutomlError
        return kind(" ".join([*(each.message for each in self.failures), *more]))
