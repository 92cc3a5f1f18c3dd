"""What the benchmarks share: running the real command, and jobs for the CIFAR-10 ResNets."""

import argparse
import json
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import automl

DEMO_JOB = Path(automl.__file__).parent / "zoo" / "demo" / "job.yaml"


@dataclass(frozen=True)
class Measured:
    result: dict[str, Any]
    seconds: float
    peak_bytes: int
    """Proportional set size, summed over the command and all its descendants."""
    stages: dict[str, float]
    """When each began, by the first word of its progress line."""


def run_automl(
    *arguments: object, environment: Mapping[str, str] | None = None, check: bool = True
) -> Measured:
    command = [sys.executable, "-P", "-m", "automl", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile() as output:
        started, peak = time.monotonic(), 0
        process, stages = (
            psutil.Popen(
                command, stdout=output, stderr=subprocess.PIPE, text=True, env=environment
            ),
            {},
        )

        def follow() -> None:
            for line in process.stderr:
                print(line, end="", file=sys.stderr, flush=True)
                stages.setdefault(line.strip().partition(" ")[0], time.monotonic() - started)

        threading.Thread(target=follow, daemon=True).start()
        while process.poll() is None:
            peak = max(peak, _memory_of(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(3)  # Reading a large process's memory takes time from it.
        seconds = time.monotonic() - started
        output.seek(0)
        result = json.loads(output.read() or "{}")
    if check and ("error" in result or not result):
        raise subprocess.CalledProcessError(1, command)
    return Measured(result, seconds, peak, stages)


def _memory_of(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def parser(description: str | None, *, cifar: bool = False) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    if cifar:
        options.add_argument(
            "data",
            type=Path,
            help="holds resnet20.safetensors, resnet56.safetensors, and train/ and test/ image "
            "folders or their images.tar.xz",
        )
    options.add_argument("--keep", type=Path, help="keep the runs in this new folder")
    return options


@contextmanager
def workspace(keep: Path | None) -> Iterator[Path]:
    if keep is not None:
        keep.mkdir(parents=True)
        yield keep.absolute()
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def cifar_job(data: Path, model: str, folder: Path) -> Path:
    """A job that prunes channels, with no budget and every other setting at its default."""
    images = data if (data / "train").is_dir() else folder / "images"
    if not images.exists():
        with tarfile.open(data / "images.tar.xz") as archive:
            archive.extractall(images, filter="data")
    job = {
        "model": {"source": f"zoo:{model}", "weights": f"{data.absolute()}/{model}.safetensors"},
        "data": {
            "source": str(images.absolute()),
            "mean": [0.485, 0.456, 0.406],
            "std": [0.229, 0.224, 0.225],
        },
        "compress": ["channels"],
    }
    path = folder / f"{model}.yaml"
    path.write_text(json.dumps(job))
    return path


def read_episodes(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "episodes.jsonl").read_text().splitlines()]


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def run_parts(options: argparse.ArgumentParser, parts: Mapping[str, Callable[..., None]]) -> None:
    """Each part gets the data's path and a folder to work in."""
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = options.parse_args()
    with workspace(given.keep) as folder:
        for name in given.parts:
            parts[name](given.data, folder)


def percent(figures: Mapping[str, Any], key: str = "score") -> str:
    return f"{figures[key]:.2%}"
