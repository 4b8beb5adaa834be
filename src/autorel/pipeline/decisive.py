"""``review pick=decisive``: the next queue of an audit that settles a comparison."""

import numpy as np
import pyarrow as pa

from autorel.comparison.decisive import fingerprint, plan_audit, pool_pairs, queue_chances
from autorel.comparison.judged_runs import JudgedRuns
from autorel.console import say
from autorel.errors import AutorelError
from autorel.pipeline.judged_runs import graded_rows, read_runs
from autorel.pipeline.project import Project
from autorel.qrels.judgements import UNJUDGED, Judgements
from autorel.queues.grade_store import graded_queues
from autorel.queues.plans import has_plan, load_plan, plan_rows, queue_of, save_plan
from autorel.queues.queues import Queue, QueueInfo
from autorel.queues.responses import GradedQueue
from autorel.queues.reviewed_labels import ratings_by_pair
from autorel.settings.review import ReviewSettings
from autorel.stats import ROUNDING
from autorel.tables.text import pair_key

PAIRS = 300


def decisive_queue(project: Project[ReviewSettings]) -> tuple[Queue, int]:
    """The queue, and the number of pairs that were asked for."""
    settings, home, size = project.settings, project.home, _size(project.settings)
    judged = read_runs(project)
    files, scale = [*judged.inputs.labels, *judged.inputs.human], judged.grading.scale
    if judged.inputs.human:
        judged.labels = Judgements.read(files, judged.catalogue, scale)
    if len(judged.labels):
        judged.require_overlap(any_run=True)
    reviewed = graded_queues(home, scale)
    origins = [*graded_rows(project, files), *((each.queue, row) for each in reviewed for row in each.ratings)]
    prefix = fingerprint(judged)
    begun = {name: rows for name, rows in plan_rows(origins).items() if name.startswith(prefix)}
    if begun:
        name = max(begun, key=lambda name: len(begun[name]))
        plan = load_plan(home, name)
        say(f"This continues the audit of these runs, which has {len(set(begun[name])):,} grades.")
    else:
        pairs = pool_pairs(judged, settings.depth or settings.k)
        plan = plan_audit(judged, pairs, _known(judged, pairs, reviewed), settings.seed % 2**32)
        if has_plan(home, prefix):
            say("These runs have had a queue before. If people graded it, give it as human= to draw further pairs.")
        _require_text(plan)
        name = save_plan(home, plan, prefix)
        if spent := project.runtime.spent:
            say(f"Paid stages cost ${spent:.4g}.")

    waiting = plan["known"].to_numpy() == UNJUDGED
    waiting[begun.get(name, [])] = False
    for each in judged.inputs.plans:  # Some of its pairs may have been graded outside the audit.
        if each.source.file.plain_name.stem == name:
            waiting &= judged.by_people(judged.catalogue.pairs(each.source)) == UNJUDGED
    if not len(rows := np.flatnonzero(waiting)[:size]):
        raise AutorelError("People have graded every pair of this comparison. Only more queries can narrow it now.")
    info = QueueInfo.without_goal("decisive", scale, plan=name)
    return queue_of(plan, info, rows, queue_chances(plan, rows[-1])[rows]), size


def _size(settings: ReviewSettings) -> int:
    if settings.budget is None:
        settings.refuse(["price"], "without budget=")
        return settings.size or PAIRS
    affordable = int(min(settings.budget / settings.label_price * (1 + ROUNDING), 2**31))
    if not affordable:
        raise AutorelError(f"budget={settings.budget:g} buys no label at ${settings.label_price:g} each. Raise it.")
    return min(affordable, settings.size or affordable)


def _known(judged: JudgedRuns, pairs: np.ndarray, reviewed: list[GradedQueue]) -> np.ndarray:
    """People's grades for the pairs: in the labels, or else from queues that were taken back."""
    grades = {key: ratings.median for key, ratings in ratings_by_pair(reviewed).items()}
    earlier = [
        grades.get(pair_key(query, title), UNJUDGED) if title else UNJUDGED
        for query, title, *_ in judged.texts(pairs, strict=False)
    ]
    return np.where((known := judged.by_people(pairs)) == UNJUDGED, earlier, known)


def _require_text(plan: pa.Table) -> None:
    ungraded = plan.filter(plan["known"].to_numpy() == UNJUDGED)
    for column, key, enough in (("query", "queries", all), ("title", "products", any)):
        if column not in plan.column_names or not enough(ungraded[column].to_pylist()):
            raise AutorelError(f"Some results have no {column} for people to read. Give the text with {key}=FILE.")
