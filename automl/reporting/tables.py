"""A report's tables: the delivered files and their speed, the front, and the slots."""

from dataclasses import dataclass

from automl.reporting import formatting as fmt
from automl.reporting.formatting import Cell, Table
from automl.reporting.models import cost_cell, cost_labels, delivered_name, own_limits
from automl.runs.result import (
    ExportedFile,
    Latency,
    LatencyBasis,
    Provenance,
    RunResult,
    SearchSummary,
)

_LARGER = 1.5


def speedup_of(latency: Latency) -> float | None:
    return latency.original_ms / latency.best_ms if latency.best_ms > 0 else None


def run_facts(result: RunResult) -> list[tuple[str, str]]:
    """The run's budget, search settings, samples, device and time, as labelled lines."""
    limits = (fmt.limit(result.metric, *entry) for entry in own_limits(result).items())
    samples = (f"{count:,} {use}" for use, count in result.samples.items())
    facts = {
        **_provenance(result.provenance),
        "Budget": "; ".join(limits),
        "Latency is for": _basis(result.latency_basis) if result.latency_basis else "",
        "Search": _search(result.search) if result.search else "",
        "Samples": ", ".join(samples),
        "Device": result.device,
        "Time": fmt.duration(result.seconds) if result.seconds else "",
    }
    return [(label, text) for label, text in facts.items() if text]


def _provenance(made: Provenance | None) -> dict[str, str]:
    if made is None:
        return {}
    revision = f", revision {made.revision}" if made.revision else ""
    return {
        "Date": made.date,
        "Model": f"{made.model}{revision}, weights {made.weights}",
        "Data": f"{made.data}, fingerprint {made.data_fingerprint}, {made.test_split:,} to test on",
        "Processor": made.processor,
        "Versions": ", ".join(map(" ".join, made.versions.items())),
    }


def files_table(result: RunResult) -> Table:
    """The delivered files. It has no rows if none was exported."""
    files = result.exports.values()
    has_axes = any(file.free_axes is not None for file in files)
    rows = tuple(
        (
            Cell(file.file),
            Cell(fmt.size(file.bytes)),
            Cell(fmt.score(result.metric, file.score)),
            *([Cell(_free_axes(file))] if has_axes else []),
        )
        for file in files
    )
    header = ("file", "size", f"test {result.metric.name}", *(["input size"] if has_axes else []))
    sentences = []
    if any(fmt.known(file.score) for file in files):
        sentences.append("Each file in the run's model folder was loaded afresh and scored.")
    if "pt2" in result.exports and result.exports["pt2"].bytes > _LARGER * result.best.bytes:
        sentences.append("A .pt2 file holds its graph and every weight in float, so it is larger.")
    return Table("Exported files", header, rows, " ".join(sentences))


def _free_axes(file: ExportedFile) -> str:
    if file.free_axes is None:
        return fmt.MISSING
    names = ("length" if each == "sequence" else each for each in file.free_axes)
    return f"any {' and '.join(names)}" if file.free_axes else "fixed"


def timings_table(result: RunResult) -> Table:
    """The measured times. It has no rows if nothing was timed."""
    rows = tuple(
        (
            Cell(timing.format),
            Cell(
                f"{timing.batch_size:,}",
                fmt.count(tokens, "token") if (tokens := timing.generated or timing.tokens) else "",
            ),
            Cell(
                fmt.milliseconds(timing.original_ms), "in PyTorch" if timing.against_torch else ""
            ),
            Cell(fmt.milliseconds(timing.best_ms)),
            Cell(
                fmt.speedup(speedup_of(timing)),
                " to ".join(map(fmt.speedup, timing.quartiles or ())),
            ),
        )
        for timing in result.latency
    )
    header = ("format", "batch", "original", delivered_name(result), "speed-up")
    sentences = ["Median time for a batch, on one CPU thread."]
    if any(timing.quartiles for timing in result.latency):
        sentences.append("The range is between the quartiles.")
    if not all(timing.against_torch for timing in result.latency):
        unless = " unless marked" if any(each.against_torch for each in result.latency) else ""
        sentences.append(f"The original ran in the same format{unless}.")
    if any(timing.generated for timing in result.latency):
        sentences.append("Each is a whole generation: the encoder, and a step for every token.")
    if any(timing.tokens for timing in result.latency):
        sentences.append("Texts have their own lengths, unless a file's input size is fixed.")
    if result.latency_basis is not None and result.best.timing is None:
        sentences.append("These times are of the machine that ran the job, and decided nothing.")
    return Table("Measured latency", header, rows, " ".join(sentences), stressed_column=4)


def generation_table(result: RunResult) -> Table:
    """A language model's speed of generating. It has no rows for other models."""
    rows = tuple(
        (
            Cell(speed.format),
            Cell(f"{speed.original:,.1f}", "in PyTorch" if speed.against_torch else ""),
            Cell(f"{speed.best:,.1f}"),
            Cell(fmt.speedup(speed.best / speed.original)),
        )
        for speed in result.generation_speeds
    )
    header = ("format", "original", delivered_name(result), "speed-up")
    caption = "At the start of one text, on one CPU thread, in the format's own runtime."
    if any(speed.format == "hf" for speed in result.generation_speeds):
        caption += " transformers unpacks quantised weights, so there they save no time."
    return Table("Tokens generated a second", header, rows, caption, stressed_column=3)


