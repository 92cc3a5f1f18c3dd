"""The detector's loss, and its mean average precision at an overlap of one half."""

import torch
from detector import CLASSES, STRIDE
from torch.nn import functional


def loss(outputs, targets):
    images = torch.cat([torch.full_like(t["labels"], i) for i, t in enumerate(targets)])
    labels, boxes = (torch.cat([each[key] for each in targets]) for key in ("labels", "boxes"))
    cells = (boxes[:, :2] / STRIDE).long()
    wanted = torch.zeros_like(outputs["centres"])
    wanted[images, labels, cells[:, 1], cells[:, 0]] = 1
    found = outputs["boxes"][images, :, cells[:, 1], cells[:, 0]]
    return {
        "centres": 30 * functional.binary_cross_entropy_with_logits(outputs["centres"], wanted),
        "boxes": functional.l1_loss(found, boxes / STRIDE - functional.pad(cells, (0, 2))),
    }


def detections(centres, boxes, most=6):
    """The strongest peaks of one image, each as its confidence, class and box."""
    peaks = centres.masked_fill(centres < functional.max_pool2d(centres, 3, 1, 1), -torch.inf)
    confidences, places = peaks.flatten().topk(most)
    labels, rows, columns = torch.unravel_index(places, centres.shape)
    corners = functional.pad(torch.stack([columns, rows], 1), (0, 2))
    found = STRIDE * (boxes[:, rows, columns].T + corners)
    return zip(confidences.tolist(), labels.tolist(), found.tolist(), strict=True)


def overlap(one, other):
    shared = 1.0
    for axis in (0, 1):
        starts = [box[axis] - box[axis + 2] / 2 for box in (one, other)]
        ends = [box[axis] + box[axis + 2] / 2 for box in (one, other)]
        shared *= max(min(ends) - max(starts), 0)
    return shared and shared / (one[2] * one[3] + other[2] * other[3] - shared)


class MeanAP:
    """It ranks the detections of the whole split, so it is no mean over batches."""

    def __init__(self):
        self.hits = [[] for _ in range(CLASSES)]
        self.objects = [0] * CLASSES

    def update(self, outputs, targets):
        for centres, boxes, target in zip(*outputs.values(), targets, strict=True):
            unmatched = list(zip(target["labels"].tolist(), target["boxes"].tolist(), strict=True))
            for label, _ in unmatched:
                self.objects[label] += 1
            for confidence, label, box in detections(centres, boxes):
                near = [e for e in unmatched if e[0] == label and overlap(box, e[1]) >= 0.5]
                self.hits[label].append((confidence, bool(near)))
                if near:
                    unmatched.remove(near[0])

    def compute(self):
        averages = []
        for hits, objects in zip(self.hits, self.objects, strict=True):
            ranked = torch.tensor([hit for _, hit in sorted(hits, key=lambda each: -each[0])])
            precisions = ranked.cumsum(0) / torch.arange(1, len(ranked) + 1)
            if objects:
                averages.append(float((precisions * ranked).sum()) / objects)
        return sum(averages) / len(averages)
