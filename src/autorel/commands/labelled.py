"""A project's labelled pairs, from wherever its ``data`` key points."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from autorel.bounds import Count
from autorel.commands.project import Project
from autorel.console import say
from autorel.data.demo import GRADES, generate
from autorel.data.files import File
from autorel.data.grades import ESCI, WANDS, Scale
from autorel.data.labels import Labelled, to_labelled
from autorel.data.public import read_esci, read_wands
from autorel.data.reading import read_table
from autorel.data.splits import CALIBRATION, SPLITS, TEST, TRAIN, require_enough
from autorel.data.writing import write_table
from autorel.errors import AutorelError
from autorel.review.returned import with_reviewed
from autorel.store import documents

DEMO: dict[str, Any] = {"name": "demo", "queries": 1500}


class Source:
    """``labelled`` has the data's own labels and those that came back from review."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self._own = _read(project)
        self.labelled = with_reviewed(self._own, project.home)
        table = self.labelled.table
        splits = pc.index_in(table["split"], pa.array(SPLITS)).to_numpy()
        require_enough(table["query"].to_pylist(), splits, (TRAIN, CALIBRATION, TEST))
        pa.default_memory_pool().release_unused()  # The file's own table.
        counts = ", ".join(f"{(splits == index).sum():,} {name}" for index, name in enumerate(SPLITS))
        kind = "generated" if self.labelled.generated else "labelled"
        say(f"{len(table):,} {kind} pairs ({counts}), graded {self.labelled.scale}.")

    def keep(self) -> None:
        """Copy the labels into the work directory, which then needs nothing outside it."""
        about = json.dumps({"grades": self._own.scale.names, "generated": self._own.generated})
        write_table(self._own.table.replace_schema_metadata({"autorel": about}), self.project.out.labels)


def _read(project: Project) -> Labelled:
    memory, settings = project.memory, project.settings
    if memory.data is None:
        say("No data is named, so this uses the generated demo catalogue. Name yours with data.path=FILE.")
        memory.data = DEMO
    name, path = memory.data["name"], memory.data.get("path")
    if name != "file":
        settings.refuse(["encoding", "columns.query", "columns.label"], f"with data={name}")
    if path and not settings.sets("data", "columns", "grades", "ignore", "encoding") and (gone := _gone(path)):
        say(f"{gone} is not there, so this uses the work directory's copy of the labels.")
        table = documents.load_table(project.home.labels)
        about = json.loads(table.schema.metadata[b"autorel"])
        return Labelled(table, Scale(tuple(about["grades"])), about["generated"])

    grades: tuple[str, ...] | None = None
    if name == "demo":
        count = settings.typed("data.queries", Count) if settings.sets("data") else None
        table, grades = generate(count or memory.data["queries"]), GRADES
    elif name == "esci":
        table, grades = read_esci(path, memory.data["locale"]), ESCI
    elif name == "wands":
        table, grades = read_wands(path), WANDS
    elif path:
        table = read_table(path, memory.columns.needs("query", "title", "label"), memory.encoding)
    else:
        raise AutorelError("Name the labelled file with data.path=FILE.")
    source = ", ".join(path) if isinstance(path, list) else path or name
    scale = project.scale or (Scale(grades) if grades else None)
    return to_labelled(table, memory.columns, scale, memory.ignore, source, generated=name == "demo")


def _gone(path: str | list[str]) -> str | None:
    for name in [path] if isinstance(path, str) else path:
        file = File.at(name)
        if not file.system.exists(file.path) and not file.system.glob(file.path):
            return name
    return None
