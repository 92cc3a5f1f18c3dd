"""The last stage of every run: export, load again, and only now look at the test split."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path

from automl.export.onnx import Onnx
from automl.export.pt2 import Pt2
from automl.export.registry import Files, format_named
from automl.latency.speedup import Time
from automl.models.precision import is_large
from automl.runs.artifacts import Artifact
from automl.runs.result import Baseline, ExportedFile, GenerationSpeed, Latency
from automl.runs.work_results import Exported, FileScores, Scores, Timings
from automl.searching.context import RunContext
from automl.searching.finalists import Finalist
from automl.searching.stages import EXPORTING
from automl.workers.baseline import QuantiseOriginal, quantiser_for
from automl.workers.candidates import ScoreOnTest
from automl.workers.exports import Export, ScoreFile

_UNSCORABLE = "the file does not run: its outputs cannot be scored"


@dataclass(frozen=True)
class Delivery:
    """The winner's exported files, with the test scores and times that the report shows."""

    files: Files
    exports: dict[str, ExportedFile]
    failures: Mapping[str, str]
    """By format: why it could not be written, or does not run."""
    flops: int | None
    latency: tuple[Latency, ...]
    generation_speeds: tuple[GenerationSpeed, ...]
    test_scores: Mapping[Artifact | None, Scores]
    """By weights; None is the original."""
    score_in_torch: float | None
    """Of the winner itself, whose entry in `test_scores` is that of its first file."""
    original: Files
    """The original's ONNX files, if the delivered one was timed against them."""


def deliver(
    context: RunContext, winner: Finalist, others: Iterable[Artifact | None], *, timed: bool = True
) -> Delivery:
    """Exports the winner, and scores it and the `others`. Its own score is that of a file."""
    pool, formats, best = context.pool, context.job.export.formats, winner.weights
    compared = [weights for weights in dict.fromkeys(others) if weights != best]
    context.begin(EXPORTING, 1 + timed + len(compared) + len(formats))
    exporting = [pool.submit(Export(w)) for w in ([best, None] if timed and formats else [best])]
    testing = {weights: pool.submit(ScoreOnTest(weights)) for weights in compared}
    failed = Exported(flops=None, failures=dict.fromkeys(formats, "its worker kept failing"))
    exported = context.collect(exporting[0]) or failed
    by_file = _score_files(context, exported)
    test_scores = {weights: future.result() for weights, future in testing.items()}
    context.tracker.advance(len(testing))
    scored = {name: each for name, each in by_file.items() if each and each.score is not None}
    # A .pt2 file is the model's own graph. Others are checked against the model, where there is a
    # sampling error to judge a difference by, and time: a file's own score stands either way.
    own: Scores | None = scored.get(Pt2.name)
    is_checked = context.job.effort != "quick" and all(each.left_out for each in scored.values())
    if own is None and (is_checked or not scored):
        own = pool.submit(ScoreOnTest(best)).result()
    own = own or Scores()
    test_scores[best] = next(iter(scored.values()), own)
    # A worker that ran out of time or memory says nothing against a file.
    broken = [name for name, each in by_file.items() if each and each.score is None]
    kept = {name: each or FileScores() for name, each in by_file.items() if name not in broken}
    original = context.collect(exporting[1]) if len(exporting) > 1 else None
    times = _time(context, scored, original or failed, exported, winner) if timed else []
    return Delivery(
        files={path: file for name in kept for path, file in exported.files_of(name).items()},
        exports={name: _described(name, exported, each, own) for name, each in kept.items()},
        failures=exported.failures | dict.fromkeys(broken, _UNSCORABLE),
        flops=exported.flops,
        latency=tuple(row for each in times for row in each.latency),
        generation_speeds=tuple(each.generating for each in times if each.generating),
        test_scores=test_scores,
        score_in_torch=own.score,
        original=original.files_of(Onnx.name) if original and Onnx.name in scored else {},
    )


def measure_baseline(context: RunContext, original: Files) -> Baseline | str | None:
    """What ONNX Runtime's own quantiser makes of the original's file, or why that is not known."""
    needed = {Export.kind: 1, ScoreFile.kind: 1, Time.kind: 1}
    is_whole = {Path(name).suffix for name in original} == {".onnx"}  # No weights lie outside.
    # Only the user's own limit is worth a report without it.
    is_limited = context.job.time_limit is not None
    if not is_whole or (is_limited and not context.has_time("the runtime's quantiser", needed)):
        return None
    quantiser = quantiser_for(context.space.layers) if len(original) == 1 else "quantize_dynamic"
    [made] = context.gather([QuantiseOriginal(quantiser, original)], 0)
    if made is None or made.failures:
        return f"ONNX Runtime's {quantiser} fails on this model, so the report has no baseline."
    files = made.files_of(Onnx.name)
    [scores] = context.gather([ScoreFile(Onnx.name, files, is_delivered=False)], 0)
    if scores is None or scores.score is None:
        return f"The file from ONNX Runtime's {quantiser} does not run, so there is no baseline."
    [timed] = context.gather([Time(Onnx.name, original, files, sizes=1)], 0)
    return Baseline(
        quantiser=quantiser,
        **scores.model_dump(include=set(Baseline.model_fields)),
        bytes=sum(file.size for file in files.values()),
        original_bytes=sum(file.size for file in original.values()),
        speedup=timed.latency[0].original_ms / timed.latency[0].best_ms if timed else None,
    )


def _score_files(context: RunContext, exported: Exported) -> dict[str, FileScores | None]:
    """The scores of each format that was written. One that has no runner has none."""
    written = [name for name in context.job.export.formats if name in exported.paths]
    scoring: dict[str, Future[FileScores]] = {}
    for name in (each for each in written if format_named(each).why_not_run() is None):
        if is_large(context.workload.model):  # A runtime holds several copies of the model.
            wait(scoring.values())
        scoring[name] = context.pool.submit(ScoreFile(name, exported.files_of(name)))
    return {name: context.collect(scoring[name]) if name in scoring else None for name in written}


def _described(name: str, exported: Exported, scores: FileScores, own: Scores) -> ExportedFile:
    return ExportedFile(
        file=format_named(name).path_among(exported.files_of(name)),
        bytes=sum(file.size for file in exported.files_of(name).values()),
        score=scores.score,
        margin=scores.margin_from(own),
        free_axes=scores.free_axes,
    )


def _time(
    context: RunContext,
    formats: Iterable[str],
    original: Exported,
    best: Exported,
    winner: Finalist,
) -> list[Timings]:
    """One at a time and after all else, so that no other work of ours disturbs the clock."""
    times: list[Timings] = []
    settings = context.job.latency
    for name in formats:
        is_alike = (name, settings.device, settings.threads) == (settings.format, "cpu", 1)
        known = winner.timing if is_alike else None
        # Those who would load a .pt2 file now run the original as a module.
        before = {} if name == Pt2.name and not known else original.files_of(name)
        [timed] = context.gather([Time(name, before, best.files_of(name), known=known)], 0)
        times += [timed] if timed else []
    return times
