"""Measures a latency table. On the target device, in this folder:

    pip install numpy onnxruntime
    python measure.py

It writes latency.json. Take that back, and give it to the job as `latency.table`.
"""

# This file is copied into kits, so it imports nothing of ours and runs on older Pythons.
from __future__ import annotations

import json
import os
import platform
import statistics
import subprocess
import sys
import time
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Run = typing.Callable[[], object]

PLAN_FILE = "plan.json"
_PASSES = 3
_PROBE_SECONDS = 0.008
_MODEL_SECONDS = 0.2
_QUIET_WITHIN = 1.15
_FEWEST_ROUNDS = 3
_BURST, _BURST_MILLISECONDS = 3, 500
_DTYPES = {"float": "float32", "double": "float64"}


def open_onnx(content: bytes, target: Mapping[str, Any]) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = target["threads"], 3
    # Idle sessions would otherwise spin on the cores that the one being timed needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    provider = f"{target['device'].upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise LookupError(f"ONNX Runtime has no {provider} here. Install onnxruntime-gpu.")
    session, random = (
        onnxruntime.InferenceSession(content, options, [provider]),
        np.random.default_rng(0),
    )
    if session.get_providers()[0] != provider:
        raise LookupError(f"ONNX Runtime could not start its {provider}. Check the CUDA libraries.")
    # The metadata has the job's size of every free axis but the batch's.
    inputs, sizes = {}, session.get_modelmeta().custom_metadata_map
    for each in session.get_inputs():
        shape = [
            size if isinstance(size, int) else int(sizes.get(size, target["batch_size"]))
            for size in each.shape
        ]
        dtype = np.dtype(_DTYPES.get(each.type[7:-1], each.type[7:-1]))
        # Ones are valid as token numbers and as masks.
        inputs[each.name] = (random.random(shape) if dtype.kind == "f" else np.ones(shape)).astype(
            dtype
        )
    return lambda: session.run(None, inputs)


def time_in_turns(runs: Sequence[Run], seconds: float) -> list[list[float]]:
    """Milliseconds by run and quiet round. Taking turns lets drift reach all alike."""
    return quiet_times(_rounds(runs, seconds))


def _rounds(runs: Sequence[Run], seconds: float) -> list[list[float]]:
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds * len(runs)
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([_turn(run) for run in runs])
    return rounds


def _turn(run: Run) -> float:
    """A first call refills the caches that the others emptied, which a slow one hardly feels."""
    times = [_milliseconds(run)]
    while len(times) < _BURST and sum(times) < _BURST_MILLISECONDS:
        times.append(_milliseconds(run))
    return min(times)


def quiet_times(rounds: Sequence[Sequence[float]]) -> list[list[float]]:
    """Each run's times without the slow rounds, in which other work distorts even the ratios."""
    totals = np.sum(rounds, axis=1)
    limit = max(_QUIET_WITHIN * np.percentile(totals, 5), np.sort(totals)[_FEWEST_ROUNDS - 1])
    return np.array(rounds)[totals <= limit].T.tolist()


def _milliseconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start)


def describe_machine(target: Mapping[str, Any]) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = [line.partition(":") for line in info.read_text().splitlines()] if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in lines}
    name = facts.get("model name") or facts.get("Model") or platform.processor()
    if "cpu family" in facts:  # Clouds give several generations one name.
        name += f" (family {facts['cpu family']}, model {facts.get('model')})"
    return {
        "processor": name or "unknown",
        "system": f"{platform.system()} {platform.machine()}",
        "cores": os.cpu_count() or 1,
        "gpu": _gpu_name() if target["device"] == "cuda" else None,
        "runtime_version": str(__import__(target["runtime"]).__version__),
    }


def _gpu_name() -> str | None:
    try:
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True).strip().splitlines()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        return None


def measure_table(
    plan: Mapping[str, Any], open_named: Callable[[str], Run], advance: Callable[[], None]
) -> dict[str, Any]:
    """Fills in a plan: a table whose times are still the names of the things to time."""
    table, best = plan["table"], dict.fromkeys(plan["copies"], float("inf"))
    models = [open_named(model["ms"]) for model in table["models"]]
    rounds = _rounds(models, _MODEL_SECONDS)
    # Noise only ever adds time, and seldom to one probe or model in every pass.
    for _ in range(_PASSES):
        for name, copies in plan["copies"].items():
            [times] = time_in_turns([open_named(name)], _PROBE_SECONDS)
            best[name] = min(best[name], statistics.median(times) / copies)
            advance()
        rounds += _rounds(models, _MODEL_SECONDS)
    wholes = quiet_times(rounds)
    return {
        **table,
        "machine": describe_machine(table["target"]),
        "layers": {
            name: {
                **layer,
                "ms": [[_short(best[cell]) for cell in row] for row in layer["ms"]],
                "resized_ms": [_short(best[cell]) for cell in layer["resized_ms"]],
            }
            for name, layer in table["layers"].items()
        },
        "models": [
            {**model, "ms": _short(statistics.median(wholes[0]) * quartiles(own, wholes[0])[1])}
            for model, own in zip(table["models"], wholes)  # noqa: B905
        ],
    }


def quartiles(times: Sequence[float], reference: Sequence[float]) -> list[float]:
    """Of the ratio between two runs' times, round by round."""
    return [float(each) for each in np.percentile(np.divide(times, reference), (25, 50, 75))]


def probe_count(plan: Mapping[str, Any]) -> int:
    return _PASSES * len(plan["copies"])


def _short(value: float) -> float:
    return float(f"{value:.4g}")


def main() -> None:
    folder = Path(__file__).parent
    plan = json.loads((folder / PLAN_FILE).read_text(encoding="utf-8"))
    done = iter(range(1, probe_count(plan) + 1))
    try:
        table = measure_table(
            plan,
            lambda name: open_onnx(
                (folder / "models" / name).read_bytes(), plan["table"]["target"]
            ),
            lambda: print(f"\r{next(done)}/{probe_count(plan)}", end="", file=sys.stderr),
        )
    except LookupError as error:
        sys.exit(str(error))
    (folder / "latency.json").write_text(json.dumps(table), encoding="utf-8")
    print(f"\nWrote {folder / 'latency.json'}", file=sys.stderr)


if __name__ == "__main__":
    main()
