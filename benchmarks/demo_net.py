"""Searches on the demo's net: agents compared, fine-tuned rewards, and worker counts."""

import statistics
from pathlib import Path

from harness import DEMO_JOB, parser, print_table, read_episodes, run_automl, workspace

SEEDS = (1, 2, 3)
PLAIN = ("finetune.steps=0", "channels.multiple=1", "export.formats=[]")


def agents(folder: Path) -> None:
    """Each agent's own best screening reward after 200 episodes with the prior off."""
    rows = []
    for agent in ("ddpg", "random"):
        best = []
        for seed in SEEDS:
            run = folder / f"{agent}-{seed}"
            search = (f"search.agent={agent}", f"search.seed={seed}", "search.episodes=200")
            cold = ("search.prior=false", "search.shortlist=1", "search.finalists=1")
            run_automl("search", DEMO_JOB, *PLAIN, *search, *cold, "--out", run)
            best.append(max(episode["reward"] for episode in read_episodes(run)))
        rows.append([agent, *(f"{reward:.3f}" for reward in [*best, statistics.mean(best)])])
    print_table(["agent", *(f"seed {seed}" for seed in SEEDS), "mean"], rows)


def tuned(folder: Path) -> None:
    """Every candidate fine-tuned for 20 steps, under each reward."""
    rows = []
    for reward, budget in (("accuracy", "0.3"), ("flops", "null")):
        settings = (f"search.reward={reward}", f"budget.flops={budget}", "search.episodes=32")
        measured = run_automl(
            "search", DEMO_JOB, "search.candidate_steps=20", *settings, "--out", folder / reward
        )
        original, best = measured.result["original"], measured.result["best"]
        scores = (f"{each['score']:.2%}" for each in (original, best))
        share = f"{best['flops'] / original['flops']:.1%}"
        rows.append([reward, *scores, share, measured.result["best_from"]])
    print_table(["reward", "original", "delivered", "FLOPs", "from"], rows)


def workers(folder: Path) -> None:
    """The demo itself, then again with one worker."""
    rows, policies = [], []
    for count in (2, 1):
        run = folder / f"workers-{count}"
        measured = run_automl("demo", f"workers.count={count}", "--out", run)
        policies.append((run / "policy.json").read_bytes())
        score, same = measured.result["best"]["score"], policies[-1] == policies[0]
        rows.append([count, f"{measured.seconds:.0f} s", f"{score:.2%}", same])
    print_table(["workers", "time", "delivered", "same policy as the first"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (workers, agents, tuned)}
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = options.parse_args()
    with workspace(given.keep) as folder:
        for name in given.parts:
            parts[name](folder)


if __name__ == "__main__":
    main()
