"""``autorel compare``: NDCG of rankings, with intervals and causes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta

from autorel.atomic import write_bytes
from autorel.bounds import Depth
from autorel.commands.project import Project
from autorel.commands.settings import Settings, load_settings
from autorel.commands.sheets import files_of, grading_of, order_of, refuse_idle_keys, sheets_of
from autorel.console import say
from autorel.data.writing import write_table
from autorel.errors import AutorelError
from autorel.ranking.comparison import Comparison
from autorel.ranking.facets import require_column
from autorel.ranking.folder import CAUSES, IRRELEVANT, METRICS, PAGE, QUERIES, UNJUDGED, OutputFolder
from autorel.ranking.ratings import human_ratings, model_ratings
from autorel.ranking.study import Inputs, Study
from autorel.ranking.tables import irrelevant_table, query_table, slice_table, unjudged_table
from autorel.report.comparison import comparison_page
from autorel.report.comparison_summary import show_summary

if TYPE_CHECKING:
    from autorel.ranking.judge import Judge

LABELLING = ("depth", "device", "workers", "max_dollars")


def run(given: Mapping[str, str]) -> dict[str, Any]:
    settings = load_settings("compare", given)
    project, k, by = Project(settings), settings.typed("k", Depth), settings["by"] or []
    level = settings.typed("level", Annotated[float, Meta(ge=0.5, lt=1)])
    settings.required("runs", "[old.run,new.run]")
    guard = not settings.typed("verbatim", bool)
    files = files_of(settings, "runs", "labels", "human", "queries", "products")
    folder, judge = OutputFolder(settings.required("output", "ndcg"), files), _judge(project)
    depth = _depth(settings, k, judge is not None)
    inputs = _inputs(project)
    for column in by:
        require_column(inputs.sheets, column)
    study = Study(inputs, grading_of(project, [*inputs.labels, *inputs.human]), k, judge, depth)
    if study.labelled is not None:  # First, since these may have cost money and the comparison may yet be refused.
        folder.keep_labels(study.labelled)
    comparison = Comparison(study, level, by)

    page = comparison_page(comparison)
    folder.write(QUERIES, query_table(comparison))
    folder.write(IRRELEVANT, irrelevant_table(study))
    folder.write(UNJUDGED, unjudged_table(study))
    if guarded := write_table(slice_table(comparison), folder.path / CAUSES, guard=guard):
        say(f"Guarded {guarded:,} cells of {CAUSES} that a spreadsheet would run. verbatim=true leaves them as is.")
    write_bytes(folder.path / METRICS, msgspec.json.format(msgspec.json.encode(comparison.metrics)))
    write_bytes(folder.path / PAGE, page.encode())
    show_summary(comparison.metrics, folder.path / PAGE)
    return comparison.metrics


def _judge(project: Project) -> "Judge | None":
    """The work directory's cascade, if it has one with models."""
    if not project.home.has_cascade() or not project.home.cascade().stages[0].fingerprint:
        return None
    # Imported here, so that a comparison of files alone loads no engine.
    from autorel.ranking.judge import Judge

    return Judge(project.home, project.machine)


def _depth(settings: Settings, k: int, has_judge: bool) -> int | None:
    """How many of each query's results the cascade labels."""
    if not has_judge or not settings.typed("annotate", bool):
        reason = "with annotate=false" if has_judge else f"without a cascade in {settings['workdir']}"
        settings.refuse(LABELLING if settings["annotate"] is False else [*LABELLING, "annotate"], reason)
        if not settings["labels"]:
            raise AutorelError(f"compare needs labels=, as in labels=graded.parquet, {reason}.")
        return None
    depth = settings.typed("depth", Depth | None) or k
    if depth < k:
        raise AutorelError(f"depth={depth} would leave part of the top {k} unjudged. Give {k} or more.")
    return depth


def _inputs(project: Project) -> Inputs:
    settings, ignore = project.settings, project.memory.ignore
    if not settings["labels"] and not settings["human"]:
        settings.refuse(["ignore", "grades"], "without labels= or human=")
    runs = sheets_of(project, "runs")
    named, human = settings.sets("columns.label"), bool(settings["human"])
    inputs = Inputs(
        runs=runs,
        order=order_of(settings, runs),
        labels=[model_ratings(sheet, ignore, named, human) for sheet in sheets_of(project, "labels")],
        human=[human_ratings(sheet, ignore) for sheet in sheets_of(project, "human")],
        queries=sheets_of(project, "queries"),
        products=sheets_of(project, "products"),
    )
    refuse_idle_keys(project, inputs.sheets)
    return inputs
