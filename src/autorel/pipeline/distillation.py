"""A teacher's calibrated probabilities on unlabelled pairs, for ``train teacher=…``."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from autorel.console import say
from autorel.data.labels import Labelled
from autorel.data.pairs import TITLE_FIELDS, Pairs, with_fields
from autorel.errors import AutorelError
from autorel.inference.answers import route_in_chunks
from autorel.inference.known import Known
from autorel.inference.labeller import Labeller
from autorel.pipeline.lineup import scored
from autorel.pipeline.project import Project
from autorel.pipeline.teaching import ask_judge
from autorel.routing.calibrators import Temperature
from autorel.routing.search import Sweep
from autorel.routing.target import Target
from autorel.routing.tuning import Tuner
from autorel.settings.values import parse_arguments, parse_value
from autorel.stages.heldout import score_with_progress
from autorel.stages.kind import fields_read, kind_of
from autorel.store.cascades import sample_of
from autorel.store.stages import Stage
from autorel.store.workdir import Workdir
from autorel.tables.reading import read_table
from autorel.training.rows import TrainingRows, distillation_pairs
from autorel.training.upkeep import leaked_query, record_teachers


def teach(
    teacher: str,
    unlabelled: str | list[str],
    project: Project,
    labelled: Labelled,
    student: str,
    waiting: Collection[str] | None = None,
) -> tuple[TrainingRows, list[Stage]]:
    """The rows that the teacher graded, and the teacher's stages. ``fit`` has yet to update those in ``waiting``."""
    if teacher != "cascade":
        stages = [project.stage(teacher)]
    else:
        stages = [] if waiting is None else _renewed_stages(project, labelled, student, waiting)
    teachers = stages or project.home.stages_in(project.home.cascade())
    if not teachers:
        raise AutorelError("The cascade was tuned on a score table, so it cannot teach. Use autorel fit judges=[…].")
    if (query := leaked_query(teachers, labelled)) is not None:
        remedy = f"autorel train stage={teachers[0].info.name}" if stages else "autorel fit"
        raise AutorelError(
            f"The teacher {teacher} was trained on calibration or test queries, such as {query!r}, and would pass "
            f"them on to {student}. Retrain it first: {remedy}"
        )
    pairs = _read_unlabelled(unlabelled, project, labelled, [*fields_read(map(kind_of, teachers)), TITLE_FIELDS])
    noisy = len(stages) == 1 and not kind_of(stages[0]).trains
    if noisy:
        targets = ask_judge(stages[0], labelled, project.runtime, pairs)
    elif stages:
        targets = _ask_stages(stages, labelled, project, pairs)
    else:
        targets = _ask_cascade(Labeller.load(project.home, project.runtime), labelled, pairs)
    kept = np.flatnonzero(~np.isnan(targets).any(1))
    if not len(kept):
        raise AutorelError(f"The teacher {teacher} could grade none of the unlabelled pairs. Try them with annotate.")
    table = with_fields(pa.table({"query": pairs.queries, "title": pairs.titles}), pairs.fields)
    return TrainingRows(table, kept, targets[kept].astype(np.float32), noisy), teachers


def read_pairs(unlabelled: str | list[str], project: Project, fields: Sequence[str]) -> Pairs:
    state, lookups = project.state, project.lookups(fields)
    for key, paths in (("unlabelled", unlabelled), ("queries", state.queries), ("products", state.products)):
        project.note_sources(key, paths)
    table = read_table(unlabelled, lookups.needs(state.columns, "query", "title"), state.encoding)
    return Pairs.read(lookups.join(table, "unlabelled="), state.columns, fields)


def _read_unlabelled(unlabelled: str | list[str], project: Project, labelled: Labelled, fields: list[str]) -> Pairs:
    pairs = read_pairs(unlabelled, project, fields)
    rows = {pair[:2]: row for row, pair in enumerate(pairs)}
    queries, titles = distillation_pairs(list(pairs.queries), list(pairs.titles), labelled)
    kept = [rows[pair] for pair in zip(queries, titles, strict=True)]
    say(f"{len(kept):,} of the {len(pairs):,} unlabelled pairs can teach; the rest repeat or have held-out queries.")
    if not kept:
        raise AutorelError("No unlabelled pair is left to learn from. Give pairs that are not among the labelled ones.")
    return pairs.take(kept)


def _renewed_stages(project: Project, labelled: Labelled, student: str, waiting: Collection[str]) -> list[Stage]:
    """The stages that teach in place of an outdated cascade, or none if the cascade in use is up to date."""
    in_use, taught = project.home.stages_in(project.home.cascade()), project.stage(student).info.teachers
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


def _ask_cascade(labeller: Labeller, labelled: Labelled, pairs: Pairs) -> np.ndarray:
    if not labeller.cascade.scale.same_as(labelled.scale):
        raise AutorelError(f"The cascade grades {labeller.cascade.scale}, and the data has {labelled.scale}.")
    # The pairs are distinct, so none is left out.
    chunks = route_in_chunks(labeller, pairs, Known(), "Asking the cascade")
    return np.vstack([routed.routing.distributions(len(labelled.scale)) for _, routed in chunks])


def _ask_stages(stages: list[Stage], labelled: Labelled, project: Project, pairs: Pairs) -> np.ndarray:
    """One stage is scaled by a temperature. Several are tuned as a cascade, which is not put in use."""
    line_up, by_name = scored(project, labelled, stages).cheapest_first(), {each.info.name: each for each in stages}
    sample = sample_of(line_up.scores.of_split("calibration"), line_up.members)

    def ask(index: int, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.zeros((0, len(labelled.scale)))
        stage = by_name[line_up.members[index].name]
        scorer, asked = project.runtime.open(stage), pairs.select(kind_of(stage).reads).take(rows)
        return labelled.scale.stretched(score_with_progress(scorer, asked, f"Asking {stage.info.name}"))

    if len(stages) == 1:
        return Temperature().fit(sample.probabilities[0], sample.labels).distribution(ask(0, np.arange(len(pairs))))
    policy = Tuner(sample, "fused", None, Sweep()).tune(Target()).policy
    return policy.start(len(pairs)).run(ask).distributions(len(labelled.scale))


def complete_students(workdir: Workdir) -> None:
    """Record the teachers of students that were stored without them. Call this before any stage is retrained."""
    for name in workdir.stage_names():
        with suppress(AutorelError):  # The stage is damaged or its teacher has gone, which training may be mending.
            student = workdir.stage(name)
            teacher = parse_value("teacher", parse_arguments(student.info.origin).get("teacher", "null"))
            if isinstance(teacher, str) and not student.info.teachers:
                stages = workdir.stages_in(workdir.cascade()) if teacher == "cascade" else [workdir.stage(teacher)]
                record_teachers(student, stages)
