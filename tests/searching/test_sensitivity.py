from dataclasses import replace

import numpy as np
import pytest
from building import context_of, noise
from torch import nn

from automl.methods.budgeted import BudgetedSpace
from automl.methods.method import Slot
from automl.searching.planner import Planner
from automl.searching.sensitivity import Probe, Sensitivity, calibrate, sensitivity_curves

BITS = np.arange(2, 9)
SLOTS = [
    Slot("bits", f"layers.{block}.{part}", (), 32, BITS, BITS / 8)
    for block in range(3)
    for part in ("fc1", "fc2")
]
ERRORS = [weight * 0.25**BITS for weight in (1, 1, 2, 1, 5, 2)]
FOUR_BITS = 2


def test_slots_share_a_probes_divergence_as_their_gradients_say():
    measured = {Probe((0, 2, 4), (FOUR_BITS,) * 3): 0.8, Probe((1, 3, 5), (FOUR_BITS,) * 3): 0.04}
    curves = sensitivity_curves(SLOTS, ERRORS, measured)
    assert [c[FOUR_BITS] for c in curves] == pytest.approx([0.1, 0.01, 0.2, 0.01, 0.5, 0.02])
    assert curves[0][FOUR_BITS - 1] == pytest.approx(0.4)


def test_a_slot_without_a_probe_is_scaled_as_the_others_are():
    curves = sensitivity_curves(SLOTS, ERRORS, {Probe((0,), (FOUR_BITS,)): 0.1})
    assert [c[FOUR_BITS] for c in curves] == pytest.approx([0.1, 0.1, 0.2, 0.1, 0.5, 0.2])


def test_a_slot_whose_probe_failed_looks_worse_than_any_other():
    probes = {Probe((number,), (FOUR_BITS,)): 0.1 if number else None for number in range(6)}
    first, *others = (c[FOUR_BITS] for c in sensitivity_curves(SLOTS, ERRORS, probes))
    assert first > 1000 * max(others)


def test_a_probe_that_rounding_left_below_zero_is_harmless():
    [curve] = sensitivity_curves(SLOTS[:1], ERRORS[:1], {Probe((0,), (FOUR_BITS,)): -1e-9})
    assert 0 < curve[FOUR_BITS] < 1e-8


class Recording:
    def __init__(self, pool):
        self.works, self._pool, self.has = [], pool, pool.has

    def submit(self, work):
        self.works.append(work)
        return self._pool.submit(work)


def surveyed(context, stats):
    """A planner after the survey, and the screens that it asks for."""
    context = replace(context, pool=Recording(context.pool))
    sensitivity = Sensitivity(context, stats)
    sensitivity.survey()
    return Planner(context, sensitivity), context.pool.works


def lowered(context, screen):
    pairs = zip(context.space.slots, screen.values, strict=True)
    return [slot.name for slot, value in pairs if value != slot.full]


@pytest.fixture(scope="module")
def chain():
    blocks = (nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)) for _ in range(4))
    bits = {"first_and_last": "search"}
    return context_of(nn.Sequential(*blocks), noise(16), compress=["bits"], bits=bits)


def test_the_survey_probes_slots_of_one_part_in_repeated_blocks_together(chain):
    _, screens = surveyed(chain, calibrate(chain))
    expected = [[f"{block}.{part}" for block in range(4)] for part in (0, 2)]
    assert sorted(lowered(chain, each) for each in screens) == expected


def test_the_survey_removes_only_a_few_branches_at_once():
    context = context_of("zoo:resnet20", noise(3, 8, 8, count=40), compress=["depth"])
    [screen] = surveyed(context, calibrate(context))[1]
    assert len(lowered(context, screen)) == 2


def test_probes_catch_a_slot_whose_error_is_underestimated(chain):
    space = BudgetedSpace(chain.space, {"bits": 4.0})
    honest = surveyed(chain, calibrate(chain))[0].prior(space)
    misled = Sensitivity(chain, calibrate(chain))
    misled._estimates[-1] = misled._estimates[-1] / 1000
    misled.survey()
    planner = Planner(chain, misled)
    assert planner.guess(space)[-1] < honest[-1] - 1
    checked = planner.prior(space)
    assert checked[-1] == pytest.approx(honest[-1], abs=1)
    assert not misled.probe(checked)
