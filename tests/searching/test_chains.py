"""Slots whose values also hold for those after them, as shares of tokens do."""

from itertools import product

import numpy as np
import pytest
from building import space_of
from token_models import pictures, vit

from automl.methods.budgeted import BudgetedSpace
from automl.searching.error_model import ErrorModel
from automl.searching.prior import prior_policy
from automl.searching.sensitivity import Probe, sensitivity_curves


@pytest.fixture(scope="module")
def space():
    space = space_of(vit(depth=4), pictures(), compress=["tokens"], tokens={"min": 0.3})[0]
    return BudgetedSpace(space, {"flops": 0.5 * space.original["flops"]})


@pytest.fixture(scope="module")
def curves(space):
    *merging, _ = space.positions
    return [*(np.log(1 / p) ** 3 / 3**n for n, p in enumerate(merging)), np.zeros(2)]


def test_a_slot_adds_only_what_it_takes_beyond_those_before_it(space, curves):
    parts = ErrorModel(space, curves).parts(space.levels([50, 70, 40, 0]))
    assert parts[[0, 1, 3]] == pytest.approx([np.log(2) ** 3, 0, 0])
    before, after = np.log([2, 2.5]) ** 3 / 9
    assert (after**0.5 - before**0.5) ** 2 < parts[2] < after - before


def test_the_curves_pass_through_a_probe_of_a_whole_chain(space, curves):
    levels, estimates = space.levels([80, 60, 40, 0]), [each + 1e-12 for each in curves]
    scaled = sensitivity_curves(space.slots, estimates, {Probe((0, 1, 2, 3), levels): 0.5})
    assert ErrorModel(space, scaled).total(levels) == pytest.approx(0.5)


def test_the_prior_is_near_the_best_schedule(space, curves):
    model, levels = ErrorModel(space, curves), range(len(space.positions[0]))
    falling = ((*each, 0) for each in product(levels, repeat=3) if each[0] >= each[1] >= each[2])
    best = min(model.total(each) for each in falling if space.budget_fraction(each) <= 1)
    prior = prior_policy(space, curves)
    assert space.budget_fraction(prior) <= 1
    assert model.total(prior) <= 1.15 * best < model.total(space.uniform())


def test_a_smaller_input_does_not_hide_a_better_schedule(space, curves):
    both = space_of(
        vit(depth=4), pictures(), compress=["resolution", "tokens"], tokens={"min": 0.3}
    )
    both = BudgetedSpace(both[0], space.limits)
    alone = ErrorModel(space, curves).total(prior_policy(space, curves))
    sizes = 1.1 * alone * (both.positions[0] < 1)
    assert both.values(prior_policy(both, [sizes, *curves]))[0] == 24
