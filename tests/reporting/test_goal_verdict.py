"""The verdict that a goal's report opens with, and the evidence beside it."""

import io
import math

import pytest
from report_samples import ACCURACY, ORIGINAL, PERPLEXITY, changed, search_result
from rich.console import Console

from automl.reporting.goal import goal_verdict
from automl.reporting.html import render_report
from automl.reporting.terminal import print_result
from automl.reporting.verdict import advice, heading, ruin_of, warnings_of
from automl.runs.result import Baseline, ChangedSample, Failure, Goal, Timing

WITHIN = Goal(within=0.01)
MSE = changed(PERPLEXITY, name="mse")
ERROR_RATE = changed(ACCURACY, higher_is_better=False, counts_answers=False)


def result_of(goal, count=1000, metric=ACCURACY, before=0.876, has_labels=True, **best):
    return search_result(
        goal=goal,
        metric=metric,
        has_labels=has_labels,
        original=changed(ORIGINAL, score=before),
        best=changed(ORIGINAL, **({"score": before, "margin": 0.02} | best)),
        samples={"test": count},
        warnings=(),
    )


def estimated(loss, margin, **more):
    return result_of(WITHIN, expected_loss=loss, expected_loss_margin=margin, **more)


def timed(share, **more):
    timing = Timing(original_ms=9, share=share, low=share, high=share)
    return result_of(Goal(speedup=3), timing=timing, **more)


@pytest.mark.parametrize(
    ("result", "status", "words"),
    [
        (estimated(0.004, 0.003), "met", "loses 0.40 pt, give or take 0.30 pt"),
        (estimated(0.004, 0.003, metric=ERROR_RATE, before=0.08), "met", "loses 0.40 pt"),
        (estimated(0.006, 0.008), "not proven", "About 4,000 samples would do"),
        (estimated(0.0, 0.0, count=40), "not proven", "About 300 samples would do"),
        (estimated(0.012, 0.005), "not proven", "over the goal"),
        (estimated(0.002, None), "not proven", "no sampling error"),
        (estimated(0.02, 0.005), "missed", "the goal allows 1.00 pt"),
        (estimated(0.002, 0.001, score=0.8), "missed", "loses 7.60 pt"),
        (estimated(0.002, 0.001, score=0.6, has_labels=False), "not proven", "answers changed"),
        (result_of(WITHIN, metric=PERPLEXITY, before=20, score=20.1, margin=0.05), "met", "0.50%"),
        (timed(0.3), "met", "3.33 times as fast"),
        (timed(0.4), "missed", "2.50 times as fast, and the goal is 3"),
        (timed(0.3, score=0.3), "missed", "ruins the model"),
        (timed(0.3, score=0.7, margin=0.2), "not proven", "too few"),
        (result_of(Goal(speedup=3)), "not proven", "only predicted"),
        (result_of(Goal(size=2_000_000)), "met", "1,080,000 bytes of the 2,000,000"),
        (result_of(Goal(size=1_000_000)), "missed", "1,080,000 bytes of the 1,000,000"),
        (
            changed(estimated(0, 0), failures=(Failure(kind="format", message="No file."),)),
            "missed",
            "No file.",
        ),
    ],
)
def test_a_goal_is_met_only_if_the_samples_show_it(result, status, words):
    found = goal_verdict(result)
    assert found.status == status
    assert words in found.text


@pytest.mark.parametrize("after", [0.876, 0.874])
def test_the_heading_names_the_loss_that_the_interval_allows(after):
    result = result_of(None, score=after, margin=0.022 - (0.876 - after))
    assert heading(result) == "May lose up to 2.20 pt"


@pytest.mark.parametrize(("loss", "expected"), [(0.01, "Some loss"), (0.2, "Large loss")])
def test_an_unlabelled_regressor_is_judged_by_the_variance_that_it_loses(loss, expected):
    figures = {"score": 3.0, "expected_loss": loss, "expected_loss_margin": 0.005}
    result = result_of(Goal(size=10**7), metric=MSE, before=0.0, has_labels=False, **figures)
    assert heading(result) == expected
    assert math.isclose(ruin_of(result), 4 if loss > 0.1 else 0)


def test_a_missed_goal_s_advice_names_no_setting_that_its_user_never_saw():
    result = changed(timed(0.3, score=0.3), failures=(Failure(kind="budget", message="Ruin."),))
    assert "--effort thorough" in advice(result)
    assert "budget" not in advice(result)


def with_baseline(loss, speedup):
    figures = {"score": 0.87, "expected_loss": loss, "bytes": 300_000, "original_bytes": 10**6}
    baseline = Baseline(quantiser="quantize_static", speedup=speedup, **figures)
    return changed(estimated(0.004, 0.003), baseline=baseline)


@pytest.mark.parametrize(
    ("loss", "speedup", "warns"), [(0, 3, True), (0.05, 3, False), (0, 1.5, False)]
)
def test_a_baseline_that_serves_the_goal_better_is_named(loss, speedup, warns):
    assert ("does better here" in " ".join(warnings_of(with_baseline(loss, speedup)))) == warns


def test_both_reports_open_with_the_goal_and_keep_a_user_s_text_as_text():
    text = "<script>[bold]caf\u00e9\x1b[2J /home/ann/notes/x.txt"
    sample = ChangedSample(sample=text, before="<b>", after="GOOD")
    result = changed(with_baseline(0.02, 2), changed=(sample,))
    output = io.TextIOWrapper(io.BytesIO(), "ascii")
    print_result(Console(file=output, width=120), result)
    output.seek(0)
    printed, page = output.read(), render_report(result, [])
    for report in (printed, page):
        order = ["loses at most 1.00 pt", "Met.", "quantize_static", "What did I get?", "GOOD"]
        assert sorted(order, key=report.index) == order
    assert "<script>[bold]caf?\\x1b[2J" in printed
    assert "&lt;script&gt;" in page
    assert not any(each in page for each in ("<script>", "<b>", "/home/ann"))
