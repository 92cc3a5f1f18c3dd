"""The inner input size: which sizes are offered, what they cost, and the models that they give."""

import numpy as np
import onnxruntime
import pytest
import torch
from building import build, divergence, evaluator_of, noise, space_of
from torch import nn

import automl
from automl.analysis.counting import count_flops, count_params
from automl.errors import InputError
from automl.export.weights_file import dump_weights, restore_weights, weight_bytes
from automl.models.cloning import clone_model
from automl.models.edits import Resize, apply_edit, parse_edits, resize_of
from automl.repair.resized import HeadCorrection
from automl.zoo import catalog


def resnet():
    torch.manual_seed(0)
    return catalog.build("demo").eval()


def images(count=200):
    return noise(1, 16, 20, count=count)


def slot_of(model, data=None, **resolution):
    space = space_of(model, data or images(), compress=["resolution"], resolution=resolution)[0]
    return space.slots[0]


class Attending(nn.Module):
    """A convolution, attention over its cells, and a head."""

    def __init__(self, auxiliary=1):
        super().__init__()
        self.stem, self.head = nn.Conv2d(1, 8, 2, 2), nn.Linear(8, 3)
        self.mix, self.auxiliary = nn.Linear(8, 8), nn.AvgPool2d(auxiliary)

    def forward(self, pixels):
        cells = self.stem(pixels)
        if self.training:
            self.auxiliary(cells)
        x = cells.flatten(2).mT
        return self.head((x + self.mix((x @ x.mT).softmax(-1) @ x)).mean(1))


def test_the_sizes_are_those_that_run_in_training_too_and_save_work():
    assert slot_of(Attending(auxiliary=5), multiple=2).values.tolist() == [10, 12, 14, 16]
    assert slot_of(Attending(), multiple=2, min=0.5, max=0.8).values.tolist() == [8, 10, 12]
    with pytest.raises(InputError, match="at most 4 pixels, and the smallest size on offer is 6"):
        slot_of(Attending(), multiple=2, max=0.25)
    patches = nn.Sequential(nn.Conv2d(1, 4, 8, 8, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert slot_of(patches, noise(1, 16, 16)).values.tolist() == [7, 15, 16]


@pytest.mark.parametrize(
    ("model", "shape", "reason"),
    [
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), (1, 8, 8), "fails at 7 x 7 pixels"),
        (lambda: nn.Conv2d(1, 1, 3), (1, 8, 8), "shape of its outputs follows"),
        (lambda: nn.Linear(4, 3), (4,), "does not take one batch of images"),
    ],
)
def test_a_model_that_accepts_no_other_size_says_why(model, shape, reason):
    slot = slot_of(model(), noise(*shape))
    assert reason in slot.frozen
    assert slot.values.tolist() == [slot.full]
    with pytest.raises(InputError, match=f"resolution.size cannot be 7, as .*{reason}"):
        slot_of(model(), noise(*shape), size=7)


@pytest.mark.parametrize("model", [resnet, Attending])
def test_costs_are_exact_beside_the_other_methods(model):
    methods = ["resolution", "channels", "depth", "rank", "bits"]
    evaluator = evaluator_of(model(), images(), compress=methods)
    space, random = evaluator.workload.space, np.random.default_rng(0)
    sides = space.slots[0].values[[1, -3, -2]]
    for side, repair in zip(sides, ("none", "cached", "sequential"), strict=True):
        values = [side, *(random.choice(slot.values) for slot in space.slots[1:])]
        built, cost = build(evaluator, values, repair)[0], space.cost(values)
        assert cost["flops"] == count_flops(built, evaluator.workload.example)
        assert (cost["params"], cost["bytes"]) == (count_params(built), weight_bytes(built))


