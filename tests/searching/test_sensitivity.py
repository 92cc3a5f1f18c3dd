import numpy as np
import pytest
from building import evaluator_of, noise
from torch import nn

from automl.methods.method import Slot
from automl.searching.sensitivity import (
    Probe,
    calibrate,
    first_probes,
    measure_sensitivity,
    plan_probes,
    sensitivity_curves,
)
from automl.searching.context import RunContext
from automl.searching.progress import ProgressTracker
from automl.workers.candidates import Screen
from automl.workers.work import LocalPool

BITS = np.arange(2, 9)
SLOTS = [
    Slot("bits", f"layers.{block}.{part}", (), 32, BITS, BITS / 8)
    for block in range(3)
    for part in ("fc1", "fc2")
]
ERRORS = [weight * 0.25**BITS for weight in (1, 1, 2, 1, 5, 2)]
FOUR_BITS = 2


def test_few_slots_are_each_probed_once_and_then_again():
    probes = plan_probes(SLOTS, most=12)
    assert [probe.slots for probe in probes] == [(number,) for number in range(6)] * 2
    assert [probe.levels for probe in probes] == [(FOUR_BITS,)] * 6 + [(0,)] * 6


def test_many_slots_are_probed_by_their_part_in_the_blocks():
    assert plan_probes(SLOTS, most=11) == [
        Probe((0, 2, 4), (FOUR_BITS,) * 3),
        Probe((1, 3, 5), (FOUR_BITS,) * 3),
    ]


def test_every_slot_is_reached_by_half_of_single_probes_but_only_by_all_shared_ones():
    assert (first_probes(SLOTS, most=12), first_probes(SLOTS, most=11)) == (6, 2)


def test_slots_share_a_probes_divergence_as_their_gradients_say():
    measured = dict(zip(plan_probes(SLOTS, most=2), (0.8, 0.04), strict=True))
    curves = sensitivity_curves(SLOTS, ERRORS, measured)
    assert [c[FOUR_BITS] for c in curves] == pytest.approx([0.1, 0.01, 0.2, 0.01, 0.5, 0.02])
    assert curves[0][FOUR_BITS - 1] == pytest.approx(0.4)


def test_only_the_mildest_removals_are_probed_and_a_lone_slot_is_not_left_out():
    kept = np.array([0, 1])
    blocks = [Slot("depth", f"layers.{number}", (), 1, kept, kept) for number in range(10)]
    lone = Slot("resolution", "input", (), 8, BITS, BITS / 8)
    errors = (
        [harm * (1 - kept) for harm in (400, 3, 1, 2, 1, 5, 5, 5, 5, 300)] + ERRORS + ERRORS[:1]
    )
    probes = plan_probes([*blocks, *SLOTS, lone], 3, errors)
    assert [probe.slots for probe in probes] == [(2, 4), (16,), (10, 12, 14)]
    curves = sensitivity_curves(blocks, errors[:10], {probes[0]: 0.2})
    assert [curves[number][0] for number in (0, 1, 2)] == pytest.approx([40, 0.3, 0.1])


def test_a_slot_without_a_probe_is_scaled_as_the_others_are():
    curves = sensitivity_curves(SLOTS, ERRORS, {Probe((0,), (FOUR_BITS,)): 0.1})
    assert [c[FOUR_BITS] for c in curves] == pytest.approx([0.1, 0.1, 0.2, 0.1, 0.5, 0.2])


def test_a_clearly_poor_candidate_is_scored_on_a_quarter_of_the_samples(tiny_job):
    evaluator = evaluator_of(tiny_job, samples={"batch_size": 16})
    whole, quarter = (Screen((3, 3, 3), "cached", count).run(evaluator) for count in (64, 16))
    assert whole != quarter
    assert Screen((3, 3, 3), "cached", 64, give_up=quarter.divergence / 2).run(evaluator) == quarter
    assert Screen((3, 3, 3), "cached", 64, give_up=quarter.divergence * 2).run(evaluator) == whole


@pytest.mark.parametrize("is_convolution", [True, False])
def test_cached_probes_of_later_convolutions_weigh_more_before_a_sequential_repair(is_convolution):
    layers = [nn.Conv2d(8, 8, 1) if is_convolution else nn.Linear(8, 8) for _ in range(4)]
    model = nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh())), nn.Flatten())

    def narrowest(final):
        repair = {"screening": "cached", "final": final}
        evaluator = evaluator_of(model, noise(8, 2, 8), repair=repair)
        context = RunContext(evaluator.workload, LocalPool(evaluator), ProgressTracker())
        return np.array([curve[0] for curve in measure_sensitivity(context, calibrate(context))])

    expected = [0.5, 1, 2] if is_convolution else [1, 1, 1]
    assert narrowest("sequential") / narrowest("cached") == pytest.approx(expected)
