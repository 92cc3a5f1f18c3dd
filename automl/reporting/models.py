"""The table that compares the original, the baselines and the delivered model."""

from collections.abc import Iterator

from automl.reporting import formatting as fmt
from automl.reporting.formatting import Cell, Row, Table
from automl.runs.result import Figures, RunResult

COST_LABELS = {"flops": "FLOPs", "params": "Parameters", "bytes": "Size"}
_PRECISION_LABELS = {"bits": "Bits a weight", "bitops": "Bit operations"}
_DELIVERED_NAMES = {"search": "best", "apply": "applied", "train": "trained"}


def delivered_name(result: RunResult) -> str:
    return _DELIVERED_NAMES[result.command]


def cost_labels(result: RunResult) -> dict[str, str]:
    """The costs to report, with their labels. Zeros and bits count only where they changed."""
    changed = result.best.bits != result.original.bits or _PRECISION_LABELS.keys() & result.budget
    sparse = "nonzeros" in result.budget or any(slot.unit == "weights" for slot in result.slots)
    zeros = {"nonzeros": "Non-zero weights"} if sparse else {}
    timed = {"latency": "Predicted latency"} if result.original.latency else {}
    return {**COST_LABELS, **zeros, **(_PRECISION_LABELS if changed else {}), **timed}


def own_limits(result: RunResult) -> dict[str, float]:
    """The budget, without the limit at the original's cost by which `within` picks its methods."""
    is_within = result.goal is not None and result.goal.within is not None
    return {
        measure: limit
        for measure, limit in result.budget.items()
        if not (is_within and limit == getattr(result.original, measure, None))
    }


def models_of(result: RunResult) -> dict[str, Figures]:
    """The run's models by name, with the original first and the delivered one last."""
    named = {
        "original": result.original,
        "uniform": result.uniform,
        "prior": result.prior,
        "agent": result.agent,
        delivered_name(result): result.best,
    }
    return {name: figures for name, figures in named.items() if figures is not None}


def side_by_side(result: RunResult) -> Table:
    models = models_of(result)
    columns = list(models.values())
    rows = (
        *_test_rows(result, columns),
        *_reward_rows(result, columns),
        *_cost_rows(result, columns),
        *_timing_rows(columns),
    )
    caption = _caption(result, columns)
    return Table("Side by side", ("", *models), rows, caption, stressed_column=len(models))


def cost_cell(measure: str, part: float, whole: float) -> Cell:
    """A cost, with its share of the original's below it."""
    return Cell(fmt.amount(measure, part), "" if part == whole else fmt.share(part, whole))


def _test_rows(result: RunResult, columns: list[Figures]) -> Iterator[Row]:
    metric = result.metric
    changes = [fmt.score_change(metric, result.original.score, model.score) for model in columns]
    changes[0] = ""
    yield (
        Cell(f"Test {fmt.metric_name(metric)}"),
        *(
            Cell(fmt.score(metric, model.score), change)
            for model, change in zip(columns, changes, strict=True)
        ),
    )
    training = "training" if result.command == "train" else "fine-tuning"
    before = [model.score_before_finetuning for model in columns]
    if any(map(fmt.known, before)):
        yield (Cell(f"Before {training}"), *(Cell(fmt.score(metric, score)) for score in before))
    steps = [model.finetune_steps for model in columns]
    if any(steps):
        yield (
            Cell(f"{training.capitalize()} steps"),
            Cell(fmt.MISSING),
            *(Cell(f"{count:,}") for count in steps[1:]),
        )


def _reward_rows(result: RunResult, columns: list[Figures]) -> Iterator[Row]:
    scores = [model.reward_score for model in columns]
    if any(map(fmt.known, scores)):
        yield (
            Cell("On reward samples"),
            *(Cell(fmt.score(result.metric, score)) for score in scores),
        )
    rewards = [model.reward for model in columns]
    if any(map(fmt.known, rewards)):
        label = f"Reward ({result.search.reward})" if result.search else "Reward"
        yield (Cell(label), *(Cell(fmt.number(reward)) for reward in rewards))


def _cost_rows(result: RunResult, columns: list[Figures]) -> Iterator[Row]:
    for measure, label in cost_labels(result).items():
        whole, *parts = (getattr(model, measure) for model in columns)
        limit = own_limits(result).get(measure)
        yield (
            Cell(label, "" if limit is None else f"(budget {fmt.amount(measure, limit)})"),
            Cell(fmt.amount(measure, whole)),
            *(cost_cell(measure, part, whole) for part in parts),
        )


def _timing_rows(columns: list[Figures]) -> Iterator[Row]:
    if (reference := columns[-1].timing) is None:
        return
    cells = (
        Cell(
            fmt.milliseconds(t.share * reference.original_ms),
            f"{t.share:.1%} ({t.low:.1%} to {t.high:.1%})",
        )
        if (t := model.timing)
        else Cell(fmt.MISSING)
        for model in columns[1:]
    )
    yield (
        Cell("Measured latency", "(quartiles)"),
        Cell(fmt.milliseconds(reference.original_ms)),
        *cells,
    )


def _caption(result: RunResult, columns: list[Figures]) -> str:
    sentences = ["Changes and shares are against the original."]
    if len({model.finetune_steps for model in columns[1:]}) > 1:
        sentences.append(
            "Fine-tuning steps differ by column, so compare test scores only at equal steps "
            "or before fine-tuning."
        )
    if result.search:
        sentences.append("The reward samples chose the best; the test split chose nothing.")
    return " ".join(sentences)
