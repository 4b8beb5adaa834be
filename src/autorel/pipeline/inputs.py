"""The files and grades that a command's settings name."""

from collections.abc import Sequence
from dataclasses import replace

from autorel.errors import AutorelError
from autorel.pipeline.project import Project
from autorel.qrels.grading import Grading, choose_scale
from autorel.qrels.inputs import InputTable, read_input
from autorel.qrels.ratings import Ratings
from autorel.qrels.runs import RunOrder
from autorel.queues.queues import restored
from autorel.routing.router import VOTE_NAME
from autorel.settings.compare import JudgementSettings
from autorel.store.workdir import refuse_workdir_file
from autorel.tables.files import File, find_files, refuse_overwrite
from autorel.tables.writing import check_writable


def check_output(output: str, inputs: Sequence[File]) -> None:
    """Refuse an output that would replace an input or a work directory's own file, or that cannot be written."""
    refuse_overwrite(output, inputs)
    refuse_workdir_file(output)
    check_writable(output)


def files_of(settings: JudgementSettings, *keys: str) -> list[File]:
    return [file for key in keys for file in find_files(getattr(settings, key), key)]


def sources_of(project: Project[JudgementSettings], key: str) -> list[InputTable]:
    """The files of a key. Any key but ``runs``, ``queries`` and ``products`` gives labels."""
    state, content = project.state, key if key in ("runs", "queries", "products") else "labels"
    sources = [read_input(file, state.columns, state.encoding, content) for file in files_of(project.settings, key)]
    # A review queue may have been through a spreadsheet, which turns the id 007 into 7.
    if content == "labels":
        return [replace(each, table=restored(each.table, project.home, each.file.name)) for each in sources]
    return sources


def order_of(settings: JudgementSettings, runs: Sequence[InputTable]) -> RunOrder:
    for key, name in (("score", settings.score), ("rank", settings.rank)):
        if name and not any(source.holds(name) for source in runs if not source.trec):
            raise AutorelError(f"{key}={name} would have no effect, as no table in runs= has that column.")
    return RunOrder(settings.score, settings.rank)


def refuse_idle_keys(project: Project[JudgementSettings], sources: Sequence[InputTable]) -> None:
    """Refuse a ``columns.*`` key whose column no file has: falling back on the usual name would hide a typo."""
    settings, columns = project.settings, project.state.columns
    for role in vars(columns):
        names, key = columns.names(role), f"columns.{role}"
        if key in settings.given and not any(source.holds(*names) for source in sources if not source.trec):
            raise AutorelError(f"{key}={settings.given[key]} would have no effect, as no table has that column.")
    if all(source.file.format in ("parquet", "xlsx") for source in sources):
        settings.refuse(["encoding"], "without a text file")


def grading_of(project: Project[JudgementSettings], ratings: Sequence[Ratings]) -> Grading:
    """The grades of ``grades=``, or else those that the labels and the work directory show, with their gains."""
    settings, scale, gains = project.settings, project.scale, project.settings.gains
    if not (scale and settings.sets("grades")):
        cascade = project.home.cascade() if project.home.has_cascade() else None
        stages = [*(stage.name for stage in cascade.stages), VOTE_NAME] if cascade else []
        scale = choose_scale(ratings, cascade.scale if cascade else scale, len(gains) if gains else None, stages)
    return Grading.of(scale, gains, settings.relevant)
