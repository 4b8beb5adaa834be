"""The runs and labels that ``compare`` and ``review pick=decisive`` both start from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autorel.comparison.cascade_labels import CascadeLabels
from autorel.comparison.judged_runs import AuditPlan, Inputs, JudgedRuns
from autorel.console import say
from autorel.errors import AutorelError
from autorel.pipeline.inputs import grading_of, order_of, refuse_idle_keys, sources_of
from autorel.pipeline.project import Project
from autorel.qrels.grading import Grading
from autorel.qrels.inputs import InputTable
from autorel.qrels.ratings import Ratings, human_ratings, model_ratings
from autorel.queues.grade_store import grades_path, reviewed_queues
from autorel.queues.plans import PLAN_ROW, load_plan, plan_path, plan_rows
from autorel.queues.queues import ID, LABEL, WITH_SUGGESTIONS, Queue, QueueIndex
from autorel.settings.compare import RunSettings
from autorel.store import documents
from autorel.tables.columns import Columns
from autorel.tables.files import File

LABELLING = ("device", "workers", "max_dollars")
NOT_RANDOM = (*WITH_SUGGESTIONS, "suspect", "disputed")


def read_runs(project: Project[RunSettings], reach: int = 0) -> JudgedRuns:
    """Read the inputs, and label nothing yet. Each query keeps its first ``depth`` results, or ``reach`` if more."""
    settings, ignore = project.settings, project.state.ignore
    settings.require("runs", "[old.run,new.run]")
    runs, named = sources_of(project, "runs"), settings.sets("columns.label")
    model = _cascade_for(runs, project)
    has_cascade = model is not None
    if not has_cascade or not settings.annotate:
        reason = "with annotate=false" if has_cascade else f"without a cascade in {settings.workdir}"
        settings.refuse([*LABELLING, "annotate"] if settings.annotate else LABELLING, reason)
    depth, k = settings.depth or settings.k, settings.k
    if depth < k:
        raise AutorelError(f"depth={depth} would leave part of the top {k} unjudged. Give {k} or more.")

    labels = [model_ratings(each, ignore, named, settings.human is not None) for each in sources_of(project, "labels")]
    human = [human_ratings(source, ignore) for source in sources_of(project, "human")]
    texts = sources_of(project, "queries"), sources_of(project, "products")
    inputs = Inputs(runs, labels, human, *texts, order_of(settings, runs))
    refuse_idle_keys(project, inputs.sources)
    if human and not any(each.spellings for each in human):
        raise AutorelError(f"{human[0].source.file.name} has no grades yet. People put theirs under {LABEL!r}.")
    origins = graded_rows(project, human)
    if audited := [origin for origin in origins if origin[0].info.plan]:
        inputs = _with_audits(project, inputs, audited)
        grading = Grading.of(audited[-1][0].scale, settings.gains, settings.relevant)
    elif settings.command == "compare" and any(queue.info.pick in NOT_RANDOM for queue, _ in origins):
        raise AutorelError("The pairs in human= were not drawn at random, so they are no audit. Give them as labels=.")
    elif labels or human or has_cascade or project.scale:
        grading = grading_of(project, [*labels, *human])
    else:
        hint = " If nothing is graded yet, list the grades with grades=[…]." if settings.command == "review" else ""
        raise AutorelError(
            f"{settings.command} needs labels=, as in labels=graded.parquet, without a cascade in {settings.workdir}."
            + hint
        )
    labelled_depth = depth if has_cascade and settings.annotate else None
    return JudgedRuns(inputs, grading, k, model, labelled_depth, max(depth, reach))


def _cascade_for(runs: Sequence[InputTable], project: Project[RunSettings]) -> CascadeLabels | None:
    """The work directory's cascade, unless it starts from a judge whose column no run has."""
    if not project.home.has_cascade():
        return None
    model = CascadeLabels(project.home, project.runtime)
    if (columns := model.starts_from()) and not any(run.holds(*columns) for run in runs):
        if project.settings.annotate:
            say(f"The cascade in {project.home.root} is not used, since no run has its column {columns[0]}.")
        return None
    return model


def graded_rows(project: Project[RunSettings], files: Sequence[Ratings]) -> list[tuple[Queue, int]]:
    """The queue and row behind each graded row of those files that are filled queues."""
    index = QueueIndex(project.home)
    origins: list[tuple[Queue, int]] = []
    for file in (file for file in files if file.source.holds(ID)):
        graded = np.array([bool(label.strip()) for label in file.labels])[file.codes].any(1)
        origins += filter(None, map(index.find, file.source.strings(ID).filter(graded).to_pylist()))
    return origins


def _with_audits(project: Project[RunSettings], inputs: Inputs, origins: list[tuple[Queue, int]]) -> Inputs:
    """An audit's grades are labels like any other person's. Earlier rounds that ``review`` took back join them."""
    home, given = project.home, {queue.name for queue, _ in origins}
    reached = {name: max(rows) + 1 for name, rows in plan_rows(origins).items()}
    labels = [*inputs.labels, *inputs.human]
    for queue in reviewed_queues(home):
        is_earlier = queue.info.plan in reached and queue.rows[PLAN_ROW][0].as_py() < reached[queue.info.plan]
        if is_earlier and queue.name not in given:
            path = grades_path(home, queue)
            labels.append(human_ratings(InputTable(File.at(str(path)), documents.load_table(path), Columns()), []))
    plans = [
        AuditPlan(InputTable(File.at(str(plan_path(home, name))), load_plan(home, name), Columns()), rows)
        for name, rows in reached.items()
    ]
    return replace(inputs, labels=labels, human=[], plans=plans)
