"""What the agents gain over the prior.

Whole searches run in this process, and those of one task share its calibration and every piece of
work. All of that is stored in --cache, so a stopped command goes on where it was. Empty that folder
when the code changes.
"""

import argparse
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from harness import DEMO_JOB, cifar_job, print_table
from in_process import Lab, with_search

from automl.config.schema import DdpgSettings
from automl.runs.episodes import AGENT_FILE, SavedAgent
from automl.runs.storage.locations import open_store
from automl.runs.work_results import Scores
from automl.searching.finalists import Finalist
from automl.searching.goals import WithinBudget
from automl.searching.search import SearchOutcome, run_stages
from automl.workers.candidates import ScoreOnTest
from automl.workers.evaluator import Evaluator


class Task(NamedTuple):
    model: str
    settings: Sequence[str]
    measure: str
    share: float


MIX, TUNED = "compress=[channels,rank]", ("search.candidate_steps=8", "finetune.steps=8")
TASKS = {
    "rank": Task("resnet20", [MIX], "flops", 0.3),
    "rank-tuned": Task("resnet20", [MIX, *TUNED], "flops", 0.3),
    "bytes": Task("resnet20", ["compress=auto", "budget.bytes=0.05"], "bytes", 0.05),
    "embedding": Task("minilm", ["compress=[channels,depth,rank]"], "flops", 0.4),
    "widths": Task("resnet20", [], "flops", 0.3),
    "demo": Task("demo", ["finetune.steps=0"], "flops", 0.3),
    "demo-tuned": Task("demo", TUNED, "flops", 0.3),
}
AGENTS = {
    **{n: {"agent": n} for n in ("surrogate", "ddpg", "evolution", "cem", "tpe", "random")},
    "amc": {"agent": "ddpg", "ddpg": DdpgSettings(preset="amc")},
}
PENDULUM_EPISODES, PENDULUM_TRIALS = 25, 20
TRANSFER_SHARES = (0.5, 0.2, 0.35)
"""Two budgets to train at, and the one to start at."""


@dataclass(frozen=True)
class CompareOnTest(ScoreOnTest):
    """Scores weights on the test split, with the divergence that the rewards use."""

    kind = "compareontest"

    def run(self, evaluator: Evaluator) -> Scores:
        tester = evaluator.tester
        return tester.reward_scores(tester.folded(tester.restore(self.weights)))


class Bench(Lab):
    """One task, with its searches and their results."""

    def __init__(self, name: str, given: argparse.Namespace) -> None:
        self.task_settings = task = TASKS[name]
        self.folder = given.cache.absolute() / "-".join([name, *given.set])
        self.folder.mkdir(parents=True, exist_ok=True)
        model, data = DEMO_JOB, None
        if task.model == "minilm":
            model, data = "hf:sentence-transformers/all-MiniLM-L6-v2", str(given.sentences)
        elif task.model != "demo":
            model = cifar_job(given.cifar, task.model, given.cache.absolute())
        settings = [*task.settings, "export.formats=[]", *given.set]
        super().__init__(model, settings, data, open_store(self.folder))
        workload = self.context.workload
        test = self.task.draw(self.task.data.test, workload.test_samples)
        self.evaluator.tester = Evaluator(
            replace(workload, reward=test), None, self.evaluator.device
        )

    def search(
        self, agent: str, share: float | None = None, after: Path | None = None, **search: object
    ) -> tuple[SearchOutcome, Path]:
        """What a search found, and its folder. `after` is one to start from."""
        words = [agent, share, *(f"{key}={search[key]}" for key in sorted(search))]
        run = (after or self.folder / "runs") / "-".join(str(word) for word in words if word)
        context = replace(
            with_search(self.context, AGENTS[agent] | search | {"patience": None}),
            store=open_store(run),
            saved_agent=after and SavedAgent.read(after / AGENT_FILE, str(after)),
        )
        limits = self.budgeted(share or self.task_settings.share, self.task_settings.measure).limits
        return run_stages(context, WithinBudget(context, limits)), run

    def tested(self, finalist: Finalist) -> Scores:
        return self.context.pool.submit(CompareOnTest(finalist.weights)).result()


def spread(values: Sequence[float], form: str) -> str:
    mean = format(statistics.mean(values), form)
    return f"{mean} ± {statistics.stdev(values):{form}}" if len(values) > 1 else mean


