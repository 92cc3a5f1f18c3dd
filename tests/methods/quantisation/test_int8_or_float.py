"""Int8 or float as one decision for each layer."""

import numpy as np
import pytest
import torch
from building import divergence, evaluator_of, noise, space_of
from torch import nn

from automl.latency.widths import with_fast_integers
from automl.methods.budgeted import BudgetedSpace
from automl.methods.builder import stats_of
from automl.models.tensors import views_of


def either(activations=8, **bits):
    return {"compress": ["bits"], "bits": {"min": 8, "max": 32, "activations": activations, **bits}}


def chain():
    torch.manual_seed(0)
    parts = (part for _ in range(4) for part in (nn.Conv2d(8, 8, 1), nn.ReLU()))
    return nn.Sequential(*parts, nn.Flatten()).eval()


def test_a_layer_has_one_decision_and_a_pin_takes_its_input_along():
    space, _, _ = space_of(chain(), noise(8, 4, 4), **either(pins={"2": 32}))
    opened = BudgetedSpace(space, {})
    assert [(slot.layers, slot.values.tolist()) for slot in opened.slots] == [
        ((name,), [8, 32]) for name in "046"
    ]
    plan = space.plan(opened.values([0, 1, 0]))
    assert plan.bits.tolist() == plan.activation_bits.tolist() == [8, 32, 32, 8]


def test_a_layer_is_frozen_in_float_if_int8_and_its_conversions_are_no_faster():
    def latency(plan):
        is_int8 = plan.activation_bits == 8
        conversions = np.count_nonzero(np.diff(is_int8, prepend=False, append=False))
        return 100 - np.array([-1, -1, 3, 3]) @ is_int8 + 2 * conversions

    space, _, _ = space_of(chain(), noise(8, 4, 4), **either())
    slots = with_fast_integers(space.timed(latency)).slots
    # The last two gain only together, and the second loses only once the first is in float.
    assert [slot.values.tolist() for slot in slots] == [[32], [32], [8, 32], [8, 32]] * 2
    assert slots[0].frozen == "int8 would be no faster"


def test_the_estimates_and_the_probes_blame_the_layer_whose_result_int8_cannot_hold():
    model = chain()
    with torch.no_grad():  # One loud channel, which matters as much as the others.
        model[2].weight[0] = 1000 * model[2].weight[0].abs()
        model[4].weight[:, 0] /= 1000
    evaluator = evaluator_of(model, noise(8, 4, 4), **either())
    space = evaluator.workload.space
    stats, method = stats_of(views_of(evaluator._stats.read()), "bits"), space.method("bits")
    errors = np.array([method.errors(slot, stats) for slot in space.slots]).reshape(2, 4, 2).sum(0)
    alone = [np.tile(np.where(np.arange(4) == n, 8, 32), 2) for n in range(4)]
    measured = np.array([divergence(evaluator, each, "cached") for each in alone])
    assert not errors[:, 1].any()
    for each in (errors[:, 0], measured):
        assert each[[1, 2]].min() > 20 * each[[0, 3]].max()


@pytest.mark.parametrize("activations", [8, "dynamic"])
def test_the_notes_name_the_layers_in_float(activations):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12)))
    space, _, _ = space_of(model, noise(8), **either(activations))
    notes = list(space.method("bits").report_notes(space.policy(([32] * 9 + [8] * 3) * 2)))
    assert "Computed in float in ONNX: 0, 1, 2, 3, 4, 5, 6, 7, 8, operations" in notes[-1]
