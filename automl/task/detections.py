"""Object detection: torchvision's decoded boxes, and the queries of transformers' detectors."""

import inspect
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from scipy.optimize import linear_sum_assignment, minimize
from torch import Tensor, nn
from torch.nn import functional

from automl.config.task import SCORES
from automl.data.batch import Batch, tensors_in
from automl.data.photos import corners, open_photos
from automl.errors import InputError, import_extra
from automl.models.huggingface import has_head
from automl.runs.result import MetricInfo
from automl.task.average_precision import AveragePrecision, Found
from automl.task.classification import kl, noisy_kl
from automl.task.kind import TaskKind, Trial
from automl.task.objective import TEMPERATURE, Answer, Metric
from automl.task.outputs import mean_square
from automl.task.regression import Regression
from automl.task.usage import Usage

_KEYS, _QUERY_KEYS = ("boxes", "scores", "labels"), ("logits", "pred_boxes")
_CONFIDENT = 0.3
"""Without labels, the original's detections with at least this score are the objects to find."""
_HIT, _FIRST_STEP = 0.5, 0.475
"""The least overlap that counts. From the second on, a box earns about evenly with its overlap."""
_BOX_SCALE, _SMALLEST = 0.1, 0.01
"""A move by the first share of a box's size weighs as one nat. No size is below the second."""
_LEAST_SCORE = 1e-6
_COMPARED = 10
"""The detections of an image whose masks or keypoints are compared."""
_MAP = MetricInfo(
    name="map",
    higher_is_better=True,
    is_share=True,
    meaning="Mean average precision: how well predicted boxes match the true ones.",
)


def detection(trial: Trial) -> "Detections | None":
    """A list with an item for each sample holds decoded results, whose first is no logits."""
    outputs, samples, is_built_in = trial.outputs, trial.samples, trial.settings.score == "auto"
    is_decoded = _are_dicts(outputs, set(_KEYS))
    if trial.score == "auto" and (is_decoded or _has_queries(trial.model)):
        if is_built_in:
            import_extra("pycocotools", "detection")
        if is_decoded:
            return Detections(is_built_in)
        config: Any = trial.model.config
        return Queries(is_built_in, has_no_object=outputs["logits"].shape[2] > config.num_labels)
    is_listed = isinstance(outputs, list | tuple) and len(outputs) == samples
    if is_listed and any(each.shape[:1] != (samples,) for each in tensors_in(outputs)):
        raise InputError(
            "The model returns a list with a result for each sample, as a detector does. Set "
            "task.score and task.divergence, or return for each a dict of boxes, scores and labels."
        )
    return None


def _are_dicts(items: Any, keys: set[str]) -> bool:
    return isinstance(items, list) and all(
        isinstance(e, Mapping) and keys <= e.keys() for e in items
    )


