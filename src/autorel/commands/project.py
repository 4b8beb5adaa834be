"""What a work directory remembers, with a command's own settings laid over it."""

import secrets
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from autorel.bounds import Amount, Count
from autorel.commands.settings import Settings
from autorel.console import say
from autorel.data.columns import Columns
from autorel.data.grades import Scale
from autorel.routing.target import Target
from autorel.scoring.serving import Machine
from autorel.store import documents
from autorel.store.stages import Stage
from autorel.store.workdir import Workdir

DATA = ("data", "columns", "grades", "ignore", "encoding", "price_hour", "scores")
ROUTING = (*DATA, "stages", "costs", "target")
GOALS = ("accuracy", "max_drop", "cost")


def absolute(path: Any) -> Any:
    """A path, or a list of them, that means the same from any folder."""
    if isinstance(path, list):
        return [absolute(each) for each in path]
    return path if path is None or "://" in path else str(Path(path).expanduser().absolute())


class Project:
    """``home`` is read from, and ``out`` is written to. They differ only in a sweep's trial."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.home = self.out = Workdir.at(settings.required("workdir", "runs/main"))
        if settings.values.get("trial") and settings.typed("trial", bool):
            self.out = Workdir(self.home.root / "sweeps" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
        self.memory = self.home.memory()
        if "data" in settings.values:
            self._lay_project_keys()
        if "columns" in settings.values:
            self._lay_table_keys()

    def _lay_table_keys(self) -> None:
        settings, memory = self.settings, self.memory
        named = {role: name for role, name in settings["columns"].items() if settings.sets(f"columns.{role}")}
        settings.typed("columns", Columns)
        memory.columns = Columns(**(vars(memory.columns) | named))
        for key, kind in (("grades", list[str] | None), ("ignore", list[str] | None), ("encoding", str)):
            if settings.sets(key):
                setattr(memory, key, settings.typed(key, kind))
        memory.ignore = memory.ignore or []

    def _lay_project_keys(self) -> None:
        settings, memory = self.settings, self.memory
        if settings.sets("data"):
            data = settings["data"] | ({"path": absolute(settings["data.path"])} if "path" in settings["data"] else {})
            if not memory.data or memory.data["name"] != data["name"]:
                memory.columns, memory.grades, memory.ignore = Columns(), None, []
            elif "data" not in settings.given:
                data = memory.data | {key: value for key, value in data.items() if settings.sets(f"data.{key}")}
            memory.data = data
            self.leave_scores()
        if settings.sets("scores"):
            memory.scores, memory.stages = absolute(settings["scores"]), None
        if settings.sets("stages"):
            memory.stages = settings.typed("stages", list[str] | None)
        if settings.sets("price"):
            memory.price_hour, memory.costs = settings.typed("price.hour", Amount | None), {}
        asked = {key: settings.typed(f"target.{key}", float | None) for key in settings["target"]}
        kept = (
            {}
            if settings.sets(*(f"target.{goal}" for goal in GOALS))
            else {g: getattr(memory.target, g) for g in GOALS}
        )
        if not settings.sets("target.confidence"):
            kept["confidence"] = memory.target.confidence
        memory.target = Target(**(asked | kept))

    def leave_scores(self) -> None:
        """Go back from a score table to trained stages."""
        if self.memory.scores:
            self.memory.scores, self.memory.costs = None, {}
            self.memory.stages = self.memory.stages if self.settings.sets("stages") else None

    @property
    def scale(self) -> Scale | None:
        return Scale(tuple(self.memory.grades)) if self.memory.grades else None

    @cached_property
    def machine(self) -> Machine:
        limits = {"workers": Count | None, "max_dollars": Amount | None}
        given = {key: self.settings.typed(key, kind) for key, kind in limits.items() if key in self.settings.values}
        return Machine(self.settings.typed("device", str), self.home.cache, **given)

    def stage_names(self) -> list[str]:
        return sorted({*self.home.stage_names(), *self.out.stage_names()})

    def stage(self, name: str) -> Stage:
        return (self.out if name in self.out.stage_names() else self.home).stage(name)

    def remember(self, fields: tuple[str, ...]) -> None:
        """Store some of the settings, once the step that used them has succeeded."""
        kept = msgspec.structs.replace(self.home.memory(), **{name: getattr(self.memory, name) for name in fields})
        documents.save(kept, self.out.project)
        if self.out != self.home:
            say(f"This trial is in {self.out.root}.")
