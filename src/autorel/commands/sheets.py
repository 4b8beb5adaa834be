"""The files and grades of ``compare`` and ``export``, from their settings."""

from collections.abc import Sequence
from dataclasses import replace

from autorel.bounds import Amount
from autorel.commands.project import Project
from autorel.commands.settings import Settings
from autorel.data.files import File, find_files
from autorel.errors import AutorelError
from autorel.ranking.grading import Grading, choose_scale
from autorel.ranking.ratings import Ratings
from autorel.ranking.runs import Order
from autorel.ranking.sheets import PRODUCT, QUERY, Sheet, read_sheet
from autorel.ranking.trec import QRELS, RUN
from autorel.review.queues import restored
from autorel.routing.walk import VOTE_NAME

LAYOUTS = {"runs": RUN, "labels": QRELS, "human": QRELS, "input": QRELS}
SIDES = {"queries": [QUERY], "products": [PRODUCT]}


def files_of(settings: Settings, *keys: str) -> list[File]:
    return [file for key in keys if settings[key] for file in find_files(settings[key])]


def sheets_of(project: Project, key: str) -> list[Sheet]:
    memory, sides = project.memory, SIDES.get(key, [QUERY, PRODUCT])
    files = files_of(project.settings, key)
    sheets = [read_sheet(file, memory.columns, memory.encoding, LAYOUTS.get(key), sides) for file in files]
    # A review queue may have been through a spreadsheet, which turns the id 007 into 7.
    if LAYOUTS.get(key) is QRELS:
        return [replace(each, table=restored(each.table, project.home)) for each in sheets]
    return sheets


def order_of(settings: Settings, runs: Sequence[Sheet]) -> Order:
    for key in ("score", "rank"):
        if settings[key] and not any(sheet.holds(settings[key]) for sheet in runs if not sheet.trec):
            raise AutorelError(f"{key}={settings[key]} would have no effect, as no table in runs= has that column.")
    return Order(settings["score"], settings["rank"])


def refuse_idle_keys(project: Project, sheets: Sequence[Sheet]) -> None:
    """A column that is named but nowhere found is a slip, and falling back on another would hide it."""
    settings, columns = project.settings, project.memory.columns
    for role in vars(columns):
        names, key = columns.names(role), f"columns.{role}"
        if key in settings.given and not any(sheet.holds(*names) for sheet in sheets if not sheet.trec):
            raise AutorelError(f"{key}={settings.given[key]} would have no effect, as no table has that column.")
    if all(sheet.file.format in ("parquet", "xlsx") for sheet in sheets):
        settings.refuse(["encoding"], "without a text file")


def grading_of(project: Project, ratings: Sequence[Ratings]) -> Grading:
    settings, scale = project.settings, project.scale
    gains = settings.typed("gains", list[Amount] | None)
    if not (scale and settings.sets("grades")):
        cascade = project.home.cascade() if project.home.has_cascade() else None
        stages = [*(stage.name for stage in cascade.stages), VOTE_NAME] if cascade else []
        scale = choose_scale(ratings, cascade.scale if cascade else scale, len(gains) if gains else None, stages)
    return Grading.of(scale, gains, settings["relevant"])
