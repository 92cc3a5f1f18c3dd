"""What the agents gain over the prior, and what the parts of a search are worth.

Searches run in this process, and those of one task share its calibration and every evaluation.
All work is stored in --cache, so a stopped command goes on where it was. Empty that folder when the
code changes. An agent's result is its own best episode, built as it would be delivered, with no
shortlist and no fallback to the prior.
"""

import argparse
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from harness import DEMO_JOB, cifar_job, print_table
from in_process import Lab, with_search

from automl.agents.ddpg.algorithm import DDPGConfig
from automl.config.schema import DdpgSettings
from automl.envs.protocol import Levels
from automl.runs.episodes import AGENT_FILE, Episode, SavedAgent
from automl.runs.storage.locations import open_store
from automl.runs.work_results import Scores
from automl.searching.episodes import run_episodes
from automl.searching.finalists import fine_tune
from automl.searching.problem import ranked_policies
from automl.searching.stages import TUNING_FINALISTS, finalist_steps
from automl.workers.candidates import ScoreOnTest
from automl.workers.evaluator import Evaluator


class Task(NamedTuple):
    model: str
    settings: Sequence[str]
    measure: str
    share: float


TASKS = {
    "rank": Task("resnet20", ["compress=[channels,rank]"], "flops", 0.3),
    "bytes": Task("resnet20", ["compress=auto", "budget.bytes=0.05"], "bytes", 0.05),
    "embedding": Task("minilm", ["compress=[channels,depth,rank]"], "flops", 0.4),
    "tuned": Task("demo", ["search.candidate_steps=20", "finetune.steps=20"], "flops", 0.3),
    "widths": Task("resnet20", [], "flops", 0.3),
    "demo": Task("demo", ["finetune.steps=0"], "flops", 0.3),
    "demo-quick": Task("demo", ["finetune.steps=0", "repair.screening=quick"], "flops", 0.3),
}
AGENTS = {
    **{name: {"agent": name} for name in ("ddpg", "evolution", "cem", "tpe", "random")},
    "amc": {"agent": "ddpg", "ddpg": DdpgSettings(preset="amc")},
    "untrained": {"agent": "ddpg", "ddpg": DdpgSettings(warmup_episodes=10**6)},
}
"""`untrained` is DDPG whose networks never learn, which leaves the surrogate and the noise."""
PENDULUM_EPISODES, PENDULUM_TRIALS = 25, 20
TRANSFER_SHARES = (0.5, 0.2, 0.35)
"""Two budgets to train at, and the one to start at."""


@dataclass(frozen=True)
class CompareOnTest(ScoreOnTest):
    """Scores weights on the test split, with their divergence."""

    kind = "compareontest"

    def run(self, evaluator: Evaluator) -> Scores:
        tester = evaluator.tester
        return tester.reward_scores(tester.folded(tester.restore(self.weights)))


class Bench(Lab):
    """One task, with its searches and their results."""

    def __init__(self, name: str, given: argparse.Namespace) -> None:
        self.task_settings = task = TASKS[name]
        self.folder = given.cache.absolute() / name
        self.folder.mkdir(parents=True, exist_ok=True)
        model, data = DEMO_JOB, None
        if task.model == "minilm":
            model, data = "hf:sentence-transformers/all-MiniLM-L6-v2", str(given.sentences)
        elif task.model != "demo":
            model = cifar_job(given.cifar, task.model, given.cache.absolute())
        super().__init__(model, task.settings, data, open_store(self.folder))
        workload = self.context.workload
        test = self.task.draw(self.task.data.test, workload.test_samples)
        self.evaluator.tester = Evaluator(
            replace(workload, reward=test), None, self.evaluator.device
        )

    @cached_property
    def own_goal(self):
        return self.goal(self.task_settings.share, self.task_settings.measure)

    @cached_property
    def start(self):
        return self.own_goal.start()

    def search(
        self, agent: str, share: float | None = None, after: Path | None = None, **search: object
    ) -> tuple[list[Episode], Levels, Path]:
        """A search's episodes, its best policy, and its folder. `after` is one to start from."""
        start = self.goal(share, self.task_settings.measure).start() if share else self.start
        words = [agent, share, *(f"{key}={search[key]}" for key in sorted(search))]
        run = (after or self.folder / "runs") / "-".join(str(word) for word in words if word)
        saved = after and SavedAgent.read(after / AGENT_FILE, str(after))
        context = replace(with_search(self.context, **AGENTS[agent], **search), saved_agent=saved)
        episodes = run_episodes(context, open_store(run), start)
        return episodes, ranked_policies(context, start, episodes)[0], run

    def delivered(self, levels: Levels) -> Scores:
        """The policy's scores on the test split, with the final repair and any fine-tuning."""
        built, steps = (
            self.own_goal.build([("agent", levels)]),
            finalist_steps(self.context.workload),
        )
        [finalist] = fine_tune(self.context, built, steps, TUNING_FINALISTS)
        return self.context.pool.submit(CompareOnTest(finalist.weights)).result()


