"""A comparison as a page, and as text for the terminal."""

import re
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from autorel.comparison.comparison import Comparison
from autorel.comparison.examples import examples
from autorel.comparison.folder import SUMMARY_MARK
from autorel.comparison.measures import BAD_NDCG
from autorel.comparison.metrics import Difference, HumanGrades, Metrics, RunMetrics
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
        headline=_headline(metrics),
        dated=_dated(metrics),
        remarks=_remarks(metrics),
        conventions=_conventions(metrics),
        lost={run.name: examples(comparison, run, -1) for run in runs},
        won={run.name: examples(comparison, run, 1) for run in runs},
        irrelevant={run.name: irrelevant.filter(pc.field("run") == run.name) for run in runs},
        bad_ndcg=BAD_NDCG,
        top_positions=min(TOP_POSITIONS, metrics.k),
    )


def summary(metrics: Metrics) -> str:
    lines = [*metrics.notes, format_table(*_table(metrics)), _conventions(metrics), *metrics.verdicts, metrics.basis]
    return "\n".join([*lines, *_remarks(metrics), *_causes(metrics)])


def markdown(metrics: Metrics) -> str:
    """A summary for a pull request."""
    header, rows = _table(metrics)
    table = [f"| {' | '.join(map(_escaped, row))} |" for row in (header, *rows)]
    table.insert(1, "| --- |" + " --: |" * (len(header) - 1))
    details = [*_causes(metrics), *metrics.notes, _conventions(metrics)]
    verdicts = metrics.verdicts if metrics.differences else []  # A lone run's verdict is the headline.
    blocks = [
        f"{SUMMARY_MARK}\n## {_escaped(_headline(metrics))}",
        *map(_escaped, [_dated(metrics), *verdicts, *_remarks(metrics)]),
        "\n".join(table),
        "\n".join(f"- {_escaped(line)}" for line in details),
    ]
    return "\n\n".join(blocks) + "\n"


def _escaped(text: str) -> str:
    """Users' text as plain text. A zero-width space stops GitHub from linking a mention, an issue or an address."""
    text = re.sub(r"(@(?![0-9]+\b)|#|:(?=//)|(?i:www)(?=\.))", "\\1\u200b", " ".join(text.split()))
    return re.sub(r"[\\`*_\[\]<>|&~$#]|^[-+]", r"\\\g<0>", text)


def _headline(metrics: Metrics) -> str:
    return " ".join(each.decision for each in metrics.differences.values()) or metrics.verdicts[0]


def _dated(metrics: Metrics) -> str:
    return f"{metrics.date.day} {metrics.date:%B %Y}. {metrics.basis}"


def _table(metrics: Metrics) -> tuple[list[str], list[list[str]]]:
    first = metrics.runs[metrics.baseline]
    header = ["", "corrected NDCG"] if metrics.human else [""]
    header += [f"{name}@{metrics.k}" for name in ("NDCG", "P", "MRR")]
    rows = []
    for name, run in metrics.runs.items():
        corrected = [f"{run.corrected:.4f} ({run.interval[0]:.4f} to {run.interval[1]:.4f})"] if run.interval else []
        means = [f"{value:.4f}" for value in (run.ndcg, run.precision, run.mrr, *run.measures.values())]
        shares = [f"{share:.1%}" for share in (run.irrelevant, run.judged, run.model_share)]
        rows.append([name, *corrected, *means, *shares])
    return [*header, *first.measures, "irrelevant", "judged", "by a model"], rows


def _remarks(metrics: Metrics) -> list[str]:
    """What would settle the comparison, how the gate went, and what was saved and spent."""
    lines = []
    for name, each in metrics.differences.items():
        prefix = f"{name}: " if len(metrics.differences) > 1 else ""
        if each.audit and each.outcome != "withheld":
            low, high = each.audit.low, each.audit.high
            lines.append(f"{prefix}For these very queries, the difference is between {low:+.4f} and {high:+.4f}.")
        if each.advice:
            lines.append(prefix + each.advice)
    if metrics.gate:
        failures = ", ".join(f"{name} is {metrics.differences[name].outcome}" for name in metrics.gate.failed)
        lines.append(f"The gate fails: the outcome for {failures}." if failures else "The gate passes.")
    if metrics.human and metrics.human.known is None:
        lines.append(_savings(metrics, metrics.human))
    if metrics.dollars:
        lines.append(f"Paid stages cost ${metrics.dollars:.4g}.")
    return lines


def _causes(metrics: Metrics) -> list[str]:
    against = "" if metrics.differences else " against the ideal ranking"
    return [
        f"Cause in {name}: {each.column} = {each.value}, {each.change:+.4f}{against} on {each.queries:,} queries."
        for name, found in metrics.causes.items()
        for each in found[:SHOWN_CAUSES]
    ]


def _conventions(metrics: Metrics) -> str:
    gains = ", ".join(f"{grade} = {gain:g}" for grade, gain in zip(metrics.grades, metrics.gains, strict=True))
    gains = "the labels' own numbers" if metrics.fractional else gains
    return f"{metrics.queries:,} labelled queries. Gains: {gains}. Relevant from {metrics.relevant} up."


def _savings(metrics: Metrics, human: HumanGrades) -> str:
    """How many of people's labels the model saved on the differences, or on a lone run's NDCG."""
    corrected: Mapping[str, Difference | RunMetrics] = metrics.differences or metrics.runs
    saved = sorted({each.labels_saved for each in corrected.values() if each.labels_saved is not None})
    what = "difference" if metrics.differences else "NDCG"
    given = f"People gave {human.labels:,} labels for {human.queries:,} queries."
    if not saved[-1]:
        return f"{given} The model's labels saved none: people's alone give as narrow an interval for the {what}."
    count = f"{saved[0]:,}" + (f" to {saved[-1]:,}" if len(saved) > 1 else "")
    return f"{given} The model's labels saved about {count} more, for an interval as narrow on the {what}."
