import math
from dataclasses import replace

import pytest

from automl.envs.rewards import Outcome, needs_budget, reward

OUTCOME = Outcome(score=0.8, smooth_score=0.7, divergence=0.25, flops=math.exp(10))


@pytest.mark.parametrize(
    ("name", "changes", "final", "expected"),
    [
        ("accuracy", {}, True, 0.8),
        ("accuracy", {}, False, -0.25),
        ("accuracy", {"higher_is_better": False}, True, -0.8),
        ("accuracy", {"score": None}, True, -0.25),
        ("fidelity", {}, True, -0.25),
        ("fidelity", {}, False, -0.25),
        ("flops", {}, True, -2.0),
        ("flops", {}, False, -3.0),
        ("flops", {"score": 0.99}, True, -1.5),
        ("flops", {"higher_is_better": False}, True, -8.0),
        ("flops", {"score": math.nan}, True, math.nan),
    ],
)
def test_reward_values(name, changes, final, expected):
    value = reward(name, replace(OUTCOME, **changes), final=final)
    assert value == pytest.approx(expected, nan_ok=True)


def test_only_the_flops_reward_works_without_a_budget():
    assert [needs_budget(name) for name in ("accuracy", "fidelity", "flops")] == [True, True, False]


def test_the_flops_reward_needs_a_score():
    with pytest.raises(ValueError, match="labelled"):
        reward("flops", replace(OUTCOME, score=None), final=True)


def test_an_unknown_reward_lists_the_known_ones():
    with pytest.raises(ValueError, match="accuracy, fidelity, flops"):
        reward("speed", OUTCOME, final=True)
