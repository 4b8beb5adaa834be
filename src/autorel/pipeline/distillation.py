"""A teacher's calibrated probabilities on unlabelled pairs, for ``train teacher=…``."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np
import pyarrow as pa

from autorel.console import progress, say
from autorel.data.labels import Labelled
from autorel.errors import AutorelError
from autorel.inference.labeller import Labeller
from autorel.pipeline.lineup import dollars_per_million
from autorel.pipeline.project import Project
from autorel.routing.calibrators import Temperature
from autorel.routing.crossfit import Sample
from autorel.routing.search import Sweep
from autorel.routing.target import Target
from autorel.settings.values import parse_arguments, parse_value
from autorel.stages.heldout import score_held_out, score_with_progress
from autorel.stages.runtime import Runtime
from autorel.store.stages import Stage
from autorel.store.workdir import Workdir
from autorel.tables.reading import read_table
from autorel.tables.text import query_groups
from autorel.training.rows import TrainingRows, teachable
from autorel.training.upkeep import leaked_query, record_teachers

CHUNK = 8192


def teach(
    teacher: str,
    unlabelled: str | list[str],
    project: Project,
    labelled: Labelled,
    student: str,
    waiting: Collection[str] | None = None,
) -> tuple[TrainingRows, list[Stage]]:
    """The taught rows, and the stages that taught them. ``fit`` gives the stages ``waiting`` for their turn."""
    state = project.state
    table = read_table(unlabelled, state.columns.needs("query", "title"), state.encoding)
    queries, titles = teachable(*state.columns.pairs(table), labelled)
    say(f"{len(queries):,} of the {len(table):,} unlabelled pairs can teach; the rest repeat or have held-out queries.")
    if not queries:
        raise AutorelError("No unlabelled pair is left to learn from. Give pairs that are not among the labelled ones.")
    if teacher != "cascade":
        stages = [project.stage(teacher)]
    else:
        stages = [] if waiting is None else _renewed_stages(project, labelled, student, waiting)
    teachers = stages or _stages_in_use(project.home)
    if (query := leaked_query(teachers, labelled)) is not None:
        remedy = f"autorel train stage={teachers[0].info.name}" if stages else "autorel fit"
        raise AutorelError(
            f"The teacher {teacher} was trained on calibration or test queries, such as {query!r}, and would pass "
            f"them on to {student}. Retrain it first: {remedy}"
        )
    if stages:
        targets = _ask_stages(stages, labelled, project.runtime, queries, titles)
    else:
        targets = _ask_cascade(Labeller.load(project.home, project.runtime), labelled, queries, titles)
    kept = np.flatnonzero(~np.isnan(targets).any(1))
    if not len(kept):
        raise AutorelError(f"The teacher {teacher} could grade none of the unlabelled pairs. Try them with annotate.")
    return TrainingRows(pa.table({"query": queries, "title": titles}), kept, targets[kept].astype(np.float32)), teachers


def _stages_in_use(workdir: Workdir) -> list[Stage]:
    cascade = workdir.cascade()
    return [workdir.stage_of(cascade.stages[index]) for index in cascade.routing.rule.path]


def _renewed_stages(project: Project, labelled: Labelled, student: str, waiting: Collection[str]) -> list[Stage]:
    """The stages that teach in place of an outdated cascade, or none if the cascade in use is up to date."""
    in_use, taught = _stages_in_use(project.home), project.stage(student).info.teachers
    versions = taught | {stage.info.name: stage.info.version for stage in in_use}
    ready = {name: project.stage(name) for name in project.stage_names() if name != student and name not in waiting}
    changed = any(
        name in waiting or (name in ready and ready[name].info.version != version)
        for name, version in [*taught.items(), *versions.items()]
    )
    if not changed and leaked_query(in_use, labelled) is None:
        return []
    names = versions.keys() & ready.keys() or set(project.home.cascade().names) & ready.keys()
    if names:
        say(f"The cascade in use is out of date, so {student} learns from the present {', '.join(sorted(names))}.")
    return [ready[name] for name in sorted(names)]


def _ask_cascade(labeller: Labeller, labelled: Labelled, queries: list[str], titles: list[str]) -> np.ndarray:
    if not labeller.cascade.scale.same_as(labelled.scale):
        raise AutorelError(f"The cascade grades {labeller.cascade.scale}, and the data has {labelled.scale}.")
    pieces = []
    with progress("Asking the cascade", len(queries)) as update:
        for start in range(0, len(queries), CHUNK):
            routing = labeller.route(queries[start : start + CHUNK], titles[start : start + CHUNK])
            pieces.append(routing.distributions(len(labelled.scale)))
            update(start + CHUNK, "")
    return np.vstack(pieces)


def _ask_stages(
    stages: list[Stage], labelled: Labelled, runtime: Runtime, queries: list[str], titles: list[str]
) -> np.ndarray:
    """One stage is scaled by a temperature. Several are tuned as a cascade, which is not put in use."""
    from autorel.routing.tuning import Tuner

    def ask(stage: Stage, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.zeros((0, len(labelled.scale)))
        pairs = [queries[row] for row in rows], [titles[row] for row in rows]
        return score_with_progress(runtime.open(stage), *pairs, f"Asking {stage.info.name}")

    scored = [(stage, *score_held_out(stage, labelled, runtime)) for stage in stages]
    scored.sort(key=lambda each: dollars_per_million(each[2], None))
    stages, held_out = [each[0] for each in scored], np.stack([each[1] for each in scored])
    rows = labelled.rows("calibration", "test")
    usable = (rows["split"].to_numpy() == "calibration") & ~np.isnan(held_out).any((0, 2))
    held_out, rows = held_out[:, usable], rows.filter(usable)
    labels = rows["label"].to_numpy()
    if len(stages) == 1:
        return Temperature().fit(held_out[0], labels).distribution(ask(stages[0], np.arange(len(queries))))
    costs = np.array([dollars_per_million(each[2], None) for each in scored])
    sample = Sample(held_out, labels, query_groups(rows["query"].to_pylist()), costs)
    policy = Tuner(sample, "fused", None, Sweep()).tune(Target()).policy
    routing = policy.start(len(queries))
    for index in policy.rule.path:
        routing.give(index, ask(stages[index], routing.waiting(index)))
    routing.finish()
    return routing.distributions(len(labelled.scale))


def complete_students(workdir: Workdir) -> None:
    """Record the teachers of students that were stored without them. Call this before any stage is retrained."""
    for name in workdir.stage_names():
        with suppress(AutorelError):  # The stage is damaged or its teacher has gone, which training may be mending.
            student = workdir.stage(name)
            teacher = parse_value("teacher", parse_arguments(student.info.origin).get("teacher", "null"))
            if isinstance(teacher, str) and not student.info.teachers:
                record_teachers(student, _stages_in_use(workdir) if teacher == "cascade" else [workdir.stage(teacher)])
