"""Reports a sweep in the terminal and as JSON. It may be finished or still running."""

from collections import Counter
from typing import Any

from rich.console import Console

from automl.config.grid import describe_point
from automl.reporting import formatting as fmt
from automl.reporting.formatting import Cell, Row, Table
from automl.reporting.models import COST_LABELS, cost_cell
from automl.reporting.terminal import plain_text, print_remarks, print_table, print_title
from automl.runs.result import REPORT_FILE
from automl.runs.storage.store import Store
from automl.runs.sweep import TABLE_FILE
from automl.sweeping.results import StoredSweep, TrialOutcome, read_sweep, trial_rows

_CAPTION = (
    "Changes and shares are against the original; an unfinished trial shows its episodes. A trial "
    "is on the front if no other beats it in cost or on the reward samples without losing in the "
    "other. The test split chose nothing."
)


def sweep_summary(store: Store) -> dict[str, Any]:
    """What `automl sweep --json` prints."""
    stored = read_sweep(store)
    finished = stored.finished
    return {
        "format": stored.record.format,
        "command": "sweep",
        "name": stored.record.name,
        "location": stored.location,
        "metric": finished[0][1].metric.brief() if finished else None,
        "measure": stored.record.measure,
        "front": [each.trial.name for each, _ in finished if each.on_front],
        "trials": trial_rows(stored),
    }


def print_sweep(console: Console, store: Store) -> None:
    stored = read_sweep(store)
    print_title(console, f"automl sweep: {stored.record.name}")
    console.print(plain_text(state_counts(stored)))
    print_table(console, trials_table(stored))
    print_remarks(console, warnings_of(stored), notes=())
    front = [each for each, _ in stored.finished if each.on_front]
    if front:
        print_title(console, "Apply a policy from the front")
    for each in front:
        console.print(plain_text(f"# {label(each)}", "dim"), soft_wrap=True)
        console.print(plain_text(stored.apply_command(each.trial)), soft_wrap=True)
    if stored.location is not None and store.exists(REPORT_FILE):
        console.print(plain_text(f"\nTable: {store.locate(TABLE_FILE)}"), soft_wrap=True)
        console.print(plain_text(f"Trade-off curve: {store.locate(REPORT_FILE)}"), soft_wrap=True)


def label(outcome: TrialOutcome) -> str:
    """A trial's number and settings. Keys are cut to their last word if that tells them apart."""
    settings = outcome.trial.settings
    short = {key.rpartition(".")[2]: value for key, value in settings.items()}
    point = describe_point(short if len(short) == len(settings) else settings)
    return f"{outcome.trial.number}: {point}"


def state_counts(stored: StoredSweep) -> str:
    """A sentence that counts the trials in each state."""
    states = Counter(each.trial.state for each in stored.trials)
    counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
    return f"{fmt.count(len(stored.trials), 'trial')}: {counts}."


def warnings_of(stored: StoredSweep) -> list[str]:
    """The trials' warnings and errors, each once, with the trials that it concerns."""
    numbers: dict[str, list[str]] = {}
    for each in stored.trials:
        failure = [f" failed: {each.trial.error}"] if each.trial.error else []
        for text in [f": {text}" for text in each.result.warnings] if each.result else failure:
            numbers.setdefault(text, []).append(str(each.trial.number))
    warnings = [
        f"{'Trials' if len(who) > 1 else 'Trial'} {', '.join(who)}{text}"
        for text, who in numbers.items()
    ]
    if len({each.trial.samples for each, _ in stored.finished}) > 1:
        warnings.append("The trials' samples differ, so each set of them has a front of its own.")
    return warnings


def trials_table(stored: StoredSweep) -> Table:
    measure, finished = stored.record.measure, stored.finished
    metric = fmt.metric_name(finished[0][1].metric) if finished else "score"
    cost = COST_LABELS.get(measure, measure)
    uniform = any(result.uniform for _, result in finished)
    header = ("trial", "state", cost, "reward\nsamples", "test", *["uniform"] * uniform, "from")
    rows = tuple(_row(each, measure, uniform) for each in stored.trials)
    return Table(f"Cost and {metric} of each trial", header, rows, _CAPTION, header.index("test"))


def _row(outcome: TrialOutcome, measure: str, uniform: bool) -> Row:
    trial, result = outcome.trial, outcome.result
    if result is None:
        state = Cell(trial.state, f"at {trial.episodes:,}" if trial.episodes else "")
        return (Cell(label(outcome)), state, *[Cell(fmt.MISSING)] * (4 + uniform))
    metric, original, best = result.metric, result.original, result.best
    tested = (best.score, *[result.uniform.score if result.uniform else None] * uniform)
    return (
        Cell(label(outcome)),
        Cell(trial.state, "front" if outcome.on_front else ""),
        cost_cell(measure, getattr(best, measure), getattr(original, measure)),
        Cell(fmt.score(metric, best.reward_score)),
        *(Cell(fmt.score(metric, s), fmt.score_change(metric, original.score, s)) for s in tested),
        Cell(result.best_from),
    )
