"""``evaluate``: measure the cascade on the test rows and write the report."""

import msgspec

from autorel.atomic import write_bytes
from autorel.console import format_table
from autorel.evaluation.evaluation import Evaluation
from autorel.evaluation.results import LearningCurve
from autorel.pipeline.command import Result, command
from autorel.pipeline.slicing import columns_of_test_rows
from autorel.pipeline.tracking import Tracker, tracking
from autorel.report.page import MAX_SLICES, cautions, evaluation_page, headline, known_sentence
from autorel.settings.project import EvaluateSettings
from autorel.store.cascades import UNCHECKED
from autorel.store.workdir import Workdir
from autorel.tables.writing import write_table


@command(EvaluateSettings)
def evaluate(settings: EvaluateSettings) -> Result:
    """Measure the cascade on the test rows, and write the report into the work directory.

    Returns
    -------
    Result
        The contents of ``metrics.json``, and the table ``predictions``.
    """
    workdir = Workdir.at(settings.require("workdir", "runs/main"))
    cascade = workdir.cascade()
    if not cascade.checked:
        return report_on(workdir, Tracker())
    columns = columns_of_test_rows(workdir, cascade, settings.by) if settings.by else {}
    curve = None
    if settings.learning_curve:
        from autorel.pipeline.learning_curve import learning_curve

        curve = learning_curve(workdir, settings.learning_curve)
    with tracking(settings, workdir) as tracker:
        return report_on(workdir, tracker, curve, columns)


def report_on(
    workdir: Workdir, tracker: Tracker, curve: LearningCurve | None = None, by: dict[str, list[str]] | None = None
) -> Result:
    """Measure the cascade in use, write its report, and give the summary. ``by`` is as in `Evaluation`."""
    if not workdir.cascade().checked:
        return Result({"checked": False}, UNCHECKED)
    evaluation = Evaluation(workdir, curve, by)
    metrics, page = evaluation.metrics, evaluation_page(evaluation)
    write_table(evaluation.predictions, workdir.report / "predictions.parquet")
    write_bytes(workdir.report / "metrics.json", msgspec.json.format(msgspec.json.encode(metrics)))
    write_bytes(workdir.report / "report.html", page.encode())
    tracker.evaluation(evaluation)

    columns = ("accuracy", "macro_f1", "kappa", "quadratic_kappa", "ece", "cost", "share")
    named = [*metrics.stages.items(), ("paper's recipe", metrics.paper), ("cascade", metrics.cascade)]
    rows = [[name, *(getattr(figures, column, "") for column in columns)] for name, figures in named]
    tables = [format_table(["", *columns], [["commonest grade", metrics.majority_accuracy, *[""] * 6], *rows])]
    for column, slices in metrics.by.items():
        shown = [list(msgspec.structs.astuple(each)) for each in slices[:MAX_SLICES]]
        tables.append(format_table([column, "pairs", "queries", "accuracy", "low", "high", "commonest grade"], shown))
    lines = [headline(evaluation), known_sentence(evaluation), *cautions(evaluation)]
    lines.append(f"The report is in {workdir.report / 'report.html'}")
    summary = "\n".join(["\n\n".join(tables), *filter(None, lines)])
    return Result(metrics, summary, page, {"predictions": evaluation.predictions})
