"""Searches whose goal decides the size."""

from dataclasses import replace

import pytest
from building import context_of, planner_of

import automl
from automl.runs.work_results import BatchScores
from automl.searching.sizing_goals import make_goal

QUIET = {"export": {"formats": []}, "progress": False}


def search(job, budget, **search):
    budget = {"flops": None, **budget}
    return automl.search(job, budget=budget, search={"episodes": 4, **search}, **QUIET).summary


@pytest.mark.slow
def test_the_flops_reward_needs_no_budget_and_prices_the_size(tiny_job):
    lax, strict = (search(tiny_job, {}, reward="flops", tolerance=each) for each in (0.6, 0.0))
    assert lax["best"]["flops"] < strict["best"]["flops"] / 2
    assert lax["best"]["reward_score"] > 0.35


@pytest.mark.slow
def test_score_drop_holds_on_the_test_split_and_a_larger_one_gives_a_smaller_model(tiny_job):
    runs = {drop: search(tiny_job, {"score_drop": drop}) for drop in (0.03, 0.2)}
    for drop, summary in runs.items():
        original, best = summary["original"], summary["best"]
        assert best["reward_score"] >= original["reward_score"] - drop
        assert best["score"] >= original["score"] - drop - best["margin"]
    assert runs[0.2]["best"]["flops"] < runs[0.03]["best"]["flops"] < 0.8 * original["flops"]


@pytest.mark.slow
def test_a_score_drop_that_the_other_limits_forbid_is_a_budget_error(tiny_job):
    with pytest.raises(automl.BudgetError, match=r"keep the score within 0: .* lose 0\.[1-9]"):
        search(tiny_job, {"flops": 0.02, "score_drop": 0.0})


def test_a_drop_within_the_budget_fails_if_its_sampling_error_is_not(tiny_job):
    context = context_of(tiny_job, budget={"flops": None, "score_drop": 0.01})
    goal = make_goal(context, {})
    [whole] = goal.build([("prior", goal.space.highest)])

    def excess(changes):
        """No answer changes, but each batch's confidence in the right ones does."""
        batches = [
            BatchScores(each.samples, each.smooth_score + changes[number % 2], 0.0)
            for number, each in enumerate(whole.scores.batches)
        ]
        return goal.excess(
            replace(whole, scores=whole.scores.model_copy(update={"batches": batches}))
        )

    assert excess([-0.005, -0.005]) == pytest.approx(0.5, abs=0.05)
    assert excess([-0.055, 0.045]) > 2


def test_on_few_samples_a_cut_must_gain_more_than_a_little_over_rounding(tiny_job):
    budget = {"flops": None, "score_drop": 0.9}
    context = context_of(tiny_job, budget=budget, samples={"reward": 100})
    goal = make_goal(context, {})
    space, whole = goal.space, goal.space.highest
    policies = [whole, (*whole[:-1], whole[-1] - 4), tuple(each * 2 // 3 for each in whole)]
    plain, slight, bold = goal.build([("prior", each) for each in policies])
    assert 0.9 < space.budget_fraction(policies[1]) < 0.99
    assert goal.prefers(slight, plain)
    goal._rounded = whole
    assert goal.prefers(plain, slight)
    assert goal.prefers(bold, plain)


def test_a_cut_that_only_seems_free_is_found_out_and_the_others_are_kept(tiny_job):
    context = context_of(tiny_job, budget={"flops": None, "score_drop": 0.03})
    goal, planner = make_goal(context, {}), planner_of(context)
    planner.sensitivity._estimates[0] *= 1e-9
    goal.begin(planner)
    best = goal.race.incumbent
    assert goal.excess(best) <= 1
    assert context.space.cost(best.values)["flops"] < 0.8 * context.space.original["flops"]
