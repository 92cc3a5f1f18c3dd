"""Mixed methods on ResNets, beside each method alone and beside plain resizing.

Every row of a table shares one calibration and one set of probes. A row is the prior, built with
the final repair; with --search, the mix is also searched in full.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import torch
from bits import REDUCED, Calibration
from harness import cifar_job, parser, print_table, workspace
from onnxruntime import quantization
from torch import Tensor, nn
from torch.nn import functional

from automl.analysis.counting import count_flops
from automl.analysis.layers import layers_of
from automl.api.arguments import gather_inputs
from automl.commands.prepare import local_device, prepare
from automl.commands.profile import timed_space
from automl.data.batch import Batch
from automl.export.format import ExportSource
from automl.export.registry import format_named, open_files, write_formats
from automl.latency.measure import open_onnx, quartiles, time_in_turns
from automl.methods.budgeted import BudgetedSpace
from automl.models.placing import moved
from automl.runs.artifacts import Artifact
from automl.runs.storage.store import MemoryStore
from automl.searching.sensitivity import calibrate, measure_sensitivity
from automl.searching.context import RunContext
from automl.searching.goals import WithinBudget
from automl.searching.latency_budget import hold_to_latency
from automl.searching.prior import prior_policy
from automl.searching.progress import ProgressTracker
from automl.searching.search import run_stages
from automl.training.batches import local_feed
from automl.training.recipe import Recipe
from automl.workers.caching import CachingPool, Ledger
from automl.workers.distributed.actors import keep_freed_memory
from automl.workers.evaluator import Evaluator
from automl.workers.work import LocalPool
from automl.workers.workload import make_workload

CPU = torch.device("cpu")
ONNX = format_named("onnx")
TARGET = {"device": "cpu", "threads": 1, "batch_size": 1}
HEADINGS = ["", "FLOPs", "top-1", "agreement", "KL", "time in ONNX Runtime"]
HALF_THE_FLOPS = 156
"""The largest side at which ResNet-18 has half the FLOPs that it has at 224."""

Rows = Iterator[list[str]]


class Bench:
    """One job, calibrated and probed in this process. Models are judged as their ONNX files."""

    def __init__(self, job: Path, settings: Sequence[str]) -> None:
        tracker = ProgressTracker()
        self.job, self.task, space = prepare(gather_inputs(job, None, {}, settings), tracker)
        if self.job.budget.latency is not None:
            space = timed_space(self.job, self.task, space, None, tracker).space
        workload = make_workload(self.job, self.task, space, Recipe(self.job.finetune))
        self.evaluator = Evaluator(workload, local_feed(self.task.data), local_device(self.job))
        pool = CachingPool(LocalPool(self.evaluator), Ledger(MemoryStore()))
        self.context = RunContext(workload, pool, tracker)
        self.curves = measure_sensitivity(self.context, calibrate(self.context))
        self.test = self.task.data.test.batch(range(len(self.task.data.test)))
        self.original = self.exported(self.task.model, self.task.example)
        self.reference = self.log_probabilities(self.original, lambda images: images)

    def exported(self, model: nn.Module, example: Batch) -> bytes:
        layers = layers_of(model, self.context.space.layers)
        files, failures = write_formats(
            ExportSource(model, layers, example, self.job.export), [ONNX]
        )
        assert not failures, failures
        return files[ONNX.name][ONNX.path].read()

    def log_probabilities(self, file: bytes, prepared: Callable[[Tensor], Tensor]) -> Tensor:
        run = open_files(ONNX, {ONNX.path: Artifact.of(file)}, CPU, 1)
        return torch.cat(
            [run(prepared(each))[0] for each in self.test.inputs.split(20)]
        ).log_softmax(1)

    def share_of_time(self, file: bytes) -> float:
        original, own = time_in_turns(
            [open_onnx(each, TARGET) for each in (self.original, file)], 1
        )
        return quartiles(own, original)[1]

    def row(
        self,
        name: str,
        flops: float,
        file: bytes,
        prepared: Callable[[Tensor], Tensor] = Tensor.clone,
    ) -> list[str]:
        logs, reference = self.log_probabilities(file, prepared), self.reference
        answers = logs.argmax(1)
        shares = [
            (answers == each).float().mean() for each in (self.test.target, reference.argmax(1))
        ]
        row = [
            name,
            f"{flops / self.context.space.original['flops']:.1%}",
            *(f"{share:.2%}" for share in shares),
            f"{(reference.exp() * (reference - logs)).sum(1).mean():.3f}",
            f"{self.share_of_time(file):.1%}",
        ]
        print(*row, sep=" | ", flush=True)
        return row

    def rows(self, limits: dict[str, float], given: argparse.Namespace) -> Rows:
        goal = WithinBudget(self.context, limits, self.curves)
        entrants = {"+".join(self.job.compress): goal.start().prior}
        for method in dict.fromkeys(slot.method for slot in goal.budgeted().slots):
            if given.alone is None or method in given.alone:
                entrants |= self._alone(goal.budgeted(), method)
        for name, levels in entrants.items():
            [finalist] = goal.build([("prior", levels)])
            if "latency" in limits and "alone" not in name:  # Tightening would use every method.
                finalist, _ = hold_to_latency(self.context, goal, [finalist])
            yield self._built(name, finalist.values, finalist.weights)
        if given.search:
            winner = run_stages(self.context, limits, times_finalists="latency" in limits).winner
            yield self._built(f"searched ({winner.origin})", winner.values, winner.weights)

    def _alone(self, mixed: BudgetedSpace, method: str) -> dict[str, tuple[int, ...]]:
        """The prior with every other method left out, if that can meet the limits."""
        slots = [
            each
            if each.method == method
            else replace(each, values=each.values[-1:], positions=each.positions[-1:])
            for each in mixed.space.slots
        ]
        alone = BudgetedSpace(mixed.space.narrowed(slots), mixed.limits)
        if alone.budget_fraction([0] * len(alone.slots)) > 1:
            return {}
        curves = [
            c for c, slot in zip(self.curves, mixed.slots, strict=True) if slot.method == method
        ]
        return {f"{method} alone": mixed.levels(alone.values(prior_policy(alone, curves)))}

    def _built(self, name: str, values: Sequence[int], weights: Artifact) -> list[str]:
        model, slots = moved(self.evaluator.restore(weights), CPU), self.context.space.slots
        print(
            {
                f"{s.method}/{s.name}": v
                for s, v in zip(slots, values, strict=True)
                if v != s.values[-1]
            }
        )
        return self.row(
            name, count_flops(model, self.task.example), self.exported(model, self.task.example)
        )

    def limits(self, measure: str, share: float) -> dict[str, float]:
        return {measure: share * self.context.space.original[measure]}

    def at_size(self, size: int) -> Batch:
        return Batch(resized(size, False, self.task.example.inputs))

    def resized_rows(self, name: str, size: int, file: bytes) -> Rows:
        """The images are resized outside the file, so that this baseline pays no time for it."""
        flops = count_flops(self.task.model, self.at_size(size))
        for antialias in (False, True):
            label = f"{name} to {size}{', antialiased' * antialias}"
            yield self.row(label, flops, file, partial(resized, size, antialias))

    def quantised(self, size: int, folder: Path) -> bytes:
        """ONNX Runtime's own int8 file for images of this size, from our calibration images."""
        plain, ready, done = (folder / f"{name}.onnx" for name in ("plain", "ready", "done"))
        plain.write_bytes(self.exported(self.task.model, self.at_size(size)))
        quantization.quant_pre_process(plain, ready, skip_symbolic_shape=True)
        images = resized(size, False, self.context.workload.calibration.inputs).contiguous()
        reader = Calibration(onnx.load(ready).graph.input[0].name, images.numpy())
        quantization.quantize_static(ready, done, reader, **next(iter(REDUCED.values())))
        return done.read_bytes()


