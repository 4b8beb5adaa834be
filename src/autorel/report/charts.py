"""The report's figures. Make and draw them inside ``html.style()``."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from autorel.evaluation.evaluation import Evaluation
from autorel.evaluation.results import LearningCurve
from autorel.report.html import BLUE, GREY, ORANGE
from autorel.routing.known_curve import KnownPoint

MAX_GRADES_DRAWN = 8


def figures(evaluation: Evaluation) -> dict[str, Figure]:
    drawn = {"cost": _cost(evaluation), "coverage": _coverage(evaluation), "confusion": _confusion(evaluation)}
    drawn["reliability"] = _reliability(evaluation)
    if evaluation.metrics.known:
        drawn["known"] = _known(evaluation.metrics.known)
    if evaluation.learning_curve:
        drawn["learning"] = _learning(evaluation.learning_curve)
    return drawn


def _accuracy_axes(across: str, height: float = 3.6) -> tuple[Figure, Axes]:
    figure = Figure((8, height))
    axes = figure.subplots()
    axes.set(xlabel=across, ylabel="Accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure, axes


def _cost(evaluation: Evaluation) -> Figure:
    metrics, cascade = evaluation.metrics, evaluation.cascade
    figure, axes = _accuracy_axes("Cost, in dollars a million pairs" if cascade.dollars else "Cost a pair")
    for router, curve, colour, name, marker, size in (
        (metrics.paper, metrics.curves["paper"], ORANGE, "The paper's recipe", "D", 7),
        (metrics.cascade, metrics.curves["cascade"], BLUE, "This cascade", "*", 16),
    ):
        points = sorted((point.cost, point.accuracy) for point in curve)
        axes.plot(*np.reshape(points, (-1, 2)).T, color=colour, alpha=0.55)
        axes.plot(router.cost, router.accuracy, marker, color=colour, markersize=size, label=name)
    axes.vlines(metrics.cascade.cost, *metrics.cascade.interval, color=BLUE, linewidth=1)
    points = [(stage.cost, stage.accuracy) for stage in metrics.stages.values()]
    axes.plot(*zip(*points, strict=True), "o", color=GREY, label="A stage alone")
    for name, point in zip(metrics.stages, points, strict=True):
        axes.annotate(name, point, (0, -14), textcoords="offset points", ha="center", color=GREY)
    if cascade.costs.min() > 0:
        axes.set_xlim(cascade.costs.min() / 1.3, cascade.costs.sum() * 1.3)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda cost, _: f"{cost:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(0.08, 0.12)
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def _coverage(evaluation: Evaluation) -> Figure:
    figure, axes = _accuracy_axes("Share of pairs kept, the most confident first", 2.8)
    points = evaluation.metrics.coverage
    axes.plot([point.coverage for point in points], [point.accuracy for point in points], color=BLUE)
    axes.set_xlim(0, 1.02)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _reliability(evaluation: Evaluation) -> Figure:
    """A row for each stage, and a column for each grade that it predicts."""
    cascade = evaluation.cascade
    grades = np.sort(np.argsort(-evaluation.confusion.sum(1))[:MAX_GRADES_DRAWN])  # The commonest labels.
    figure = Figure((min(9, 1 + 1.8 * len(grades)), 0.9 + 1.5 * len(cascade.names)))
    grid = figure.subplots(len(cascade.names), len(grades), sharex=True, sharey=True, squeeze=False)
    for stage, row in enumerate(grid):
        for grade, axes in zip(grades, row, strict=True):
            pairs, (before, after) = evaluation.reliability(stage, grade)
            axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.7)
            axes.plot(*before, ".-", color=ORANGE, label="Before")
            axes.plot(*after, ".-", color=BLUE, label="After")
            axes.text(0.04, 0.88, f"{pairs:,} pairs", color=GREY, fontsize=8)
            axes.set(title=cascade.grades[grade] if stage == 0 else "", xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        row[0].set_ylabel(cascade.names[stage])
    figure.supxlabel("Confidence (across) against accuracy (up)", fontsize=10)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return figure


def _confusion(evaluation: Evaluation) -> Figure:
    names, counts = evaluation.cascade.grades, evaluation.confusion
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure = Figure((min(9, 2.5 + 0.95 * len(names)), min(8, 1.2 + 0.45 * len(names))))
    axes = figure.subplots()
    axes.pcolormesh(*[np.arange(len(names))] * 2, shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="The cascade's grade", ylabel="People's label")
    axes.invert_yaxis()
    if len(names) <= 2 * MAX_GRADES_DRAWN:
        axes.set_xticks(range(len(names)), names)
        axes.set_yticks(range(len(names)), names)
        for (label, grade), count in np.ndenumerate(counts):
            colour = "white" if shares[label, grade] > 0.55 else "black"
            axes.text(grade, label, f"{count:,}", ha="center", va="center", color=colour)
    return figure


def _with_intervals(across: str, points: list[tuple[int, float, float, float]]) -> tuple[Figure, Axes]:
    """A line through points of a position, an accuracy and the ends of its interval."""
    figure, axes = _accuracy_axes(across, 2.8)
    positions, values, lows, highs = np.array(points).T
    axes.fill_between(positions, lows, highs, color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(positions, values, "o-", color=BLUE)
    return figure, axes


def _known(points: list[KnownPoint]) -> Figure:
    figure, axes = _with_intervals("Known grades of the query", [(p.known, p.accuracy, p.low, p.high) for p in points])
    axes.set_xticks([point.known for point in points])
    return figure


def _learning(curve: LearningCurve) -> Figure:
    return _with_intervals("Training pairs", [(p.pairs, p.value, p.low, p.high) for p in curve.points])[0]
