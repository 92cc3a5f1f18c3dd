"""For peers_judge.py: each metric's answers in a file's outputs, and their score by its library."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax
from scipy.stats import rankdata, spearmanr

CONFIDENT = 0.3
About = dict[str, Any]


class Metric(NamedTuple):
    answers: Callable[[np.ndarray, About], Any]
    score: Callable[[Any, Any], float]
    """Of answers, against the truth."""
    as_truth: Callable[[Any], Any] = lambda answers: answers
    """The original's answers, to measure the agreement with them."""


def similarities(outputs: np.ndarray, about: About) -> np.ndarray:
    """The cosine of each pair of texts."""
    units = outputs / np.linalg.norm(outputs, axis=1, keepdims=True)
    return (units[::2] * units[1::2]).sum(1)


def by_query(outputs: np.ndarray, about: About) -> list[np.ndarray]:
    return np.split(outputs[:, 0], np.cumsum([len(each) for each in about["truth"]])[:-1])


def ndcg(scores: list[np.ndarray], truth: list[Any]) -> float:
    from sklearn.metrics import ndcg_score

    pairs = zip(truth, scores, strict=True)
    return float(np.mean([ndcg_score([gains], [own], k=10) for gains, own in pairs]))


def first_ten(scores: list[np.ndarray]) -> list[np.ndarray]:
    ranks = [rankdata(-each) for each in scores]
    return [(each <= 10) / np.log2(each + 1) for each in ranks]


def tags(outputs: np.ndarray, about: About) -> list[list[str]]:
    """`words` has the rows of each sentence's words' first tokens."""
    return [[about["names"][n] for n in outputs[rows].argmax(1)] for rows in about["words"]]


def entity_f1(found: list[list[str]], truth: list[list[str]]) -> float:
    from seqeval.metrics import f1_score

    return float(f1_score(truth, found))


def boxes(outputs: np.ndarray, about: About) -> list[dict[str, Any]]:
    """From DETR's logits and boxes, side by side. An overlap is the same in shares of the photo."""
    chances, (centres, sizes) = (
        softmax(outputs[..., :-4], 2)[..., :-1],
        np.split(outputs[..., -4:], 2, 2),
    )
    places = np.concatenate([centres - sizes / 2, sizes], 2)
    return [
        {
            "image_id": image,
            "category_id": int(own.argmax()),
            "score": float(own.max()),
            "bbox": box,
        }
        for image in range(len(outputs))
        for own, box in zip(chances[image], places[image].tolist(), strict=True)
    ]


def mean_average_precision(found: list[dict[str, Any]], truth: list[dict[str, Any]]) -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with redirect_stdout(io.StringIO()):
        true = COCO()
        true.dataset = {
            "images": [{"id": n} for n in {each["image_id"] for each in found}],
            "categories": [{"id": n} for n in {each["category_id"] for each in truth}],
            "annotations": [e | {"id": n, "area": 1, "iscrowd": 0} for n, e in enumerate(truth, 1)],
        }
        true.createIndex()
        evaluation = COCOeval(true, true.loadRes([dict(each) for each in found]), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


METRICS = {
    "accuracy": Metric(lambda outputs, _: outputs.argmax(1), lambda a, b: float(np.mean(a == b))),
    "Spearman": Metric(similarities, lambda a, b: float(spearmanr(a, b).statistic)),
    "nDCG@10": Metric(by_query, ndcg, first_ten),
    "entity F1": Metric(tags, entity_f1),
    "mAP": Metric(
        boxes, mean_average_precision, lambda found: [e for e in found if e["score"] >= CONFIDENT]
    ),
}
