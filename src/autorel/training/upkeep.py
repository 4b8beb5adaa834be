"""Whether a stored stage must be trained again, and how to bring it up to date where it need not be."""

import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from autorel.data.labels import Labelled
from autorel.errors import AutorelError
from autorel.store import documents
from autorel.store.stages import Stage, StageInfo, digest_files
from autorel.tables.text import query_hashes
from autorel.tables.writing import write_table
from autorel.training.recipe import SAME_WEIGHTS, Recipe


def leaked_query(stages: Iterable[Stage], labelled: Labelled) -> str | None:
    """A calibration or test query that shaped one of the stages, if there is any."""
    queries = labelled.rows("calibration", "test")["query"].unique().to_pylist()
    leaked = np.isin(query_hashes(queries), trained_queries(stages))
    return queries[leaked.argmax()] if leaked.any() else None


def trained_queries(stages: Iterable[Stage]) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *(stage.trained_queries() for stage in stages)]))


def all_teachers(name: str, infos: Mapping[str, StageInfo]) -> set[str]:
    """A stage's teachers, their teachers, and so on."""
    found: set[str] = set()
    waiting = [name]
    while waiting:
        info = infos.get(waiting.pop())
        new = set(info.teachers) - found if info else set()
        found |= new
        waiting += new
    return found


def teachers_first(names: list[str], infos: Mapping[str, StageInfo]) -> list[str]:
    """A student has all of its teacher's teachers and one more, so their number gives the order."""
    return sorted(
        names, key=lambda name: (name in infos and bool(infos[name].teachers), len(all_teachers(name, infos) | {name}))
    )


def retrained_teachers(name: str, infos: Mapping[str, StageInfo]) -> list[str]:
    """Teachers that have changed since they taught.

    One that learns from the stage in turn does not count, nor does the stage itself: they would never catch up.
    """
    return [
        teacher
        for teacher, version in infos[name].teachers.items()
        if teacher in infos and infos[teacher].version != version and name not in all_teachers(teacher, infos)
    ]


def why_stale(
    stage: Stage, digests: Collection[str], base: str, labelled: Labelled, infos: Mapping[str, StageInfo]
) -> str | None:
    """Why a stage must be made again, or None. ``digests`` and ``base`` describe what is asked for now."""
    info = stage.info
    if info.inputs not in digests:
        return "its settings or training rows have changed"
    if base and info.base and base != info.base:
        return "the weights in its stage.model folder have changed"
    if teachers := retrained_teachers(info.name, infos):
        return f"its teacher {teachers[0]} has changed"
    if leaked_query([stage], labelled) is not None:
        return "it learnt from queries that are now held out"
    try:
        stage.check_model()
    except AutorelError:
        return "its stored model is damaged"
    return None


def restated(info: StageInfo, recipe: Recipe, origin: list[str]) -> StageInfo:
    """A stage's record with the settings that do not shape its weights. Serving it differently makes a new version."""
    settings = {key: getattr(recipe, key) for key in SAME_WEIGHTS}
    if settings.items() <= info.recipe.items():
        return info
    changed = msgspec.structs.replace(info, recipe=info.recipe | settings, origin=origin)
    if recipe.serve != info.recipe["serve"]:
        changed.trained_as, changed.fingerprint = info.version, digest_files([], info.version + recipe.serve)
    return changed


def copy_unexported(stage: Stage, info: StageInfo, folder: Path) -> Stage:
    """The same weights without exports or scores. The original stays whole for the cascade in use."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(stage.folder, folder, symlinks=True, ignore=shutil.ignore_patterns("engines", stage.scores.name))
    documents.save(info, folder / "stage.json")
    return Stage(folder)


def record_teachers(student: Stage, teachers: list[Stage]) -> None:
    """Complete a student that was stored without a record of its teachers, taking them to be as they are now."""
    write_table(pa.table({"hash": trained_queries([student, *teachers])}), student.trained_on)
    versions = {teacher.info.name: teacher.info.version for teacher in teachers}
    documents.save(msgspec.structs.replace(student.info, teachers=versions), student.folder / "stage.json")
