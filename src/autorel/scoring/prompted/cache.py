"""A server's answers on disk, so that none is paid for twice."""

import hashlib
import sqlite3
import threading
from pathlib import Path
from typing import Any

import msgspec

from autorel.errors import AutorelError

WAIT_SECONDS = 60


class Answer(msgspec.Struct, array_like=True):
    """The tokens are kept, and not their price, so that a cached answer is costed at today's prices."""

    probabilities: list[float]
    read: int
    written: int


class AnswerCache:
    """Safe across threads and processes. Without a folder it lasts as long as this object."""

    def __init__(self, folder: Path | None) -> None:
        self._place = folder / "answers.sqlite" if folder else ":memory:"
        self._lock = threading.Lock()
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        self._connection: sqlite3.Connection | None = None
        self._run("create table if not exists answers (key blob primary key, answer blob) without rowid")

    def get(self, request: object) -> Answer | None:
        rows = self._run("select answer from answers where key = ?", _key(request))
        return msgspec.msgpack.decode(rows[0][0], type=Answer) if rows else None

    def put(self, request: object, answer: Answer) -> None:
        self._run("insert or replace into answers values (?, ?)", _key(request), msgspec.msgpack.encode(answer))

    def _run(self, statement: str, *values: bytes) -> list[Any]:
        with self._lock:
            try:
                self._connection = self._connection or sqlite3.connect(
                    self._place, timeout=WAIT_SECONDS, isolation_level=None, check_same_thread=False
                )
                return self._connection.execute(statement, values).fetchall()
            except sqlite3.Error as error:
                raise AutorelError(
                    f"Cannot use the answer cache {self._place}: {error}. If it is damaged, remove it."
                ) from error


def _key(request: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode(request, order="sorted")).digest()
