"""Which programs are exported without a further trace, and that their files are right."""

import onnx
import pytest
import torch
from torch import nn

from automl.config.schema import ExportSettings
from automl.data.batch import Batch
from automl.export import onnx_graph
from automl.export.format import ExportSource
from automl.export.onnx import Onnx
from automl.export.onnx_program import for_translating


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.norm, self.middle = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), middle
        self.norm.running_mean.normal_()

    def forward(self, images):
        maps = self.middle(self.norm(self.conv(images)), images)
        return nn.functional.adaptive_avg_pool2d(maps, 1)


def residual(maps, images):
    maps += images
    return nn.functional.hardswish(maps.relu_(), inplace=True)


def read_through_a_view(maps, images):
    first = maps[:, :1]
    return maps.relu_() + first


def written_through_a_view(maps, images):
    maps[:, :1].mul_(3)
    return maps


def narrowed(maps, images):
    return maps.add_(images.double())


@pytest.mark.slow
@pytest.mark.parametrize(
    "middle", [residual, read_through_a_view, written_through_a_view, narrowed]
)
def test_a_write_in_place_is_dropped_only_where_nothing_can_tell(middle, tmp_path, monkeypatch):
    model, images = Net(middle).eval(), torch.randn(2, 3, 4, 4)
    source = ExportSource(model, [], Batch(images), ExportSettings(free_axes=False))
    assert (for_translating(source.program) is not None) == (middle is residual)
    if middle is residual:
        monkeypatch.delattr(onnx_graph, "for_decomposing")
    Onnx().write(source, tmp_path)
    [outputs] = Onnx().open(tmp_path, torch.device("cpu"), 1)(images)
    torch.testing.assert_close(outputs, model(images))


def with_a_constant(maps, _):
    return maps * torch.tensor(3.0)


def subtracted_from(maps, _):
    return 1 - maps + (2 - (maps > 0).long())


def moved(maps, _):
    return maps.movedim(-1, -3).movedim(1, 2)


def flattened_twice(maps, _):
    rows = maps.mean(3)
    return maps + rows.flatten(0, 1).sum() + rows.flatten(1).amax(1)[:, None, None, None]


@pytest.mark.slow
@pytest.mark.parametrize("middle", [with_a_constant, subtracted_from, moved, flattened_twice])
def test_everyday_operations_need_no_further_trace(middle, tmp_path, monkeypatch):
    model, images = Net(middle).eval(), torch.randn(2, 3, 4, 5)
    monkeypatch.delattr(onnx_graph, "for_decomposing")
    Onnx().write(ExportSource(model, [], Batch(images), ExportSettings(free_axes=False)), tmp_path)
    [outputs] = Onnx().open(tmp_path, torch.device("cpu"), 1)(images)
    torch.testing.assert_close(outputs, model(images))


class NearlyNeutral(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("root", torch.tensor(1e-5))

    def forward(self, x):
        guarded = x / (x + 1e-12), x / (1e-8 + x), x / (x - 1e-9), x / (x + self.root * self.root)
        return torch.stack([*guarded, x * (1 - 1e-6), x / (1 + 1e-6), (x + 0) * 1])


def test_arithmetic_that_is_nearly_a_no_op_stays(tmp_path):
    model, x = NearlyNeutral().eval(), torch.tensor([[0.0, 1.0], [0.0, 2.0]])
    Onnx().write(ExportSource(model, [], Batch(x), ExportSettings(free_axes=False)), tmp_path)
    [outputs] = Onnx().open(tmp_path, torch.device("cpu"), 1)(x)
    torch.testing.assert_close(outputs, model(x), rtol=2e-7, atol=0)
    kinds = [node.op_type for node in onnx.load(tmp_path / Onnx.path).graph.node]
    assert (kinds.count("Add"), kinds.count("Mul")) == (3, 1)
