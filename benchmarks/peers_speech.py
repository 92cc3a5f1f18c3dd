"""`automl compress` on a Whisper model, beside transformers' `generate` and faster-whisper in int8.

Processes that never import automl decode the test clips greedily, one at a time on one thread. Our
files run in ONNX Runtime alone, and in optimum. A clip's time is from its samples to its text.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from harness import print_table, run_automl
from peers import outside

HEADINGS = ["decoded by", "word error rate", "change", "a clip", "speed", "size", "to make"]


def our_run(folder: Path, given: argparse.Namespace) -> tuple[Path, str]:
    """The model folder that the whole command wrote, and what that took."""
    run, record = folder / f"automl-{given.effort}", folder / f"automl-{given.effort}.txt"
    if given.again or not record.exists():
        shutil.rmtree(run, ignore_errors=True)
        goal = ["--within", "1%", "--effort", given.effort, *given.set]
        command = ["compress", f"hf:{given.model}", "--data", given.data, *goal, "--out", run]
        measured = run_automl(*command, check=False)
        failed = ", and failed" if measured.result.get("error") or not measured.result else ""
        record.write_text(f"{measured.seconds:.0f} s, {measured.peak_bytes / 1e9:.1f} GB{failed}")
    return run / "model", record.read_text()


def rows_of(folder: Path, given: argparse.Namespace) -> list[list[str]]:
    folder.mkdir(parents=True, exist_ok=True)
    ours, took = our_run(folder, given)
    clips, judge = folder / "clips.npz", "peers_speech_judge.py"
    if not outside(judge, "read", given.data / "test", clips, given.clips):
        sys.exit("The test clips could not be read.")
    runs = {
        "transformers' generate": ("generate", given.model, sys.executable),
        "automl, in ONNX Runtime": ("onnx", ours, sys.executable),
        "automl, in optimum": ("optimum", ours, given.optimum),
        "faster-whisper, int8": ("faster-whisper", given.model, given.faster_whisper),
    }
    judged = {}
    for label, (kind, model, python) in runs.items():
        path = folder / f"{kind}.json"
        if python is not None:
            is_done = outside(judge, kind, model, clips, path, given.language, python=python)
            is_done = is_done and outside(judge, "score", given.model, clips, path)
            judged[label] = json.loads(path.read_text()) if is_done else None
    if (first := next(iter(judged.values()))) is None:
        sys.exit("The original failed.")
    return [
        [label, "failed", *[""] * 5]
        if each is None
        else [
            *(label, f"{each['errors']:.2%}", f"{100 * (each['errors'] - first['errors']):+.2f}"),
            *(f"{each['ms']:.0f} ms", f"{first['ms'] / each['ms']:.2f}x"),
            *(f"{each['bytes'] / 1e6:.1f} MB", took if label.startswith("automl") else ""),
        ]
        for label, each in judged.items()
    ]


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("data", type=Path, help="train/ and test/, each with its metadata.csv")
    options.add_argument("--model", default="openai/whisper-tiny", help="a hub name or a folder")
    options.add_argument("--effort", default="quick", help="as automl compress takes it")
    options.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="job overrides")
    options.add_argument("--language", default="", help="such as en; by default each detects it")
    options.add_argument("--clips", type=int, default=1000, help="the most that are judged")
    options.add_argument("--optimum", help="the python of an environment with optimum-onnx")
    options.add_argument(
        "--faster-whisper", help="the python of one with faster-whisper, transformers and torch"
    )
    options.add_argument("--keep", type=Path, help="keep everything here, and reuse automl's run")
    options.add_argument("--again", action="store_true", help="replace automl's kept run")
    given = options.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        print_table(HEADINGS, rows_of(Path(given.keep or temporary).absolute(), given))


if __name__ == "__main__":
    main()
