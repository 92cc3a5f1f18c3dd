"""For peers.py: scores and times ONNX files, the original first, at batch 1 on one thread."""

import hashlib
import json
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

SECONDS_A_FILE = 2.5
CALLS_A_TURN, SECONDS_A_TURN = 8, 2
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
    def __init__(self, path: Path, metric: str) -> None:
        self._metric = metric
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._names = [each.name for each in self._session.get_inputs()]

    def __call__(self, sample: Sample) -> np.ndarray:
        arrays = sample.values() if len(sample) == 1 else map(sample.get, self._names)
        outputs = self._session.run(None, dict(zip(self._names, arrays, strict=True)))
        if self._metric == "mAP":
            return np.concatenate(outputs[:2], 2)
        return outputs[0][0] if self._metric == "entity F1" else outputs[0]  # A row for each token.


def outputs_of(model: Model, path: Path, samples: list[Sample], folder: Path) -> np.ndarray:
    kept = folder / f"outputs-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}.npy"
    if not kept.exists():
        np.save(kept, np.concatenate(list(map(model, samples))))
    return np.load(kept)


def seconds_in_turns(models: list[Model], samples: list[Sample]) -> np.ndarray:
    """[turn, model]: a call's mean time. In a turn all get the same samples, in a random order."""
    random, turns = np.random.default_rng(0), []
    started = time.thread_time()
    models[0](samples[0])
    calls = int(np.clip(SECONDS_A_TURN / (time.thread_time() - started), 1, CALLS_A_TURN))
    end = time.monotonic() + SECONDS_A_FILE * len(models)
    while len(turns) < FEWEST_TURNS or time.monotonic() < end:
        first, *others = (samples[n] for n in random.choice(len(samples), 1 + calls))
        turns.append(np.zeros(len(models)))
        for number in random.permutation(len(models)):
            models[number](first)  # Brings its weights back into the caches.
            started = time.thread_time()
            for sample in others:
                models[number](sample)
            turns[-1][number] = (time.thread_time() - started) / calls
    return np.stack(turns)


def main() -> None:
    folder = Path(sys.argv[1])
    about = json.loads((folder / "about.json").read_text())
    metrics = runpy.run_path(str(Path(__file__).with_name("peers_scores.py")))["METRICS"]
    metric = metrics[about["metric"]]
    samples, models, answers = read_samples(folder / "test.npz"), {}, {}
    for name, path in (each.split("=", 1) for each in sys.argv[2:]):
        try:
            model = Model(Path(path), about["metric"])
            answers[name] = metric.answers(outputs_of(model, Path(path), samples, folder), about)
            models[name] = model
        except Exception as error:  # The table says that this one failed.
            print(f"{name} does not run: {error}")
    seconds = seconds_in_turns(list(models.values()), samples)
    speeds = np.median(seconds[:, :1] / seconds, 0)
    judged = {
        name: {
            "score": metric.score(answers[name], about["truth"]),
            "agreement": metric.score(answers[name], metric.as_truth(answers["original"])),
            "speed": speed,
            "ms": 1e3 * np.median(seconds[:, 0]) / speed,
        }
        for name, speed in zip(models, speeds, strict=True)
    }
    assert "automl" not in sys.modules
    (folder / "judged.json").write_text(json.dumps(judged))


if __name__ == "__main__":
    main()
