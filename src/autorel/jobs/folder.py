"""An unfinished job's folder: a copy of the input in chunks, and all the work done on them so far."""

import io
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import msgspec
import numpy as np
import pyarrow as pa

from autorel.atomic import replacing, write_bytes
from autorel.store import documents
from autorel.store.documents import Document


class Manifest(Document):
    """``identity`` is all that the answers depend on, and ``chunks`` the number of rows in each chunk.

    ``informs`` is false for a job begun in format 1, where a known grade applied only to its own pair, and the
    answers kept no probabilities.
    """

    identity: dict[str, str]
    chunks: list[int]
    informs: bool = False


@dataclass(frozen=True)
class JobFolder:
    """Each chunk has a table of the kind ``rows``, then a folder of scores, and last a table of ``answers``."""

    root: Path

    @property
    def lock(self) -> Path:
        return self.root / "lock"

    def manifest(self) -> Manifest | None:
        path = self.root / "job.json"
        return documents.load(Manifest, path) if path.exists() else None

    def save_manifest(self, manifest: Manifest) -> None:
        documents.save(manifest, self.root / "job.json")

    def has_work(self) -> bool:
        return any(self.root.glob("answers-*")) or any(self.root.glob("scores-*/*.npz"))

    def clear(self) -> None:
        (self.root / "job.json").unlink(missing_ok=True)  # First, so that a half-cleared job is never resumed.
        for path in set(self.root.iterdir()) - {self.lock}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    @property
    def ledgers(self) -> Path:
        """Where paid stages on Ray count what this run has spent."""
        return self.root / "ledgers"

    def clear_last_run(self) -> None:
        """Remove an earlier run's half-written files, its spending, and its failures, which are tried again."""
        for path in [*self.root.glob(".*.partial"), *self.root.glob("scores-*/*.json"), *self.ledgers.glob("*")]:
            path.unlink()

    def _path(self, kind: str, chunk: int) -> Path:
        return self.root / f"{kind}-{chunk:06}.arrow"

    def has(self, kind: str, chunk: int) -> bool:
        return self._path(kind, chunk).exists()

    def write(self, kind: str, chunk: int, table: pa.Table) -> None:
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with (
            replacing(self._path(kind, chunk)) as partial,
            partial.open("wb") as sink,
            pa.ipc.new_stream(sink, table.schema, options=options) as writer,
        ):
            writer.write_table(table)

    def read(self, kind: str, chunk: int) -> pa.Table:
        try:
            return pa.ipc.open_stream(self._path(kind, chunk).read_bytes()).read_all()
        except (pa.ArrowException, OSError) as error:
            raise documents.damaged(self.root, error) from error

    def schema(self, chunk: int) -> pa.Schema:
        with self._path("rows", chunk).open("rb") as stream:
            return pa.ipc.open_stream(stream).schema

    def _scores(self, chunk: int) -> Path:
        return self.root / f"scores-{chunk:06}"

    def log_scores(self, chunk: int, stage: int, rows: np.ndarray, probabilities: np.ndarray) -> None:
        content = io.BytesIO()
        np.savez(content, rows=rows, probabilities=probabilities)
        write_bytes(self._scores(chunk) / f"{stage}-{secrets.token_hex(6)}.npz", content.getvalue())

    def logged_scores(self, chunk: int, stage: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for path in sorted(self._scores(chunk).glob(f"{stage}-*.npz")):
            try:
                piece = dict(np.load(io.BytesIO(path.read_bytes())))
            except (BadZipFile, ValueError, EOFError) as error:
                raise documents.damaged(path, error) from error
            yield piece["rows"], piece["probabilities"]

    def log_failures(self, chunk: int, stage: int, causes: dict[int, str]) -> None:
        """Record why rows got no score, for the other processes of this run."""
        write_bytes(self._scores(chunk) / f"{stage}-{secrets.token_hex(6)}.json", msgspec.json.encode(causes))

    def logged_failures(self, chunk: int, stage: int) -> dict[int, str]:
        causes: dict[int, str] = {}
        for path in self._scores(chunk).glob(f"{stage}-*.json"):
            causes |= msgspec.json.decode(path.read_bytes(), type=dict[int, str])
        return causes

    def finish_chunk(self, chunk: int, answers: pa.Table) -> None:
        self.write("answers", chunk, answers)
        shutil.rmtree(self._scores(chunk), ignore_errors=True)