@dataclass(frozen=True)
class Detections(Regression):
    """Decoded boxes, scored by COCO's mean average precision."""

    metric = _MAP
    answer: ClassVar[Answer] = None
    label_key: ClassVar[str] = "labels"
    reads_labels: bool = True
    """False under a user's own score, whose labels may have any form."""
    precision: float = 1.0
    box_error: float = 0.2
    """The original's score, and one minus the overlap of its hits, where labels show them."""
    slope: float = 1.0
    shift: float = 0.0
    """These two turn the logit of a score into that of being a hit."""

    def detected(self, outputs: Any) -> list[Found]:
        return list(outputs)

    def objects(self, target: Any) -> list[Found]:
        """The labels, in the form of `detected`."""
        return list(target)

    def check_target(self, target: Any) -> None:
        if self.reads_labels and not _are_dicts(target, {"boxes", self.label_key}):
            raise InputError(
                f"A detector's labels are a list with a dict of `boxes` and `{self.label_key}` for "
                "each image. Give a DataLoader whose collate_fn makes that, or set task.score."
            )

    def stand_in_target(self, reference: Any) -> Any:
        return list(map(_confident, self.detected(reference)))

    def loss(self, outputs: Any, target: Any) -> Tensor:
        raise InputError("Boxes have no built-in loss. Set task.loss, or finetune.steps=0.")

    def new_metric(self) -> Metric:
        return _DecodedPrecision(self)

    def expected_loss(self, outputs: Any, reference: Any, has_labels: bool) -> Tensor:
        """The worth of the original's detections that is lost, and all their worth.

        A detection is worth the square of its chance to be a hit. A changed chance loses its
        squared change, as in the Brier score, and a moved box what an independent error adds to
        the box's own.
        """
        pairs = zip(self.detected(outputs), self.detected(reference), strict=True)
        return torch.stack([self._lost(*pair) for pair in pairs]).sum(0)

    def calibrated(self, labelled: Iterable[tuple[Any, Any]]) -> Self:
        """With `precision`, `box_error`, `slope` and `shift` fitted to the original's outputs."""
        metric, overlaps, rows = self.new_metric(), [], [torch.zeros(0, 2)]
        for outputs, target in labelled:
            metric.add(outputs, target, len(target))
            for found, true in zip(self.detected(outputs), self.objects(target), strict=True):
                overlaps.append(_matched(_confident(found), true)[2].cpu())
                if "iscrowd" not in true or not true["iscrowd"].any():  # A box in one is no miss.
                    rows.append(functional.pad(found["scores"].float().cpu()[:, None], (0, 1)))
                    rows[-1][_matched(found, true)[0].cpu(), 1] = 1
        if not len(hits := torch.cat([torch.zeros(0), *overlaps])):
            return self
        slope, shift = _platt_scaling(*torch.cat(rows).T)
        box_error = 1 - float(hits.mean())
        return replace(
            self, precision=metric.result(), box_error=box_error, slope=slope, shift=shift
        )

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        """The distance between the two sets of boxes, which may differ in number and order."""
        pairs = zip(outputs, reference, strict=True)
        return torch.stack([_distance(*pair) + _other_errors(*pair) for pair in pairs]).mean()

    def _lost(self, mine: Found, theirs: Found) -> Tensor:
        rows, columns, overlaps = _matched(mine, theirs)
        logits = (each["scores"].float().logit(_LEAST_SCORE) for each in (mine, theirs))
        now, before = ((self.slope * each + self.shift).sigmoid() for each in logits)
        added = (self.box_error**2 + (1 - overlaps).square()).sqrt() - self.box_error
        kept = 1 - (added / (1 - _FIRST_STEP - self.box_error)).clamp_max(1)
        worth, shared = before.square().sum(), (now[rows] * before[columns]) @ (1 + kept) / 2
        lost = (now.square().sum() + worth - 2 * shared).clamp_min(0)
        return torch.stack([self.precision * lost, worth])


