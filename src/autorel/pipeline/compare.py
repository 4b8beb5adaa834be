"""``compare``: NDCG of rankings, with intervals and causes."""

import msgspec

from autorel.atomic import write_bytes
from autorel.comparison.cascade_labels import CascadeLabels
from autorel.comparison.comparison import Comparison
from autorel.comparison.facets import require_column
from autorel.comparison.folder import CAUSES, IRRELEVANT, METRICS, PAGE, QUERIES, UNJUDGED, OutputFolder
from autorel.comparison.judged_runs import Inputs, JudgedRuns
from autorel.comparison.tables import irrelevant_table, query_table, slice_table
from autorel.console import say
from autorel.errors import AutorelError
from autorel.pipeline.command import Result, command
from autorel.pipeline.inputs import files_of, grading_of, order_of, refuse_idle_keys, sources_of
from autorel.pipeline.project import Project
from autorel.qrels.ratings import human_ratings, model_ratings
from autorel.report.comparison import comparison_page, summary
from autorel.settings.compare import CompareSettings
from autorel.tables.writing import write_table

LABELLING = ("depth", "device", "workers", "max_dollars")


@command(CompareSettings)
def compare(settings: CompareSettings) -> Result:
    """Measure rankings by NDCG, say whether each beats the first, and find the causes.

    Files are written only with ``output``.

    Returns
    -------
    Result
        The contents of ``metrics.json``, and the tables ``queries``, ``causes`` and ``irrelevant``, with
        ``unjudged`` and ``labelled`` where there are such pairs.

    Examples
    --------
    >>> result = autorel.compare(runs={"old": old, "new": new}, labels=labels)
    >>> result["differences"]["new"]["outcome"]
    """
    project, by = Project(settings), settings.by or []
    settings.require("runs", "[old.run,new.run]")
    files = files_of(settings, "runs", "labels", "human", "queries", "products")
    folder = OutputFolder(str(settings.output), files) if settings.output else None
    model = _cascade_labels(project)
    depth = _depth(settings, model is not None)
    inputs = _inputs(project)
    for column in by:
        require_column(inputs.sources, column)
    judged = JudgedRuns(inputs, grading_of(project, [*inputs.labels, *inputs.human]), settings.k, model, depth)
    if folder and judged.labelled is not None:  # First, since they may have cost money and what follows may fail.
        folder.keep_labels(judged.labelled)
    comparison = Comparison(judged, settings.level, by)
    metrics, causes, unjudged = comparison.metrics(), slice_table(comparison), judged.unjudged(settings.k)
    tables = {QUERIES: query_table(comparison), IRRELEVANT: irrelevant_table(judged)}
    tables[UNJUDGED] = judged.table(unjudged) if len(unjudged) else None
    page, text = comparison_page(comparison, metrics, tables[IRRELEVANT]), summary(metrics)
    if folder:
        for name, table in tables.items():
            folder.write(name, table)
        if guarded := write_table(causes, folder.path / CAUSES, guard=not settings.verbatim):
            say(f"Guarded {guarded:,} cells of {CAUSES} that a spreadsheet would run. verbatim=true leaves them as is.")
        write_bytes(folder.path / METRICS, msgspec.json.format(msgspec.json.encode(metrics)))
        write_bytes(folder.path / PAGE, page.encode())
        text += f"\nThe report is in {folder.path / PAGE}"
    tables |= {CAUSES: causes, "labelled": judged.labelled}
    named = {name.partition(".")[0]: table for name, table in tables.items() if table is not None}
    return Result(metrics, text, page, named)


def _cascade_labels(project: Project[CompareSettings]) -> CascadeLabels | None:
    """The work directory's cascade, if it has one with models."""
    if not project.home.has_cascade() or not project.home.cascade().stages[0].fingerprint:
        return None
    return CascadeLabels(project.home, project.runtime)


def _depth(settings: CompareSettings, has_cascade: bool) -> int | None:
    """How many of each query's results the cascade labels."""
    if not has_cascade or not settings.annotate:
        reason = "with annotate=false" if has_cascade else f"without a cascade in {settings.workdir}"
        settings.refuse([*LABELLING, "annotate"] if settings.annotate else LABELLING, reason)
        if settings.labels is None:
            raise AutorelError(f"compare needs labels=, as in labels=graded.parquet, {reason}.")
        return None
    depth, k = settings.depth or settings.k, settings.k
    if depth < k:
        raise AutorelError(f"depth={depth} would leave part of the top {k} unjudged. Give {k} or more.")
    return depth


def _inputs(project: Project[CompareSettings]) -> Inputs:
    settings, ignore = project.settings, project.state.ignore
    if settings.labels is None and settings.human is None:
        settings.refuse(["ignore", "grades"], "without labels= or human=")
    runs = sources_of(project, "runs")
    named, human = settings.sets("columns.label"), settings.human is not None
    inputs = Inputs(
        runs=runs,
        order=order_of(settings, runs),
        labels=[model_ratings(source, ignore, named, human) for source in sources_of(project, "labels")],
        human=[human_ratings(source, ignore) for source in sources_of(project, "human")],
        queries=sources_of(project, "queries"),
        products=sources_of(project, "products"),
    )
    refuse_idle_keys(project, inputs.sources)
    return inputs
