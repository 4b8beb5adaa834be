"""A comparison as a page, and as text for the terminal."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from autorel.comparison.comparison import Comparison
from autorel.comparison.examples import examples
from autorel.comparison.measures import BAD_NDCG
from autorel.comparison.metrics import Difference, Metrics, RunMetrics
from autorel.comparison.tables import TOP_POSITIONS
from autorel.console import format_table
from autorel.report.html import render

SHOWN_CAUSES = 3


def comparison_page(comparison: Comparison, metrics: Metrics, irrelevant: pa.Table) -> str:
    runs = comparison.challengers or [comparison.baseline]
    return render(
        "comparison.html",
        comparison=comparison,
        metrics=metrics,
        conventions=_conventions(metrics),
        savings=_savings(metrics),
        lost={run.name: examples(comparison, run, -1) for run in runs},
        won={run.name: examples(comparison, run, 1) for run in runs},
        irrelevant={run.name: irrelevant.filter(pc.field("run") == run.name) for run in runs},
        bad_ndcg=BAD_NDCG,
        top_positions=min(TOP_POSITIONS, metrics.k),
    )


def summary(metrics: Metrics) -> str:
    header = ["", *(f"{name}@{metrics.k}" for name in ("NDCG", "P", "MRR")), "irrelevant", "judged", "by a model"]
    rows = []
    for name, run in metrics.runs.items():
        rows.append([name, *(f"{value:.4f}" for value in (run.ndcg, run.precision, run.mrr))])
        rows[-1] += [f"{share:.1%}" for share in (run.irrelevant, run.judged, run.model_share)]
        if run.interval:
            rows[-1].append(f"{run.corrected:.4f} ({run.interval[0]:.4f} to {run.interval[1]:.4f})")
    table = format_table([*header, "corrected NDCG"] if metrics.human else header, rows)
    against = "" if metrics.differences else " against the ideal ranking"
    causes = [
        f"Cause in {name}: {cause.column} = {cause.value}, {cause.change:+.4f}{against} on {cause.queries:,} queries."
        for name, found in metrics.causes.items()
        for cause in found[:SHOWN_CAUSES]
    ]
    lines = [*metrics.notes, table, _conventions(metrics), *metrics.verdicts, _savings(metrics), *causes]
    return "\n".join(filter(None, lines))


def _conventions(metrics: Metrics) -> str:
    gains = ", ".join(f"{grade} = {gain:g}" for grade, gain in zip(metrics.grades, metrics.gains, strict=True))
    return f"{metrics.queries:,} labelled queries. Gains: {gains}. Relevant from {metrics.relevant} up."


def _savings(metrics: Metrics) -> str:
    """How many of people's labels the model saved on the differences, or on a lone run's NDCG."""
    if not metrics.human:
        return ""
    corrected: Mapping[str, Difference | RunMetrics] = metrics.differences or metrics.runs
    saved = sorted({each.labels_saved for each in corrected.values() if each.labels_saved is not None})
    what = "difference" if metrics.differences else "NDCG"
    given = f"People gave {metrics.human.labels:,} labels for {metrics.human.queries:,} queries."
    if not saved[-1]:
        return f"{given} The model's labels saved none: people's alone give as narrow an interval for the {what}."
    count = f"{saved[0]:,}" + (f" to {saved[-1]:,}" if len(saved) > 1 else "")
    return f"{given} The model's labels saved about {count} more, for an interval as narrow on the {what}."
