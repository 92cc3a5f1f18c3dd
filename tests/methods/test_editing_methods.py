"""A method that changes a model's structure, through building, repair, training and export."""

import numpy as np
import onnxruntime
import pytest
import torch
from tiny import striped_images
from torch import nn

import automl
from automl.analysis.counting import flops_by_module
from automl.analysis.layers import find_layers, layers_of
from automl.analysis.norms import fold_norms
from automl.analysis.statistics import collect_statistics
from automl.analysis.tracing import trace
from automl.api.arguments import gather_inputs
from automl.data.batch import Batch
from automl.export.weights_file import dump_weights, restore_weights
from automl.methods import registry
from automl.methods.builder import Builder, calibration_stats
from automl.methods.cost import CostModel
from automl.methods.inherited import Inherited
from automl.methods.method import Method, Slot
from automl.methods.space import Space
from automl.models.attachments import attachments_of
from automl.models.cloning import clone_model
from automl.models.edits import Factorise, Remove, edits_of
from automl.runs.model_card import CARD_FILE, WEIGHTS_FILE, ModelCard

SOURCE = """
from torch import nn


def conv(inputs, outputs, stride=1):
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(*conv(8, 12), nn.ReLU(), *conv(12, 8))

    def forward(self, x):
        return (self.branch(x) + x).relu()


def net():
    stem = nn.Sequential(*conv(3, 8, stride=2), nn.ReLU())
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    return nn.Sequential(stem, Block(), Block(), Block(), head)
"""
THIN = Factorise(target="1.branch.3", rank=6)
NO_BRANCH = Remove(target="2.branch", leaves="zeros")
NO_BLOCK = Remove(target="2", leaves="identity")
REPAIRS = ("none", "cached", "sequential")


class Editing(Method):
    """The least that the builder needs of a method: one slot, whose 0 makes the edits."""

    name = "editing"
    slots = (Slot(name, "edits", (), 1, np.array([0, 1]), np.array([0.0, 1.0])),)
    errors = check = to_ratio = from_ratio = None

    def __init__(self, edits):
        self._edits = edits

    def write(self, values, plan):
        pass

    def calibrate(self, model, statistics, samples):
        return {}

    def apply(self, choices, candidate, method_stats):
        for edit in self._edits if choices[0].value == 0 else ():
            candidate.edit(edit)
        return list(choices)


class Project:
    """A trained residual net with its data, and builders for it."""

    def __init__(self, folder):
        (folder / "blocks.py").write_text(SOURCE)
        (x, y), (x_test, y_test) = striped_images(600, 0), striped_images(200, 1)
        np.savez(folder / "data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
        self.source, self.data = f"{folder / 'blocks.py'}:net", folder / "data.npz"
        self.samples, self.inputs = Batch(torch.from_numpy(x[:256])), torch.from_numpy(x_test)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.model = gather_inputs(self.source, self.data, {}, ()).load().model
            train(self.model, 60)

    def builder(self, edits, compress=(), **sections):
        """A function from a repair, and each other method's values, to a model."""
        inputs = gather_inputs(self.model, self.data, {"compress": ["bits"], **sections}, ())
        task = inputs.load()
        layers = find_layers(task.model, task.example)
        kinds = {each.name: each for each in registry.METHODS}
        methods = [kinds[name](inputs.job, task, layers) for name in compress]
        methods.insert("channels" in compress, Editing(edits))
        costs = CostModel(task.model, layers, flops_by_module(task.model, task.example))
        space = Space(methods, layers, costs, Inherited(inputs.job, task.model, layers))
        statistics = collect_statistics(task.model, layers, task.objective, [self.samples])
        stats = calibration_stats(space, task.model, statistics, self.samples)
        builder = Builder(task.model, space, lambda: stats, self.samples)

        def build(repair, **rules):
            values = [rules.get(slot.method, lambda _: 0)(slot) for slot in space.slots]
            return builder.build(space.policy(values), repair)[0]

        return build

    @torch.no_grad()
    def error(self, model):
        wanted = self.model(self.inputs)
        return float((model(self.inputs) - wanted).square().mean() / wanted.var())


def train(model, steps):
    x, y = map(torch.from_numpy, striped_images(600, 0))
    optimizer = torch.optim.Adam(model.train().parameters(), lr=0.01)
    for _ in range(steps):
        rows = torch.randint(len(x), (48,))
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("blocks"))


@pytest.mark.parametrize("edits", [[THIN], [NO_BLOCK], [THIN, NO_BRANCH]])
def test_sequential_repair_makes_up_for_edits(project, edits):
    build = project.builder(edits)
    none, sequential = (project.error(build(r)) for r in ("none", "sequential"))
    assert sequential < 0.4 * none