def compare(given: argparse.Namespace, *, prior: bool = True) -> None:
    """The first build beside each agent's best build, its search's best prior, and its winner."""
    for name in given.tasks:
        bench = Bench(name, given)
        first = bench.tested(bench.search("surrogate", episodes=0)[0].winner)
        print(f"\n{name}, {given.episodes} episodes, prior {'on' if prior else 'off'}\n")
        headings = ["search", "model", "test divergence", "below the first's", "test score"]
        print_table(headings, [["none", "the first prior", *figures([first], first)]])
        for agent in given.agents:
            settings = {"prior": prior, "episodes": given.episodes}
            found = [bench.search(agent, seed=seed, **settings)[0] for seed in given.seeds]
            models = {
                "the best prior": [each.rivals["prior"] for each in found],
                "the agent's best": [each.rivals["agent"] for each in found],
                "delivered": [each.winner for each in found],
            }
            for label, finalists in models.items():
                cells = figures([bench.tested(each) for each in finalists], first)
                print(f"| {' | '.join([agent, label, *cells])} |", flush=True)


def figures(results: Sequence[Scores], first: Scores) -> list[str]:
    return [
        spread([each.divergence for each in results], ".4f"),
        spread([1 - each.divergence / first.divergence for each in results], ".1%"),
        spread([each.score for each in results], ".2%"),
    ]


def transfer(given: argparse.Namespace) -> None:
    """With the prior off, as otherwise a cold start has little left to find."""
    *trained_at, target = TRANSFER_SHARES
    for name in given.tasks:
        bench, run, rows = Bench(name, given), None, []
        settings = {"prior": False, "episodes": given.episodes}
        for share in trained_at:
            _, run = bench.search("ddpg", share, run, seed=0, **settings)
        for seed in given.seeds:
            cold = bench.search("ddpg", target, seed=seed, **settings)[0].episodes
            quarter = settings | {"episodes": given.episodes // 4}
            warm = bench.search("ddpg", target, run, seed=seed, **quarter)[0].episodes
            bests = [max(e.reward or -math.inf for e in each) for each in (cold, warm)]
            level = (e.episode + 1 for e in warm if (e.reward or -math.inf) >= bests[0])
            rows.append([name, seed, *(f"{best:.4f}" for best in bests), next(level, "never")])
        counts = (f"cold, {given.episodes} episodes", f"saved, {given.episodes // 4} episodes")
        print_table(["task", "seed", *counts, "level at episode"], rows)


def pendulum(given: argparse.Namespace) -> None:
    import gymnasium

    from automl.agents.ddpg.algorithm import DDPGConfig

    print_table(["seed", f"mean return of {PENDULUM_TRIALS} new episodes", "processor time"], [])
    for seed in given.seeds:
        began = time.process_time()
        algorithm = DDPGConfig().environment("Pendulum-v1").debugging(seed=seed).build_algo()
        for _ in range(PENDULUM_EPISODES):
            algorithm.train()
        envs = [gymnasium.make("Pendulum-v1") for _ in range(PENDULUM_TRIALS)]
        returns = [sum(each.rewards) for each in algorithm.play(envs, [0.0] * len(envs))]
        seconds = time.process_time() - began
        print(f"| {seed} | {statistics.mean(returns):.0f} | {seconds:.0f} s |", flush=True)


def main() -> None:
    parts = {
        "compare": compare,
        "cold": lambda given: compare(given, prior=False),
        "transfer": transfer,
        "pendulum": pendulum,
    }
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("part", choices=parts)
    options.add_argument("--cifar", type=Path, help="the DATA folder of the other benchmarks")
    options.add_argument("--sentences", type=Path, help="texts for the embedding task")
    options.add_argument("--cache", type=Path, default=Path("agents-cache"))
    options.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS)[:2])
    options.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS)[:2])
    options.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options.add_argument("--episodes", type=int, default=64)
    options.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="job overrides")
    given = options.parse_args()
    names = [] if given.part == "pendulum" else given.tasks
    for model, option in (("resnet20", "cifar"), ("minilm", "sentences")):
        if getattr(given, option) is None and any(TASKS[name].model == model for name in names):
            options.error(f"these tasks need --{option}")
    parts[given.part](given)


if __name__ == "__main__":
    main()
