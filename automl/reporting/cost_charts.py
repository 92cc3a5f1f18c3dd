"""Charts of quality against cost: for the episodes, the finalists and the Pareto front.

Screening scores and test scores are different quantities, so they never share a chart.
"""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from automl.reporting import drawing
from automl.reporting import formatting as fmt
from automl.reporting.drawing import readable_range
from automl.reporting.models import cost_labels, models_of, own_limits
from automl.runs.episodes import Episode
from automl.runs.result import Figures, Point, RunResult

_NARROWEST_COST_RANGE = 0.02
_SMALLEST_DIVERGENCE = 1e-9
_UNITS = {"latency": ("milliseconds", 1.0), "bytes": ("megabytes", 1e6)}
"""The costs that people know by their amounts. Others are drawn as shares of the original's."""


def _charted_measure(result: RunResult) -> str:
    """The cost on the horizontal axis: the budget's, or else one that has shrunk."""
    shrunk = "flops" if result.best.flops < result.original.flops else "bytes"
    return next((name for name in result.budget if name in cost_labels(result)), shrunk)


def _unit(result: RunResult, measure: str) -> float:
    """The amount that is 1 on the axis."""
    return _UNITS[measure][1] if measure in _UNITS else getattr(result.original, measure)


def cost_charts(result: RunResult, episodes: Sequence[Episode]) -> list[drawing.Chart]:
    """Score against cost, for the episodes and for the finalists. Only a search has them."""
    measure = _charted_measure(result)
    if result.search is None or not getattr(result.original, measure):
        return []
    charts = (_episodes_chart(result, episodes, measure), _finalists_chart(result, measure))
    return [chart for chart in charts if chart is not None]


def _episodes_chart(
    result: RunResult, episodes: Sequence[Episode], measure: str
) -> drawing.Chart | None:
    points = [
        (episode.cost[measure] / _unit(result, measure), episode.score)
        for episode in episodes
        if fmt.known(episode.score) and measure in episode.cost
    ]
    costs = [cost for cost, _ in points]
    # A budget may hold all episodes to one cost, and the chart would show nothing.
    narrowest = _NARROWEST_COST_RANGE * getattr(result.original, measure) / _unit(result, measure)
    if not costs or max(costs) - min(costs) < narrowest:
        return None
    low, high = readable_range(
        [score for _, score in points], higher_is_better=result.metric.higher_is_better
    )
    shown = [(cost, score) for cost, score in points if low <= score <= high]
    axes = _cost_axes(result, measure)
    axes.plot(*zip(*shown, strict=True), "o", ms=3, color=drawing.MUTED, alpha=0.5, label="episode")
    axes.set_ylim(low, high)

    sentences = ["A quick estimate on few samples, not comparable with test scores."]
    if hidden := len(points) - len(shown):
        sentences.append(f"Off the chart: {fmt.count(hidden, 'worse episode')}.")
    return drawing.Chart(
        title="Episodes: score against cost",
        quantity=f"Screening {fmt.metric_name(result.metric)}",
        caption=" ".join(sentences),
        svg=drawing.to_svg(axes, "episodes"),
    )


def _finalists_chart(result: RunResult, measure: str) -> drawing.Chart | None:
    models = {name: model for name, model in models_of(result).items() if fmt.known(model.score)}
    others = (model for model in models.values() if model is not result.original)
    baseline = _baseline_cost(result, measure)
    if len({(getattr(model, measure), model.score) for model in others}) < 2 and not baseline:
        return None
    axes = _cost_axes(result, measure, "Latency" if measure == "latency" else None)
    if baseline and result.baseline:
        label, score = result.baseline.quantiser, result.baseline.score
        axes.plot(baseline / _unit(result, measure), score, "X", color=drawing.MUTED, label=label)
    for name, model in models.items():
        assert model.score is not None
        cost = _measured(result, model, measure) / _unit(result, measure)
        colour, marker = drawing.COLOURS.get(name, drawing.INK), drawing.MARKERS.get(name, "P")
        # The best often coincides with another finalist, which must show on top of it.
        size, layer = (10, 3) if model is result.best else (6, 4)
        axes.plot(cost, model.score, marker, ms=size, color=colour, zorder=layer, label=name)
        if fmt.known(before := model.score_before_finetuning):
            axes.plot(cost, before, marker, ms=size, color=colour, fillstyle="none")
    axes.margins(x=0.1, y=0.1)
    tuned = any(fmt.known(model.score_before_finetuning) for model in models.values())
    return drawing.Chart(
        title="Finalists: score against cost",
        quantity=f"Test {fmt.metric_name(result.metric)}",
        caption="Hollow marks are before fine-tuning, filled ones after." if tuned else "",
        svg=drawing.to_svg(axes, "finalists"),
    )


def _measured(result: RunResult, model: Figures, measure: str) -> float:
    """A model's cost, by the clock where it was timed."""
    if measure == "latency" and model.timing:
        return model.timing.share * (result.original.latency or 0.0)
    return float(getattr(model, measure))


def _baseline_cost(result: RunResult, measure: str) -> float | None:
    if (baseline := result.baseline) is None:
        return None
    if measure == "latency" and baseline.speedup and result.original.latency:
        return result.original.latency / baseline.speedup
    return baseline.bytes if measure == "bytes" else None


def _percent(share: float, _position: float) -> str:
    return f"{round(100 * share, 6):g}%"


def _cost_axes(result: RunResult, measure: str, label: str | None = None) -> Axes:
    unit = _UNITS[measure][0] if measure in _UNITS else "share of the original"
    axes = drawing.new_axes(drawing.HALF_WIDTH, f"{label or cost_labels(result)[measure]}, {unit}")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if measure not in _UNITS:
        axes.xaxis.set_major_formatter(_percent)
    if result.metric.is_share:
        axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(_percent)
    if measure in own_limits(result):
        limit = result.budget[measure] / _unit(result, measure)
        axes.axvline(limit, color=drawing.MUTED, linestyle=":", linewidth=1, label="budget")
    return axes


def front_chart(result: RunResult, episodes: Sequence[Episode]) -> drawing.Chart | None:
    """The Pareto front through all episodes: by score against time or size, else by divergence."""
    measure = _charted_measure(result)
    if len(result.front) < 2 or not getattr(result.original, measure):
        return None
    by_score = measure in _UNITS and all(fmt.known(point.score) for point in result.front)

    def place(point: Episode | Point) -> tuple[float, float]:
        height = point.score if by_score else max(point.divergence or 0, _SMALLEST_DIVERGENCE)
        return point.cost[measure] / _unit(result, measure), height or 0.0

    axes = _cost_axes(result, measure)
    if tried := [place(each) for each in episodes if fmt.known(each.divergence)]:
        axes.plot(
            *zip(*tried, strict=True), "o", ms=3, color=drawing.MUTED, alpha=0.4, label="episode"
        )
    line = "-" if len(result.budget.keys() & cost_labels(result)) < 2 else ""
    front = zip(*sorted(map(place, result.front)), strict=True)
    axes.plot(*front, f"o{line}", ms=4, color=drawing.COLOURS["best"], label="front")
    for number, point in enumerate(result.front, 1):
        axes.annotate(str(number), place(point), (3, 4), textcoords="offset points", size=8)
    axes.margins(y=0.1)
    quantity = f"Screening {fmt.metric_name(result.metric)}"
    if not by_score:
        quantity = "Divergence from the original's outputs (lower is better)"
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:.3g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    return drawing.Chart(
        title="Trade-off front",
        quantity=quantity,
        caption="Each numbered point is in the table below, and can be applied.",
        svg=drawing.to_svg(axes, "front"),
    )
