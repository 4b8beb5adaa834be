"""``annotate``: label files or a data frame."""

from typing import Any

from autorel.console import say
from autorel.errors import require
from autorel.inference.answers import annotate_table
from autorel.inference.known_files import KnownFiles, UnusedGrades
from autorel.inference.labeller import Labeller
from autorel.inference.outputs import Output
from autorel.jobs.bulk import JobSpec, run_job
from autorel.pipeline.command import Result, command
from autorel.pipeline.project import Project
from autorel.settings.annotate import AnnotateSettings
from autorel.store.workdir import refuse_workdir_file
from autorel.tables.files import find_files, refuse_overwrite
from autorel.tables.frames import as_arrow
from autorel.tables.writing import check_writable, output_format


@command(AnnotateSettings)
def annotate(settings: AnnotateSettings) -> Any:
    """Label pairs with the cascade. For many small calls, load an `Annotator` once.

    Returns
    -------
    data frame or Result
        For a data frame with no ``output``, a copy with ``grade``, ``confidence`` and ``stage``.
        Otherwise, the job's counts.

    Examples
    --------
    >>> graded = autorel.annotate(frame)
    >>> autorel.annotate("logs/*.csv.gz", output="graded.parquet")
    """
    project, on_ray = Project(settings), settings.engine == "ray"
    settings.refuse(["grades", "columns.query_id", "columns.product_id"], "in annotate")
    settings.refuse(["columns.label", "ignore"] if settings.known is None else [], "without known=")
    settings.refuse(["device", "workers", "dry_run"] if on_ray else ["ray"], f"with engine={settings.engine}")
    in_memory = hasattr(settings.input, "__arrow_c_stream__") and not (settings.output or on_ray or settings.dry_run)
    state = project.state
    job = JobSpec(
        inputs=[] if in_memory else find_files(settings.require("input", "pairs.csv"), "input"),
        output=str(settings.output or "")
        if settings.dry_run or in_memory
        else settings.require("output", "graded.parquet"),
        known=KnownFiles(settings.known, state.columns, state.ignore, state.encoding),
        columns=state.columns,
        encoding=state.encoding,
        answers=Output(settings.min_confidence, settings.probabilities, settings.decide),
        chunk_rows=settings.chunk_rows,
        verbatim=settings.verbatim,
        unused=UnusedGrades(project.home) if settings.known is None else None,
    )
    if job.output:
        output_format(job.output)
        refuse_overwrite(job.output, [*job.inputs, *job.known.files])
        refuse_workdir_file(job.output)
        check_writable(job.output)
    labeller = Labeller(project.home, project.runtime)
    if labeller.cascade.generated:
        say("This cascade learnt from the generated demo catalogue, so its grades mean nothing for real products.")
    if in_memory:
        if job.unused:
            job.unused.check(as_arrow(settings.input, [job.columns.query]), job.columns)
        known = job.known.read(labeller.cascade.scale)
        return annotate_table(labeller.rechecked(), settings.input, job.columns, known, job.answers)
    if settings.dry_run:
        from autorel.jobs.forecast import forecast

        return Result(*forecast(job, labeller.rechecked()))
    if on_ray:
        require("ray", "ray", "engine=ray")
        from autorel.jobs.cluster import Cluster

        stats = run_job(job, labeller, settings.restart, Cluster(**settings.ray).score)
    else:
        stats = run_job(job, labeller.rechecked(), settings.restart)
    figures = {"rows": stats.rows, "stages": dict(stats.stages), "ungraded": dict(stats.reasons)}
    return Result(figures, stats.summary(job.output, labeller))
