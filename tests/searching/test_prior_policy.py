import numpy as np
import pytest
from building import noise, space_of

from automl.envs.budget import fit, spend
from automl.methods.budgeted import BudgetedSpace
from automl.searching.prior import Solver, prior_policy
from automl.searching.sensitivity import scaled_errors


def test_scaled_errors_pass_through_the_probes():
    curve = scaled_errors(np.array([8.0, 4, 2, 1, 0]), [2, 1], [0.1, 0.8])
    assert curve == pytest.approx([1.6, 0.8, 0.1, 0.05, 0], abs=1e-9)


def test_the_prior_is_near_the_best_policy_although_costs_multiply(tiny_job):
    space, _, _ = space_of(tiny_job)
    budgeted = BudgetedSpace(space, {"flops": 0.4 * space.original["flops"]})
    curves = [weight * (1 / p - 1) for weight, p in zip((9, 1, 3), budgeted.positions, strict=True)]

    def error(levels):
        return sum(curve[level] for curve, level in zip(curves, levels, strict=True))

    fitting = [each for each in np.ndindex(12, 16, 24) if budgeted.budget_fraction(each) <= 1]
    prior = prior_policy(budgeted, curves)
    assert 0.95 < budgeted.budget_fraction(prior) <= 1
    assert error(prior) <= 1.2 * min(map(error, fitting)) < error(budgeted.uniform())


def test_any_policy_for_a_resnet_uses_its_budget_to_within_a_percent():
    space, _, _ = space_of("zoo:resnet20", noise(3, 8, 8, count=40))
    budgeted = BudgetedSpace(space, {"flops": space.original["flops"] / 2})
    wishes = np.random.default_rng(0).uniform(0.1, 1, (30, len(budgeted.slots)))
    policies = [budgeted.uniform(), *(spend(budgeted, fit(budgeted, wish)) for wish in wishes)]
    assert all(0.99 < budgeted.budget_fraction(policy) <= 1 for policy in policies)


def test_layers_go_to_integers_together_where_none_gains_alone():
    bits = {"min": 8, "max": 32, "activations": 8}
    space = space_of("zoo:resnet20", noise(3, 8, 8, count=40), compress=["bits"], bits=bits)[0]

    def latency(plan):
        """Integers halve a layer's time, and a conversion takes as long as a float layer."""
        is_integer = plan.bits < 32
        return float((1 - is_integer / 2).sum() + np.diff(is_integer).sum())

    space = space.timed(latency)
    budgeted, solver = BudgetedSpace(space, {"latency": space.original["latency"]}), Solver()
    curves = [np.array([1.0, 0.0])] * len(budgeted.slots)
    assert solver.least_cost(budgeted, curves, 0) == budgeted.highest
    assert budgeted.budget_fraction(solver.least_cost(budgeted, curves, 100)) == 0.5
