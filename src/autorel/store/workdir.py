"""A work directory. Nothing in it is replaced until its successor is complete."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from autorel.atomic import flush, write_bytes
from autorel.data.ratings import HUMAN
from autorel.data.scores import Scores
from autorel.errors import AutorelError, suggest
from autorel.routing.router import VOTE_NAME
from autorel.settings.values import user_path
from autorel.store import documents
from autorel.store.cascades import Cascade, StageRef
from autorel.store.paid_answers import move_answers
from autorel.store.pins import pin, remove_if_free
from autorel.store.project import ProjectState
from autorel.store.stages import Stage
from autorel.tables.files import File

DIGEST = "[0-9a-f]" * 16
"""Matches a fingerprint, in a glob or a regular expression."""
OWN_FILES = {"project.json", "labels.parquet", "cascade.json", "answers.sqlite"}
OWN_FOLDERS = {
    "stages",
    "heldout",
    "inputs",
    "history",
    "report",
    "queues",
    "reviewed",
    "training",
    "sweeps",
    "jobs",
    "cache",
    "locks",
}


@contextmanager
def exclusively(path: Path, refusal: str) -> Iterator[None]:
    """Hold a lock that the system releases if the process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(path, blocking=False).acquire()
    except Timeout as error:
        raise AutorelError(refusal) from error
    with held:
        yield


def refuse_workdir_file(output: str | Path) -> None:
    """Refuse an output that would land on the files or folders that any work directory keeps for itself.

    Other names in a work directory, such as ``runs/main/graded.csv``, are the user's.
    """
    if (local := File.at(str(output)).local) is None:
        return
    path = local.resolve()
    for entry in (path, *path.parents):
        own = entry.name.lower() in OWN_FILES | OWN_FOLDERS  # Some file systems ignore case.
        if own and Workdir(entry.parent).exists():
            raise AutorelError(
                f"The work directory {entry.parent} keeps {entry.name} for itself, so {output} cannot be written. "
                "Choose another output."
            )


def check_stage_name(name: str) -> None:
    if not re.fullmatch(r'[^./\\:*?"<>|][^/\\:*?"<>|]*', name) or name in (VOTE_NAME, HUMAN):
        raise AutorelError(
            f"A stage cannot be called {name!r}. Take a name that suits a folder, other than vote or human."
        )