def test_layers_before_the_first_edit_are_left_alone(project):
    model = project.builder([NO_BLOCK])("sequential")
    torch.testing.assert_close(
        model[:2].state_dict(), project.model[:2].state_dict(), rtol=0, atol=0
    )


def test_cached_repair_reaches_a_cut_layer_through_its_factors(project):
    """At full rank, the factors must end where the whole layer would."""

    def narrower(slot):
        return 8 if slot.name == "1.branch.0" else slot.full

    whole = project.builder([], ["channels"])
    factors = project.builder([Factorise(target=THIN.target, rank=24)], ["channels"])
    errors = [project.error(each("cached", channels=narrower)) for each in (whole, factors)]
    assert errors[1] == pytest.approx(errors[0], rel=0.01)
    assert errors[1] < 0.8 * project.error(factors("none", channels=narrower))


@pytest.mark.parametrize("repair", REPAIRS)
@torch.no_grad()
def test_factors_take_cuts_zeros_and_bits_and_come_back_from_the_file(project, repair):
    edits = [
        THIN,
        NO_BRANCH,
        Factorise(target="3.branch.0", rank=8),
        Factorise(target="4.2", rank=3),
    ]
    bits = {"range": "tensor", "activations": 8}
    model = project.builder(edits, ["channels", "sparsity", "bits"], bits=bits)(
        repair,
        channels=lambda slot: slot.full - 1,
        sparsity=lambda slot: slot.full * 3 // 4,
        bits=lambda slot: 8 if ":" in slot.name else 4,
    )
    original_layers = find_layers(project.model, project.samples)
    layers = layers_of(model, original_layers)
    assert len(layers) == len(original_layers) + 3 - 2
    assert {each.target for each in attachments_of(model) if each.weight_bits} == {
        layer.name for layer in layers
    }
    for layer in layers:
        weight = model.get_parameter(layer.weight_name)
        assert len(weight.unique()) <= 2**4 + 1
        assert (weight == 0).float().mean() > 0.2
    again = clone_model(project.model)
    restore_weights(again, dump_weights(model))
    assert torch.equal(again(project.inputs), model(project.inputs))


def test_a_rank_is_not_served_from_another_ranks_cache(project):
    edits = [Factorise(target="4.2", rank=3)]
    build = project.builder(edits, ["bits"])
    build("cached", bits=lambda slot: 8)
    edits[0] = Factorise(target="4.2", rank=4)
    assert project.error(build("cached", bits=lambda slot: 8)) < 0.01


def test_a_layer_whose_norm_is_removed_still_gets_its_bits(project):
    build = project.builder([Remove(target="1.branch.4", leaves="identity")], ["bits"])
    weight = build("sequential", bits=lambda slot: 2)[1].branch[3].weight
    assert len(weight[0].unique()) <= 4


@pytest.mark.slow
@torch.no_grad()
def test_an_edited_model_folds_and_exports(project):
    model = project.builder([THIN, NO_BRANCH], ["bits"])("sequential", bits=lambda slot: 6)
    expected = model(project.inputs)
    program = trace(model, project.samples, any_batch_size=True)
    torch.testing.assert_close(program.module()(project.inputs), expected)
    assert program.state_dict.keys() == model.state_dict().keys()
    folded = fold_norms(model, layers_of(model, find_layers(project.model, project.samples)))
    assert "1.branch.3.second" in folded
    torch.testing.assert_close(model(project.inputs), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_an_edited_model_loads_and_is_cut_trained_and_exported_by_the_next_job(project, tmp_path):
    model, first, second = (
        project.builder([THIN, NO_BRANCH])("sequential"),
        tmp_path / "a",
        tmp_path / "b",
    )
    first.mkdir()
    (first / WEIGHTS_FILE).write_bytes(dump_weights(model))
    (first / CARD_FILE).write_bytes(
        ModelCard(source=project.source, args={}, preprocessing={}).dump()
    )
    assert torch.equal(automl.load(first, project.model)(project.inputs), model(project.inputs))
    result = automl.apply(
        {"source": str(first), "original": project.source},
        "uniform",
        data=project.data,
        out=second,
        compress=["channels", "bits"],
        budget={"flops": 0.7},
        finetune={"steps": 4, "keep": "last"},
        export={"formats": ["onnx"]},
        progress=False,
    )
    loaded = automl.load(second, trust_code=True)
    assert edits_of(loaded) == (THIN, NO_BRANCH)
    assert loaded[1].branch[3].first.out_channels < THIN.rank
    assert torch.equal(loaded(project.inputs), result.model(project.inputs))
    session = onnxruntime.InferenceSession(second / "model" / "model.onnx")
    [outputs] = session.run(None, {session.get_inputs()[0].name: project.inputs.numpy()})
    assert torch.allclose(torch.from_numpy(outputs), loaded(project.inputs), atol=1e-3)