def resized(size: int, antialias: bool, images: Tensor) -> Tensor:
    return functional.interpolate(images, size, mode="bilinear", antialias=antialias)


def cifar(model: str, shares: Sequence[float], given: argparse.Namespace, folder: Path) -> Rows:
    settings = ["compress=[channels,rank]", "budget.flops=0.5", "export.formats=[]", *given.set]
    bench = Bench(cifar_job(given.data, model, folder), settings)
    yield bench.row("original", bench.context.space.original["flops"], bench.original)
    for share in shares:
        yield from bench.rows(bench.limits("flops", share), given)


def imagenet_bench(budget: dict[str, float], given: argparse.Namespace, folder: Path) -> Bench:
    job = folder / "resnet18.yaml"
    model = {"source": "timm:resnet18.a1_in1k", "args": {"pretrained": True}}
    data = {"source": str(given.data.absolute())}
    job.write_text(json.dumps({"model": model, "data": data, "budget": budget}))
    return Bench(job, ["compress=auto", "export.formats=[onnx]", *given.set])


def imagenet_flops(given: argparse.Namespace, folder: Path) -> Rows:
    bench = imagenet_bench({"flops": 0.5}, given, folder)
    yield bench.row("original", bench.context.space.original["flops"], bench.original)
    yield from bench.rows(bench.limits("flops", 0.5), given)
    file = bench.exported(bench.task.model, bench.at_size(HALF_THE_FLOPS))
    yield from bench.resized_rows("resized", HALF_THE_FLOPS, file)


def imagenet_latency(given: argparse.Namespace, folder: Path) -> Rows:
    bench = imagenet_bench({"latency": 1 / 3}, given, folder)
    yield bench.row("original", bench.context.space.original["flops"], bench.original)
    yield from bench.rows(bench.limits("latency", 1 / 3), given)
    for size in given.sizes:
        yield from bench.resized_rows("quantize_static", size, bench.quantised(size, folder))


def main() -> None:
    parts = {
        "resnet20": partial(cifar, "resnet20", (0.5, 0.3)),
        "resnet56": partial(cifar, "resnet56", (0.5,)),
        "resnet18-flops": imagenet_flops,
        "resnet18-latency": imagenet_latency,
    }
    options = parser(__doc__)
    options.add_argument("part", choices=parts)
    options.add_argument("data", type=Path, help="as for half_flops.py, or for imagenet.py")
    options.add_argument("--alone", nargs="*", help="the methods to show alone; by default, all")
    options.add_argument("--search", action="store_true", help="also search the mix in full")
    options.add_argument(
        "--sizes", nargs="+", type=int, default=[160, 192, 224], help="of the peer"
    )
    options.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="job overrides")
    given = options.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    with workspace(given.keep) as folder:
        print_table(HEADINGS, list(parts[given.part](given, folder)))


if __name__ == "__main__":
    main()
