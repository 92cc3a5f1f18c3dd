"""Detectors on YOLO and COCO files, beside pycocotools run by hand."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import automl
from automl.api.arguments import gather_inputs
from automl.runs.result import RunResult
from automl.task.detections import Detections, Queries
from tests.task.test_detections import A, B, detector, found

OUTPUTS, NAMES = ("N/A", "cat", "motorcycle"), ("Motorbike", "cat")


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detr")
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
    config = transformers.DetrConfig(
        backbone_config=backbone,
        d_model=16,
        num_queries=6,
        id2label=dict(enumerate(OUTPUTS)),
        init_std=0.2,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
    )
    model = transformers.DetrForObjectDetection(config)
    model.class_labels_classifier.bias.data[0] = -20
    model.save_pretrained(folder)
    size = {"shortest_edge": 32, "longest_edge": 56}
    transformers.DetrImageProcessor(size=size).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def photos(detr):
    """Each with the model's detections, and with true boxes that lie near two of those."""
    model = transformers.DetrForObjectDetection.from_pretrained(detr)
    processor, draw = (
        transformers.AutoImageProcessor.from_pretrained(detr),
        np.random.default_rng(0),
    )
    made = []
    for number in range(36):
        shape = [(32, 48), (32, 48), (48, 32)][number % 3]
        image = Image.fromarray(draw.integers(256, size=(*shape, 3), dtype=np.uint8))
        with torch.no_grad():
            outputs = model(**processor(image, return_tensors="pt"))
        [own] = processor.post_process_object_detection(outputs, 0, [shape])
        boxes = torch.cat([own["boxes"][:, :2], own["boxes"][:, 2:] - own["boxes"][:, :2]], 1)
        rows = list(
            zip(own["labels"].tolist(), boxes.tolist(), own["scores"].tolist(), strict=True)
        )
        true = [(2 - c, (box * draw.uniform(0.8, 1, 4)).tolist()) for c, box, _ in rows[:2]]
        made.append((("train", "test")[number % 2], f"{number}.png", image, rows, true))
    return made


def coco_of(photos, split):
    own = [(n, *each[1:]) for n, each in enumerate(photos) if each[0] == split]
    boxes = [{"image_id": n, "category_id": c, "bbox": b} for n, *_, true in own for c, b in true]
    return {
        "images": [
            {"id": n, "file_name": name, "width": image.width, "height": image.height}
            for n, name, image, *_ in own
        ],
        "annotations": [e | {"id": n, "area": 1, "iscrowd": 0} for n, e in enumerate(boxes, 1)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(NAMES)],
    }


def write(folder, photos, form, names=NAMES):
    for split, name, image, _, true in photos:
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        image.save(folder / "images" / split / name)
        if form == "yolo":
            sizes = np.array(image.size * 2)
            rows = ([c, *[x + w / 2, y + h / 2, w, h] / sizes] for c, (x, y, w, h) in true)
            text = "\n".join(" ".join(map(str, row)) for row in rows)
            (folder / "labels" / split / name).with_suffix(".txt").write_text(text)
    if form == "yolo" and names:
        (folder / "data.yaml").write_text(f"names: {list(names)}")
    for split in ("train", "test") if form == "coco" else ():
        (folder / f"instances_{split}.json").write_text(json.dumps(coco_of(photos, split)))
    return str(folder)


