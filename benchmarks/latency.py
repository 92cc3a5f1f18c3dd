"""How long a latency table takes to make, and its predictions against real exported files.

`compress: auto` under a latency budget; ONNX Runtime on the CPU, batch 1, one thread.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import print_table

from automl.analysis.layers import layers_of
from automl.api.arguments import gather_inputs
from automl.commands.prepare import Prepared, prepare
from automl.commands.profile import timed_space
from automl.export.format import ExportSource
from automl.export.registry import Files, format_named, open_files, write_formats
from automl.latency.measure import clock_for, model_times
from automl.latency.profiling import varied_policy
from automl.latency.runtimes import calls_on
from automl.searching.progress import ProgressTracker
from automl.training.batches import local_feed
from automl.training.recipe import Recipe
from automl.workers.candidates import STATS_FILE, Calibrate
from automl.workers.evaluator import Evaluator
from automl.workers.workload import make_workload

MODELS = {
    "vit": ("timm:vit_small_patch16_224.augreg_in21k_ft_in1k", "images"),
    "resnet18": ("timm:resnet18.a1_in1k", "images"),
    "mobilenet": ("timm:mobilenetv3_large_100.ra_in1k", "images"),
    "distilbert": ("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english", "texts"),
}
SETTINGS = {"compress": "auto", "budget": {"latency": 0.25}, "export": {"formats": ["onnx"]}}
INTEGER_SHARES = (1, 0.5, 0, 1, 0.8, 0.25)
"""Of the layers, for each random policy."""
SEED = 1
"""Not that of the policies which the table was fitted to."""


def exported(prepared: Prepared, policies: Sequence[Sequence[int]]) -> Iterator[Files]:
    """Unrepaired and barely calibrated, as only their shapes and kernels matter."""
    job, task, space = prepared
    samples = job.samples.model_copy(update={"calibration": 4, "reward": 2})
    job = job.model_copy(update={"samples": samples})
    workload = make_workload(job, task, space, Recipe(job.finetune))
    evaluator = Evaluator(workload, local_feed(task.data), torch.device("cpu"))
    evaluator.adopt(Calibrate().run(evaluator).files[STATS_FILE])
    for values in policies:
        model, _ = evaluator.builder.build(space.policy(values), "none")
        source = ExportSource(model, layers_of(model, space.layers), task.example, job.export)
        yield write_formats(source, [format_named("onnx")])[0]["onnx"]


def measure(name: str, source: str, data: Path) -> list[str]:
    job, task, space = prepared = prepare(
        gather_inputs(source, data, SETTINGS, ()), ProgressTracker()
    )
    row = [name]
    for _ in ("empty cache", "cached"):
        started = time.perf_counter()
        timed = timed_space(job, task, space, None, ProgressTracker()).space
        row.append(f"{time.perf_counter() - started:.1f} s")

    random = np.random.default_rng(SEED)
    policies = [space.full_values, varied_policy(timed, random, 1, reach=0)]
    policies += [varied_policy(timed, random, share) for share in INTEGER_SHARES]
    files = {str(number): each for number, each in enumerate(exported(prepared, policies))}
    settings, clock = job.latency, clock_for(job.latency.model_dump())
    typical, device = task.typical_input(job).resized(settings.batch_size), torch.device("cpu")
    opened = partial(open_files, format_named(settings.format), device=device, threads=1)
    times = model_times(
        list(files), lambda n: calls_on(opened(files[n]), [typical], device)[0], clock, int
    )
    measured = np.array([times[each] for each in files])
    predicted = np.array([timed.cost(values)["latency"] for values in policies])
    print(name, "measured", measured.round(2), "predicted", predicted.round(2), flush=True)
    row.append(f"{measured.min():.1f} to {measured.max():.1f} ms")
    in_shares = (predicted / predicted[0] / (measured / measured[0]))[1:]
    for errors in (np.abs(predicted / measured - 1), np.abs(in_shares - 1)):
        row.append(f"{errors.mean():.1%}, {errors.max():.1%}")
    return row


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--images", type=Path, help="ImageNet photos, in a folder for each class")
    options.add_argument("--texts", type=Path, help="SST-2's sentences")
    options.add_argument("--parts", nargs="+", choices=MODELS, default=list(MODELS))
    given = options.parse_args()
    # Downloaded models stay where they are, and the times start from nothing.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    rows = []
    for name in given.parts:
        source, kind = MODELS[name]
        if (data := getattr(given, kind)) is not None:
            with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
                rows.append(measure(name, source, data))
    errors = [f"error {unit}: mean, worst" for unit in ("in ms", "as a share of the original")]
    print_table(["model", "table", "from the cache", "files", *errors], rows)
