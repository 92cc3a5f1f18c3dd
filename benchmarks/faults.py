"""Kills searches at random moments, resumes them, and compares them with one left alone."""

import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import psutil
from harness import DEMO_JOB, parser, print_table, workspace

SMALL = (
    *("search.episodes=24", "search.lag=4", "search.ddpg.warmup_episodes=8"),
    *("search.shortlist=3", "search.finalists=1", "export.formats=[pt2]"),
    *("finetune.steps=24", "finetune.finalist_steps=8", "finetune.checkpoint_every=4"),
    *("finetune.batch_size=16", "samples.calibration=128", "samples.screening=64"),
    *("samples.reward=256", "samples.test=256", "workers.count=2"),
)
STAGES = (
    *("analysing", "starting Ray", "calibrating", "probing", "searching", "shortlist"),
    *("finalists", "tuning finalists", "training", "exporting"),
)
COMPARED = ("policy.json", "episodes.jsonl", "model/weights.safetensors")
POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Mark:
    stage: str
    time: float
    pieces: int
    """Of work that was finished."""


@dataclass
class Attempt:
    """One process's go at a run."""

    run: Path
    marks: list[Mark] = field(default_factory=list)
    said: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        arguments = ["search", DEMO_JOB, "--out", self.run, *SMALL]
        if (self.run / "job.yaml").exists():
            arguments = ["resume", self.run]
        self.process = psutil.Popen(
            [sys.executable, "-m", "automl", *map(str, arguments)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def pieces(self) -> int:
        ledger = self.run / "work" / "ledger.jsonl"
        return ledger.read_bytes().count(b"\n") if ledger.exists() else 0

    def finish(self) -> None:
        failed = self.process.wait()
        self._listener.join()
        if failed:
            sys.exit(f"{self.run} failed:\n{''.join(self.said)}")

    def kill_at(self, stage: str, pieces: int, delay: float) -> tuple[str | None, int]:
        """The stage that it died in, and how many processes outlived it."""
        later = STAGES[STAGES.index(stage) :]
        while not (self.marks and self.marks[-1].stage in later and self.pieces() >= pieces):
            if self.process.poll() is not None:
                break
            time.sleep(POLL_SECONDS)
        time.sleep(delay)
        if self.process.poll() is not None:
            self.finish()
            return None, 0
        children = self.process.children(recursive=True)
        self.process.kill()
        self.process.wait()
        return self.marks[-1].stage, end_survivors(children)

    def _listen(self) -> None:
        for line in self.process.stderr:
            self.said.append(line)
            stage = next((name for name in (*STAGES, "done") if line.startswith(name)), None)
            if stage and not (self.marks and self.marks[-1].stage == stage):
                self.marks.append(Mark(stage, time.monotonic(), self.pieces()))


def end_survivors(processes: list[psutil.Process]) -> int:
    def is_alive(process: psutil.Process) -> bool:
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + 20
    while (processes := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return len(processes)


def moments(marks: list[Mark], chance: random.Random) -> list[tuple[str, int, float]]:
    """One in each stage: after a random number of its pieces, and a random part of the next."""
    chosen = []
    for mark, following in pairwise(marks):
        pieces = max(following.pieces - mark.pieces, 1)
        delay = chance.uniform(0, (following.time - mark.time) / pieces)
        chosen.append((mark.stage, mark.pieces + chance.randrange(pieces), delay))
    return chosen


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--kills", type=int, default=20)
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    chance, started = random.Random(arguments.seed), time.monotonic()
    rows, stages, survivors = [], Counter[str](), 0
    with workspace(arguments.keep) as folder:
        reference = Attempt(folder / "uninterrupted")
        reference.finish()
        while stages.total() < arguments.kills:
            run, before = folder / f"killed-{len(rows) + 1}", stages.total()
            for moment in moments(reference.marks, chance)[: arguments.kills - before]:
                stage, left = Attempt(run).kill_at(*moment)
                if stage is None:
                    break
                stages[stage] += 1
                survivors += left
                print(f"{run.name}: killed in {stage}", file=sys.stderr, flush=True)
            Attempt(run).finish()
            same = [(run / f).read_bytes() == (reference.run / f).read_bytes() for f in COMPARED]
            rows.append([run.name, stages.total() - before, *same])
    print_table(["run", "kills", *(f"same {name}" for name in COMPARED)], rows)
    print(f"\nKills by stage: {json.dumps(stages)}")
    print(f"Processes left behind: {survivors}. Took {time.monotonic() - started:.0f} s.")
    sys.exit(survivors > 0 or not all(all(row[2:]) for row in rows))


if __name__ == "__main__":
    main()
