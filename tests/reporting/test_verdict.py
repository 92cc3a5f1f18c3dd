"""Whether a report calls a model good, and what it warns of."""

import pytest
from report_samples import ACCURACY, ORIGINAL, PERPLEXITY, bare_result, changed

from automl.reporting.terms import terms_in
from automl.reporting.verdict import (
    advice,
    change_sentence,
    heading,
    is_no_faster,
    loss_of,
    warnings_of,
)
from automl.runs.result import ExportedFile, Latency
from automl.task.embeddings import Embeddings
from automl.task.restoration import Psnr

NEIGHBOURS, PSNR = Embeddings.metric, Psnr.metric


def result_of(metric, before, after, margin=None, **changes):
    best = changed(ORIGINAL, score=after, margin=margin)
    original = changed(ORIGINAL, score=before)
    return bare_result("apply", metric=metric, original=original, best=best, **changes)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (result_of(ACCURACY, 0.9, 0.45, 0.02), "large"),
        (result_of(ACCURACY, 0.9, 0.88, 0.01), "small"),
        (result_of(ACCURACY, 0.9, 0.88, 0.03), "unclear"),
        (result_of(ACCURACY, 0.9, 0.92, 0.01), "none"),
        (result_of(ACCURACY, 0.08, 0.04), "large"),
        (result_of(ACCURACY, 0.9, 0.8, budget={"score_drop": 0.15}), "small"),
        (result_of(PERPLEXITY, 19.2, 36.5), "large"),
        (result_of(PERPLEXITY, 19.2, 21.0), "small"),
        (result_of(NEIGHBOURS, 1, 0.85), "small"),
        (result_of(NEIGHBOURS, 1, 0.61), "large"),
        (result_of(PSNR, 100, 45), "small"),
        (result_of(PSNR, 32, 29), "large"),
        (result_of(changed(PERPLEXITY, name="mse"), 0, 0.1), "unknown"),
        (result_of(ACCURACY, 0.9, None), "unknown"),
    ],
)
def test_only_a_large_loss_is_warned_of(result, expected):
    assert loss_of(result) == expected
    assert ("much worse" in " ".join(warnings_of(result))) == (expected == "large")
    assert ("loosen the budget" in advice(result)) == (expected == "large")


def test_a_change_within_a_wide_error_is_not_taken_for_good():
    result = result_of(ACCURACY, 0.9, 0.8, 0.12, samples={"test": 30})
    assert change_sentence(result) == (
        "On 30 test samples, accuracy falls by 10.00 pt, give or take 12.00 pt of sampling error."
    )
    assert "too few" in advice(result)


def test_a_huge_loss_within_its_error_is_warned_of():
    result = result_of(changed(PERPLEXITY, name="mse"), 1, 45, 93)
    assert heading(result) == "Possibly a large loss"
    assert "may be much worse" in " ".join(warnings_of(result))


@pytest.mark.parametrize(
    ("onnx_at_16", "quartiles", "expected"),
    [(1.6, None, False), (1.0, None, True), (1.0, (0.7, 1.3), False)],
)
def test_a_model_is_no_faster_only_if_no_file_is(onnx_at_16, quartiles, expected):
    factors = {("pt2", 1): 1.0, ("pt2", 16): 1.01, ("onnx", 1): 0.95, ("onnx", 16): onnx_at_16}
    rows = tuple(
        Latency(format=name, batch_size=size, original_ms=factor, best_ms=1, quartiles=quartiles)
        for (name, size), factor in factors.items()
    )
    assert is_no_faster(result_of(ACCURACY, 0.9, 0.9, latency=rows)) == expected


@pytest.mark.parametrize(
    ("score", "margin", "disagrees"), [(0.82, 0.02, True), (0.82, 0.07, False), (0.875, 0, False)]
)
def test_a_file_that_scores_unlike_the_model_is_named(score, margin, disagrees):
    file = ExportedFile(file="model.onnx", bytes=1, score=score, margin=margin)
    result = result_of(ACCURACY, 0.84, score, exports={"onnx": file})
    result = changed(result, best=changed(result.best, score_in_torch=0.88))
    assert ("model.onnx disagrees" in " ".join(warnings_of(result))) == disagrees


def test_noisy_timings_are_named_once_even_if_the_run_stored_the_warning():
    steady = Latency(format="onnx", batch_size=1, original_ms=2, best_ms=1, quartiles=(1.9, 2.1))
    noisy = changed(steady, batch_size=16, quartiles=(1.2, 2.6))
    result = result_of(ACCURACY, 0.9, 0.9, latency=(steady, noisy))
    [warning] = warnings_of(result)
    assert "too noisy to trust: onnx at batch 16." in warning
    assert warnings_of(changed(result, warnings=(warning,))) == [warning]


def test_terms_are_explained_down_to_plain_words():
    assert list(terms_in("Two finalists; see model.pt2 and policy.json.", PSNR)) == [
        "finalist",
        "policy",
        "slot",
    ]
    assert terms_in("Its psnr falls.", PSNR) == {"psnr": PSNR.meaning}
