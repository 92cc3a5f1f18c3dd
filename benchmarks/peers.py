"""`automl compress MODEL GOAL` beside `quantize_dynamic`, `quantize_static` and NNCF.

Every peer starts from the plain float export. Processes that never import automl export, quantise,
score and time. With `--keep`, a later call reuses the peers' files and outputs, and the run of the
same goal and effort; all files are always timed anew, in turns. Language models have other peers,
and peers_language.py.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import print_table, run_automl
from peers_quantise import PEERS

MODELS = {
    "mobilenetv3": "timm:mobilenetv3_large_100.ra_in1k",
    "resnet18": "timm:resnet18.a1_in1k",
    "vit": "timm:vit_small_patch16_224.augreg_in21k_ft_in1k",
    "vit-base": "hf:google/vit-base-patch16-224",
    "distilbert": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "minilm": "hf:sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "hf:cross-encoder/ms-marco-MiniLM-L6-v2",
    "tagger": "hf:dslim/bert-base-NER",
    "detr": "hf:facebook/detr-resnet-50",
}
ON_REQUEST = ("vit-base", "reranker", "tagger", "detr")
TOLERANCE = 0.01
HEADINGS = ["model", "made by", "score", "agreement", "within 1%", "speed", "size", "to make"]
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}


def outside(script: str, *arguments: object, python: object = sys.executable) -> bool:
    """Runs one of the scripts beside this one, and says whether it succeeded."""
    command = [python, "-I", Path(__file__).with_name(script), *arguments]
    ended = subprocess.run(
        list(map(str, command)), stdout=sys.stderr, env=os.environ | _NO_TELEMETRY, check=False
    )
    return ended.returncode == 0


def peer_files(folder: Path, about: dict[str, Any], given: argparse.Namespace) -> dict[str, Path]:
    """Where the file of each peer that suits the model is. One that failed has none there."""
    files = {}
    for name in given.peers:
        peer = PEERS[name]
        python = given.nncf if peer.tool == "NNCF" else sys.executable
        if python is None or peer.for_transformers not in (None, about["is_transformer"]):
            continue
        files[name] = folder / f"{name}.onnx"
        if not files[name].exists():
            outside("peers_quantise.py", folder, name, python=python)
    return files


def our_run(source: str, folder: Path, data: str, given: argparse.Namespace) -> tuple[Path, str]:
    """The file that the whole command wrote, and what that took."""
    goal = ["--speedup", given.speedup] if given.speedup else ["--within", "1%"]
    run = folder / "-".join(filter(None, ["automl", given.speedup, given.effort or "default"]))
    record = run.with_name(f"{run.name}.txt")
    if given.again or not record.exists():
        shutil.rmtree(run, ignore_errors=True)
        effort = ["--effort", given.effort] if given.effort else []
        command = ["compress", source, "--data", data, *goal, *effort, *given.set]
        measured = run_automl(*command, "--out", run, check=False)
        failed = ", and failed" if measured.result.get("error") or not measured.result else ""
        record.write_text(f"{measured.seconds:.0f} s, {measured.peak_bytes / 1e9:.1f} GB{failed}")
    return run / "model" / "model.onnx", record.read_text()


def rows_of(model: str, root: Path, given: argparse.Namespace) -> list[list[str]]:
    source = MODELS.get(model, model)
    folder = root / source.replace(":", "-").replace("/", "-")
    data = [f"--{name}={path.absolute()}" for name in _DATA if (path := getattr(given, name))]
    if not (folder / "about.json").exists() and not outside(
        "peers_original.py", source, folder, *data
    ):
        return [[model, "its float export failed", *[""] * 6]]
    about = json.loads((folder / "about.json").read_text())
    files, took = {"original": folder / "original.onnx"}, {}
    if not given.peers_only:
        files["automl"], took["automl"] = our_run(source, folder, about["data"], given)
    files |= peer_files(folder, about, given)
    present = [f"{name}={path}" for name, path in files.items() if path.exists()]
    if not outside("peers_judge.py", folder, *present):
        return [[model, "judging failed", *[""] * 6]]
    judged = json.loads((folder / "judged.json").read_text())
    original = judged["original"]
    allowed = TOLERANCE * (abs(original["score"]) if about["metric"] == "Spearman" else 1)

    def holds(name: str) -> bool:
        return bool(original["score"] - judged[name]["score"] <= allowed + 1e-9)

    def merit(name: str) -> tuple[int, float]:
        """A tool's best is its fastest that holds the tolerance, or else its most accurate."""
        if name not in judged:
            return 0, 0.0
        return (2, judged[name]["speed"]) if holds(name) else (1, judged[name]["score"])

    def row(name: str) -> list[str]:
        label = f"{PEERS[name].tool}, {PEERS[name].settings}" if name in PEERS else name
        if name not in judged:
            return [model, label, "failed", *[""] * 4, took.get(name, "")]
        each, seconds = judged[name], files[name].with_suffix(".seconds")
        return [
            *(model, label, f"{100 * each['score']:.2f}", f"{100 * each['agreement']:.2f}"),
            "" if name == "original" else "yes" if holds(name) else "NO",
            f"{each['speed']:.2f}x, {each['ms']:.2f} ms",
            f"{files[name].stat().st_size / 1e6:.1f} MB",
            f"{seconds.read_text()} s" if seconds.exists() else took.get(name, ""),
        ]

    rivals: dict[str, list[str]] = {}
    for name in files:
        tool = PEERS[name].tool if name in PEERS and not given.all else name
        rivals.setdefault(tool, []).append(name)
    return [row(max(names, key=merit)) for names in rivals.values()]


_DATA = {
    "images": "train/ and test/ image folders, for image classifiers",
    "sst2": "train.tsv and dev.tsv (text, label), for text classifiers",
    "stsb": "train.csv, dev.csv and test.csv (two texts, score), for embedders",
    "dbpedia": "corpus.jsonl, queries.jsonl and qrels/test.tsv, for rerankers",
    "wikigold": "train.txt and test.txt (a word and its tag on each line), for taggers",
    "coco": "data.yaml, and images/ and labels/ with train/ and val/, for DETR",
}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    for name, holds in _DATA.items():
        options.add_argument(f"--{name}", type=Path, help=f"a folder with {holds}")
    options.add_argument(
        "--models",
        nargs="+",
        default=[each for each in MODELS if each not in ON_REQUEST],
        help=f"{', '.join(MODELS)}, timm:NAME, hf:NAME",
    )
    options.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    options.add_argument("--speedup", help="the goal, in place of --within 1%%")
    options.add_argument("--effort", help="as automl compress takes it")
    options.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="job overrides")
    options.add_argument(
        "--nncf", type=Path, help="the python of an environment with nncf, onnx and onnxruntime"
    )
    options.add_argument("--keep", type=Path, help="keep everything here, and reuse what is here")
    options.add_argument("--again", action="store_true", help="replace automl's kept runs")
    options.add_argument("--peers-only", action="store_true", help="do not run automl")
    options.add_argument("--all", action="store_true", help="show each setting, not only the best")
    given = options.parse_args()
    rows: list[list[str]] = []
    with tempfile.TemporaryDirectory() as temporary:
        for model in given.models:
            rows += (new := rows_of(model, Path(given.keep or temporary).absolute(), given))
            print(*map(" | ".join, new), sep="\n", file=sys.stderr, flush=True)
    print_table(HEADINGS, rows)


if __name__ == "__main__":
    main()
