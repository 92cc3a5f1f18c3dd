"""What every stage of a run works with."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from automl.config.schema import Job
from automl.config.section import number
from automl.envs.rewards import Outcome, reward
from automl.methods.space import Space
from automl.runs.episodes import SavedAgent
from automl.runs.storage.store import MemoryStore, Store
from automl.runs.work_results import Scores
from automl.searching.deadline import Deadline, Pieces
from automl.searching.progress import ProgressTracker
from automl.training.state import Checkpoint
from automl.workers.candidates import Screen
from automl.workers.work import Pool, R, Work, WorkFailed
from automl.workers.worker_log import WorkerLog
from automl.workers.workload import Workload


class SearchCallbacks:
    """How a caller, such as a sweep, steers a search. Any method may raise to stop it."""

    def calibrating(self) -> AbstractContextManager[object]:
        """Is held while the search calibrates and makes its first probes."""
        return nullcontext()

    def on_episode(self, episodes: int, wanted: int, best_reward: float | None) -> None:
        """Is called after each episode, with their number so far and at most."""

    def on_result(self) -> None:
        """Is called after each other piece of work."""


@dataclass(frozen=True)
class RunContext:
    """A run's workload, the pool that runs its work, and where it reports and stores."""

    workload: Workload
    pool: Pool
    tracker: ProgressTracker
    store: Store = field(default_factory=MemoryStore)
    deadline: Deadline | None = None
    checkpoint: Checkpoint | None = None
    """Of a command that trains one model. A search has one for each training."""
    saved_agent: SavedAgent | None = None
    """What a search's agent starts from."""
    callbacks: SearchCallbacks = field(default_factory=SearchCallbacks)
    worker_log: WorkerLog = field(default_factory=WorkerLog)

    @property
    def job(self) -> Job:
        return self.workload.job

    @property
    def space(self) -> Space:
        return self.workload.space

    def begin(self, stage: str, pieces: int = 0) -> None:
        """Announces a stage, now that its number of pieces is known."""
        self.tracker.begin(stage, pieces)

    def has_time(self, what: str, pieces: Pieces, seconds: float = 0.0) -> bool:
        """Whether this work fits before the time limit. If not, the report names `what`."""
        return self.deadline is None or self.deadline.allows(what, pieces, seconds)

    def gather(self, works: Sequence[Work[R]], pieces: int = 1) -> list[R | None]:
        """Runs the works side by side. Each counts as so many pieces of the stage."""
        return [self.collect(future, pieces) for future in [self.pool.submit(w) for w in works]]

    def collect(self, future: Future[R], pieces: int = 1) -> R | None:
        """Waits for a result. Work that keeps failing gives None."""
        try:
            result = future.result()
        except WorkFailed:
            result = None
        self.tracker.advance(pieces)
        self.callbacks.on_result()
        return result

    def screen(self, values: Sequence[int]) -> Screen:
        """The work that gives an episode its reward."""
        samples, steps = self.job.samples.screening, self.job.search.candidate_steps
        return Screen(tuple(values), number(samples), number(steps))

    def reward(
        self, values: Sequence[int], scores: Scores | None, *, final: bool = False
    ) -> float | None:
        """The job's reward for a policy with these scores; `final` for a built model's."""
        if scores is None or scores.divergence is None:
            return None
        cost = self.space.cost(values)
        outcome = Outcome(
            score=scores.score,
            smooth_score=scores.smooth_score,
            divergence=scores.divergence,
            flops=cost["flops"],
            sparsity=1 - cost["nonzeros"] / max(self.space.original["nonzeros"], 1),
            higher_is_better=self.workload.objective.metric.higher_is_better,
        )
        search = self.job.search
        return reward(search.reward, outcome, final=final, tolerance=search.tolerance)


def worst_if_none(value: float | None) -> float:
    """A reward for ranking, in which a failed candidate comes last."""
    return float("-inf") if value is None else value
