"""Stops searches at random moments, resumes them, and compares them with one left alone."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, pairwise
from pathlib import Path

import psutil
from harness import DEMO_JOB, parser, print_table, workspace

SMALL = (
    *("search.episodes=24", "search.lag=4", "search.ddpg.warmup_episodes=8"),
    *("export.formats=[pt2]", "compress=auto"),
    *("finetune.steps=24", "finetune.finalist_steps=8", "finetune.checkpoint_every=4"),
    *("finetune.batch_size=16", "samples.calibration=64", "samples.screening=32"),
    *("samples.reward=128", "samples.test=128"),
)
SIGNALS = {
    "SIGKILL": (signal.SIGKILL, os.kill),
    "SIGTERM": (signal.SIGTERM, os.kill),  # As Kubernetes stops a pod.
    "SIGKILL to the group": (signal.SIGKILL, os.killpg),
    "SIGTERM to the group": (signal.SIGTERM, os.killpg),  # As `timeout` does.
    "Ctrl-C": (signal.SIGINT, os.killpg),
}
STAGE = re.compile(r"([a-z]+(?: [A-Za-z]+)?)(?: \d+/\d+)?(?:  |$)")
INTERRUPTED = 130
COMPARED = ("policy.json", "episodes.jsonl", "model/weights.safetensors")
POLL_SECONDS = 0.01
STOP_SECONDS = 30
"""What Kubernetes gives a pod before it kills it."""


@dataclass(frozen=True)
class Mark:
    stage: str
    time: float
    pieces: int
    """Of work that was finished."""


@dataclass(frozen=True)
class Stop:
    how: str
    stage: str
    seconds: float
    """From the signal to the process's end."""
    survivors: int
    is_clean: bool
    """For a signal that can be caught: whether it gave one message and the status of Ctrl-C."""


@dataclass
class Attempt:
    """One process's go at a run."""

    run: Path
    workers: int
    marks: list[Mark] = field(default_factory=list)
    said: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        arguments = ["search", DEMO_JOB, "--out", self.run, *SMALL]
        if (self.run / "job.yaml").exists():
            arguments = ["resume", self.run]
        self.process = psutil.Popen(
            [sys.executable, "-m", "automl", *map(str, arguments), f"workers.count={self.workers}"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell's background job, and so its children, would ignore Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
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

    def wait_for(self, stage: str, pieces: int, delay: float) -> bool:
        """Waits until it has come to the stage and has so much done. False if it ends first."""
        while not (self.pieces() >= pieces and any(each.stage == stage for each in self.marks)):
            if self.process.poll() is not None:
                break
            time.sleep(POLL_SECONDS)
        time.sleep(delay)
        is_over = self.process.poll() is not None or (self.run / "result.json").exists()
        if is_over:
            self.finish()
        return not is_over

    def stop(self, how: str) -> Stop:
        number, send = SIGNALS[how]
        children, stage = self.process.children(recursive=True), self.marks[-1].stage
        began = time.monotonic()
        send(self.process.pid, number)
        if psutil.wait_procs([self.process], timeout=STOP_SECONDS)[1]:
            self.process.kill()
        status, seconds = self.process.wait(), time.monotonic() - began
        survivors = end_survivors(children)
        self._listener.join()
        last = self.said[-1].startswith("Interrupted.")
        dumped = any(mark in line for line in self.said for mark in ("Traceback", "*** SIG"))
        is_clean = number == signal.SIGKILL or (status == INTERRUPTED and last and not dumped)
        if not is_clean:
            print(f"Exit status {status} after:\n{''.join(self.said)}", file=sys.stderr)
        return Stop(how, stage, seconds, survivors, is_clean)

    def _listen(self) -> None:
        for line in self.process.stderr:
            self.said.append(line)
            found = STAGE.match(line)
            if found and not (self.marks and self.marks[-1].stage == found[1]):
                self.marks.append(Mark(found[1], time.monotonic(), self.pieces()))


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
    """One in each stage: after a random number of its pieces, and a random part of the next.

    Each round goes through some stages again, and one of those visits is chosen.
    """
    visits = defaultdict(list)
    # While it loads, a command has written nothing.
    for visit in pairwise(marks[1:]):
        visits[visit[0].stage].append(visit)
    chosen = []
    for mark, following in sorted(map(chance.choice, visits.values()), key=lambda v: v[0].time):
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
    rows, stops, signals = [], list[Stop](), cycle(SIGNALS)
    with workspace(arguments.keep) as folder:
        reference = Attempt(folder / "uninterrupted", workers=2)
        reference.finish()
        while len(stops) < arguments.kills:
            run, before = folder / f"stopped-{len(rows) + 1}", len(stops)
            planned = moments(reference.marks, chance)
            count = min(arguments.kills - before, len(planned))
            for index in sorted(chance.sample(range(len(planned)), count)):
                attempt = Attempt(run, workers=chance.choice((1, 2)))
                if not attempt.wait_for(*planned[index]):
                    break
                stops.append(attempt.stop(next(signals)))
                print(f"{run.name}: {stops[-1]}", file=sys.stderr, flush=True)
            Attempt(run, workers=1).finish()
            same = [(run / f).read_bytes() == (reference.run / f).read_bytes() for f in COMPARED]
            rows.append([run.name, len(stops) - before, *same])
    print_table(["run", "stops", *(f"same {name}" for name in COMPARED)], rows)
    print(f"\nBy stage: {json.dumps(Counter(each.stage for each in stops))}")
    print(f"By signal: {json.dumps(Counter(each.how for each in stops))}")
    survivors, unclean = sum(e.survivors for e in stops), sum(not e.is_clean for e in stops)
    print(f"Processes left behind: {survivors}. Unclean exits: {unclean}.")
    slowest = max((each.seconds for each in stops), default=0)
    print(f"Slowest exit: {slowest:.1f} s. Took {time.monotonic() - started:.0f} s.")
    sys.exit(survivors + unclean > 0 or not all(all(row[2:]) for row in rows))


if __name__ == "__main__":
    main()
