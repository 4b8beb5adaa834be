"""What a stored stage was made from: its arguments, its queries and its teachers."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from autorel.data.labels import Labelled
from autorel.settings.base import flatten, within
from autorel.settings.values import parse_arguments, parse_value
from autorel.store import documents
from autorel.store.stages import Stage, StageInfo
from autorel.tables.text import query_hashes
from autorel.tables.writing import write_table

ORIGIN_KEYS = ("stage", "experiment", "seed", "teacher", "unlabelled")


def stored_keys(stage: Stage) -> dict[str, Any]:
    """The keys that ask for a stored stage again."""
    keys = {key: parse_value(key, typed) for key, typed in parse_arguments(stage.info.origin).items()}
    # Format 1 could store one of Hydra's interpolations, which stands for the value that it had in training.
    trained = dict(flatten(stage.info.recipe, "stage."))
    for key, value in keys.items():
        interpolated = str(value).startswith("${")
        if not within(key, ORIGIN_KEYS) or (interpolated and key not in trained):
            raise documents.damaged(stage.folder / "stage.json", f"its origin cannot set {key}")
        keys[key] = trained[key] if interpolated else value
    return keys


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


def teachers_first(names: list[str], infos: Mapping[str, StageInfo], bases: Mapping[str, str | None] = {}) -> list[str]:
    """Sort stages so that each comes after its teachers, by the number of their direct and indirect teachers.

    ``bases`` names the stage that each is built on, if any.
    """

    def rank(name: str) -> tuple[bool, float]:
        if (base := bases.get(name)) and not bases.get(base):
            return True, rank(base)[1] + 0.5
        return name in infos and bool(infos[name].teachers), len(all_teachers(name, infos) | {name})

    return sorted(names, key=rank)


def retrained_teachers(name: str, infos: Mapping[str, StageInfo]) -> list[str]:
    """Teachers that have changed since they taught.

    A teacher that also learns from this stage is left out, as is the stage itself, or ``fit`` would retrain for ever.
    """
    return [
        teacher
        for teacher, version in infos[name].teachers.items()
        if teacher in infos and infos[teacher].version != version and name not in all_teachers(teacher, infos)
    ]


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