def text_kinds_table(result: RunResult) -> Table:
    """How close a language model stays on each kind of text. It has no rows for other models."""
    rows = tuple(
        (
            Cell(each.kind),
            Cell(f"{each.tokens:,}"),
            Cell(fmt.number(each.divergence)),
            Cell(fmt.share(each.agreement, 1)),
        )
        for each in result.text_kinds
    )
    scored = next((file.file for file in result.exports.values() if fmt.known(file.score)), None)
    caption = (
        f"{scored or 'The model'} against the original, on test text. The original wrote all of it "
        "that is not yours."
    )
    return Table("By kind of text", ("text", "tokens", "KL", "same top token"), rows, caption)


def _basis(basis: LatencyBasis) -> str:
    target, machine = basis.target, basis.machine
    return (
        f"{target.runtime} {machine.runtime_version} on {machine.gpu or machine.processor}, "
        f"batch {target.batch_size}, {fmt.count(target.threads, 'thread')}"
    )


def _search(search: SearchSummary) -> str:
    failed = f" ({search.failed_episodes:,} failed)" if search.failed_episodes else ""
    if search.effort == "quick":
        return "quick effort: the prior, with no episodes"
    parts = [
        f"{search.effort} effort",
        search.agent,
        fmt.count(search.episodes, "episode") + failed,
        f"{search.reward} reward",
        "started from the prior" if search.prior else "prior off",
        f"seed {search.seed}",
        fmt.count(search.workers, "worker"),
    ]
    if search.candidate_steps:
        parts.append(f"{fmt.count(search.candidate_steps, 'fine-tuning step')} for each candidate")
    return ", ".join(parts)


def front_table(result: RunResult) -> Table:
    labels = cost_labels(result)
    rows = tuple(
        (
            Cell(point.name, f"point {number}"),
            *(cost_cell(m, point.cost[m], getattr(result.original, m)) for m in labels),
            Cell(fmt.number(point.divergence)),
            Cell(fmt.score(result.metric, point.score)),
        )
        for number, point in enumerate(result.front, 1)
    )
    header = ("name", *labels.values(), "divergence", f"screening {result.metric.name}")
    caption = (
        "No policy that was tried is both cheaper and closer to the original than one of these. "
        "Their scores are quick estimates on few samples; applying one repairs it fully."
    )
    return Table("Points on the front", header, rows, caption)


@dataclass(frozen=True)
class SlotRow:
    """One slot's value in the original, in each baseline, and in the delivered model."""

    name: str
    full: int
    frozen: bool
    kept: int
    baselines: dict[str, int]

    def share(self, value: int) -> float:
        return value / self.full if self.full else 0.0


@dataclass(frozen=True)
class SlotTable:
    """The slots of one method, in the model's order."""

    title: str
    baselines: tuple[str, ...]
    delivered: str
    rows: tuple[SlotRow, ...]

    @property
    def largest_share(self) -> float:
        """Where bars end. Drawn against 32, bit-widths of 2 to 8 would all look alike."""
        shares = (
            row.share(value)
            for row in self.rows
            if not row.frozen
            for value in (row.kept, *row.baselines.values())
        )
        largest = max(shares, default=0.0)
        return largest if 0 < largest <= 0.5 else 1.0


def slot_tables(result: RunResult) -> list[SlotTable]:
    if len(result.best.values) != len(result.slots):
        return []
    baselines = {
        name: figures.values
        for name, figures in (("uniform", result.uniform), ("prior", result.prior))
        if figures is not None and len(figures.values) == len(result.slots)
    }
    groups: dict[tuple[str, str], list[SlotRow]] = {}
    for index, slot in enumerate(result.slots):
        row = SlotRow(
            slot.name,
            slot.full,
            frozen=slot.frozen is not None,
            kept=result.best.values[index],
            baselines={name: values[index] for name, values in baselines.items()},
        )
        groups.setdefault((slot.method, slot.unit), []).append(row)
    return [
        SlotTable(_title(method, unit), tuple(baselines), delivered_name(result), tuple(rows))
        for (method, unit), rows in groups.items()
    ]


def frozen_by_reason(result: RunResult) -> dict[str, list[str]]:
    """The names of the slots that cannot be compressed, grouped by the reason."""
    several_methods = len({slot.method for slot in result.slots}) > 1
    names: dict[str, list[str]] = {}
    for slot in result.slots:
        if slot.frozen is not None:
            name = f"{slot.name} ({slot.method})" if several_methods else slot.name
            names.setdefault(slot.frozen, []).append(name)
    return names


def _title(method: str, unit: str) -> str:
    title = f"Kept per slot: {unit}"
    return title if method == unit else f"{title} ({method})"