def test_repair_corrects_the_head_and_other_layers_follow_the_resized_original():
    evaluator = evaluator_of(resnet(), images(400), compress=["resolution", "channels"])
    _, *widths = evaluator.workload.space.full_values
    alone = {repair: divergence(evaluator, [10, *widths], repair) for repair in ("none", "cached")}
    assert alone["cached"] < 0.5 * alone["none"]
    narrower = [10, *(width * 3 // 4 for width in widths)]
    assert divergence(evaluator, narrower, "sequential") < 1.5 * alone["cached"]


@pytest.mark.parametrize("outputs", [3, 400])
def test_a_head_correction_learns_what_is_there_and_no_noise(outputs):
    generator = torch.Generator().manual_seed(0)
    inputs, errors = torch.randn(2, 600, outputs, generator=generator)
    mixed = inputs.roll(1, 1) if outputs == 3 else 0.5 * inputs
    head = nn.Linear(outputs, outputs).requires_grad_(False)
    head.weight.copy_(torch.eye(outputs)), head.bias.zero_()
    wanted = mixed + 2 + 0.3 * errors
    HeadCorrection.fitted(inputs[:100], wanted[:100], intercept=True).write(head)
    assert (head(inputs[100:]) - wanted[100:]).square().mean() < 1.1 * 0.3**2


@pytest.mark.parametrize(("rows", "crops"), [(32, True), (2, False)])
def test_it_crops_only_where_that_loses_less(rows, crops):
    """The model measures a slope, which shrinking steepens, and a crop may cut off."""
    model = nn.Sequential(
        nn.Conv2d(1, 1, (1, 2), bias=False), nn.AdaptiveMaxPool2d(1), nn.Flatten()
    )
    model[0].weight.data = torch.tensor([[[[-1.0, 1.0]]]])
    slopes = torch.rand(200, 1, 1, 1) * torch.arange(32) * (torch.arange(32) < rows).unsqueeze(1)
    data = torch.utils.data.TensorDataset(slopes)
    evaluator = evaluator_of(model, data, compress=["resolution"], resolution={"size": 22})
    assert (build(evaluator, [22])[1][0].kept != (32, 32)) == crops


@torch.no_grad()
def test_a_resized_model_takes_any_size_and_either_way_of_passing_it():
    original, pixels = Attending().eval(), torch.randn(2, 1, 32, 40)
    edit = Resize(argument=0, given=[16, 20], window=[12, 16], size=[8, 10])
    apply_edit(model := clone_model(original), edit)
    middle = nn.functional.interpolate(pixels[..., 4:-4, 4:-4], (16, 20), mode="bilinear")
    assert torch.equal(model(pixels=pixels), original(middle))
    restore_weights(loaded := clone_model(original), dump_weights(model))
    assert torch.equal(loaded(pixels), original(middle))
    restore_weights(loaded, dump_weights(original))
    assert torch.equal(loaded(pixels), original(pixels))
    with pytest.raises(InputError, match=r"damaged at resize: .*enlarge"):
        parse_edits([edit.model_dump() | {"size": [10**5, 10**5]}])


@pytest.mark.parametrize(("ratio", "message"), [(0.1, "cannot be 2 pixels"), (20, "one of 6, 8")])
def test_a_size_that_is_not_on_offer_is_refused(ratio, message, tmp_path):
    with pytest.raises(InputError, match=message):
        automl.apply(resnet(), [ratio], data=images(), compress=["resolution"], out=tmp_path / "a")


@pytest.mark.slow
def test_files_take_the_originals_images_and_the_next_job_shrinks_them_further(tmp_path):
    first, second, pixels = tmp_path / "a", tmp_path / "b", images().tensors[0][:5]
    np.savez(tmp_path / "data.npz", x_train=images().tensors[0].numpy(), x_test=pixels.numpy())
    job = {"data": tmp_path / "data.npz", "compress": ["resolution", "depth"], "progress": False}
    automl.apply(
        {"source": "zoo:demo", "random_weights": True},
        [0.75, 0, 1],
        out=first,
        resolution={"crop": True},
        finetune={"steps": 2, "keep": "last"},
        **job,
    )
    expected = automl.load(first)(pixels).detach()
    assert "middle 14 x 18, and shrinks them to 12 x 15" in (first / "report.html").read_text()
    program = torch.export.load(first / "model" / "model.pt2").module()
    torch.testing.assert_close(program(pixels), expected)
    session = onnxruntime.InferenceSession(first / "model" / "model.onnx")
    [outputs] = session.run(None, {session.get_inputs()[0].name: pixels.numpy()})
    torch.testing.assert_close(torch.from_numpy(outputs), expected, atol=1e-4, rtol=1e-3)

    automl.apply(str(first), [8, 0], out=second, export={"formats": []}, **job)
    edit = resize_of(automl.load(second))
    assert (edit.given, edit.size) == ([16, 20], [8, 10])
