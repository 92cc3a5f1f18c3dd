"""For peers.py: scores and times ONNX files, the original first, at batch 1 on one thread."""

import hashlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from scipy.stats import spearmanr

SECONDS_A_FILE = 2.5
CALLS_A_TURN = 8
FEWEST_TURNS = 7
Sample = dict[str, np.ndarray]


def read_samples(path: Path) -> list[Sample]:
    samples: dict[str, Sample] = {}
    with np.load(path) as arrays:
        for key in arrays.files:
            number, name = key.split("/")
            samples.setdefault(number, {})[name] = arrays[key]
    return list(samples.values())


class Model:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._names = [each.name for each in self._session.get_inputs()]

    def __call__(self, sample: Sample) -> np.ndarray:
        arrays = sample.values() if len(sample) == 1 else map(sample.get, self._names)
        return self._session.run(None, dict(zip(self._names, arrays, strict=True)))[0]


def outputs_of(model: Model, path: Path, samples: list[Sample], folder: Path) -> np.ndarray:
    kept = folder / f"outputs-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}.npy"
    if not kept.exists():
        np.save(kept, np.concatenate(list(map(model, samples))))
    return np.load(kept)


def answers_in(outputs: np.ndarray, about: dict[str, Any]) -> np.ndarray:
    """Classes, a reranker's scores, or the cosine of each pair of texts."""
    if about["metric"] == "accuracy":
        return outputs.argmax(1)
    if len(outputs) == len(about["truth"]):
        return outputs[:, 0]
    units = outputs / np.linalg.norm(outputs, axis=1, keepdims=True)
    return (units[::2] * units[1::2]).sum(1)


def likeness(answers: np.ndarray, others: Any, metric: str) -> float:
    if metric == "accuracy":
        return float(np.mean(answers == np.asarray(others)))
    return float(spearmanr(answers, others).statistic)


def seconds_in_turns(models: list[Model], samples: list[Sample]) -> np.ndarray:
    """[turn, model]: a call's mean time. In a turn all get the same samples, in a random order."""
    random, turns = np.random.default_rng(0), []
    end = time.monotonic() + SECONDS_A_FILE * len(models)
    while len(turns) < FEWEST_TURNS or time.monotonic() < end:
        first, *others = (samples[n] for n in random.choice(len(samples), 1 + CALLS_A_TURN))
        turns.append(np.zeros(len(models)))
        for number in random.permutation(len(models)):
            models[number](first)  # Brings its weights back into the caches.
            started = time.thread_time()
            for sample in others:
                models[number](sample)
            turns[-1][number] = (time.thread_time() - started) / CALLS_A_TURN
    return np.stack(turns)


def main() -> None:
    folder = Path(sys.argv[1])
    about = json.loads((folder / "about.json").read_text())
    samples, models, answers = read_samples(folder / "test.npz"), {}, {}
    for name, path in (each.split("=", 1) for each in sys.argv[2:]):
        try:
            model = Model(Path(path))
            answers[name] = answers_in(outputs_of(model, Path(path), samples, folder), about)
            models[name] = model
        except Exception as error:  # The table says that this one failed.
            print(f"{name} does not run: {error}")
    seconds = seconds_in_turns(list(models.values()), samples)
    speeds = np.median(seconds[:, :1] / seconds, 0)
    judged = {
        name: {
            "score": likeness(answers[name], about["truth"], about["metric"]),
            "agreement": likeness(answers[name], answers["original"], about["metric"]),
            "speed": speed,
            "ms": 1e3 * np.median(seconds[:, 0]) / speed,
        }
        for name, speed in zip(models, speeds, strict=True)
    }
    assert "automl" not in sys.modules
    (folder / "judged.json").write_text(json.dumps(judged))


if __name__ == "__main__":
    main()