@dataclass(frozen=True)
class Workdir:
    root: Path

    @classmethod
    def at(cls, path: str | Path) -> "Workdir":
        """Open a work directory, and move paid answers out of its cache if an earlier release left them there."""
        workdir = cls(user_path(path))
        move_answers(workdir.cached_answers, workdir.answers)
        return workdir

    def exists(self) -> bool:
        """Whether autorel has stored anything here. Other tools write a project.json too, so that is not enough."""
        locked = (self.root / "locks").is_dir()
        return (
            self.has_cascade()
            or bool(self.stage_names())
            or (self.project.exists() and (locked or self.labels.exists()))
        )

    @property
    def project(self) -> Path:
        return self.root / "project.json"

    def state(self) -> ProjectState:
        state = documents.load(ProjectState, self.project) if self.project.exists() else ProjectState()
        state.scores, state.queries, state.products = map(self.relocated, (state.scores, state.queries, state.products))
        return state

    def input_copy(self, digest: str) -> Path:
        """Where a data frame with this digest is kept for later commands."""
        return self.root / "inputs" / f"{digest[:16]}.parquet"

    def holds_copy(self, path: str) -> bool:
        """Whether this is its own copy of the labels or of a data frame, and not a link to a file elsewhere."""
        real, own = Path(os.path.realpath(path)), Workdir(self.root.resolve())
        return real == own.labels or (real.parent == own.root / "inputs" and real.is_file())

    def relocated(self, paths: str | list[str] | None) -> str | list[str] | None:
        """Remembered paths, with those of copied data frames corrected in case the work directory has moved."""

        def now(path: str) -> str:
            match = re.search(rf"[/\\]inputs[/\\]({DIGEST})\.parquet$", path)
            return str(copy.absolute()) if match and (copy := self.input_copy(match[1])).exists() else path

        return now(paths) if isinstance(paths, str) else paths and list(map(now, paths))

    @property
    def labels(self) -> Path:
        return self.root / "labels.parquet"

    @property
    def queues(self) -> Path:
        return self.root / "queues"

    @property
    def reviewed(self) -> Path:
        return self.root / "reviewed"

    @property
    def report(self) -> Path:
        return self.root / "report"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def answers(self) -> Path:
        """What servers were paid to answer."""
        return self.root / "answers.sqlite"

    @property
    def cached_answers(self) -> Path:
        """Where earlier releases kept ``answers``."""
        return self.cache / "answers.sqlite"

    def training(self, name: str) -> Path:
        return self.root / "training" / name

    def lock(self, name: str, activity: str) -> AbstractContextManager[None]:
        return exclusively(self.root / "locks" / name, f"Another command is {activity} in {self.root}. Wait for it.")

    def stage_names(self) -> list[str]:
        return sorted(path.parent.name for path in self.root.glob("stages/*/stage.json"))

    def stage(self, name: str) -> Stage:
        if name not in (names := self.stage_names()):
            raise AutorelError(
                f"{self.root} has no trained stage {name}.{suggest(name, names)} Train it: autorel train stage={name}"
            )
        return Stage(self.root / "stages" / name)

    def stage_of(self, ref: StageRef) -> Stage:
        """The exact version of a stage that a cascade was tuned with, though it may have been retrained since."""
        if ref.fingerprint is None:
            raise AutorelError(
                f"The cascade in {self.root} was tuned on a score table, so it has no models. Train some: autorel fit"
            )
        for folder in (self._inside("stages", ref.name), self._retired(ref.name, ref.fingerprint)):
            if (folder / "stage.json").exists() and (stage := Stage(folder)).info.fingerprint == ref.fingerprint:
                return stage
        raise AutorelError(f"{self.root} has lost the version of {ref.name} that its cascade uses. Run autorel fit.")

    def stages_in(self, cascade: Cascade) -> list[Stage]:
        """The stages that a cascade asks, in order. Those of a score table have no folders, and are left out."""
        refs = [cascade.stages[index] for index in cascade.routing.rule.path]
        return [self.stage_of(ref) for ref in refs if ref.fingerprint]

    def trained_queries(self, cascade: Cascade) -> np.ndarray:
        """The hashes of the queries on which the cascade's stages were trained."""
        hashes = [stage.trained_queries() for stage in self.stages_in(cascade)]
        return np.concatenate([np.zeros(0, np.uint64), *hashes])

    def _retired(self, name: str, fingerprint: str) -> Path:
        return self._inside("history/stages", f"{name}-{fingerprint}")

    def _inside(self, folder: str, name: str) -> Path:
        """The path for a name that a stored file gave, which must not lead out of its folder."""
        if name in ("", ".", "..") or re.search(r"[/\\:\0]", name):
            raise AutorelError(f"{self.root} is damaged: {name!r} is not a file name. Make it again with autorel fit.")
        return self.root / folder / name

    def install_stage(self, made: Stage) -> Stage:
        """Move a complete stage into ``stages/``. Its predecessor stays for as long as a cascade needs it."""
        for path in made.folder.rglob("*"):
            flush(path)
        folder = self._inside("stages", made.info.name)
        if (folder / "stage.json").exists():
            retired = self._retired(made.info.name, Stage(folder).info.fingerprint)
            shutil.rmtree(retired, ignore_errors=True)
            retired.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(retired)
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        made.folder.rename(folder)
        flush(folder.parent)
        return Stage(folder)

    @property
    def _current(self) -> Path:
        return self.root / "cascade.json"

    @property
    def _previous(self) -> Path:
        return self.root / "history" / "cascade.json"

    def has_cascade(self) -> bool:
        return self._current.exists()

    def cascade(self) -> Cascade:
        if not self.has_cascade():
            raise AutorelError(f"{self.root} has no cascade. Make one with autorel fit, or name another workdir=.")
        return documents.load(Cascade, self._current)

    def previous_cascade(self) -> Cascade | None:
        return documents.load(Cascade, self._previous) if self._previous.exists() else None

    def _rows(self, name: str) -> Path:
        return self._inside("heldout", f"{name}.parquet")

    def held_out(self, cascade: Cascade) -> Scores:
        """The calibration and test rows, as scored when the cascade was tuned."""
        return Scores(documents.load_table(self._rows(cascade.rows)), cascade.names, len(cascade.grades))

    def keep_held_out(self, scores: Scores) -> str:
        sink = pa.BufferOutputStream()
        pq.write_table(scores.table, sink, use_dictionary=["query", "split"])
        content = sink.getvalue().to_pybytes()
        name = hashlib.sha256(content).hexdigest()[:16]
        write_bytes(self._rows(name), content)
        return name

    def _needed_by(self, cascade: Cascade) -> list[Path]:
        """The cascade's held-out rows, and where its stages go when they are replaced."""
        retired = [self._retired(ref.name, ref.fingerprint) for ref in cascade.stages if ref.fingerprint]
        return [self._rows(cascade.rows), *retired]

    def _pin_of(self, path: Path) -> Path:
        return self.root / "locks" / f"in-use-{path.name}"

    def pin(self, cascade: Cascade) -> ExitStack:
        """Stop refits from removing a cascade's stages and rows, until the result is closed."""
        held = ExitStack()
        for path in self._needed_by(cascade):
            pin(self._pin_of(path), held)
        return held

    def install_cascade(self, cascade: Cascade) -> None:
        """Put a cascade in use. The one that it replaces, if it answers differently, can be restored."""
        if self.has_cascade() and self.cascade().fingerprint != cascade.fingerprint:
            write_bytes(self._previous, self._current.read_bytes())
        documents.save(cascade, self._current)
        for name in ("report.html", "metrics.json", "predictions.parquet"):  # They describe the old cascade.
            (self.report / name).unlink(missing_ok=True)
        needed = {path for each in (cascade, self.previous_cascade()) if each for path in self._needed_by(each)}
        # Only names that autorel gives, since either folder could be a link to one with the user's own files.
        stored = {*self.root.glob(f"heldout/{DIGEST}.parquet"), *self.root.glob(f"history/stages/*-{DIGEST}")}
        for path in stored - needed:
            if remove_if_free(self._pin_of(path)):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
