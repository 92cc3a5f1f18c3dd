"""Takes each method through a worker's whole path on a GPU, and compares it with the CPU.

It needs no Ray and no download. It exits with 1 if a case fails or the two devices disagree.
"""

import argparse
import resource
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from harness import DEMO_JOB, print_table
from torch import nn

from automl.api.arguments import gather_inputs
from automl.commands.prepare import prepare
from automl.methods.budgeted import BudgetedSpace, reachable_limits
from automl.runs.artifacts import Artifact
from automl.searching.progress import ProgressTracker
from automl.training.batches import local_feed
from automl.training.recipe import Recipe
from automl.workers.candidates import STATS_FILE, Build, Calibrate, ScoreOnTest, Screen
from automl.workers.devices import gpu_or_cpu
from automl.workers.evaluator import Evaluator
from automl.workers.exports import Export, ScoreFile
from automl.workers.finetune import Finetune
from automl.workers.work import LocalPool
from automl.workers.workload import make_workload

STEPS = 8
COMMON = (
    *(f"finetune.steps={STEPS}", "finetune.batch_size=16", "finetune.lr=0.0005"),
    *("samples.calibration=128", "samples.screening=64", "samples.reward=128", "samples.test=256"),
    *("export.formats=[pt2]", "budget.flops=null", "workers.retries=0", "effort=standard"),
)
CASES = {
    "channels": ("cnn", "compress=[channels]", "budget.flops=0.5"),
    "rank": ("cnn", "compress=[rank]", "budget.flops=0.5"),
    "resolution": ("cnn", "compress=[resolution]", "budget.flops=0.7"),
    "reconstruct": ("cnn", "compress=auto", "budget.flops=0.4", "repair.reconstruct=1"),
    "depth": ("cnn", "compress=[depth]", "budget.flops=0.9"),
    "sparsity": ("cnn", "compress=[sparsity]", "budget.nonzeros=0.3"),
    "bits": ("cnn", "compress=[bits]", "budget.bits=4", "bits.activations=8"),
    "codebook": ("cnn", "compress=[codebook]", "budget.bits=4"),
    "lstm-bits": ("lstm", "compress=[bits]", "budget.bits=5", "export.formats=[]"),
    "llama-channels": ("llama", "compress=[channels]", "budget.params=0.8"),
    "llama-bits": ("llama", "compress=[bits]", "budget.bits=4"),
    "llama-offload": (
        *("llama", "compress=[channels, rank]", "budget.params=0.8", "repair.reconstruct=1"),
        *("workers.offload=true", "finetune.steps=0"),
    ),
}
MOST_DIVERGENCE_RATIO, MOST_SCORE_GAP = 1.5, 0.05
"""Rounding differs between devices, and may tip the choice of a channel or a level."""


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(16, 64), nn.Linear(64, 4)
        self.lstm = nn.LSTM(64, 64, 2, batch_first=True, dropout=0.1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 20 * self.last(self.lstm(self.first(x))[0][:, -1])


def model_and_data(name: str) -> tuple[Any, Any]:
    """The packaged net, which is trained, or a small one with random weights and inputs."""
    torch.manual_seed(0)
    if name == "cnn":
        return DEMO_JOB, None
    if name == "lstm":
        return Recurrent(), torch.utils.data.TensorDataset(torch.randn(2000, 12, 16))
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=256, num_attention_heads=4, initializer_range=0.1, **sizes
    )
    masks = torch.arange(24) < torch.randint(12, 25, (2000, 1))
    rows = [
        {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
        for ids, mask in zip(torch.randint(256, masks.shape), masks, strict=True)
    ]
    return transformers.LlamaForCausalLM(config), rows


@dataclass(frozen=True)
class Outcome:
    """What one device made of a case."""

    episodes_per_second: float
    divergence: float
    """Of the uniform policy's model, with the final repair."""
    score: float
    """Of that model on the test split, after fine-tuning."""
    weights: Artifact
    repeats: bool
    """Whether a second fine-tuning gave the same weights."""


class Case:
    """One method on one model."""

    def __init__(self, model: str, *settings: str) -> None:
        inputs = gather_inputs(*model_and_data(model), {}, [*COMMON, *settings])
        job, self._task, space = prepare(inputs, ProgressTracker())
        self._workload = make_workload(job, self._task, space, Recipe(job.finetune))
        self._budgeted = BudgetedSpace(space, reachable_limits(space, job.budget))

    def run(self, device: torch.device, episodes: int) -> Outcome:
        """Calibrates, screens, builds, fine-tunes through a checkpoint, and scores."""
        self._pool = LocalPool(Evaluator(self._workload, local_feed(self._task.data), device))
        self._pool.share(self._do(Calibrate()).files[STATS_FILE])
        first, *others = self._screens(episodes + 1)
        self._do(first)  # It loads the kernels.
        began = time.monotonic()
        for each in others:
            self._do(each)
        rate = episodes / (time.monotonic() - began)
        built = self._do(Build(self._workload.space.policy(first.values)))
        start = built.files.get("start", built.files["weights"])
        weights, again = self._fine_tuned(start), self._fine_tuned(start)
        score = self._do(ScoreOnTest(weights)).score
        return Outcome(rate, built.scores.divergence, score, weights, weights == again)

    def file_scores(self, weights: Artifact) -> list[float]:
        """Exports on the device of the last run, and scores each file there."""
        formats = self._workload.job.export.formats
        exported = self._do(Export(weights)) if formats else None
        if exported and exported.failures:
            raise RuntimeError(exported.failures)
        return [self._do(ScoreFile(name, exported.files_of(name))).score for name in formats]

    def _screens(self, count: int) -> Iterator[Screen]:
        """The uniform policy, and then others near it."""
        space, chance = self._budgeted, np.random.default_rng(0)
        uniform, top = np.array(space.uniform()), [len(each.values) - 1 for each in space.slots]
        for number in range(count):
            moves = chance.integers(-1, 2, len(top)) if number else 0
            values = space.values(tuple(np.clip(uniform + moves, 0, top).tolist()))
            yield Screen(tuple(values), self._workload.sample_counts["screening"])

    def _fine_tuned(self, weights: Artifact) -> Artifact:
        if not self._workload.job.finetune.steps:
            return weights
        half = self._do(Finetune(weights, None, 0, STEPS // 2, STEPS)).files
        rest = Finetune(half["weights"], half["optimizer"], STEPS // 2, STEPS, STEPS)
        return self._do(rest).files["weights"]

    def _do(self, work: Any) -> Any:
        return self._pool.submit(work).result()


def peak_mebibytes(device: torch.device) -> int:
    """On a GPU, torch's since the last call; on the CPU, the whole process's."""
    if device.type == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak >> (20 if sys.platform == "darwin" else 10)
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak >> 20


def compare(name: str, device: torch.device, episodes: int, settings: Sequence[str]) -> list[Any]:
    case = Case(*CASES[name], *settings)
    on_cpu, own = case.run(torch.device("cpu"), episodes), case.run(device, episodes)
    ratio = max(own.divergence, 1e-9) / max(on_cpu.divergence, 1e-9)
    gaps = [abs(score - own.score) for score in (on_cpu.score, *case.file_scores(own.weights))]
    agrees = max(ratio, 1 / ratio) <= MOST_DIVERGENCE_RATIO
    agrees &= max(gaps) <= MOST_SCORE_GAP * max(abs(own.score), 1)
    agrees &= own.repeats or (
        device.type == "cuda" and "workers.deterministic=true" not in settings
    )
    return [
        name,
        f"{own.episodes_per_second:.1f} ({on_cpu.episodes_per_second:.1f})",
        peak_mebibytes(device),
        f"{own.divergence:.4g} ({on_cpu.divergence:.4g})",
        f"{own.score:.4g} ({on_cpu.score:.4g})",
        "yes" if own.repeats else "no",
        "ok" if agrees else "DIFFERS",
    ]


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument(
        "settings", nargs="*", help="overrides, such as workers.deterministic=true"
    )
    options.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options.add_argument("--episodes", type=int, default=8)
    given, began, rows = options.parse_args(), time.monotonic(), []
    device, problem = gpu_or_cpu() if given.device == "cuda" else (torch.device("cpu"), None)
    if problem is not None:
        sys.exit(f"{problem.partition(', as ')[2].partition('. Install')[0]}. Try --device cpu.")
    for name in given.cases:
        if CASES[name][0] == "llama" and find_spec("transformers") is None:
            print(f"{name} is left out, as it needs transformers.", file=sys.stderr)
            continue
        try:
            rows.append(compare(name, device, given.episodes, given.settings))
        except Exception:  # One run should show all that is wrong.
            traceback.print_exc()
            rows.append([name, *"-----", "FAILED"])
        print(f"{name}: {rows[-1][-1]}", file=sys.stderr, flush=True)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(f"torch {torch.__version__} on {where}; in brackets, the CPU's figures.\n")
    headings = ["case", "episodes a second", "peak MiB", "divergence", "score", "repeats", "result"]
    print_table(headings, rows)
    print(f"\nTook {time.monotonic() - began:.0f} s.")
    sys.exit(any(row[-1] != "ok" for row in rows))


if __name__ == "__main__":
    main()
