"""The correction, on builds whose true factors are planted."""

import numpy as np
import pytest
from building import noise, space_of

from automl.methods.budgeted import BudgetedSpace
from automl.searching.correction import Correction, Fidelity, Measurement

BUILT = Fidelity.BUILT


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


def fitted(space, log_factors, builds, sizes=(0.1, 2)):
    correction, rng = Correction(space), np.random.default_rng(0)
    parts = [rng.uniform(*sizes) * rng.dirichlet([0.1] * len(log_factors)) for _ in range(builds)]
    correction.fit([Measurement(each, 0.3 * each @ np.exp(log_factors), BUILT) for each in parts])
    return correction


def test_it_recovers_planted_factors_up_to_a_constant(space, planted):
    before, after = (
        np.std(fitted(space, planted, n).log_factors(BUILT) - planted) for n in (0, 16)
    )
    assert after < 0.05 < 0.5 < before


def test_its_doubts_come_in_opposite_pairs_and_close_in_as_builds_come(space, planted):
    def greatest(builds, *sizes):
        correction = fitted(space, planted, builds, *sizes)
        up, down, *_ = correction.doubts(np.ones(len(planted)), BUILT)
        assert up == pytest.approx(-down)
        return np.std(up - down)

    assert 0 < greatest(4, (1, 1)) < greatest(0) / 2
    assert 0 < greatest(8) < greatest(0) / 2  # Builds of very different sizes count less.


def test_at_first_only_a_sequential_repair_is_expected_to_undo_early_errors(space):
    ranks = Correction(space).log_factors(BUILT)[[slot.method == "rank" for slot in space.slots]]
    assert (np.diff(ranks) > 0).all()
    assert not Correction(space, is_sequential=False).log_factors(BUILT).any()


def test_a_build_without_any_error_teaches_nothing(space):
    correction = Correction(space)
    correction.fit([Measurement(np.ones(len(space.slots)), 0.0, BUILT)])
    assert correction.log_factors(BUILT) == pytest.approx(Correction(space).log_factors(BUILT))


def test_what_training_undoes_says_nothing_of_screens_and_builds(space):
    correction, rng = Correction(space, is_sequential=False), np.random.default_rng(0)
    is_rank = np.array([slot.method == "rank" for slot in space.slots])
    parts = [rng.dirichlet([0.1] * len(is_rank)) for _ in range(8)]
    trained = [Measurement(p, p @ np.where(is_rank, 0.25, 1), Fidelity.TRAINED) for p in parts]
    correction.fit([*(Measurement(each, 1.0, BUILT) for each in parts), *trained])

    def lead(fidelity):
        factors = correction.log_factors(fidelity)
        return np.exp(factors[~is_rank].mean() - factors[is_rank].mean())

    assert lead(BUILT) == pytest.approx(1, abs=0.1)
    assert lead(Fidelity.TRAINED) == pytest.approx(4, rel=0.1)


def test_cuts_that_do_more_harm_together_leave_a_lone_slot_as_its_probe_measured_it():
    mix = space_of("zoo:resnet20", noise(3, 16, 16, count=40), compress=["resolution", "depth"])[0]
    space = BudgetedSpace(mix, {})
    is_lone = np.array([slot.method == "resolution" for slot in space.slots])
    correction, parts = Correction(space), np.where(is_lone, 0.1, 0.1 / (len(is_lone) - 1))
    correction.fit([Measurement(parts, 0.5, Fidelity.SCREENED, has_all_samples=False)])
    factors = np.exp(correction.log_factors(Fidelity.SCREENED))
    assert factors[is_lone] == pytest.approx(1)
    assert factors[~is_lone] == pytest.approx(4, rel=0.05)
