"""Episodes per second against the number of workers, WITH WORKERS THAT WAIT IN PLACE OF COMPUTING.

The pool, the ledger, the journal, the environment and DDPG are the real ones, on the demo's net.
Waiting lets a small machine stand in for a cluster: this measures the driver, not rewards.
"""

import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from harness import DEMO_JOB, parser, print_table, workspace
from in_process import Lab

from automl.config.section import with_settings
from automl.methods.budgeted import reachable_limits
from automl.runs.storage.locations import open_store
from automl.runs.work_results import Scores
from automl.searching.context import RunContext
from automl.searching.episodes import AgentSearch
from automl.searching.goals import WithinBudget
from automl.searching.progress import ProgressTracker
from automl.workers.caching import CachingPool, Ledger
from automl.workers.distributed.demand import Demand
from automl.workers.distributed.embedded import embedded_ray
from automl.workers.distributed.pickling import pack
from automl.workers.distributed.pool import RayPool
from automl.workers.work import Work

LAG = 32
WARM_UP = 8
CASES = ((1, 2.0), (16, 2.0), (16, 0.0))
"""Workers, and seconds a reward."""
WANTED_SPEED_UP = 12


@dataclass(frozen=True)
class Wait(Work[Scores]):
    kind = "wait"
    result_type = Scores
    values: tuple[int, ...]
    seconds: float
    nonce: int
    """Or the ledger would answer for a policy that it has seen, without the wait."""

    def run(self, evaluator: object) -> Scores:
        time.sleep(self.seconds)
        score = 1 - 1 / min(self.values)
        return Scores.of(score, score, 1 - score)


@dataclass(frozen=True)
class WaitingContext(RunContext):
    seconds: float = 0.0

    def screen(self, values: Sequence[int]) -> Wait:
        return Wait(tuple(values), self.seconds, time.monotonic_ns())


def episodes_per_second(lab: Lab, pool: RayPool, seconds: float, run: Path) -> float:
    """In the steady state: the time to the first `skipped` episodes is left out."""
    workload, workers, recorded = lab.context.workload, pool.ready_workers(), {}
    skipped, timed = (LAG + WARM_UP, 192) if workers > 4 else (workers, 12 * workers)
    # One worker is never waiting for the learner, so a short search shows its rate.
    job = with_settings(workload.job, {"search.episodes": skipped + timed})
    tracker = ProgressTracker(
        [lambda status: recorded.setdefault(status.episodes, time.monotonic())]
    )
    store = open_store(run)
    context = WaitingContext(
        replace(workload, job=job),
        CachingPool(pool, Ledger(store)),
        tracker,
        store,
        seconds=seconds,
    )
    goal = WithinBudget(context, reachable_limits(context.space, job.budget))
    with closing(AgentSearch(context, goal, lab.planner)) as agent:
        agent.run(skipped + timed, {})
    if workers > 4:  # The last episodes are only collected, which needs no learning.
        timed -= LAG
    return timed / (recorded[skipped + timed] - recorded[skipped])


def main() -> None:
    arguments = parser(__doc__).parse_args()
    overrides = [f"search.lag={LAG}", f"search.ddpg.warmup_episodes={WARM_UP}", "samples.reward=8"]
    lab = Lab(DEMO_JOB, [*overrides, "samples.calibration=8", "compress=[channels]"])
    workload, job = lab.context.workload, lab.context.job
    packed, rates = (pack(workload, "model"), pack(lab.task.data, "data")), {}
    counts = sorted({workers for workers, _ in CASES})
    # Ray starts a process for each declared CPU, so the workers take small shares of two.
    with workspace(arguments.keep) as folder, embedded_ray(cpus=2, gpus=0):
        for workers in counts:
            with RayPool(*packed, Demand(workers, {"CPU": 0.05}, False), job.workers) as pool:
                while pool.ready_workers() < workers:
                    time.sleep(0.5)
                for case in (case for case in CASES if case[0] == workers):
                    run = folder / f"{workers}-workers-{case[1]:g}-s"
                    rates[case] = episodes_per_second(lab, pool, case[1], run)
                    print(f"{run.name}: {rates[case]:.2f}", file=sys.stderr, flush=True)
    print(f"Workers wait in place of computing. Lag {LAG}, {len(workload.space.slots)} slots.\n")
    print_table(
        ["workers", "seconds a reward", "episodes a second", "times one worker at 2 s"],
        [[*case, f"{rate:.2f}", f"{rate / rates[1, 2.0]:.1f}"] for case, rate in rates.items()],
    )
    print(f"\nThe learner takes {1000 / rates[16, 0.0]:.0f} ms an episode.")
    sys.exit(rates[16, 2.0] < WANTED_SPEED_UP * rates[1, 2.0])


if __name__ == "__main__":
    main()