@dataclass(frozen=True)
class Queries(Detections):
    """DETR's outputs (Carion et al., 2020): class logits and a box for each of its queries.

    A box is its centre, width and height as shares of the image, in the labels too.
    """

    label_key: ClassVar[str] = "class_labels"
    has_no_object: bool = True
    """Whether a softmax has a last class for no object. Otherwise each class has a sigmoid."""

    def reference(self, outputs: Any, batch: Batch, temperature: float = 1.0) -> Any:
        return dict(zip(_QUERY_KEYS, _parts(outputs), strict=True))

    def detected(self, outputs: Any) -> list[Found]:
        logits, boxes = _parts(outputs)
        chances, boxes = self._chances(logits), corners(boxes)
        if self.has_no_object:
            scores, labels = chances.max(2)
        else:
            scores, places = chances.flatten(1).topk(chances.shape[1])
            queries, labels = places // chances.shape[2], places % chances.shape[2]
            boxes = boxes.take_along_dim(queries[..., None], 1)
        images = zip(boxes, scores, labels, strict=True)
        return [dict(zip(_KEYS, each, strict=True)) for each in images]

    def objects(self, target: Any) -> list[Found]:
        return [
            {**each, "boxes": corners(each["boxes"]), "labels": each[self.label_key]}
            if self.label_key in each
            else each  # A stand-in is decoded already.
            for each in target
        ]

    def divergence(self, outputs: Any, reference: Any, temperature: float = 1.0) -> Tensor:
        """Of each query's classes and box. Queries are paired first, as some models sort them."""
        (logits, boxes), (wanted, places) = _parts(outputs), _parts(reference)
        with torch.no_grad():
            mine, theirs = (
                (self._rows(each) / temperature).log_softmax(1).view(*each.shape[:2], -1)
                for each in (logits, wanted)
            )
            costs = self._moves(boxes[:, None], wanted, places[:, :, None])
            costs -= temperature**2 * theirs.exp() @ mine.mT
            orders = [linear_sum_assignment(each.nan_to_num().cpu())[1].tolist() for each in costs]
            order = torch.tensor(orders, device=logits.device)[..., None]
        logits, boxes = logits.take_along_dim(order, 1), boxes.take_along_dim(order, 1)
        classes = kl(self._rows(logits), self._rows(wanted), temperature).sum() * temperature**2
        moves = self._moves(boxes[:, :, None], wanted, places[:, :, None]).sum()
        return (classes + moves) / wanted.shape[:2].numel()

    def noisy_loss(self, outputs: Any, batch: Batch | None = None) -> Tensor:
        logits, boxes = _parts(outputs)
        held = self._chances(logits.detach()).amax(2, keepdim=True)
        noise = torch.randn_like(boxes) * held / _units(boxes.detach())
        return noisy_kl(self._rows(logits), TEMPERATURE).sum() + (boxes * noise).sum()

    def _chances(self, logits: Tensor) -> Tensor:
        return logits.softmax(2)[..., :-1] if self.has_no_object else logits.sigmoid()

    def _rows(self, logits: Tensor) -> Tensor:
        """The logits of each softmax. A sigmoid is one of two classes."""
        if self.has_no_object:
            return logits.flatten(0, 1)
        return functional.pad(logits.reshape(-1, 1), (1, 0))

    def _moves(self, boxes: Tensor, wanted: Tensor, places: Tensor) -> Tensor:
        """[image, query, box]: what it costs that a query of the original has each of these boxes.

        A query counts as much as it holds an object. Far moves count only by their logarithm, or
        one small box that is found elsewhere would outweigh all the others.
        """
        squares = ((boxes - places) / _units(places)).square().sum(3)
        return self._chances(wanted).amax(2, keepdim=True).square() * (squares / 2).log1p()


def _units(boxes: Tensor) -> Tensor:
    """For each of a box's four numbers, the move that weighs as one nat."""
    sizes = boxes[..., 2:].clamp_min(_SMALLEST)
    return _BOX_SCALE * torch.cat([sizes, sizes], -1)


def _platt_scaling(scores: Tensor, are_hits: Tensor) -> tuple[float, float]:
    """The slope and shift of the logits that best fit the hits (Platt, 1999).

    DETR is right about half of the boxes that it gives 0.9, and rounding flips just such boxes.
    A prior holds the fit near the scores themselves where there are few.
    """
    logits = scores.logit(_LEAST_SCORE).double()

    def loss(guess: Any) -> float:
        log_slope, shift = guess
        fitted = math.exp(log_slope) * logits + shift
        misfit = functional.binary_cross_entropy_with_logits(
            fitted, are_hits.double(), reduction="sum"
        )
        return float(misfit) + (log_slope**2 + shift**2) / 2

    log_slope, shift = minimize(loss, [0.0, 0.0]).x
    return math.exp(log_slope), float(shift)


