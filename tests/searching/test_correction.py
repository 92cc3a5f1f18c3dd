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
    parts = [rng.uniform(0.1, 2) * rng.dirichlet([0.1] * len(log_factors)) for _ in range(builds)]
    correction.fit((each, 0.3 * each @ np.exp(log_factors)) for each in parts)
    return correction


def test_it_recovers_planted_factors_up_to_a_constant(space, planted):
    before, after = (np.std(fitted(space, planted, n).log_factors - planted) for n in (0, 16))
    assert after < 0.05 < 0.5 < before


def test_its_doubts_come_in_opposite_pairs_and_close_in_as_builds_come(space, planted):
    def greatest(builds):
        correction = fitted(space, planted, builds)
        up, down, *_ = correction.doubts(np.ones(len(planted)))
        assert (up + down) / 2 == pytest.approx(correction.log_factors)
        return np.std(up - down)

    assert 0 < greatest(4) < greatest(0) / 2


def test_at_first_only_a_sequential_repair_is_expected_to_undo_early_errors(space):
    ranks = Correction(space).log_factors[[slot.method == "rank" for slot in space.slots]]
    assert (np.diff(ranks) > 0).all()
    assert not Correction(space, is_sequential=False).log_factors.any()


def test_a_build_without_any_error_teaches_nothing(space):
    correction = Correction(space)
    correction.fit([(np.ones(len(space.slots)), 0.0)])
    assert correction.log_factors == pytest.approx(Correction(space).log_factors)
