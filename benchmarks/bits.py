"""Bit-width searches on ResNet-20, and 8-bit models against ONNX Runtime's own quantiser."""

import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from harness import cifar_job, parser, print_table, read_episodes, run_automl, workspace
from onnxruntime import quantization

from automl.commands.inputs import Inputs
from automl.config.reading import read_job

SEEDS = (1, 2, 3)
BITS = "compress=[bits]"
TUNED = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
REDUCED = {"uint8, per channel, reduce_range": {**TUNED, "reduce_range": True}}


def _search(job: Path, folder: Path, bits: float, steps: int) -> None:
    run, settings = (
        folder / f"bits-{bits}",
        (BITS, f"budget.bits={bits}", f"finetune.steps={steps}"),
    )
    measured = run_automl("search", job, *settings, "--out", run)
    result, weights = measured.result, run / "model" / "weights.safetensors"
    tensors = result["original"]["bytes"] / result["best"]["bytes"]
    files = Path(str(read_job(job).model.weights)).stat().st_size / weights.stat().st_size
    scores = [
        " → ".join(
            f"{each:.2%}" for each in (model["score_before_finetuning"], model["score"]) if each
        )
        for model in (result[name] for name in ("prior", "agent", "best"))
    ]
    headings = [
        "bits",
        "steps",
        "prior",
        "agent",
        "delivered",
        "tensors",
        "file",
        "time",
    ]
    sizes = (f"{tensors:.2f}x", f"{files:.2f}x")
    print_table(headings, [[bits, steps, *scores, *sizes, f"{measured.seconds:.0f} s"]])


def untuned(job: Path, folder: Path) -> None:
    """The default search with no fine-tuning."""
    _search(job, folder, 3, 0)


def tuned(job: Path, folder: Path) -> None:
    """The default search before and after fine-tuning, and the original given the same steps."""
    _search(job, folder, 2.3, 300)
    same = ("finetune.steps=300", "export.formats=[]")
    trained = run_automl("train", job, *same, "--out", folder / "original-300").result
    before, after = trained["original"]["score"], trained["best"]["score"]
    print(f"The original: {before:.2%}, and {after:.2%} after 300 steps.", flush=True)


def agents(job: Path, folder: Path) -> None:
    """Each agent's own best screening reward at 2.3 bits, with the prior off."""
    cold = ("search.prior=false", "search.episodes=64")
    # Only the episodes are read, so what follows them is kept short.
    brief = ("repair.final=cached", "samples.test=64", "samples.reward=256", "export.formats=[]")
    rows = []
    for agent in ("ddpg", "random"):
        best = []
        for seed in SEEDS:
            run, own = folder / f"{agent}-{seed}", (f"search.agent={agent}", f"search.seed={seed}")
            run_automl("search", job, BITS, "budget.bits=2.3", *own, *cold, *brief, "--out", run)
            best.append(max(episode["reward"] for episode in read_episodes(run)))
        rows.append([agent, *(f"{reward:.4f}" for reward in [*best, statistics.mean(best)])])
    print_table(["agent", *(f"seed {seed}" for seed in SEEDS), "mean"], rows)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, name: str, images: np.ndarray) -> None:
        self._batches = ({name: batch} for batch in np.array_split(images, 16))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def _run(session: onnxruntime.InferenceSession, images: np.ndarray) -> np.ndarray:
    return session.run(None, {session.get_inputs()[0].name: images})[0]


def _milliseconds(
    sessions: list[onnxruntime.InferenceSession], images: np.ndarray, rounds: int
) -> np.ndarray:
    """Medians of rounds in which each runs once, so that noise reaches all alike."""
    times = np.zeros((rounds, len(sessions)))
    for place in np.ndindex(times.shape):
        started = time.perf_counter()
        _run(sessions[place[1]], images)
        times[place] = time.perf_counter() - started
    return 1e3 * np.median(times, 0)


def _against_peer(
    job: Path, folder: Path, peers: dict[str, dict[str, Any]], rounds: dict[int, int]
) -> None:
    """The peer gets the same calibration images, and its own pre-processing.

    `peers` has its settings by label, and `rounds` how often each size of batch is timed.
    """
    common = ("apply", job, "uniform", BITS, "export.formats=[onnx]", "samples.test=8")
    ours = run_automl(*common, "bits.activations=8", "samples.reward=8", "--out", folder / "ours")
    floats = ("bits.pins={'*': 32}", "budget.bits=32", "repair.final=none")
    few = ("samples.calibration=8", "samples.reward=8")
    run_automl(*common, *floats, *few, "--out", folder / "float")
    files = {name: folder / name / "model" / "model.onnx" for name in ("float", "ours")}
    data = Inputs(read_job(folder / "ours" / "job.yaml")).load().data
    calibration = data.calibration.batch(range(ours.result["samples"]["calibration"])).inputs
    print(f"Ours took {ours.seconds:.0f} s, with {len(calibration)} calibration images.")
    quantization.quant_pre_process(files["float"], folder / "ready.onnx", skip_symbolic_shape=True)
    name = _session(files["float"]).get_inputs()[0].name
    for label, options in peers.items():
        path = files[f"quantize_static, {label}"] = folder / f"peer-{len(files)}.onnx"
        reader = Calibration(name, calibration.numpy())
        quantization.quantize_static(folder / "ready.onnx", path, reader, **options)

    test, sessions = data.test.batch(range(len(data.test))), list(map(_session, files.values()))
    images = test.inputs.numpy()
    batches = np.array_split(images, len(images) // 20)
    logits = [np.concatenate([_run(session, batch) for batch in batches]) for session in sessions]
    logs = torch.tensor(np.stack(logits)).log_softmax(2)
    answers, divergences = logs.argmax(2), (logs[0].exp() * (logs[0] - logs)).sum(2).mean(1)
    shares = [(answers == right).float().mean(1) for right in (test.target, answers[0])]
    times = [_milliseconds(sessions, images[:size], count) for size, count in rounds.items()]
    rows = [
        [label, *(f"{each[index]:.2%}" for each in shares), f"{divergences[index]:.4f}"]
        + [f"{each[index]:.3f} ms" for each in times]
        for index, label in enumerate(files)
    ]
    print_table(
        ["model", "top-1", "agrees with float", "KL", *(f"batch {n}" for n in rounds)], rows
    )


def int8(job: Path, folder: Path) -> None:
    """ResNet-20, against several of the peer's settings."""
    peers = {"defaults": {}, "uint8, per channel": TUNED, **REDUCED}
    _against_peer(job, folder, peers, {1: 2000, 32: 100})


def main() -> None:
    parts = {part.__name__: part for part in (int8, untuned, tuned, agents)}
    options = parser(__doc__, cifar=True)
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = options.parse_args()
    with workspace(given.keep) as folder:
        job = cifar_job(given.data, "resnet20", folder)
        for name in given.parts:
            parts[name](job, folder)


if __name__ == "__main__":
    main()
