"""The notes that follow from a result alone: what the search gained, and why it is not faster."""

from collections.abc import Iterator

from automl.envs.rewards import needs_budget
from automl.reporting.headline import fastest_rows
from automl.reporting.verdict import CLEARLY_FASTER, is_noisy
from automl.runs.result import CLEAR_ERRORS, Gain, RunResult


def search_notes(result: RunResult) -> Iterator[str]:
    if (search := result.search) is None:
        return
    if search.gain is not None:
        yield _gain_note(search.gain, by_divergence=needs_budget(search.reward))
    if search.episodes and result.best_from != "agent":
        yield "The agent did not clearly beat the prior, so that is the one delivered."
    if search.stopped_early:
        yield (
            f"The search ended after {search.episodes} episodes, as its gains no longer paid for "
            "their time or it had no policy left to try. A number in search.episodes "
            "makes it go on longer."
        )
    if search.failed_episodes:
        yield (
            f"{search.failed_episodes} candidates failed and were skipped; "
            "episodes.jsonl has their errors."
        )


def _gain_note(gain: Gain, *, by_divergence: bool) -> str:
    words = ("less", "more") if by_divergence else ("more", "less")
    what = f"{words[gain.share < 0]} {'divergence' if by_divergence else 'reward'}"
    note = (
        f"The agent's best has {abs(gain.share):.1%} +/- {gain.error:.1%} {what} than the prior "
        f"(one standard error), on {gain.samples:,} reward samples that the search had "
    )
    note += "not used." if gain.unused else "used, as there are too few to keep any back."
    is_clear = abs(gain.share) >= CLEAR_ERRORS * gain.error
    return note if is_clear else f"{note} That may be chance."


def odd_width_notes(result: RunResult) -> Iterator[str]:
    """A note for a model that is faster, but saves under half as much time as FLOPs."""
    if not result.latency or result.latency_basis is not None or not result.original.flops:
        return
    slowest = max(fastest_rows(result), key=lambda row: row.best_ms / row.original_ms)
    time, flops = slowest.best_ms / slowest.original_ms, result.best.flops / result.original.flops
    if (1 + flops) / 2 < time <= 1 / CLEARLY_FASTER and not is_noisy(slowest):
        yield (
            f"With {flops:.0%} of the FLOPs, the {slowest.format} file still takes {time:.0%} of "
            "the time. Runtimes favour round widths: for speed, search with budget.latency, or "
            "set channels.multiple=8."
        )