def spread(values: Sequence[float], form: str) -> str:
    mean = format(statistics.mean(values), form)
    return f"{mean} ± {statistics.stdev(values):{form}}" if len(values) > 1 else mean


def compare(given: argparse.Namespace, *, prior: bool = True) -> None:
    """The agents with equal evaluations, and how well their rewards ranked the policies found."""
    for name in given.tasks:
        bench, found = Bench(name, given), set()
        to_beat = bench.delivered(bench.start.prior)
        print(f"\n{name}, {given.episodes} episodes, prior {'on' if prior else 'off'}\n")
        rows = [["the prior", f"{to_beat.divergence:.4f}", "", f"{to_beat.score:.2%}"]]
        print_table(["agent", "test divergence", "below the prior's", "test score"], rows)
        for agent in given.agents:
            settings = {"prior": prior, "episodes": given.episodes}
            bests = [bench.search(agent, seed=seed, **settings)[1] for seed in given.seeds]
            results, found = [bench.delivered(best) for best in bests], found | set(bests)
            cells = [
                spread([each.divergence for each in results], ".4f"),
                spread([1 - each.divergence / to_beat.divergence for each in results], ".1%"),
                spread([each.score for each in results], ".2%"),
            ]
            print(f"| {agent} | {' | '.join(cells)} |", flush=True)
        if prior:
            rank_correlations(bench, sorted(found | {bench.start.prior}))


def rank_correlations(bench: Bench, policies: Sequence[Levels]) -> None:
    context, rows = bench.context, []
    for levels in policies:
        [screened] = context.gather([context.screen(bench.start.space.values(levels))])
        [built] = bench.own_goal.build([("agent", levels)])
        rows.append(
            {
                "screening, plain divergence": screened.divergence,
                "screening reward": screened.soft_divergence,
                "finalist's divergence": built.scores.divergence,
                "test": bench.delivered(levels).divergence,
            }
        )
    correlations = pd.DataFrame(rows).rank().corr()["test"].drop("test")
    print(f"\nSpearman's correlation with the test divergence, over those {len(rows)} policies\n")
    print_table(list(correlations.index), [correlations.map("{:.2f}".format)])


def patience(given: argparse.Namespace) -> None:
    bench, rows = Bench("widths", given), []
    for seed in given.seeds:
        row = [seed]
        for settings in ({}, {"patience": None}):
            episodes, best, _ = bench.search("ddpg", seed=seed, **settings)
            scores = bench.delivered(best)
            row += [len(episodes), f"{scores.score:.2%}", f"{scores.divergence:.4f}"]
        rows.append(row)
    columns = ["episodes", "test score", "divergence"]
    print_table(["seed", *columns, *(f"{each} without patience" for each in columns)], rows)


def transfer(given: argparse.Namespace) -> None:
    """With the prior off, as otherwise a cold start has little left to find."""
    *trained_at, target = TRANSFER_SHARES
    for name in given.tasks:
        bench, run, rows = Bench(name, given), None, []
        settings = {"prior": False, "episodes": given.episodes}
        for share in trained_at:
            _, _, run = bench.search("ddpg", share, run, seed=0, **settings)
        for seed in given.seeds:
            cold, _, _ = bench.search("ddpg", target, seed=seed, **settings)
            quarter = settings | {"episodes": given.episodes // 4}
            warm, _, _ = bench.search("ddpg", target, run, seed=seed, **quarter)
            bests = [max(e.reward or -math.inf for e in each) for each in (cold, warm)]
            level = (e.episode + 1 for e in warm if (e.reward or -math.inf) >= bests[0])
            rows.append([name, seed, *(f"{best:.4f}" for best in bests), next(level, "never")])
        counts = (f"cold, {given.episodes} episodes", f"saved, {given.episodes // 4} episodes")
        print_table(["task", "seed", *counts, "level at episode"], rows)


def pendulum(given: argparse.Namespace) -> None:
    import gymnasium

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
        "patience": patience,
        "transfer": transfer,
        "pendulum": pendulum,
    }
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("part", choices=parts)
    options.add_argument("--cifar", type=Path, help="the DATA folder of the other benchmarks")
    options.add_argument("--sentences", type=Path, help="texts for the embedding task")
    options.add_argument("--cache", type=Path, default=Path("agents-cache"))
    options.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS)[:4])
    options.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS)[:4])
    options.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options.add_argument("--episodes", type=int, default=64)
    given = options.parse_args()
    names = {"patience": ["widths"], "pendulum": []}.get(given.part, given.tasks)
    for model, option in (("resnet20", "cifar"), ("minilm", "sentences")):
        if getattr(given, option) is None and any(TASKS[name].model == model for name in names):
            options.error(f"these tasks need --{option}")
    parts[given.part](given)


if __name__ == "__main__":
    main()
