"""The page of ``compare``."""

from typing import Any

import numpy as np

from autorel.comparison.comparison import Comparison
from autorel.comparison.judged_runs import JudgedRuns
from autorel.comparison.measures import BAD_NDCG, DIAGNOSES
from autorel.comparison.tables import TOP_POSITIONS, irrelevant_results
from autorel.qrels.catalogue import Names, product_of, query_of
from autorel.qrels.judgements import UNJUDGED
from autorel.qrels.runs import Run
from autorel.report.comparison_summary import conventions, savings
from autorel.report.html import render

SHOWN_QUERIES = 5
SHOWN_RESULTS = 10
SHOWN_SLICES = 15
SHOWN_IRRELEVANT = 10


def comparison_page(comparison: Comparison) -> str:
    metrics = comparison.metrics
    return render(
        "comparison.html",
        metrics=metrics,
        conventions=conventions(metrics),
        savings=savings(metrics) if comparison.correction else None,
        sections=[_section(comparison, run) for run in comparison.challengers or [comparison.baseline]],
        diagnoses=DIAGNOSES,
        bad_ndcg=BAD_NDCG,
        top_positions=min(TOP_POSITIONS, metrics["k"]),
    )


def _section(comparison: Comparison, run: Run) -> dict[str, Any]:
    study, change, slices = comparison.study, comparison.changes[run.name], comparison.slices[run.name]
    order = np.argsort(change, kind="stable")
    lost, won = order[change[order] < 0][:SHOWN_QUERIES], order[change[order] > 0][::-1][:SHOWN_QUERIES]
    sides = [comparison.baseline, run] if comparison.challengers else [run]
    pairs, ranks = irrelevant_results(study, run)
    queries = _described(study.catalogue.queries, query_of(pairs[:SHOWN_IRRELEVANT]))
    products = _described(study.catalogue.products, product_of(pairs[:SHOWN_IRRELEVANT]))
    shown = slices[:SHOWN_SLICES] if change.any() else []
    return {
        "name": run.name,
        "withheld": comparison.doubts[run.name] is not None,
        "sliced": bool(slices),
        "slices": shown,
        "more_slices": len(slices) - len(shown) if shown else 0,
        "reach": max([abs(end) for each in shown for end in (each.low or 0, each.high or 0)] + [1e-9]),
        "lost": _examples(comparison, lost, change, sides),
        "won": _examples(comparison, won, change, sides),
        "irrelevant": list(zip(products, queries, ranks[:SHOWN_IRRELEVANT] + 1, strict=True)),
        "irrelevant_count": len(pairs),
    }


def _examples(comparison: Comparison, places: np.ndarray, change: np.ndarray, sides: list[Run]) -> list[dict[str, Any]]:
    study, codes = comparison.study, comparison.queries[places]
    results = {run.name: _results(study, run, codes) for run in sides}
    return [
        {
            "query": query,
            "change": change[place],
            "sides": [
                {
                    "name": name,
                    "ndcg": comparison.figures[name].ndcg[place],
                    "diagnosis": [*DIAGNOSES, None][comparison.diagnoses[name][place]],
                    "results": lists[code],
                }
                for name, lists in results.items()
            ],
        }
        for place, code, query in zip(places, codes.tolist(), _described(study.catalogue.queries, codes), strict=True)
    ]


def _results(study: JudgedRuns, run: Run, queries: np.ndarray) -> dict[int, list[dict[str, Any]]]:
    pairs, grading = run.top(min(study.k, SHOWN_RESULTS))[0], study.grading
    pairs = pairs[np.isin(query_of(pairs), queries)]
    results: dict[int, list[dict[str, Any]]] = {query: [] for query in queries.tolist()}
    products = _described(study.catalogue.products, product_of(pairs))
    for query, product, grade in zip(query_of(pairs).tolist(), products, study.labels.of(pairs), strict=True):
        if grade == UNJUDGED:
            name = kind = "unjudged"
        else:
            name = grading.scale.names[grade]
            kind = "bad" if grade < grading.fair else "best" if grade == len(grading.scale) - 1 else "fair"
        results[query].append({"product": product, "grade": name, "kind": kind})
    return results


def _described(names: Names, codes: np.ndarray) -> list[dict[str, str]]:
    """The text of each with its id, or whichever of them is known."""
    keys = names.keys.take(codes).to_pylist()
    return [
        {"text": text or key, "id": key if text and text != key else ""}
        for key, text in zip(keys, names.text(codes), strict=True)
    ]
