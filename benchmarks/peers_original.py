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
    truth: list[Any]
    metric: str
    data: Path
    more: dict[str, Any] | None = None
    """What else the metric needs."""


class Output(torch.nn.Module):
    """A transformers model's logits and any boxes, or its mean or first token as a unit vector."""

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
        outputs = self.model(**{name: x for name, x in inputs.items() if x is not None})
        output = outputs[0]
        if self.pooling is None:
            return (output, outputs.pred_boxes) if "pred_boxes" in outputs else output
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


def ranking_case(name: str, folder: Path, beir: Path) -> Case:
    """Half of the queries judge. The search gets the others, as its own train and dev splits."""
    import transformers

    tokenizer, source = transformers.AutoTokenizer.from_pretrained(name), folder / "data"
    (source / "qrels").mkdir(parents=True, exist_ok=True)
    texts = {}
    for file in ("corpus.jsonl", "queries.jsonl"):
        shutil.copyfile(beir / file, source / file)
        rows = map(json.loads, (beir / file).read_bytes().splitlines())
        texts |= {row["_id"]: f"{row.get('title', '')} {row['text']}".strip() for row in rows}
    header, *rows = read_rows(beir / "qrels" / "test.tsv")
    judged: dict[str, list[list[str]]] = {}
    for row in (each for each in rows if each[1] in texts):
        judged.setdefault(row[0], []).append(row)
    queries = random.Random(0).sample(list(judged.values()), len(judged))
    splits = {"train": queries[::4], "dev": queries[2::4], "test": queries[1::2]}
    for split, own in splits.items():
        lines = ["\t".join(row) + "\n" for query in [[header], *own] for row in query]
        (source / "qrels" / f"{split}.tsv").write_text("".join(lines), "utf-8")

    def prepare(row: list[str]) -> Sample:
        return dict(tokenizer(texts[row[0]], texts[row[1]], truncation=True, return_tensors="np"))

    train, test = ([row for query in splits[e] for row in query] for e in ("train", "test"))
    truth = [[float(row[2]) for row in query] for query in splits["test"]]
    model = Output(transformers.AutoModelForSequenceClassification.from_pretrained(name))
    return Case(model, prepare, train, test, truth, "nDCG@10", source)


def tagging_case(name: str, source: Path) -> Case:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)

    def sentences(split: str) -> list[list[list[str]]]:
        blocks = (source / f"{split}.txt").read_text("utf-8").split("\n\n")
        rows = (
            [e.split() for e in block.split("\n") if e and "-DOCSTART-" not in e]
            for block in blocks
        )
        return list(filter(None, rows))

    def encoded(sentence: list[list[str]]) -> Any:
        words = [row[0] for row in sentence]
        return tokenizer(words, is_split_into_words=True, truncation=True, return_tensors="np")

    test, words, truth, first = sentences("test"), [], [], 0
    for sentence in test:
        owners = encoded(sentence).word_ids()
        known = sorted(set(owners) - {None})
        words.append([first + owners.index(word) for word in known])
        truth.append([sentence[word][-1] for word in known])
        first += len(owners)
    more = {"words": words, "names": [model.config.id2label[n] for n in range(model.num_labels)]}
    train = sentences("train")
    return Case(
        Output(model), lambda e: dict(encoded(e)), train, test, truth, "entity F1", source, more
    )


def detection_case(name: str, folder: Path, yolo: Path) -> Case:
    """Every file gets the photos at one size: the processor's for the median training photo."""
    import transformers
    from ruamel.yaml import YAML

    source = folder / "data"
    for kind in ("images", "labels"):
        for theirs, ours in (("train", "train"), ("val", "test")):
            shutil.copytree(yolo / kind / theirs, source / kind / ours, dirs_exist_ok=True)
    shutil.copyfile(yolo / "data.yaml", source / "data.yaml")
    train, test = (sorted((source / "images" / split).iterdir()) for split in ("train", "test"))
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    shapes = sorted((Image.open(path).size for path in train), key=lambda size: size[0] / size[1])
    height, width = processor(Image.new("RGB", shapes[len(shapes) // 2]))["pixel_values"][0].shape[
        1:
    ]

    def prepare(path: Path) -> Sample:
        image = Image.open(path).convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
        return {
            "pixel_values": np.asarray(processor(image, do_resize=False)["pixel_values"][0])[None]
        }

    names, truth = YAML(typ="safe").load(yolo / "data.yaml")["names"], []
    outputs = {label: number for number, label in model.config.id2label.items()}
    for image, path in enumerate(test):
        labels = source / "labels" / "test" / f"{path.stem}.txt"
        rows = labels.read_text().split() if labels.exists() else []
        for number, x, y, w, h in np.array(rows, float).reshape(-1, 5).tolist():
            box, category = [x - w / 2, y - h / 2, w, h], outputs[names[int(number)]]
            truth.append({"image_id": image, "category_id": category, "bbox": box})
    return Case(Output(model), prepare, train, test, truth, "mAP", source)


def hf_case(name: str, folder: Path, data: Callable[[str], Path]) -> Case:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    head = str(config.architectures)
    if "ObjectDetection" in head:
        return detection_case(name, folder, data("coco"))
    if "TokenClassification" in head:
        return tagging_case(name, data("wikigold"))
    if (has_head := "SequenceClassification" in head) and config.num_labels == 1:
        return ranking_case(name, folder, data("dbpedia"))
    if hasattr(config, "num_channels"):
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        model = Output(transformers.AutoModelForImageClassification.from_pretrained(name))
        key = "pixel_values"
        return image_case(model, key, lambda image: processor(image)[key][0], data("images"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def prepare(texts: list[str]) -> Sample:
        return dict(tokenizer(*texts, truncation=True, return_tensors="np"))

    if has_head:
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
    for name in ("images", "sst2", "stsb", "dbpedia", "wikigold", "coco"):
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
        **(case.more or {}),
        "is_transformer": any("Attention" in type(m).__name__ for m in case.model.modules()),
    }
    assert "automl" not in sys.modules
    (folder / "about.json").write_text(json.dumps(about))


if __name__ == "__main__":
    main()
