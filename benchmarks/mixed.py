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
from in_process import Lab
from onnxruntime import quantization
from torch import Tensor, nn
from torch.nn import functional

from automl.analysis.counting import count_flops
from automl.analysis.layers import layers_of
from automl.data.batch import Batch
from automl.export.format import ExportSource
from automl.export.registry import format_named, open_files, write_formats
from automl.latency.measure import open_onnx, quartiles, time_in_turns
from automl.models.placing import moved
from automl.runs.artifacts import Artifact
from automl.runs.storage.store import MemoryStore
from automl.searching.finalists import Finalist
from automl.searching.goals import WithinBudget
from automl.searching.search import run_stages

CPU = torch.device("cpu")
ONNX = format_named("onnx")
TARGET = {"device": "cpu", "threads": 1, "batch_size": 1}
HEADINGS = ["", "FLOPs", "top-1", "agreement", "KL", "time in ONNX Runtime"]
HALF_THE_FLOPS = 156
"""The largest side at which ResNet-18 has half the FLOPs that it has at 224."""

Rows = Iterator[list[str]]


class Bench(Lab):
    """One job, calibrated and probed in this process. Models are judged as their ONNX files."""

    def __init__(self, job: Path, settings: Sequence[str]) -> None:
        super().__init__(job, settings)
        self.job = self.context.job
        self.test = self.task.data.test.batch(range(len(self.task.data.test)))
        self.original = self.exported(self.task.model, self.task.example)
        self.reference = self.log_probabilities(self.original, lambda images: images)

    def exported(self, model: nn.Module, example: Batch) -> bytes:
        layers = layers_of(model, self.context.space.layers)
        files, failures = write_formats(
            ExportSource(model, layers, example, self.job.export, model is self.task.model), [ONNX]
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
            [[open_onnx(each, TARGET)] for each in (self.original, file)], 1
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
        context, is_timed = self.context, "latency" in limits
        goal = WithinBudget(context, limits, is_timed=is_timed)
        goal.pursue("prior", self.planner.prior)
        yield self._built("+".join(self.job.compress), goal.race.incumbent)
        untimed = WithinBudget(context, limits)
        methods = dict.fromkeys(slot.method for slot in untimed.space.slots)
        for method in (each for each in methods if given.alone is None or each in given.alone):
            if levels := self.alone(untimed.space, method):
                yield self._built(f"{method} alone", *untimed.build([("prior", levels)]))
        if given.search:
            context = replace(context, store=MemoryStore())  # Each search has its own episodes.
            winner = run_stages(context, WithinBudget(context, limits, is_timed=is_timed)).winner
            yield self._built(f"searched ({winner.origin})", winner)

    def _built(self, name: str, finalist: Finalist) -> list[str]:
        model, slots = (
            moved(self.evaluator.restore(finalist.weights), CPU),
            self.context.space.slots,
        )
        print(
            {
                f"{s.method}/{s.name}": v
                for s, v in zip(slots, finalist.values, strict=True)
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
    options.add_argument("data", type=Path, help="as for half_flops.py, or for effort.py")
    options.add_argument("--alone", nargs="*", help="the methods to show alone; by default, all")
    options.add_argument("--search", action="store_true", help="also search the mix in full")
    options.add_argument(
        "--sizes", nargs="+", type=int, default=[160, 192, 224], help="of the peer"
    )
    options.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="job overrides")
    given = options.parse_args()
    torch.set_num_threads(1)
    with workspace(given.keep) as folder:
        print_table(HEADINGS, list(parts[given.part](given, folder)))


if __name__ == "__main__":
    main()
