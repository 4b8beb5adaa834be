"""A project's labelled pairs, from wherever its ``data`` key points."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import say
from autorel.data.demo import GRADES, generate
from autorel.data.grades import ESCI, WANDS, Scale
from autorel.data.labels import Labelled, to_labelled
from autorel.data.public import read_esci, read_wands
from autorel.data.splits import CALIBRATION, MIN_POOLED_QUERIES, SPLITS, TEST, TRAIN, require_enough
from autorel.errors import AutorelError
from autorel.pipeline.pooling import pooled, should_pool, unseen_by
from autorel.pipeline.project import Project, as_list
from autorel.qrels.inputs import read_input
from autorel.qrels.lookups import Lookups
from autorel.qrels.ratings import Ratings
from autorel.queues.grade_store import reviewed_queues, with_reviewed
from autorel.stages.kind import kind_of
from autorel.store.labels import load_labels, save_labels
from autorel.store.project import DataSpec
from autorel.store.stages import Stage
from autorel.tables.files import File, find_files
from autorel.tables.formats import TREC_QRELS
from autorel.tables.reading import concatenate, format_of, read_table
from autorel.tables.text import query_hashes


class Dataset:
    """``labelled`` has the data's own labels and those that came back from review.

    It keeps the ids, these ``fields``, and those that any stored stage reads. ``trains`` is true if the command may
    train a stage.
    """

    def __init__(self, project: Project, fields: Sequence[str] = (), trains: bool = False) -> None:
        trained: list[Stage] = []
        for stage in map(project.stage, project.stage_names()):
            with suppress(AutorelError):  # This command may be replacing a damaged stage.
                kind = kind_of(stage)
                fields = [*fields, *kind.reads]
                if kind.trains:
                    trained.append(stage)
        self.project, self._own = project, _read(project, fields)
        # These were trained on another scale, and are only calibrated onto these labels.
        borrowed = [stage for stage in trained if stage.scale.is_rescaled(self._own.scale)]
        pool = should_pool(self._own, project.home, [stage for stage in trained if stage not in borrowed], trains)
        labelled = pooled(self._own, project.home) if pool else with_reviewed(self._own, project.home)
        if not trains:
            labelled = unseen_by(borrowed, labelled)
        self.labelled = self._checked_pool(labelled) if pool else self._checked_splits(labelled, trains)
        pa.default_memory_pool().release_unused()  # Free the table that the file was read into.

    def _checked_splits(self, labelled: Labelled, trains: bool) -> Labelled:
        splits = pc.index_in(labelled.table["split"], pa.array(SPLITS)).to_numpy()
        require_enough(labelled.table["query"].to_pylist(), splits, [TRAIN] * trains + [CALIBRATION, TEST])
        counts = ", ".join(f"{(splits == index).sum():,} {name}" for index, name in enumerate(SPLITS))
        kind = "generated" if labelled.generated else "labelled"
        say(f"{len(splits):,} {kind} pairs ({counts}), graded {labelled.scale}.")
        return labelled

    def _checked_pool(self, labelled: Labelled) -> Labelled:
        """With ``data=none``, no label is used until there are enough to measure a stage."""
        rows = labelled.rows("calibration")
        queries = len(np.unique(query_hashes(rows["query"].to_pylist())))
        if queries >= MIN_POOLED_QUERIES:
            say(f"{len(rows):,} labelled pairs of {queries:,} queries, graded {labelled.scale}, all cross-validated.")
            return labelled
        lack = f"Too few queries: {queries} have grades that can measure a stage, and that takes {MIN_POOLED_QUERIES}."
        if len(self._own.table):
            raise AutorelError(f"{lack} Label more queries, or start with data=none stage=prompted.")
        if len(labelled.table):
            say(f"{lack} Have more graded, with review pick=decisive or pick=random.")
        return replace(self._own, pooled=True)

    def keep(self) -> None:
        """Copy the labels into the work directory, which then needs nothing outside it."""
        save_labels(self._own, self.project.out.labels)


def _read(project: Project, fields: Sequence[str]) -> Labelled:
    """The data's own labels, from its source or else from the work directory's copy."""
    state, settings = project.state, project.settings
    reviewed = None if state.data and state.data.name != "none" else next(reviewed_queues(project.home), None)
    if state.data is None and reviewed:
        state.data = DataSpec("none")
    if state.data is None:
        say("No data is named, so this uses the generated demo catalogue. Name yours with data.path=FILE.")
        state.data = DataSpec("demo")
    data = state.data
    if data.name not in ("file", "none"):
        settings.refuse(["encoding", "columns.query", "columns.label"], f"with data={data.name}")
    if data.name == "none":
        if not (scale := project.scale or (reviewed and reviewed.scale)):
            raise AutorelError("data=none needs the grades from worst to best, as in grades=[Bad,Fair,Good].")
        state.grades = list(scale.names)
        return Labelled.empty(scale)
    changed = settings.sets("data", "queries", "products", "columns", "grades", "ignore", "encoding")
    if not changed and (reason := _why_unavailable(data) or _why_missing(state.queries, state.products)):
        say(f"{reason}, so this uses the work directory's copy of the labels.")
        project.note_sources("data.path", str(project.home.labels.absolute()))
        return load_labels(project.home.labels)
    for key, paths in (("data.path", data.path), ("queries", state.queries), ("products", state.products)):
        project.note_sources(key, paths)
    return _read_source(data, project, fields)


def _read_source(data: DataSpec, project: Project, fields: Sequence[str]) -> Labelled:
    state = project.state
    grades: tuple[str, ...] | None = None
    source, folder, lookups = data.name, data.path and str(data.path), project.lookups(always=True)
    if data.name == "demo":
        table, grades = generate(data.queries, data.vague), GRADES
    elif data.name == "esci":
        table, grades = read_esci(folder or None, data.locale), ESCI
    elif data.name == "wands":
        table, grades = read_wands(folder or None), WANDS
    elif files := find_files(data.path or project.labels, "data"):
        table = concatenate([_read_file(file, project, lookups) for file in files])
        source = ", ".join(file.name for file in files[:3])
    else:
        raise AutorelError("Name the labelled file with data.path=FILE, or from Python give the data frame again.")
    if data.name != "file":
        table = lookups.join(table, source)
    scale = project.scale or (Scale(grades) if grades else None)
    labelled = to_labelled(table, state.columns, scale, state.ignore, source, data.name == "demo", fields)
    return labelled if data.name == "file" else replace(labelled, fixed_splits=True)


def _read_file(file: File, project: Project, lookups: Lookups) -> pa.Table:
    """A table or TREC qrels, with the text and other columns of its ids."""
    columns, encoding = project.state.columns, project.state.encoding
    needs = lookups.needs(columns, "query", "title", "label")
    if format_of(file, needs, encoding) is not TREC_QRELS:
        return lookups.join(read_table([file], needs, encoding), file.name)
    source = read_input(file, columns, encoding, "labels")
    lookups.require_both(file.name)
    table = source.table.select(["query_id", "product_id", "label"])
    if (scale := project.scale) and not scale.numbers:  # Qrels cannot hold names, so 0 stands for the worst.
        grades = Ratings(source, ["label"], project.state.ignore).encode(scale)[:, 0]
        table = table.set_column(2, "label", scale.decode(grades))
    table = table.rename_columns([columns.names(role)[0] for role in table.column_names])
    return lookups.join(table, file.name)


def _why_unavailable(data: DataSpec) -> str | None:
    if not data.path:
        return "The data frame was not given again" if data.name == "file" else None
    return _why_missing(data.path)


def _why_missing(*paths: str | list[str] | None) -> str | None:
    for name in (name for each in paths for name in as_list(each)):
        file = File.at(name)
        if not file.system.exists(file.path) and not file.system.glob(file.path):
            return f"{name} is not there"
    return None
