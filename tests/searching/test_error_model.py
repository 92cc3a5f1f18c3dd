"""The prior's view of methods that meet inside a layer."""

import pytest
from building import noise, space_of

from automl.methods.budgeted import BudgetedSpace
from automl.searching.error_model import ErrorModel
from automl.searching.prior import prior_policy


@pytest.fixture(scope="module")
def space():
    methods = ["channels", "depth", "rank"]
    space = space_of("zoo:resnet20", noise(3, 8, 8, count=40), compress=methods)[0]
    return BudgetedSpace(space, {"flops": 0.4 * space.original["flops"]})


@pytest.fixture(scope="module")
def model(space):
    return ErrorModel(space, [(1 - p) ** 2 / (p + 0.05) for p in space.positions])


def number(space, method, layer):
    slots = enumerate(space.slots)
    return next(n for n, slot in slots if slot.method == method and layer in slot.layers)


def lowered(space, layer, **values):
    levels = list(space.highest)
    for method, value in values.items():
        slot = number(space, method, layer)
        levels[slot] = space.slots[slot].values.tolist().index(value)
    return levels


def test_a_slot_alone_has_the_error_of_its_curve(space, model):
    for slot, curve in enumerate(model.curves):
        shares, others = model.effects(space.highest, slot)
        assert curve * shares + others == pytest.approx(curve)


def test_a_removed_branch_has_only_the_error_of_its_removal(space, model):
    removed = model.total(lowered(space, "layer3.1.conv1", depth=0))
    assert (
        model.total(lowered(space, "layer3.1.conv1", depth=0, rank=4, channels=32)) == removed > 0
    )


def test_factors_lose_less_of_a_narrower_layer_and_nothing_once_it_stays_whole(space, model):
    slot = number(space, "rank", "layer3.1.conv1")
    policies = (lowered(space, "layer3.1.conv1", rank=48, channels=width) for width in (64, 40, 8))
    wide, narrow, whole = (model.parts(levels)[slot] for levels in policies)
    assert wide > narrow > whole == 0


def test_the_prior_of_a_mix_is_expected_to_beat_that_of_each_method(space, model):
    mixed = prior_policy(space, model.curves)
    assert 0.99 < space.budget_fraction(mixed) <= 1
    for method in ("channels", "rank"):
        pairs = zip(model.curves, space.slots, strict=True)
        alone = prior_policy(space, [c if slot.method == method else 1e6 * c for c, slot in pairs])
        assert model.total(mixed) < model.total(alone)
