"""``autorel evaluate``: measure the cascade on the test rows and write the report."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from autorel.atomic import write_bytes
from autorel.commands.settings import load_settings
from autorel.commands.tracking import Tracker, tracking
from autorel.console import say, show_table
from autorel.data.writing import write_table
from autorel.report.evaluation import Evaluation
from autorel.report.page import evaluation_page, headline
from autorel.store.workdir import Workdir


def run(given: Mapping[str, str]) -> dict[str, Any]:
    settings = load_settings("evaluate", given)
    workdir = Workdir.at(settings.required("workdir", "runs/main"))
    workdir.cascade()
    curve = None
    if shares := settings.typed("learning_curve", list[Annotated[float, Meta(gt=0, lt=1)]] | None):
        from autorel.commands.learning_curve import learning_curve

        curve = learning_curve(workdir, shares)
    with tracking(settings, "evaluate", workdir) as tracker:
        return report_on(workdir, tracker, curve)


def report_on(workdir: Workdir, tracker: Tracker, curve: dict[str, Any] | None = None) -> dict[str, Any]:
    evaluation = Evaluation(workdir, curve)
    metrics = evaluation.metrics
    write_table(evaluation.predictions, workdir.report / "predictions.parquet")
    write_bytes(workdir.report / "metrics.json", msgspec.json.format(msgspec.json.encode(metrics)))
    write_bytes(workdir.report / "report.html", evaluation_page(evaluation).encode())
    tracker.evaluation(evaluation)

    columns = ("accuracy", "macro_f1", "kappa", "ece", "cost", "share")
    named = [("commonest grade", {"accuracy": metrics["majority_accuracy"]})]
    named += [*metrics["stages"].items(), ("paper's recipe", metrics["paper"]), ("cascade", metrics["cascade"])]
    show_table(["", *columns], [[name, *(figures.get(column, "") for column in columns)] for name, figures in named])
    say(headline(evaluation))
    say(f"The report is in {workdir.report / 'report.html'}")
    return metrics
