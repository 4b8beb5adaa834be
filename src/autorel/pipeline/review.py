"""``review``: send pairs to people, and take their grades back."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import cast

import numpy as np
from msgspec import structs

from autorel.data.grades import Scale
from autorel.data.labels import Labelled
from autorel.data.pairs import IDS, Pairs
from autorel.data.splits import TRAIN
from autorel.errors import AutorelError
from autorel.pipeline.command import Result, command
from autorel.pipeline.decisive import decisive_queue
from autorel.pipeline.judges import stored_judges
from autorel.pipeline.project import Project
from autorel.queues.agreement import agreement, agreement_lines, disputes
from autorel.queues.audit import findings, queue_info
from autorel.queues.grade_store import grades_path, store_grades, stored
from autorel.queues.informative import MAX_QUERIES, informative_rows
from autorel.queues.label_picks import graded_by_people, label_queue
from autorel.queues.picking import Picker
from autorel.queues.queue_files import blank_table, config_of, require_new, write_queue
from autorel.queues.queues import LABEL, UNJUDGED, Pick, Queue, QueueInfo
from autorel.queues.responses import read_responses
from autorel.settings.review import ReviewSettings
from autorel.settings.values import as_typed
from autorel.stages.column import ColumnStage
from autorel.stages.kind import fields_read, kind_of
from autorel.store import documents
from autorel.store.workdir import Workdir
from autorel.tables.files import File, find_files
from autorel.tables.text import as_text, pair_key, query_groups, query_hashes
from autorel.tables.writing import output_format

PAIRS, QUERIES = 200, 50
OF_LABELS = ("suspect", "disputed")
DECISIVE_KEYS = [
    *("runs", "labels", "human", "queries", "products", "gains", "score", "rank", "k", "depth", "budget", "price"),
    *("annotate", "device", "workers", "max_dollars"),
]


@command(ReviewSettings)
def review(settings: ReviewSettings) -> Result:
    """Write a queue of pairs for people to grade, or take their grades back.

    Returns
    -------
    Result
        For a new queue, its number of ``pairs`` and ``queries``, and the table ``queue``, whose ``label`` column
        people fill in. For filled queues, the ``files`` that now hold their grades, and for each file its raters'
        ``agreement``: ``pairs``, ``share``, ``alpha``, ``by_rater`` and the number of ``disputes``.

    Examples
    --------
    >>> autorel.review(graded, output="queue.csv")
    >>> autorel.review(pick="decisive", runs={"old": old, "new": new}, labels=labels, output="queue.csv")
    >>> autorel.review(pick="suspect", output="queue.csv")
    >>> autorel.review(filled="queue.csv")
    """
    settings.refuse(["relevant"], "in review")
    pick = "decisive" if settings.runs is not None and not settings.sets("pick") else settings.pick
    if pick == "decisive" and settings.filled is None:
        settings.refuse(["input", "rater"], "with pick=decisive")
        return _send(Project(settings), pick)
    settings.refuse(DECISIVE_KEYS, "without pick=decisive" if settings.filled is None else "with filled=")
    settings.refuse(["columns.label"], f"in review, which takes people's grades in a column {LABEL!r}")
    if settings.filled is not None:
        settings.refuse(["input", "output", "pick", "size", "seed", "columns", "grades", "verbatim"], "with filled=")
        return _receive(Project(settings))
    if pick in OF_LABELS:
        unused = ["input", "ignore", "rater", "columns", "grades", "encoding"]
        reason = f"with pick={pick}, which reads the work directory's labels"
        settings.refuse([*unused, "seed"] if pick == "disputed" else unused, reason)
        return _send(Project(settings), pick)
    if settings.input is not None:
        settings.refuse(["ignore", "rater"], "without filled=")
        return _send(Project(settings), pick)
    raise AutorelError("review needs input=graded.parquet output=queue.csv to write a queue, or filled=queue.csv.")


def _send(project: Project[ReviewSettings], pick: Pick) -> Result:
    settings, home = project.settings, project.home
    output = settings.require("output", "queue.csv")
    require_new(output)
    if output_format(output) not in ("csv", "tsv"):
        settings.refuse(["verbatim"], "outside CSV and TSV files")
    if pick in OF_LABELS:
        size = settings.size or PAIRS
        queue = label_queue(home, pick, size, settings.seed % 2**32)
    else:
        queue, size = decisive_queue(project) if pick == "decisive" else _picked_queue(project)
    queue.save(home)
    write_queue(queue, output, guard=not settings.verbatim)

    queries = query_groups(queue.rows["query"].to_pylist()).max() + 1
    which = {
        "uncertain": "pairs of training queries, the least confident first,",
        "informative": f"pairs of {queries:,} queries, the most informative first,",
        "suspect": "pairs whose labels may be wrong, the most suspect first,",
        "disputed": "pairs that raters dispute, the widest disputes first,",
        UNJUDGED: "unjudged pairs",
        "random": "random pairs",
        "decisive": "decisive pairs",
        "queries": f"pairs of {queries:,} random queries that no stage trained on",
    }
    lines = [f"Wrote {len(queue.rows):,} {which[queue.info.pick]} to {output}."]
    if (queries if pick == "queries" else queue.rows["weight"].to_numpy().sum()) < size:
        lines[0] += " There are no more." if pick in OF_LABELS else " The input has no more."
    workdir = _workdir_key(settings)
    if config := config_of(output):
        lines.append(f"Import it into a Label Studio project whose labelling config is {config}, and export JSON.")
    else:
        lines.append(f"People put one of {queue.scale} in the column {LABEL!r}.")
    if pick == "decisive":
        lines.append("They should work from the top: any first part of the queue is a valid audit.")
    if pick == "decisive" and not config:
        lines.append(f"Then give compare the same runs and labels, and human={as_typed(output)}{workdir}")
    else:
        lines.append(f"Then: autorel review filled={'export.json' if config else as_typed(output)}{workdir}")
    blank = blank_table(queue)
    return Result({"pairs": len(blank), "queries": int(queries)}, "\n".join(lines), tables={"queue": blank})


def _workdir_key(settings: ReviewSettings) -> str:
    return f" workdir={as_typed(settings.workdir)}" if settings.sets("workdir") else ""


def _picked_queue(project: Project[ReviewSettings]) -> tuple[Queue, int]:
    """A queue from the rows of ``input``, and the number of pairs or queries that were asked for."""
    settings, home, pick = project.settings, project.home, project.settings.pick
    size = settings.size or (QUERIES if pick == "queries" else PAIRS)
    files, info = find_files(settings.input, "input"), _queue_info(project, pick)
    cascade = home.cascade() if home.has_cascade() else None
    drawn = max(size, MAX_QUERIES) if pick == "informative" else size
    picker = Picker(pick, drawn, settings.seed % 2**32, Scale(tuple(info.grades)), project.state.columns)
    picker.named = [role for role in vars(picker.columns) if f"columns.{role}" in settings.given]
    if pick == "uncertain":
        picker.judged = {pair_key(query, title) for query, title, *_ in graded_by_people(home)}
        picker.checked = not cascade or cascade.checked
        if not (cascade and cascade.folds):  # On cross-validated labels, every query trains.
            picker.usable = _training_queries(home, picker.scale)
    elif pick == "queries" and cascade:
        trained = home.trained_queries(cascade)
        picker.usable = lambda queries: ~np.isin(query_hashes(queries), trained)
    judges = [cast(ColumnStage, kind_of(project.stage(name))) for name in stored_judges(project)]
    picker.judges = fields_read(judges)
    rows = picker.choose(files, _encoding(settings, files))
    for judge in judges:  # A stored queue cannot be corrected, so refuse a cell now that the next fit would refuse.
        judge.read(Pairs.stored(rows, judge.reads))
    if pick == "informative":
        rows = informative_rows(rows, home, size)
    for role in IDS:
        if (key := f"columns.{role}") in settings.given and role not in rows.column_names:
            raise AutorelError(f"{key}={settings.given[key]} would have no effect, as the input has no such ids.")
    unjudged = pick in ("uncertain", "random") and not picker.graded_
    return Queue(structs.replace(info, pick=UNJUDGED) if unjudged else info, rows), size


def _training_queries(workdir: Workdir, scale: Scale) -> Callable[[list[str]], np.ndarray]:
    """A test for the queries that the next fit would train on. Hard pairs of the others would go unused."""
    labelled = Labelled.empty(scale)
    if workdir.labels.exists():
        labelled = Labelled(documents.load_table(workdir.labels).group_by(["query", "split"]).aggregate([]), scale)
    return lambda queries: labelled.splits_of(queries) == TRAIN


def _queue_info(project: Project[ReviewSettings], pick: Pick) -> QueueInfo:
    """Pairs can go to people before there is a cascade, if the grades are known."""
    if project.home.has_cascade():
        if not (project.scale and project.scale.same_as(project.home.cascade().scale)):
            project.settings.refuse(["grades"], "in review, which takes the cascade's grades")
        return queue_info(project.home, pick)
    if not project.scale:
        raise AutorelError(
            f"{project.home.root} has no cascade. Name another workdir=, or list the grades with grades=[…]."
        )
    return QueueInfo.without_goal(pick, project.scale)


def _receive(project: Project[ReviewSettings]) -> Result:
    home, files = project.home, find_files(project.settings.filled, "filled")
    in_use = home.cascade().fingerprint if home.has_cascade() else None
    encoding, rater = _encoding(project.settings, files), as_text(project.settings.rater)
    lines, paths, agreements = [], [], []
    for graded in read_responses(files, home, project.state.ignore, encoding, rater):
        everyone = store_grades(home, graded) if graded.responses else stored(home, graded.queue)
        lines += [*findings(everyone, in_use), *agreement_lines(everyone)]
        agreements.append(asdict(agreement(everyone)) | {"disputes": (disputed := len(disputes(everyone)))})
        if disputed:
            settle = f"autorel review pick=disputed output=disputes.csv{_workdir_key(project.settings)}"
            lines.append(f"On {disputed:,} pairs no grade has a majority. To have them settled: {settle}")
        paths.append(path := str(grades_path(home, graded.queue)))
        if graded.queue.info.pick in ("queries", "decisive"):
            lines.append(f"To correct a comparison with them, give compare human={as_typed(path)}")
        elif graded.queue.info.pick == UNJUDGED:
            lines.append(f"To compare with them, add {as_typed(path)} to compare's labels=.")
    return Result({"files": paths, "agreement": agreements}, "\n".join(lines))


def _encoding(settings: ReviewSettings, files: Sequence[File]) -> str:
    """The remembered encoding is the labelled data's, and does not apply: autorel wrote these files as UTF-8."""
    if all(file.format in ("parquet", "xlsx") for file in files):
        settings.refuse(["encoding"], "without a text file")
    return settings.encoding
