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
import subprocess
import sys
import time
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Run = typing.Callable[[], object]
Clock = typing.Callable[[], float]

PLAN_FILE = "plan.json"
_MOST_RUNS, _PROBE_MILLISECONDS = 6, 8
_PROBES_AT_ONCE, _MODELS_AT_ONCE = 16, 4
_MODEL_ROUNDS, _MODEL_MILLISECONDS = 4, 12
_QUIET_WITHIN = 1.15
_FEWEST_ROUNDS = 3
_SLOW_MILLISECONDS = 100
_DTYPES = {"float": "float32", "double": "float64"}


def open_onnx(
    content: bytes, target: Mapping[str, Any], shapes: Sequence[Sequence[int]] = ()
) -> Run:
    """`shapes`, one for each input, give the sizes of the axes that the file leaves free."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = target["threads"], 3
    # Idle sessions would otherwise spin on the cores that the one being timed needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    provider = f"{target['device'].upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise LookupError(f"ONNX Runtime has no {provider} here. Install onnxruntime-gpu.")
    session = onnxruntime.InferenceSession(content, options, [provider])
    if session.get_providers()[0] != provider:
        raise LookupError(f"ONNX Runtime could not start its {provider}. Check the CUDA libraries.")
    # The metadata has the job's size of every free axis but the batch's.
    inputs, sizes = {}, dict(session.get_modelmeta().custom_metadata_map)
    for each, wanted in zip(session.get_inputs(), shapes):  # noqa: B905
        sizes.update(zip(each.shape[1:], wanted[1:]))  # noqa: B905
    for each in session.get_inputs():
        shape = [
            size if isinstance(size, int) else int(sizes.get(size, target["batch_size"]))
            for size in each.shape
        ]
        dtype = np.dtype(_DTYPES.get(each.type[7:-1], each.type[7:-1]))
        # Ones are valid as token numbers and as masks.
        is_float = dtype.kind == "f"
        inputs[each.name] = np.full(shape, 0.5 if is_float else 1, dtype)
    return lambda: session.run(None, inputs)


def time_in_turns(
    models: Sequence[Sequence[Run]], seconds: float, clock: Clock = time.perf_counter
) -> list[list[float]]:
    """A call's milliseconds, by model and quiet round. Taking turns lets drift reach all alike."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds * len(models)
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([_turn(calls, clock) for calls in models])
    return quiet_times(rounds)


def _turn(calls: Sequence[Run], clock: Clock) -> float:
    """The mean of the calls, after one that refills the caches, which a slow one hardly feels.

    More repeats would flatter a model whose weights just fit a cache that nothing else is using.
    """
    first = _milliseconds(calls[0], clock)
    if first < _SLOW_MILLISECONDS:
        first = _milliseconds(calls[0], clock)
    return (first + sum(_milliseconds(call, clock) for call in calls[1:])) / len(calls)


def quiet_times(rounds: Sequence[Sequence[float]]) -> list[list[float]]:
    """Each run's times without the slow rounds, in which other work distorts even the ratios."""
    totals = np.sum(rounds, axis=1)
    limit = max(_QUIET_WITHIN * np.percentile(totals, 5), np.sort(totals)[_FEWEST_ROUNDS - 1])
    return np.array(rounds)[totals <= limit].T.tolist()


def _milliseconds(run: Run, clock: Clock) -> float:
    start = clock()
    run()
    return 1e3 * (clock() - start)


def clock_for(target: Mapping[str, Any]) -> Clock:
    """For one thread its own time, which stands still while other work has the core."""
    is_one_thread = target["threads"] == 1 and target["device"] == "cpu"
    is_fine = len({time.thread_time() for _ in range(100)}) > 10  # Some tick in milliseconds.
    return time.thread_time if is_one_thread and is_fine else time.perf_counter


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


def untimed(plan: Mapping[str, Any], known: Mapping[str, float]) -> list[str]:
    """The probes to time. Whole models are compared with each other, so it is all or none."""
    models = [model["ms"] for model in plan["table"]["models"]]
    stale = () if all(name in known for name in models) else models
    return [name for name in plan["copies"] if name not in known or name in stale]


