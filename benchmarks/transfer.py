"""How soon a saved agent reaches a cold start's best screening reward, with the prior off."""

from harness import cifar_job, parser, print_table, workspace
from in_process import Lab

COLD_EPISODES = 60
TARGETS = (("resnet20", 0.3, (1, 2, 3)), ("resnet56", 0.5, (1,)))
"""Model, share of the FLOPs, and seeds. The saved agent searched ResNet-20 at half."""


def main() -> None:
    given = parser(__doc__, cifar=True).parse_args()
    saved, rows = None, []
    with workspace(given.keep) as folder:
        for model, flops, seeds in TARGETS:
            lab = Lab(cifar_job(given.data, model, folder))
            saved = saved or lab.screen(0.5, prior=False, seed=7, episodes=2 * COLD_EPISODES)[1]
            for seed in seeds:
                cold, _ = lab.screen(flops, prior=False, seed=seed, episodes=COLD_EPISODES)
                warm, _ = lab.screen(
                    flops, saved, prior=False, seed=seed, episodes=COLD_EPISODES // 3
                )
                cold_best, warm_best = (max(e.reward for e in each) for each in (cold, warm))
                reached = next((e.episode + 1 for e in warm if e.reward >= cold_best), "never")
                rows.append(
                    [model, f"{flops:.0%}", seed, f"{cold_best:.3f}", f"{warm_best:.3f}", reached]
                )
    bests = (f"cold, {COLD_EPISODES} episodes", f"saved, {COLD_EPISODES // 3} episodes")
    print_table(["model", "FLOPs", "seed", *bests, "level at episode"], rows)


if __name__ == "__main__":
    main()
