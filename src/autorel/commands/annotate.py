"""``autorel annotate``: label files."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta

from autorel.bounds import Share
from autorel.commands.project import Project
from autorel.commands.settings import load_settings
from autorel.console import say
from autorel.data.files import find_files, refuse_overwrite
from autorel.data.writing import check_writable, output_format
from autorel.errors import require
from autorel.jobs.bulk import Task, run_job
from autorel.jobs.labeller import Labeller
from autorel.store.workdir import refuse_workdir_file


def run(given: Mapping[str, str]) -> None:
    settings = load_settings("annotate", given)
    project, dry = Project(settings), settings.typed("dry_run", bool)
    memory, on_ray = project.memory, settings.typed("engine", Literal["local", "ray"]) == "ray"
    settings.refuse(["grades", "columns.query_id", "columns.product_id"], "in annotate")
    settings.refuse([] if settings["known"] else ["columns.label", "ignore"], "without known=")
    settings.refuse(["device", "workers", "dry_run"] if on_ray else ["ray"], f"with engine={settings['engine']}")
    task = Task(
        inputs=find_files(settings.required("input", "pairs.csv")),
        output=settings["output"] if dry else settings.required("output", "graded.parquet"),
        known=find_files(settings["known"]) if settings["known"] else [],
        columns=memory.columns,
        ignore=memory.ignore,
        encoding=memory.encoding,
        min_confidence=settings.typed("min_confidence", Share | None),
        chunk_rows=settings.typed("chunk_rows", Annotated[int, Meta(ge=1, le=10_000_000)]),
        verbatim=settings.typed("verbatim", bool),
    )
    if task.output:
        output_format(task.output)
        refuse_overwrite(task.output, [*task.inputs, *task.known])
        refuse_workdir_file(task.output)
        check_writable(task.output)
    labeller = Labeller(project.home, project.machine)
    if labeller.cascade.generated:
        say("This cascade learnt from the generated demo catalogue, so its grades mean nothing for real products.")
    if dry:
        from autorel.jobs.forecast import forecast

        forecast(task, labeller.rechecked())
    elif on_ray:
        require("ray", "ray", "engine=ray")
        from autorel.jobs.cluster import Cluster

        run_job(task, labeller, settings.typed("restart", bool), settings.typed("ray", Cluster).score)
    else:
        run_job(task, labeller.rechecked(), settings.typed("restart", bool))
