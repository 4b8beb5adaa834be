"""A bulk job: copy the input in chunks, answer each, and only then write the output."""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from autorel.console import progress, say
from autorel.data.pairs import Pairs, column_of
from autorel.data.titles import require_varied_titles
from autorel.errors import AutorelError
from autorel.inference.answers import count_failed
from autorel.inference.known_files import KnownFiles, UnusedGrades
from autorel.inference.labeller import Labeller
from autorel.inference.outputs import Output
from autorel.jobs.agreement import sampled_share
from autorel.jobs.chunks import Chunks
from autorel.jobs.folder import JobFolder, Manifest
from autorel.jobs.stats import JobStats
from autorel.qrels.lookups import Lookups
from autorel.store.workdir import exclusively
from autorel.tables.columns import Columns, add_columns, names_beside
from autorel.tables.files import File
from autorel.tables.reading import concatenate, read_batches
from autorel.tables.schemas import conform, merge_schemas
from autorel.tables.writing import check_fits, write_batches

CHUNK_BYTES = 64 << 20

Scheduler = Callable[[Chunks, list[int], Labeller], Iterable[int]]
"""Scores chunks somewhere else, and yields each one's number when all its scores are saved."""


@dataclass(frozen=True)
class JobSpec:
    inputs: list[File]
    output: str
    known: KnownFiles
    columns: Columns
    encoding: str
    answers: Output
    chunk_rows: int
    verbatim: bool
    unused: UnusedGrades | None
    lookups: Lookups

    def batches(self) -> Iterator[pa.Table]:
        """The input's rows as they are in its files, before any text is joined."""
        needs = self.lookups.needs(self.columns, "query", "title")
        for file in self.inputs:
            for index, batch in enumerate(read_batches(file, needs, self.encoding, keep_empty=True)):
                if index == 0:
                    require_varied_titles(batch, self.columns, file.name)
                yield batch

    def joined(self, rows: pa.Table) -> pa.Table:
        rows = self.lookups.join(rows, "The input")
        if self.unused:
            self.unused.check(rows, self.columns)
        return rows


def run_job(job: JobSpec, labeller: Labeller, restart: bool, scheduler: Scheduler | None = None) -> JobStats:
    """Start or resume a job, and write its output. Its folder stays only while it holds work to resume."""
    folder = JobFolder(_folder_of(job.output, labeller))
    with exclusively(folder.lock, f"Another job is writing {job.output}. Wait for it, or choose another output."):
        try:
            known = job.known.read(labeller.cascade.scale)  # First, so that a fault in them is found at once.
            manifest = _resume_or_start(job, labeller, folder, restart)
            if known and not manifest.informs:
                known = job.known.read(labeller.cascade.scale, informs=False)
            labeller.known_model(known)  # Earlier runs may have answered every chunk, and the output needs it too.
            chunks = Chunks(folder, job.columns, known, sampled_share(sum(manifest.chunks)))
            stats = _answer(chunks, manifest.chunks, labeller, scheduler, job.answers)
            _write(job, folder, len(manifest.chunks), labeller, reasons=bool(stats.reasons))
            if not stats.failed:
                folder.clear()
        finally:
            if not folder.has_work():
                shutil.rmtree(folder.root, ignore_errors=True)
    if stats.failed or not stats.stages:
        say(stats.summary(job.output))
    if stats.failed:
        raise AutorelError(
            f"A stage failed on {stats.failed:,} of {stats.rows:,} rows, which {job.output} has without a grade. "
            f"Run the same command to ask for those alone, or remove {folder.root} to leave them ungraded."
        )
    if not stats.stages:
        cause = stats.reasons.most_common(1)[0][0] if stats.rows else "the input has no rows"
        raise AutorelError(f"No row was graded: {cause}.")
    return stats


def _folder_of(output: str, labeller: Labeller) -> Path:
    if path := File.at(output).local:
        return path.with_name(f".{path.name}.job")
    return labeller.workdir.root.absolute() / "jobs" / hashlib.sha256(output.encode()).hexdigest()[:16]


def _identity(job: JobSpec, labeller: Labeller) -> dict[str, str]:
    """All that the answers depend on. The keys are stored, and an error quotes the one that changed."""

    def digest(files: list[File]) -> str:
        return hashlib.sha256("".join(file.digest() for file in files).encode()).hexdigest()

    labels = (job.columns.names("label"), job.known.ignore) if job.known else ()
    fields = [column_of(name, job.columns) for name in labeller.fields]
    return {
        "input": digest(job.inputs) + "".join(file.digest() for file in job.lookups.files),
        "cascade": labeller.cascade.fingerprint,
        "file of known grades": digest(job.known.all_files) + repr(labels),
        "choice of columns or encoding": repr((job.columns.query, job.columns.names("title"), job.encoding, *fields)),
    }


