from itertools import permutations

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from slot_spaces import ChainSpace

from automl.envs.budget import (
    bisect_budget,
    fit,
    max_feasible_level,
    nearest_level,
    positions_of,
    spend,
)

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=80)


@st.composite
def spaces_and_policies(draw):
    widths = draw(st.lists(st.sampled_from([1, 3, 7, 16, 64, 500]), min_size=1, max_size=7))
    count = len(widths) + 1
    weights = draw(st.lists(st.integers(1, 20), min_size=count, max_size=count))
    space = ChainSpace(widths, draw(st.integers(20, 100)) / 100, weights)
    assume(space.budget_fraction([0] * len(widths)) <= 1)
    return space, tuple(draw(st.integers(0, width - 1)) for width in widths)


def moved(levels, slot, step):
    return (*levels[:slot], levels[slot] + step, *levels[slot + 1 :])


def can_rise(space, levels, slot):
    return levels[slot] + 1 < len(space.positions[slot])


@pytest.mark.parametrize(("action", "level"), [(-1, 0), (0.375, 0), (0.4, 1), (0.8, 2), (9, 2)])
def test_nearest_level(action, level):
    assert nearest_level(np.array([0.25, 0.5, 1.0]), action) == level


@repeatable
@given(spaces_and_policies())
def test_the_max_feasible_level_is_the_highest_that_keeps_the_budget_reachable(case):
    space, wanted = case
    chosen = []
    for slot, level in enumerate(wanted):
        highest = (*chosen, max_feasible_level(space, chosen), *[0] * (len(wanted) - slot - 1))
        assert space.budget_fraction(highest) <= 1
        assert (
            not can_rise(space, highest, slot) or space.budget_fraction(moved(highest, slot, 1)) > 1
        )
        chosen.append(min(level, highest[slot]))


@repeatable
@given(spaces_and_policies())
def test_spend_fits_leaves_no_affordable_step_and_is_idempotent(case):
    space, levels = case
    spent = spend(space, levels)
    assert space.budget_fraction(spent) <= 1
    for slot in range(len(spent)):
        assert not can_rise(space, spent, slot) or space.budget_fraction(moved(spent, slot, 1)) > 1
    assert spend(space, spent) == spent


@repeatable
@given(spaces_and_policies())
def test_spend_misses_no_swap_that_would_leave_under_one_percent(case):
    space, levels = case
    spent = spend(space, levels)
    swaps = [
        space.budget_fraction(moved(moved(spent, up, 1), down, -1))
        for up, down in permutations(range(len(spent)), 2)
        if can_rise(space, spent, up) and spent[down] > 0
    ]
    assert space.budget_fraction(spent) > 0.99 or not any(0.99 < swap <= 1 for swap in swaps)


def test_spend_exchanges_when_only_a_coarse_step_remains():
    space = ChainSpace([4, 100], budget=0.65)
    stuck = (0, 99)
    assert space.budget_fraction(stuck) < 0.8
    assert space.budget_fraction((1, 99)) > 1
    assert 0.99 < space.budget_fraction(spend(space, stuck)) <= 1


def test_spend_gives_up_on_steps_that_no_exchange_can_pay_for():
    space = ChainSpace([2] * 40 + [64] * 200, weights=[1000] * 40 + [0.01] * 201)
    spent = spend(space, (0,) * 40 + (63,) * 200)
    assert 0.9 < space.budget_fraction(spent) < 0.995
    assert space.cost_calls < 4000  # Trying every pair takes 6,900.


def test_spend_keeps_the_shape_of_a_large_policy_in_few_cost_calls():
    space = ChainSpace([2048] * 150)
    levels = tuple(np.random.default_rng(0).integers(700, 1200, 150).tolist())
    spent = spend(space, levels)
    assert space.cost_calls < 1500
    assert 0.999 < space.budget_fraction(spent) <= 1
    growth = np.divide(positions_of(space, spent), positions_of(space, levels))
    assert growth.max() / growth.min() < 1.01


@pytest.mark.parametrize("scale", [0.05, 1.0])
def test_fit_scales_up_or_down_by_one_factor(scale):
    space = ChainSpace([1000] * 3, budget=0.3)
    shares = scale * np.array([0.5, 1.0, 0.75])
    levels = fit(space, shares)
    assert 0.99 < space.budget_fraction(levels) <= 1
    factors = positions_of(space, levels) / shares
    assert factors == pytest.approx(factors[0], rel=0.01)


def test_fit_keeps_everything_under_a_full_budget():
    assert fit(ChainSpace([8, 1, 2048], budget=1.0), [0.0, 0.5, 0.2]) == (7, 0, 2047)


@pytest.mark.parametrize(("budget", "level"), [(0.001, None), (0.305, 29), (1.0, 99)])
@pytest.mark.parametrize("sign", [1, -1])
def test_bisection_finds_the_dearest_fitting_point_in_either_direction(budget, level, sign):
    space = ChainSpace([100], budget)
    point = bisect_budget(
        space,
        lambda point: (sign * point,),
        cheap=-sign,
        dear=100 * sign,
        middle=lambda cheap, dear: (cheap + dear) // 2,
        steps=50,
    )
    assert point == (level and sign * level)
    assert space.cost_calls <= 7


def test_an_unreachable_budget_is_refused():
    with pytest.raises(ValueError, match="unreachable"):
        spend(ChainSpace([2, 2], budget=0.1), (1, 1))
