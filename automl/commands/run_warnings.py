"""Warnings that a run did not go as it should: its workers or its fine-tuning."""

import math
from collections.abc import Iterator

from automl.runs.result import RunResult
from automl.searching.context import RunContext
from automl.searching.finalists import Finalist
from automl.workers.finetune import Finetune

_CLEAR_CHANGE = 0.05
"""Of a score that is no share, relative to its size."""
_LEAST_CLEAR_SHARE = 0.02


def run_warnings(result: RunResult, context: RunContext, winner: Finalist) -> Iterator[str]:
    log = context.worker_log
    yield from log.warnings
    yield from (text + log.pointer for text in log.failures())
    if winner.diverged and Finetune.kind in log.given_up:
        yield "Fine-tuning did not finish; the last good model was kept."
    elif winner.diverged:
        yield "Fine-tuning diverged or failed; the last good model was kept. Lower finetune.lr."
    if winner.steps:
        yield from _harm_of_training(result, context, winner)


def _harm_of_training(result: RunResult, context: RunContext, winner: Finalist) -> Iterator[str]:
    """Weights are delivered whatever they score under `keep: last`, and by luck under `best`."""
    before, after = result.best.score_before_finetuning, result.best.score
    if before is None:
        return
    gain = -math.inf if after is None else after - before
    gain = gain if result.metric.higher_is_better or after is None else -gain
    clear = _CLEAR_CHANGE * abs(before)
    if result.metric.is_share:
        luck = 2 * math.sqrt(max(before * (1 - before), 0) / max(result.samples["test"], 1))
        clear = max(luck, _LEAST_CLEAR_SHARE)
    if gain < (clear if winner.exploded else -clear):
        what = "The loss exploded in fine-tuning" if winner.exploded else "Fine-tuning did harm"
        now = "NaN" if after is None else f"{after:.4g}"
        keep = ", or set finetune.keep=best" if context.job.finetune.keep == "last" else ""
        yield (
            f"{what}: {result.metric.name} went from {before:.4g} to {now} on the test split, and "
            f"those weights are the ones delivered. Lower finetune.lr{keep}."
        )
