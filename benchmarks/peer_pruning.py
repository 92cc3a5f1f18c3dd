"""Torch-Pruning on ResNet-20 with batch norms re-estimated, and then fine-tuned by our trainer.

Its importance and its learning rate are chosen on the reward samples. It has no rule for the padded
shortcuts, so it cuts the blocks' inner widths. Needs `pip install torch-pruning`.
"""

import copy
from collections.abc import Callable

import torch
import torch_pruning
from harness import cifar_job, parser, print_table, workspace
from in_process import Lab
from torch import nn
from torch_pruning import importance

from automl.analysis.counting import count_flops
from automl.training.recipe import Recipe
from automl.training.trainer import Trainer

STEPS = 300
RATES = (0.003, 0.01, 0.03)
IMPORTANCES = {
    "L2, uniform": (importance.GroupMagnitudeImportance, False),
    "L2, global": (importance.GroupMagnitudeImportance, True),
    "Taylor, global": (importance.GroupTaylorImportance, True),
    "FPGM, global": (importance.FPGMImportance, True),
    "norm scales, global": (importance.BNScaleImportance, True),
}


def pruned(lab: Lab, make: Callable[[], object], is_global: bool, flops: float) -> nn.Module:
    """The widest model within the budget."""
    original, example = lab.evaluator.restore(None).requires_grad_(), lab.task.example
    samples = (
        lab.evaluator.calibration.chunks(64) if make is importance.GroupTaylorImportance else []
    )
    for batch in samples:
        nn.functional.cross_entropy(original(batch.inputs), batch.target).backward()
    low, high, found = 0.0, 1.0, None
    for _ in range(8):
        model, ratio = copy.deepcopy(original), (low + high) / 2
        for own, source in zip(model.parameters(), original.parameters(), strict=True):
            own.grad = copy.deepcopy(source.grad)
        fixed = [
            model.conv1,
            model.linear,
            *(m.conv2 for m in model.modules() if hasattr(m, "conv2")),
        ]
        torch_pruning.pruner.BasePruner(
            model, example.inputs, make(), is_global, ratio, ignored_layers=fixed
        ).step()
        if count_flops(model, example) <= flops * lab.context.space.original["flops"]:
            high, found = ratio, model
        else:
            low = ratio
    found.zero_grad()
    torch.optim.swa_utils.update_bn([b.inputs for b in lab.evaluator.calibration.chunks(64)], found)
    return found.eval()


def own_model(lab: Lab, flops: float) -> nn.Module:
    """By widths alone, with no search and no training."""
    space = lab.budgeted(flops)
    policy = space.space.policy(space.values(lab.planner.prior(space)))
    return lab.evaluator.builder.build(policy, "sequential")[0]


def fine_tuned(lab: Lab, start: nn.Module, rate: float) -> nn.Module:
    model, workload = copy.deepcopy(start), lab.context.workload
    recipe = Recipe(workload.job.finetune.model_copy(update={"lr": rate}))
    trainer = Trainer(model, workload.objective, recipe, STEPS, torch.device("cpu"))
    trainer.train(lab.evaluator.training_batches.steps(0, STEPS), 0)
    return model


def report_best(lab: Lab, title: str, models: dict[str, nn.Module]) -> nn.Module:
    scores = {
        name: lab.evaluator.reward_scores(model, 2048).score for name, model in models.items()
    }
    best = max(scores, key=scores.get)
    share = count_flops(models[best], lab.task.example) / lab.context.space.original["flops"]
    tried = "; ".join(f"{name} {score:.1%}" for name, score in scores.items())
    row = [best, f"{share:.1%}", f"{lab.evaluator.test_score(models[best]):.2%}", tried]
    print_table([title, "FLOPs", "top-1", "on the reward samples"], [row])
    return models[best]


def main() -> None:
    given = parser(__doc__, cifar=True).parse_args()
    with workspace(given.keep) as folder:
        # Without steps of its own, the job would have recovery's optimiser, which these rates ruin.
        lab = Lab(cifar_job(given.data, "resnet20", folder), [f"finetune.steps={STEPS}"])
        for flops in (0.3, 0.5):
            models = {name: pruned(lab, *how, flops) for name, how in IMPORTANCES.items()}
            best = report_best(lab, "importance", models)
            report_best(lab, "automl", {"the prior, repaired": own_model(lab, flops)})
        report_best(lab, "learning rate", {str(r): fine_tuned(lab, best, r) for r in RATES})


if __name__ == "__main__":
    main()
