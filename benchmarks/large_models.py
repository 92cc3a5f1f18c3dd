"""Real models from the hub: DistilBERT on SST-2, and ResNet-50's memory at 224 pixels."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import parser, print_table, run_automl, workspace
from PIL import Image

DISTILBERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
IMAGES = 300
# Scores a run as its user would: with the saved tokenizer, and no text cut to a fixed length.
RELOAD = """
import sys, torch, automl
from transformers import AutoTokenizer
model, tokenizer = automl.load(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
rows = sorted((line.rstrip().split("\\t") for line in open(sys.argv[2], encoding="utf-8")),
              key=lambda row: len(row[0]))
right = 0
with torch.no_grad():
    for start in range(0, len(rows), 32):
        texts, labels = zip(*rows[start : start + 32])
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
        logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        right += int((logits.argmax(1) == torch.tensor(list(map(int, labels)))).sum())
print(right / len(rows))
"""


def text(folder: Path, given: argparse.Namespace) -> None:
    """60% of the FLOPs with no fine-tuning. dev.tsv is the test split."""
    data, run = folder / "sst2", folder / "distilbert"
    data.mkdir()
    shutil.copyfile(given.sst2 / "train.tsv", data / "train.tsv")
    shutil.copyfile(given.sst2 / "dev.tsv", data / "test.tsv")
    job = {
        "model": {"source": DISTILBERT},
        "compress": ["channels"],
        "data": {"source": "sst2"},
        "budget": {"flops": 0.6},
        "samples": {"calibration": 512, "screening": 96, "reward": 256},
        "repair": {"screening": "cached"},
        "search": {"reward": "fidelity", "episodes": 8, "shortlist": 1, "finalists": 1},
        "workers": {"count": 1, "threads": 2},
        "export": {"formats": []},
    }
    path = folder / "distilbert.yaml"
    path.write_text(json.dumps(job))
    measured = run_automl("search", path, *given.set, "--out", run)
    reload = [sys.executable, "-c", RELOAD, run / "model", data / "test.tsv"]
    reloaded = float(subprocess.run(reload, stdout=subprocess.PIPE, check=True).stdout)
    original, best = measured.result["original"], measured.result["best"]
    scores = (
        f"{score:.2%}"
        for score in (
            original["score"],
            measured.result["uniform"]["score"],
            best["score"],
            reloaded,
        )
    )
    row = [measured.result["best_from"], f"{best['flops'] / original['flops']:.1%}", *scores]
    print_table(
        [
            "policy",
            "FLOPs",
            "original",
            "uniform",
            "delivered",
            "loaded afresh",
            "steps",
            "time",
            "memory",
        ],
        [[*row, best["finetune_steps"], *_spent(measured)]],
    )


def resnet50(folder: Path, given: argparse.Namespace) -> None:
    """Half the FLOPs by `apply uniform`, on unlabelled images and on ten times as many."""
    job = {
        "model": {"source": "timm:resnet50.a1_in1k", "args": {"pretrained": True}},
        "compress": ["channels"],
        "data": {"source": "images"},
        "budget": {"flops": 0.5},
        "samples": {"calibration": 32, "reward": 16, "test": 16},
        "workers": {"threads": 2},
        "export": {"formats": []},
    }
    path = folder / "resnet50.yaml"
    path.write_text(json.dumps(job))
    rows = []
    for count in (IMAGES, 10 * IMAGES):
        _draw_images(folder / "images", count)
        run = folder / f"resnet50-{count}"
        measured = run_automl("apply", path, "uniform", *given.set, "--out", run)
        size = json.loads((run / "model" / "model.json").read_text())["preprocessing"]["size"]
        share = measured.result["best"]["flops"] / measured.result["original"]["flops"]
        rows.append([count, "x".join(map(str, size)), f"{share:.1%}", *_spent(measured)])
    print_table(["images", "pixels", "FLOPs", "time", "memory"], rows)


def _draw_images(folder: Path, count: int) -> None:
    """Smooth random colours: memory does not depend on what the pictures show."""
    folder.mkdir(exist_ok=True)
    for number in range(len(list(folder.iterdir())), count):
        colours = np.random.default_rng(number).integers(256, size=(12, 16, 3), dtype=np.uint8)
        Image.fromarray(colours).resize((400, 300)).save(folder / f"{number}.jpg")


def _spent(measured) -> list[str]:
    return [f"{measured.seconds:.0f} s", f"{measured.peak_bytes / 1e9:.2f} GB"]


def main() -> None:
    parts = {part.__name__: part for part in (text, resnet50)}
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options.add_argument("--sst2", type=Path, help="holds train.tsv and dev.tsv, as text<TAB>label")
    options.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="job overrides")
    given = options.parse_args()
    if "text" in given.parts and given.sst2 is None:
        options.error("the text part needs --sst2")
    with workspace(given.keep) as folder:
        for name in given.parts:
            parts[name](folder, given)


if __name__ == "__main__":
    main()
