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
from autorel.pipeline.inputs import check_output
from autorel.pipeline.project import Project
from autorel.settings.annotate import AnnotateSettings
from autorel.tables.files import find_files
from autorel.tables.frames import as_arrow
from autorel.tables.writing import output_format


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
    settings.refuse(["grades"], "in annotate")
    settings.refuse(["columns.label", "ignore"] if settings.known is None else [], "without known=")
    settings.refuse(["device", "workers", "dry_run"] if on_ray else ["ray"], f"with engine={settings.engine}")
    in_memory = hasattr(settings.input, "__arrow_c_stream__") and not (settings.output or on_ray or settings.dry_run)
    inputs = [] if in_memory else find_files(settings.require("input", "pairs.csv"), "input")
    writes = not (settings.dry_run or in_memory)
    output = settings.require("output", "graded.parquet") if writes else str(settings.output or "")
    state, lookups = project.state, project.lookups()
    known = KnownFiles(settings.known, state.columns, state.ignore, state.encoding, lookups)
    if output:
        output_format(output)
        check_output(output, [*inputs, *known.files, *lookups.files])
    labeller = Labeller(project.home, project.runtime)
    known.fields = labeller.fields
    job = JobSpec(
        inputs=inputs,
        output=output,
        known=known,
        columns=state.columns,
        encoding=state.encoding,
        answers=Output(settings.min_confidence, settings.probabilities, settings.decide),
        chunk_rows=settings.chunk_rows,
        verbatim=settings.verbatim,
        unused=UnusedGrades(project.home) if settings.known is None else None,
        lookups=project.lookups(labeller.fields),
    )
    job.answers.check(labeller.cascade)
    if labeller.cascade.generated:
        say("This cascade learnt from the generated demo catalogue, so its grades mean nothing for real products.")
    if in_memory:
        frame = job.lookups.join_frame(settings.input)
        if job.unused:
            job.unused.check(as_arrow(frame, [job.columns.query]), job.columns)
        return annotate_table(labeller.rechecked(), frame, job.columns, known.read(labeller.cascade.scale), job.answers)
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
    if labeller.has_judges:
        figures["needs_judge"] = dict(stats.wanted)
    return Result(figures, stats.summary(job.output))
