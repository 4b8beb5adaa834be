"""A server's answers on disk, so that none is paid for twice."""

import hashlib
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from autorel.console import say
from autorel.errors import AutorelError
from autorel.scoring.prompted.replies import TokenCounts
from autorel.store.paid_answers import can_write, connect, copy_answers
from autorel.store.workdir import Workdir


class Answer(msgspec.Struct, array_like=True):
    """A pair's probabilities, and its share of the `TokenCounts`, so that it is costed at today's prices.

    It has no probabilities if the pair got no grade in a group, and has not yet been graded alone.
    """

    probabilities: list[float]
    read: float
    written: float
    cached: float = 0
    cache_writes: float = 0

    @property
    def tokens(self) -> TokenCounts:
        return TokenCounts(self.read, self.written, self.cached, self.cache_writes)


class AnswerCache:
    """A work directory's paid answers, given its ``cache`` folder. Safe across threads and processes.

    The answers are kept beside that folder and not in it, so that it is safe to remove. Without a folder, or in a
    read-only work directory, new answers last as long as this object.
    """

    def __init__(self, cache: Path | None) -> None:
        self._lock = threading.Lock()
        self._path: Path | None = None
        stored: list[Path] = []
        if cache:
            workdir = Workdir.at(cache.parent)
            with suppress(OSError):
                workdir.root.mkdir(parents=True, exist_ok=True)
            stored = [workdir.answers, workdir.cached_answers]  # The second exists only if it could not be moved.
            if can_write(workdir.answers):
                self._path = stored.pop(0)
            else:
                say(f"{workdir.root} is read-only, so new answers from the server are not stored in it.")
        with self._naming(self._path):
            self._connection = connect(self._path)
        for path in filter(Path.exists, stored):
            with self._naming(path):
                copy_answers(path, self._connection, "ro")

    def get(self, request: object) -> Answer | None:
        rows = self._run("select answer from answers where key = ?", _key(request))
        return msgspec.msgpack.decode(rows[0][0], type=Answer) if rows else None

    def put(self, answers: Sequence[tuple[object, Answer]]) -> None:
        """Store each request's answer. It is one statement, so a process that dies keeps all or none."""
        if answers:
            values = [part for request, answer in answers for part in (_key(request), msgspec.msgpack.encode(answer))]
            self._run(f"insert or replace into answers values {', '.join(['(?, ?)'] * len(answers))}", *values)

    def note_refusal(self, request: object) -> bool:
        """Record that the server gave no grade for this request. Returns whether that is the first time."""
        if self._run("select 1 from refused where key = ?", _key(request)):
            return False
        self._run("insert or ignore into refused values (?)", _key(request))
        return True

    def _run(self, statement: str, *values: bytes) -> list[Any]:
        with self._lock, self._naming(self._path):
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def _naming(self, path: Path | None) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise AutorelError(
                f"Cannot use the paid answers in {path}: {error}. If the file is damaged, restore a copy, "
                "or move it away and pay for them again."
            ) from error


def _key(request: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode(request, order="sorted")).digest()
