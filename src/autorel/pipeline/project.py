"""What a work directory remembers, with a command's own settings laid over it."""

import os
import secrets
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Final

import msgspec

from autorel.console import say
from autorel.data.grades import Scale
from autorel.pipeline.presets import options, preset, split
from autorel.qrels.inputs import PRODUCT, QUERY
from autorel.qrels.lookups import Lookups
from autorel.routing.target import Target
from autorel.settings.base import RuntimeSettings, TableSettings
from autorel.settings.project import CascadeSettings, ProjectSettings, RoutingSettings
from autorel.settings.values import checked_struct, names_a_file, user_path
from autorel.stages.runtime import Runtime, SourceTable
from autorel.store import documents
from autorel.store.project import DataSpec
from autorel.store.stages import Stage, StageInfo
from autorel.store.workdir import Workdir
from autorel.tables.columns import Columns
from autorel.tables.files import Frame, find_files
from autorel.tables.writing import write_table

DATA_FIELDS = ("data", "queries", "products", "columns", "grades", "ignore", "encoding", "price_hour", "scores")
ROUTING_FIELDS = (*DATA_FIELDS, "stages", "costs", "target", "presets")
GOALS = ("accuracy", "max_drop", "cost")


def absolute(path: Any) -> Any:
    """The absolute form of a path, or of each in a list. None if there is a data frame among them."""
    if isinstance(path, list | tuple):
        return None if None in (paths := list(map(absolute, path))) else paths
    if not isinstance(path, str | os.PathLike):
        return None
    return path if "://" in str(path) else str(user_path(path).absolute())


def as_list(paths: str | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


class Project[S: TableSettings]:
    """``home`` is read from, and ``out`` is written to. They differ only in a sweep's trial.

    ``labels`` are the labelled files or data frames that this command was given, if any.
    """

    def __init__(self, settings: S) -> None:
        self.settings: Final = settings
        self.home = self.out = Workdir.at(settings.require("workdir", "runs/main"))
        self.state = self.home.state()
        self.labels: Any = None
        if isinstance(settings, ProjectSettings):
            if settings.trial:
                name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
                self.out = Workdir(self.home.root / "sweeps" / name)
            self._apply_data_keys(settings)
        if isinstance(settings, RoutingSettings):
            self._apply_routing_keys(settings)
        self.state.columns = Columns(**{**vars(self.state.columns), **settings.columns})
        for key in filter(settings.sets, ("grades", "ignore", "encoding")):
            setattr(self.state, key, getattr(settings, key))
        self.state.ignore = self.state.ignore or []

    def _apply_data_keys(self, settings: ProjectSettings) -> None:
        state, data = self.state, settings.data
        settings.refuse([] if settings.command == "fit" else ["price.judges"], f"in {settings.command}; give it to fit")
        if "hour" in settings.price:
            state.price_hour, state.costs = settings.price["hour"], {}
        if isinstance(data, Mapping):
            self._apply_data(data)
        for key in filter(settings.sets, ("queries", "products")):
            setattr(state, key, self.stored_paths(getattr(settings, key), key))

    def _apply_data(self, data: Mapping[str, Any]) -> None:
        state = self.state
        name, changes = split(data, "file")
        # A bare word that names no file is taken for a preset, so that a slip in one gets the list of choices.
        if not (isinstance(name, str) and (name in options("data") or (name.isalnum() and not names_a_file(name)))):
            name, changes = "file", changes | {"path": name}
        self.labels = changes.get("path")
        values = preset("data", {**changes, "preset": name}, name)
        spec = checked_struct("data", values | {"path": absolute(values.get("path"))}, DataSpec)
        # Other data has other columns and grades. The first labels of a project that had none keep its grades.
        first_labels = state.data and state.data.name == "none" and spec.name == "file"
        if (not state.data or state.data.name != spec.name) and not first_labels:
            state.columns, state.grades, state.ignore = Columns(), None, []
            state.queries = state.products = None
        state.data = spec
        self.leave_scores()

    def _apply_routing_keys(self, settings: RoutingSettings) -> None:
        state = self.state
        if isinstance(settings, CascadeSettings) and settings.sets("scores"):
            state.scores, state.stages = self.stored_paths(settings.scores, "scores"), None
        if settings.sets("stages"):
            state.stages = settings.stages
        new_goal = any(goal in settings.target for goal in GOALS)
        kept = {"confidence": state.target.confidence} if new_goal else vars(state.target)
        state.target = Target(**{**kept, **settings.target})
        if settings.target and state.has_fixed_thresholds:
            del state.presets["thresholds"]  # Fixed thresholds leave a target nothing to choose.
        for group in filter(settings.sets, ("router", "calibrator", "thresholds")):
            choice = getattr(settings, group)
            state.presets[group] = choice if "preset" in choice else state.presets.get(group, {}) | choice

    def stored_paths(self, tables: Any, key: str) -> Any:
        """Absolute paths at which a later command will find these tables. A data frame is copied here first."""
        if tables is None or (paths := absolute(tables)):
            return tables and paths
        paths = []
        for file in find_files(tables, key):
            if isinstance(file, Frame):
                write_table(file.table, copy := self.home.input_copy(file.digest()))
            paths.append(copy if isinstance(file, Frame) else file.name)
        return absolute(paths if len(paths) > 1 else paths[0])

    def lookups(self, fields: Sequence[str] = (), always: bool = False) -> Lookups:
        """The tables of ``queries=`` and ``products=``, from this command or else from the work directory.

        Remembered ones are joined only to a table that lacks text or one of the ``fields``, unless ``always``.
        """
        settings, state = self.settings, self.state
        remembered = {entity: getattr(state, entity.key) for entity in (QUERY, PRODUCT)}
        given = {entity: getattr(settings, entity.key) for entity in remembered if settings.sets(entity.key)}
        return Lookups((remembered if always else {}) | given, remembered, state.columns, state.encoding, fields)

    def note_sources(self, key: str, paths: str | list[str] | None) -> None:
        """Record that pairs come from these tables, so that no stored stage sends them to its server unasked."""
        given = self.settings.sets(key.partition(".")[0])
        for path in as_list(paths):
            if not self.home.holds_copy(path):
                self.runtime.sources.append(SourceTable(key, path, given))

    def leave_scores(self) -> None:
        """Go back from a score table to trained stages."""
        if self.state.scores:
            self.state.scores, self.state.costs = None, {}
            self.state.stages = self.state.stages if self.settings.sets("stages") else None

    @property
    def scale(self) -> Scale | None:
        return Scale(tuple(self.state.grades)) if self.state.grades else None

    @cached_property
    def runtime(self) -> Runtime:
        settings = self.settings
        if isinstance(settings, RuntimeSettings):
            return Runtime(settings.device, self.home.cache, settings.workers, settings.max_dollars)
        return Runtime(settings.device if isinstance(settings, ProjectSettings) else "auto", self.home.cache)

    def stage_names(self) -> list[str]:
        return sorted({*self.home.stage_names(), *self.out.stage_names()})

    def stage(self, name: str) -> Stage:
        return (self.out if name in self.out.stage_names() else self.home).stage(name)

    def stage_infos(self) -> dict[str, StageInfo]:
        return {name: self.stage(name).info for name in self.stage_names()}

    def remember(self, fields: tuple[str, ...]) -> None:
        """Store some of the settings, once the step that used them has succeeded."""
        kept = msgspec.structs.replace(self.home.state(), **{name: getattr(self.state, name) for name in fields})
        documents.save(kept, self.out.project)
        if self.out != self.home:
            say(f"This trial is in {self.out.root}.")