def measure_times(
    plan: Mapping[str, Any],
    known: Mapping[str, float],
    open_named: Callable[[str], Run],
    advance: Callable[[], None],
) -> dict[str, float]:
    """The milliseconds of each of a plan's probes that is not known."""
    names, times, clock = untimed(plan, known), {}, clock_for(plan["table"]["target"])
    models = [
        name for name in dict.fromkeys(m["ms"] for m in plan["table"]["models"]) if name in names
    ]
    # Shuffled, so that a spell of other work does not fall on all of one layer's probes.
    parts = sorted(set(names) - set(models))
    for start in range(0, len(parts), _PROBES_AT_ONCE):
        runs = {name: open_named(name) for name in parts[start : start + _PROBES_AT_ONCE]}
        first = {name: _fastest(run, clock, _PROBE_MILLISECONDS) for name, run in runs.items()}
        for name, run in runs.items():
            again = _fastest(run, clock, _PROBE_MILLISECONDS)
            times[name] = min(first[name], again) / plan["copies"][name]
            advance()
    if models:
        times.update(model_times(models, open_named, clock, advance))
    return {name: _short(ms) for name, ms in times.items()}


def _fastest(run: Run, clock: Clock, milliseconds: float) -> float:
    """Noise only ever adds time. So does a first call, which a slow run hardly feels."""
    times = [_milliseconds(run, clock)]
    while len(times) < _MOST_RUNS and sum(times) < milliseconds:
        times.append(_milliseconds(run, clock))
    return min(times)


def model_times(
    names: Sequence[str],
    open_named: Callable[[str], Run],
    clock: Clock,
    advance: Callable[[], None],
) -> dict[str, float]:
    """Each in turns with the first, so that drift cancels, and only a few in memory at a time."""
    original, shares, fastest = open_named(names[0]), {names[0]: 1.0}, float("inf")
    for start in range(1, max(len(names), 2), _MODELS_AT_ONCE):
        some = names[start : start + _MODELS_AT_ONCE]
        runs = [original, *map(open_named, some)]
        rounds: list[list[float]] = []
        for number in range(_MODEL_ROUNDS):
            rounds.append([_fastest(run, clock, _MODEL_MILLISECONDS) for run in runs])
            # A slow call outlasts the brief disturbances that more rounds are for.
            if number and min(each[0] for each in rounds) > _SLOW_MILLISECONDS:
                break
        reference, *others = np.min(rounds, axis=0).tolist()
        fastest = min(fastest, reference)
        for name, ms in zip(some, others):  # noqa: B905
            shares[name] = ms / reference
            advance()
        del runs
    advance()
    return {name: share * fastest for name, share in shares.items()}


def filled_table(plan: Mapping[str, Any], times: Mapping[str, float]) -> dict[str, Any]:
    """A plan's table, with times where it has the names of probes."""

    def filled(part: Any, is_time: bool) -> Any:
        if isinstance(part, dict):
            return {key: filled(each, key in ("ms", "resized_ms")) for key, each in part.items()}
        if isinstance(part, (list, tuple)):
            return [filled(each, is_time) for each in part]
        return times[part] if is_time and isinstance(part, str) else part

    table = plan["table"]
    return {**filled(table, False), "machine": describe_machine(table["target"])}


def quartiles(times: Sequence[float], reference: Sequence[float]) -> list[float]:
    """Of the ratio between two runs' times, round by round."""
    return [float(each) for each in np.percentile(np.divide(times, reference), (25, 50, 75))]


def _short(value: float) -> float:
    return float(f"{value:.4g}")


def main() -> None:
    folder = Path(__file__).parent
    plan = json.loads((folder / PLAN_FILE).read_text(encoding="utf-8"))
    target, count = plan["table"]["target"], len(plan["copies"])
    done = iter(range(1, count + 1))
    try:
        times = measure_times(
            plan,
            {},
            lambda name: open_onnx((folder / "models" / name).read_bytes(), target),
            lambda: print(f"\r{next(done)}/{count}", end="", file=sys.stderr),
        )
    except LookupError as error:
        sys.exit(str(error))
    (folder / "latency.json").write_text(json.dumps(filled_table(plan, times)), encoding="utf-8")
    print(f"\nWrote {folder / 'latency.json'}", file=sys.stderr)


if __name__ == "__main__":
    main()