class _DecodedPrecision(AveragePrecision):
    """Mean average precision of outputs and labels as a model has them."""

    def __init__(self, objective: Detections) -> None:
        super().__init__()
        self._objective = objective

    def add(self, outputs: Any, target: Any, samples: int) -> None:
        super().add(self._objective.detected(outputs), self._objective.objects(target), samples)


def _parts(outputs: Any) -> tuple[Tensor, Tensor]:
    """The logits and the boxes, also of images that ran apart."""
    listed = outputs if isinstance(outputs, list) else [outputs]
    logits, boxes = (torch.cat([each[key] for each in listed]).float() for key in _QUERY_KEYS)
    return logits, boxes


def _confident(found: Found) -> Found:
    return {key: found[key][found["scores"] >= _CONFIDENT] for key in _KEYS}


def _matched(first: Found, second: Found) -> tuple[Tensor, Tensor, Tensor]:
    """The places of the boxes that pair up, the surest first, and each pair's overlap."""
    overlaps = _overlaps(first, second).nan_to_num()
    gains = overlaps * (overlaps >= _HIT) * first["scores"][:, None]
    gains = (gains * second["scores"] if "scores" in second else gains).detach().nan_to_num()
    pairs = linear_sum_assignment(gains.cpu(), maximize=True)
    rows, columns = (torch.as_tensor(each, device=gains.device) for each in pairs)
    hits = gains[rows, columns] > 0
    return rows[hits], columns[hits], overlaps[rows[hits], columns[hits]]


def _overlaps(first: Found, second: Found) -> Tensor:
    """The intersection over union of each pair of boxes of one class."""
    a, b = first["boxes"].float().reshape(-1, 1, 4), second["boxes"].float().reshape(1, -1, 4)
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp_min(0).prod(2)
    union = sum((each[..., 2:] - each[..., :2]).prod(2) for each in (a, b)) - shared
    return shared / union.clamp_min(1e-9) * (first["labels"].unsqueeze(1) == second["labels"])


def _distance(mine: Found, theirs: Found) -> Tensor:
    """The maximum mean discrepancy (Gretton et al., 2012), with the overlap as its kernel."""

    def product(first: Found, second: Found) -> Tensor:
        return first["scores"].float() @ _overlaps(first, second) @ second["scores"].float()

    own = product(theirs, theirs)
    return (product(mine, mine) - 2 * product(mine, theirs) + own).clamp_min(0) / (own + 1)


def _other_errors(mine: Found, theirs: Found) -> Tensor:
    """The error in masks or keypoints, without which their layers could be pruned at no cost."""
    total = theirs["scores"].new_zeros((), dtype=torch.float32)
    if not len(mine["scores"]) or not len(theirs["scores"]):
        return total
    overlaps, matches = _overlaps(theirs, mine)[:_COMPARED].max(1)
    for key in sorted(theirs.keys() - set(_KEYS)):
        wanted, actual = theirs[key][:_COMPARED].float(), mine[key][matches].float()
        errors = (actual - wanted).square().reshape(len(wanted), -1).mean(1)
        total = total + (errors * overlaps).mean() / mean_square(wanted)
    return total


def _has_queries(model: nn.Module) -> bool:
    """Not so a detector that is told in words what to find."""
    is_theirs = has_head(model, "ObjectDetection")
    return is_theirs and "input_ids" not in inspect.signature(model.forward).parameters


def _recognises(model: nn.Module, score: str) -> bool:
    modules = (kind.__module__ for kind in type(model).__mro__)
    is_torchvisions = any(each.startswith("torchvision.models.detection") for each in modules)
    return (score == "auto" or score not in SCORES) and (is_torchvisions or _has_queries(model))


def _preparation(usage: Usage) -> str:
    if not _has_queries(usage.model):
        return usage.preparation()
    return (
        f"{usage.preparation()}\n# Each of the model's queries gives class logits, and a box: its "
        "centre, width and\n# height as shares of the photo."
    )


TASK = TaskKind(detection, (_MAP,), _recognises, "other", open_photos, preparation=_preparation)
