"""``compare``: NDCG of rankings, with intervals and causes."""

import msgspec

from autorel.atomic import write_bytes
from autorel.comparison.comparison import Comparison, Criteria
from autorel.comparison.correction import WRONG_WORKDIR
from autorel.comparison.facets import require_column
from autorel.comparison.folder import CAUSES, IRRELEVANT, METRICS, PAGE, QUERIES, SUMMARY, UNJUDGED, OutputFolder
from autorel.comparison.judged_runs import JudgedRuns
from autorel.comparison.measures import Measure
from autorel.comparison.tables import irrelevant_table, query_table, slice_table
from autorel.errors import AutorelError
from autorel.pipeline.command import Result, command
from autorel.pipeline.inputs import files_of
from autorel.pipeline.judged_runs import read_runs
from autorel.pipeline.project import Project
from autorel.report.comparison import comparison_page, markdown, summary
from autorel.settings.compare import CompareSettings
from autorel.tables.writing import write_table

GATE_FAILED = 3


@command(CompareSettings)
def compare(settings: CompareSettings) -> Result:
    """Measure rankings by NDCG, say whether each beats the first, and find the causes.

    Files are written only with ``output``.

    Returns
    -------
    Result
        The contents of ``metrics.json``, and the tables ``queries``, ``causes`` and ``irrelevant``, with
        ``unjudged`` and ``labelled`` where there are such pairs. Its ``exit_status`` is 3 after a ``fail_on`` outcome.

    Examples
    --------
    >>> result = autorel.compare(runs={"old": old, "new": new}, labels=labels)
    >>> result["differences"]["new"]["outcome"]
    """
    project, by = Project(settings), settings.by or []
    measures = [Measure.parse(name, settings.k) for name in settings.measures or []]
    files = files_of(settings, "runs", "labels", "human", "queries", "products")
    folder = OutputFolder(str(settings.output), files) if settings.output else None
    judged = read_runs(project, max((measure.reach for measure in measures), default=0))
    _refuse_idle_keys(settings, judged)
    for column in by:
        require_column(judged.inputs.sources, column)
    if settings.run_queries_only:
        judged.keep_run_queries()
    judged.fill()
    if folder and judged.labelled is not None:  # First, since they may have cost money and what follows may fail.
        folder.keep_labels(judged.labelled)
    judged.require_overlap()
    criteria = Criteria(settings.level, settings.margin, settings.max_unjudged, settings.label_price)
    comparison = Comparison(judged, criteria, by, measures)
    metrics = comparison.metrics(project.runtime.spent, settings.fail_on or [])
    causes, unjudged = slice_table(comparison), judged.unjudged(settings.k)
    tables = {QUERIES: query_table(comparison), IRRELEVANT: irrelevant_table(judged)}
    tables[UNJUDGED] = judged.table(unjudged) if len(unjudged) else None
    page, text = comparison_page(comparison, metrics, tables[IRRELEVANT]), summary(metrics)
    if folder:
        for name, table in tables.items():
            folder.write(name, table)
        write_table(causes, folder.path / CAUSES, guard=not settings.verbatim)
        write_bytes(folder.path / METRICS, msgspec.json.format(msgspec.json.encode(metrics)))
        write_bytes(folder.path / PAGE, page.encode())
        write_bytes(folder.path / SUMMARY, markdown(metrics).encode())
        text += f"\nThe report is in {folder.path / PAGE}"
    tables |= {CAUSES: causes, "labelled": judged.labelled}
    named = {name.partition(".")[0]: table for name, table in tables.items() if table is not None}
    return Result(metrics, text, page, named, GATE_FAILED if metrics.gate and metrics.gate.failed else 0)


def _refuse_idle_keys(settings: CompareSettings, judged: JudgedRuns) -> None:
    if not judged.depth:
        reason = "with annotate=false" if judged.model else f"without a cascade in {settings.workdir}"
        settings.refuse(["depth"], reason)
        if not judged.inputs.labels:
            hint = WRONG_WORKDIR if judged.inputs.human else ""
            raise AutorelError(f"compare needs labels=, as in labels=graded.parquet, {reason}.{hint}")
    if settings.labels is None and settings.human is None:
        settings.refuse(["ignore", "grades"], "without labels= or human=")
    if len(judged.runs) < 2:
        settings.refuse(["fail_on", "margin"], "with a single run")
    if not judged.inputs.plans:
        settings.refuse(["price"], "without a pick=decisive queue in human=")
