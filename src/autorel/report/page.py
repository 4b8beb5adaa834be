"""``report.html``"""

from autorel.evaluation.evaluation import Evaluation
from autorel.report.charts import figures
from autorel.report.html import render, style, svg


def headline(evaluation: Evaluation) -> str:
    cascade, metrics = evaluation.cascade, evaluation.metrics
    own, change = metrics.cascade, metrics.cost_change
    against = "the same as" if abs(change) < 0.005 else f"{abs(change):.0%} {'more' if change > 0 else 'less'} than"
    return (
        f"{'On generated demo data, the' if cascade.generated else 'The'} cascade agrees with the labels on "
        f"{own.accuracy:.1%} of test pairs (90% interval {own.interval[0]:.1%} to {own.interval[1]:.1%}) "
        f"at {cascade.price(own.cost)}: {against} the best single stage, {metrics.best_stage}. "
        f"Always giving the commonest grade is right on {metrics.majority_accuracy:.1%}."
    )


def evaluation_page(evaluation: Evaluation) -> str:
    with style():
        charts = {name: svg(figure) for name, figure in figures(evaluation).items()}
    context = {"cascade": evaluation.cascade, "mistakes": evaluation.mistakes, "m": evaluation.metrics}
    return render("evaluation.html", headline=headline(evaluation), charts=charts, **context)