@pytest.mark.parametrize("form", ["yolo", "coco"])
def test_evaluate_gives_the_map_of_the_processor_and_pycocotools(detr, photos, tmp_path, form):
    true = COCO()
    true.dataset = coco_of(photos, "test")
    true.createIndex()
    results = [
        {"image_id": n, "category_id": 2 - label, "bbox": box, "score": score}
        for n, (split, _, _, rows, _) in enumerate(photos)
        for label, box, score in rows
        if split == "test"
    ]
    evaluation = COCOeval(true, true.loadRes(results), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    facts = automl.evaluate(detr, write(tmp_path, photos, form))
    assert 0.05 < facts["score"] == pytest.approx(evaluation.stats[0], abs=1e-4)


def test_torchvisions_detectors_get_whole_photos_and_boxes_in_pixels(photos, tmp_path):
    task = gather_inputs(detector(), write(tmp_path, photos, "yolo"), {}, ()).load()
    batch, origin = task.data.test.batch([0]), task.data.test.origin(0)
    _, _, image, _, [(label, (x, y, w, h)), _] = next(p for p in photos if f"/{p[1]}" in origin)
    assert batch.inputs[0].shape == (3, image.height, image.width)
    assert batch.target[0]["boxes"][0].tolist() == pytest.approx([x, y, x + w, y + h], abs=1e-3)
    assert batch.target[0]["labels"][0] == label + 1  # The first output is the background.


@pytest.mark.parametrize(
    ("names", "line", "message"),
    [
        (("dog", "bird"), "0 .5 .5 .2 .2", "class 'dog', which the model lacks"),
        ((), "0 .5 .5 .2 .2", "only numbers for classes"),
        (NAMES, "7 .5 .5 .2 .2", "class 7, which has no name"),
        (NAMES, "0 20 12 8 8", "line 1 lies outside the image"),
        (NAMES, "0 .5 .5 .2 .2 .9", "line 1 is no box"),
    ],
)
def test_faulty_labels_are_refused(detr, photos, tmp_path, names, line, message):
    data = write(tmp_path, photos, "yolo", names)
    (tmp_path / "labels/train/0.txt").write_text(line)
    with pytest.raises(automl.InputError, match=message):
        automl.evaluate(detr, data)


def test_a_batch_that_is_left_out_counts_nowhere():
    metric, true = Detections().new_metric(), [found((*A, 1, 1))]
    for box in (A, B):
        metric.add([found((*box, 0.9, 1))], true, 1)
    assert metric.left_out() == pytest.approx([0, 1])


def test_the_expected_loss_grows_with_moves_and_misses():
    theirs = found((*A, 0.9, 1), (*B, 0.9, 1))
    mine = [found((*B, 0.9, 1), (*A, 0.9, 1)), found((*A, 0.9, 1), (20.3, 20, 30, 30, 0.9, 1))]
    losses = (
        Detections().expected_loss([e], [theirs], False) for e in (*mine, found((*A, 0.9, 1)))
    )
    same, moved, missed = (float(lost / worth) for lost, worth in losses)
    assert (same, missed) == pytest.approx((0, 0.5), abs=1e-6)
    assert 0.001 < moved < 0.01


def test_detections_that_labels_show_to_be_wrong_are_worth_little():
    theirs, true = found((*A, 0.999, 1), (*B, 0.8, 1)), found((*A, 1, 1))
    objective = Detections().calibrated([([theirs], [true])] * 50)
    losses = (
        objective.expected_loss([mine], [theirs], True)
        for mine in (found((*A, 0.999, 1)), found((*B, 0.8, 1)))
    )
    without_wrong, without_right = (float(lost / worth) for lost, worth in losses)
    assert without_wrong < 0.02
    assert without_right > 0.98


def test_a_small_box_found_elsewhere_weighs_about_as_much_as_a_missed_one():
    sure, box = torch.tensor([[[5.0, 0]]]), torch.tensor([[[0.1, 0.1, 0.02, 0.02]]])
    theirs = {"logits": sure, "pred_boxes": box}
    far, near = ({"logits": sure, "pred_boxes": box + e * torch.eye(4)[0]} for e in (0.7, 2e-4))
    missed = Queries().divergence(theirs | {"logits": -sure}, theirs)
    assert missed < Queries().divergence(far, theirs) < 3 * missed
    assert Queries().divergence(near, theirs) == pytest.approx(0.1**2 / 2, rel=0.03)


@pytest.mark.parametrize("has_no_object", [True, False])
def test_the_order_of_queries_does_not_count(has_no_object):
    torch.manual_seed(0)
    theirs = {"logits": torch.randn(2, 5, 4), "pred_boxes": torch.rand(2, 5, 4)}
    mine, objective = (
        {k: e.flip(1) for k, e in theirs.items()},
        Queries(has_no_object=has_no_object),
    )
    assert objective.divergence(mine, theirs) < 1e-6
    assert objective.divergence(mine | {"pred_boxes": 0.9 * mine["pred_boxes"]}, theirs) > 0.01
    metric = objective.new_metric()
    metric.add(mine, objective.stand_in_target(theirs), 2)
    assert metric.result() == pytest.approx(1)


@pytest.mark.slow
def test_detr_is_exported_with_int8(detr, photos, tmp_path):
    data, run = write(tmp_path / "data", photos, "yolo"), tmp_path / "run"
    job = {"compress": ["bits"], "budget": {"bits": 8}, "effort": "quick", "progress": False}
    job |= {"bits": {"activations": 8}, "export": {"formats": ["onnx"], "free_axes": False}}
    automl.apply(detr, "uniform", data=data, out=run, **job)
    result = RunResult.model_validate_json((run / "result.json").read_text())
    assert not result.failures
    assert 0 < result.best.expected_loss < 0.1
    inputs = gather_inputs(detr, data, {}, ()).load().example.inputs
    session = onnxruntime.InferenceSession(run / "model/model.onnx")
    [boxes] = session.run(["pred_boxes"], {name: each.numpy() for name, each in inputs.items()})
    for model in (automl.load(run), transformers.DetrForObjectDetection.from_pretrained(detr)):
        np.testing.assert_allclose(boxes, model(**inputs).pred_boxes.detach(), atol=0.01)
    graph = onnx.load(run / "model/model.onnx").graph
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    assert {len(node.input) for node in convolutions} == {3}  # The frozen norms became biases.
    assert "QuantizeLinear" in {node.op_type for node in graph.node}
