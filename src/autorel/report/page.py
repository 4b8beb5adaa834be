"""The cascade's report as a page, and the sentences that the terminal shows too."""

from autorel.evaluation.evaluation import Evaluation
from autorel.report.charts import figures
from autorel.report.html import render, style, svg

MAX_SLICES = 30
"""How many values of a column are shown. ``metrics.json`` has them all."""


def headline(evaluation: Evaluation) -> str:
    cascade, metrics = evaluation.cascade, evaluation.metrics
    own, change = metrics.cascade, metrics.cost_change
    against = "the same as" if abs(change) < 0.005 else f"{abs(change):.0%} {'more' if change > 0 else 'less'} than"
    return (
        f"{'On generated demo data, the' if cascade.generated else 'The'} cascade agrees with the labels on "
        f"{own.accuracy:.1%} of {'pairs, cross-validated' if cascade.folds else 'test pairs'} "
        f"(90% interval {own.interval[0]:.1%} to {own.interval[1]:.1%}) "
        f"at {cascade.price(own.cost)}: {against} the best single stage, {metrics.best_stage}. "
        f"Always giving the commonest grade is right on {metrics.majority_accuracy:.1%}."
    )


def known_sentence(evaluation: Evaluation) -> str:
    """What people's grades of a query add on its other pairs, if the test rows can measure that."""
    if not (points := evaluation.metrics.known):
        return ""
    none, most = points[0], points[-1]
    return (
        f"On the {most.queries:,} test queries with more than {most.known} pairs, knowing {most.known} of a query's "
        f"grades takes the accuracy on its other pairs from {none.accuracy:.1%} to {most.accuracy:.1%}."
    )


def cautions(evaluation: Evaluation) -> list[str]:
    """What a user must know before relying on the labels."""
    metrics, notes = evaluation.metrics, []
    if metrics.cascade.interval[0] <= metrics.majority_accuracy:
        notes.append("On new queries, these rows do not show it to be more accurate than the commonest grade.")
    for grade, share in metrics.never_given.items():
        notes.append(
            f"It never gives the grade {grade} on new queries, which people gave to {share:.1%} of test pairs."
        )
    return notes


def evaluation_page(evaluation: Evaluation) -> str:
    with style():
        charts = {name: svg(figure) for name, figure in figures(evaluation).items()}
    return render(
        "evaluation.html",
        cascade=evaluation.cascade,
        m=evaluation.metrics,
        mistakes=evaluation.mistakes,
        headline=headline(evaluation),
        cautions=cautions(evaluation),
        known_sentence=known_sentence(evaluation),
        charts=charts,
        max_slices=MAX_SLICES,
    )