def _resume_or_start(job: JobSpec, labeller: Labeller, folder: JobFolder, restart: bool) -> Manifest:
    stamps = [file.stamp() for file in job.inputs]
    identity = _identity(job, labeller)
    manifest = None if restart else folder.manifest()
    if manifest and folder.has_work():
        for part, value in identity.items():
            if manifest.identity[part] != value:
                raise AutorelError(
                    f"The {part} has changed since the unfinished job for {job.output} began. "
                    "Put it back to carry on, or add restart=true to discard that job's work."
                )
        if job.answers.needs_distribution and not manifest.informs:
            raise AutorelError(
                f"An earlier autorel began the unfinished job for {job.output}, and kept no probabilities. "
                "Finish it without probabilities= and decide=, or add restart=true to discard its work."
            )
        folder.clear_last_run()
        say(f"Carrying on with the unfinished job for {job.output}.")
        return manifest
    folder.clear()
    manifest = Manifest(identity=identity, chunks=_copy_input(job, labeller, folder), informs=True)
    if stamps != [file.stamp() for file in job.inputs]:
        raise AutorelError("The input changed while it was being read. Run the command again once it is complete.")
    folder.save_manifest(manifest)
    return manifest


def _copy_input(job: JobSpec, labeller: Labeller, folder: JobFolder) -> list[int]:
    """Check the rows and save them in chunks. Returns each chunk's number of rows."""
    sizes: list[int] = []
    with progress("Reading", None) as update:
        for chunk in map(job.joined, _chunked(job.batches(), job.chunk_rows)):
            check_fits(chunk, sum(sizes), job.output)
            Pairs.read(chunk.slice(0, 0), job.columns, labeller.fields)  # Fails now if a column is missing.
            if labeller.has_judges:
                labeller.check_cells(Pairs.read(chunk, job.columns, labeller.fields))
            folder.write("rows", len(sizes), chunk)
            sizes.append(len(chunk))
            update(sum(sizes), "rows")
    return sizes


def _chunked(batches: Iterator[pa.Table], size: int) -> Iterator[pa.Table]:
    """Regroup batches into one or more chunks. Small files share one, so that late stages still get full batches."""
    held: list[pa.Table] = []
    rows = size_bytes = 0
    for batch in batches:
        while rows + len(batch) > size:
            yield concatenate([*held, batch.slice(0, size - rows)])
            batch, held, rows, size_bytes = batch.slice(size - rows), [], 0, 0
        if size_bytes > CHUNK_BYTES:
            yield concatenate(held)
            held, rows, size_bytes = [], 0, 0
        held.append(batch)
        rows, size_bytes = rows + len(batch), size_bytes + batch.nbytes
    yield concatenate(held)


def _answer(
    chunks: Chunks, sizes: list[int], labeller: Labeller, scheduler: Scheduler | None, output: Output
) -> JobStats:
    """Answer each chunk that no earlier run finished."""
    stats, pending = JobStats(labeller, output), []
    for chunk in range(len(sizes)):
        answers = chunks.folder.read("answers", chunk) if chunks.folder.has("answers", chunk) else None
        if answers is not None and not count_failed(answers):
            stats.add(answers, earlier=True)
        else:
            pending.append(chunk)
    weights = labeller.cascade.time_shares
    with progress("Labelling", sum(sizes)) as update:

        def watch(size: int, stage: int, done: int, total: int) -> None:
            # The rows of the present chunk count by the share of its expected time that is done.
            rows = stats.rows + size * (sum(weights[:stage]) + weights[stage] * done / total)
            rate = (rows - stats.earlier) / (time.monotonic() - stats.began)
            update(int(rows), f"{rate:,.0f} a second  {stats.shares()}")

        for chunk in scheduler(chunks, pending, labeller) if scheduler and pending else pending:
            stats.add(chunks.answer(chunk, labeller, scheduler is not None, partial(watch, sizes[chunk])))
            watch(size=0, stage=0, done=0, total=1)
    return stats


def _write(job: JobSpec, folder: JobFolder, count: int, labeller: Labeller, reasons: bool) -> None:
    own = merge_schemas(folder.schema(chunk) for chunk in range(count))

    def joined(chunk: int) -> pa.Table:
        columns = job.answers.columns(folder.read("answers", chunk), labeller, reasons)
        return add_columns(conform(folder.read("rows", chunk), own), columns)

    schema = joined(0).schema
    for before, after in zip(own.names, names_beside(own.names, schema.names[len(own) :]), strict=True):
        if before != after:
            say(f"The input's own column {before!r} is kept as {after!r}.")
    with progress("Writing", count) as update:

        def tables() -> Iterator[pa.Table]:
            for chunk in range(count):
                yield joined(chunk)
                update(chunk + 1, "chunks")

        write_batches(tables(), schema, job.output, folder.root, guard=not job.verbatim)
