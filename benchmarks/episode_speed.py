"""What a screening episode costs: against a bare forward pass, with two workers, and by depth.

Half the FLOPs, with the real agent, pool and journal. Run it on an otherwise idle machine.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
from harness import cifar_job, parser, print_table, run_parts
from in_process import Lab, with_search
from torch.utils.data import TensorDataset

from automl.methods.budgeted import BudgetedSpace
from automl.runs.episodes import Episode
from automl.runs.storage.locations import open_store
from automl.runs.work_results import Scores
from automl.searching.sensitivity import calibrate
from automl.searching.context import RunContext
from automl.searching.episodes import run_episodes
from automl.searching.goals import SearchStart
from automl.searching.progress import ProgressTracker
from automl.workers.caching import CachingPool, Ledger
from automl.workers.candidates import Calibrate
from automl.workers.distributed.demand import Demand
from automl.workers.distributed.embedded import embedded_ray
from automl.workers.distributed.pickling import pack
from automl.workers.distributed.pool import RayPool
from automl.workers.evaluator import Evaluator
from automl.workers.work import Work
from automl.zoo.resnet import PaddingShortcut, ResNet

BARE_SAMPLES = 512
BLOCKS = (3, 9, 33)


@dataclass(frozen=True)
class Forward(Work[Scores]):
    """Its score is the seconds that a bare pass of the folded candidate takes."""

    result_type = Scores
    values: tuple[int, ...]

    def run(self, evaluator: Evaluator) -> Scores:
        model, _ = evaluator.builder.build(evaluator.workload.space.policy(self.values), "none")
        model, batches = (
            evaluator.folded(model),
            evaluator.calibration.slice(0, BARE_SAMPLES).chunks(64),
        )
        with torch.no_grad():
            model(batches[0].inputs)
            started = time.perf_counter()
            for batch in batches:
                model(batch.inputs)
        return Scores(score=time.perf_counter() - started)


def processor_seconds() -> float:
    """Of this process and all that it started."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in (own, *own.children(recursive=True)))


def timed_episodes(
    context: RunContext,
    start: SearchStart,
    run: Path,
    skipped: int,
    timed: int,
    *clocks: Callable[[], float],
) -> tuple[list[Episode], list[float]]:
    """Each clock's seconds an episode while the agent is learning, which ends a lag early."""
    readings: dict[int, list[float]] = {}

    def read(status: object) -> None:
        if status.episodes in (skipped, skipped + timed) and status.episodes not in readings:
            readings[status.episodes] = [clock() for clock in clocks]

    store, count = open_store(run), skipped + timed + context.job.search.lag
    context = replace(with_search(context, episodes=count), tracker=ProgressTracker([read]))
    pool = CachingPool(context.pool, Ledger(store))
    episodes = run_episodes(replace(context, pool=pool), store, start)
    pairs = zip(readings[skipped], readings[skipped + timed], strict=True)
    return episodes[skipped : skipped + timed], [(last - first) / timed for first, last in pairs]


def workers(data: Path, folder: Path) -> None:
    lab = Lab(cifar_job(data, "resnet20", folder))
    start, workload, rows = lab.goal(0.5).start(), lab.context.workload, []
    stats = lab.context.pool.submit(Calibrate()).result().files["statistics"]
    packed = pack(workload, "model"), pack(lab.task.data, "data")
    with embedded_ray(cpus=2, gpus=0):
        for count in (1, 2):
            with RayPool(*packed, Demand(count, {"CPU": 1}, False), workload.job.workers) as pool:
                pool.share(stats)
                while pool.ready_workers() < count:
                    time.sleep(0.5)
                context, run = replace(lab.context, pool=pool), folder / f"workers-{count}"
                episodes, (wall, busy) = timed_episodes(
                    context, start, run, 16, 40, time.monotonic, processor_seconds
                )
                passes = context.gather([Forward(each.values) for each in episodes[::3]])
            rows.append((count, wall, busy, sum(each.score for each in passes) / len(passes)))
    _, alone, _, bare_alone = rows[0]
    print_table(
        [
            "workers",
            "episodes a second",
            "speed-up",
            "speed-up of bare passes",
            "episode / pass",
            "in processor time",
        ],
        [
            [
                n,
                f"{1 / wall:.2f}",
                f"{alone / wall:.2f}",
                f"{n * bare_alone / bare:.2f}",
                f"{n * wall / bare:.2f}",
                f"{busy / bare:.2f}",
            ]
            for n, wall, busy, bare in rows
        ],
    )


def depth(data: Path, folder: Path) -> None:
    """Untrained networks on noise, in one process: time does not depend on what the weights are."""
    images, rows = torch.randn(1400, 3, 32, 32), []
    few = (
        "samples.calibration=64",
        "samples.reward=256",
        "search.lag=1",
        "search.ddpg.warmup_episodes=1",
    )
    for blocks in BLOCKS:
        model = ResNet((blocks,) * 3, PaddingShortcut, 10)
        torch.optim.swa_utils.update_bn([images[:32]], model)
        lab = Lab(
            model.eval(), few, {"train": TensorDataset(images), "val": TensorDataset(images[:256])}
        )
        context, flops = lab.context, lab.context.space.original["flops"]
        calibrate(context)
        space = BudgetedSpace(context.space, {"flops": flops / 2})
        start = SearchStart(space, space.uniform(), space.uniform())
        _, [seconds] = timed_episodes(
            context, start, folder / f"depth-{blocks}", 2, 5, time.process_time
        )
        rows.append((6 * blocks + 2, len(space.slots), flops, seconds))
    *_, least_flops, least_seconds = rows[0]
    print_table(
        ["layers", "slots", "FLOPs", "time an episode"],
        [
            [layers, slots, f"{flops / least_flops:.1f}x", f"{seconds / least_seconds:.1f}x"]
            for layers, slots, flops, seconds in rows
        ],
    )


if __name__ == "__main__":
    run_parts(parser(__doc__, cifar=True), {"workers": workers, "depth": depth})
