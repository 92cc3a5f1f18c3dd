"""For peers.py: a model's plain float export, and its samples as its own library prepares them."""

import argparse
import csv
import json
import random
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

CALIBRATION = 300
"""As many as NNCF asks for by default."""
Sample = dict[str, np.ndarray]


class Case(NamedTuple):
    model: torch.nn.Module
    prepare: Callable[[Any], Sample]
    train: list[Any]
    test: list[Any]
    truth: list[float]
    metric: str
    data: Path


class Output(torch.nn.Module):
    """A transformers model's logits, or the unit vector of its mean or first token."""

    def __init__(self, model: torch.nn.Module, pooling: str | None = None) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling

    def forward(self, pixel_values=None, input_ids=None, token_type_ids=None, attention_mask=None):
        inputs = {
            "pixel_values": pixel_values,
            "input_ids": input_ids,
            "token_type_ids": token_type_ids,
            "attention_mask": attention_mask,
        }
        output = self.model(**{name: x for name, x in inputs.items() if x is not None})[0]
        if self.pooling is None:
            return output
        mask = attention_mask.unsqueeze(2).float()
        pooled = output[:, 0] if self.pooling == "cls" else (output * mask).sum(1) / mask.sum(1)
        return torch.nn.functional.normalize(pooled)


def image_case(model: Any, name: str, transform: Callable[[Any], Any], folder: Path) -> Case:
    from timm.data import ImageNetInfo

    train, test = (sorted((folder / split).glob("*/*")) for split in ("train", "test"))
    classes = sorted({path.parent.name for path in train + test})
    if set(classes) <= set(imagenet := ImageNetInfo().label_names()):
        classes = imagenet

    def prepare(path: Path) -> Sample:
        return {name: np.asarray(transform(Image.open(path).convert("RGB")))[None]}

    truth = [classes.index(path.parent.name) for path in test]
    return Case(model, prepare, train, test, truth, "accuracy", folder)


def timm_case(name: str, images: Path) -> Case:
    import timm

    model = timm.create_model(name, pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return image_case(model, "x", transform, images)


def read_rows(path: Path) -> list[list[str]]:
    dialect: Any = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, **dialect))


def hf_case(name: str, folder: Path, data: Callable[[str], Path]) -> Case:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    if hasattr(config, "num_channels"):
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        model = Output(transformers.AutoModelForImageClassification.from_pretrained(name))
        key = "pixel_values"
        return image_case(model, key, lambda image: processor(image)[key][0], data("images"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def prepare(texts: list[str]) -> Sample:
        return dict(tokenizer(*texts, truncation=True, return_tensors="np"))

    has_head = "SequenceClassification" in str(config.architectures)
    if has_head and config.num_labels > 1:
        source = folder / "data"
        source.mkdir(exist_ok=True)
        # As dev.tsv, the search would choose its policy on the sentences that judge it.
        for theirs, ours in (("train.tsv", "train.tsv"), ("dev.tsv", "test.tsv")):
            shutil.copyfile(data("sst2") / theirs, source / ours)
        suffix, metric = "tsv", "accuracy"
    else:
        source, suffix, metric = data("stsb"), "csv", "Spearman"
    train, test = (read_rows(source / f"{split}.{suffix}") for split in ("train", "test"))
    truth = [float(row[-1]) for row in test]
    if has_head:
        model = Output(transformers.AutoModelForSequenceClassification.from_pretrained(name))
        train, test = ([row[:-1] for row in rows] for rows in (train, test))
    else:
        pooling = transformers.utils.cached_file(name, "1_Pooling/config.json")
        settings = json.loads(Path(pooling).read_text())
        is_cls = settings.get("pooling_mode_cls_token") or settings.get("pooling_mode") == "cls"
        encoder = transformers.AutoModel.from_pretrained(name)
        encoder.config.use_cache = False
        model = Output(encoder, "cls" if is_cls else "mean")
        train, test = ([[text] for row in rows for text in row[:2]] for rows in (train, test))
    return Case(model, prepare, train, test, truth, metric, source)


def export(model: torch.nn.Module, sample: Sample, path: Path) -> None:
    example = {name: torch.from_numpy(np.concatenate([x, x])) for name, x in sample.items()}
    free = {
        name: {0: "batch", 1: "sequence"} if x.ndim == 2 else {0: "batch"}
        for name, x in sample.items()
    }
    exported = torch.onnx.export(model.eval(), kwargs=example, dynamic_shapes=free, verbose=False)
    exported.save(path, external_data=False)


def save(samples: list[Sample], path: Path) -> None:
    """Each sample keeps its own length, under `NUMBER/INPUT`."""
    arrays = {f"{n}/{name}": x for n, sample in enumerate(samples) for name, x in sample.items()}
    np.savez(path, **arrays)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("source", help="timm:NAME or hf:NAME")
    options.add_argument("folder", type=Path)
    for name in ("images", "sst2", "stsb"):
        options.add_argument(f"--{name}", type=Path)
    given = options.parse_args()

    def data(name: str) -> Path:
        return getattr(given, name) or sys.exit(f"{given.source} needs --{name}.")

    folder, (library, _, name) = given.folder, given.source.partition(":")
    folder.mkdir(parents=True, exist_ok=True)
    case = timm_case(name, data("images")) if library == "timm" else hf_case(name, folder, data)
    chosen = random.Random(0).sample(case.train, min(CALIBRATION, len(case.train)))
    calibration = list(map(case.prepare, chosen))
    save(calibration, folder / "calibration.npz")
    save(list(map(case.prepare, case.test)), folder / "test.npz")
    export(case.model, calibration[0], folder / "original.onnx")
    about = {
        "data": str(case.data),
        "metric": case.metric,
        "truth": case.truth,
        "is_transformer": any("Attention" in type(m).__name__ for m in case.model.modules()),
    }
    assert "automl" not in sys.modules
    (folder / "about.json").write_text(json.dumps(about))


if __name__ == "__main__":
    main()
