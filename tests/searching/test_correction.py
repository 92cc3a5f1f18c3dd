"""The correction, on builds whose true factors are planted."""

import numpy as np
import pytest
from building import noise, space_of

from automl.methods.budgeted import BudgetedSpace
from automl.searching.correction import Correction


@pytest.fixture(scope="module")
def space():
    mix = space_of("zoo:resnet20", noise(3, 8, 8, count=40), compress=["channels", "rank"])[0]
    return BudgetedSpace(mix, {})


@pytest.fixture(scope="module")
def planted(space):
    """A build undoes three times as much of rank's errors, and more of late ones than of early."""
    rows = [layer.name for layer in space.space.layers]
    depths = [np.mean([rows.index(name) for name in slot.layers]) for slot in space.slots]
    is_rank = np.array([slot.method == "rank" for slot in space.slots])
    return -np.log(3) * is_rank - np.array(depths) / len(rows)


def fitted(space, log_factors, builds):
    correction, rng = Correction(space), np.random.default_rng(0)
    for _ in range(builds):
        parts = rng.dirichlet(np.full(len(log_factors), 0.1))
        screened = rng.uniform(0.1, 2)
        correction.observe(parts, screened, 0.3 * screened * parts @ np.exp(log_factors))
    return correction


def test_it_recovers_planted_factors_up_to_a_constant(space, planted):
    before, after = (np.std(fitted(space, planted, n).log_factors - planted) for n in (0, 16))
    assert after < 0.05 < 0.5 < before


def test_its_draws_close_in_as_builds_come(space, planted):
    def spread(builds):
        correction, rng = fitted(space, planted, builds), np.random.default_rng(1)
        return np.mean([np.std(correction.draw(rng) - correction.log_factors) for _ in range(20)])

    assert 0 < spread(16) < spread(0) / 4


def test_at_first_only_a_sequential_repair_is_expected_to_undo_early_errors(space):
    ranks = Correction(space).log_factors[[slot.method == "rank" for slot in space.slots]]
    assert (np.diff(ranks) > 0).all()
    assert not Correction(space, is_sequential=False).log_factors.any()


def test_a_build_without_any_error_teaches_nothing(space):
    correction = Correction(space)
    correction.observe(np.ones(len(space.slots)), 0.1, 0.0)
    assert correction.log_factors == pytest.approx(Correction(space).log_factors)
