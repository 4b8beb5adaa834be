"""The SQLite file of a server's paid answers, and carrying it over from where earlier releases kept it."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

WAIT_SECONDS = 60
SCHEMA = """
create table if not exists answers (key blob primary key, answer blob) without rowid;
create table if not exists refused (key blob primary key) without rowid;
"""


def can_write(path: Path) -> bool:
    """SQLite also needs to write a journal beside the file."""
    return os.access(path.parent, os.W_OK) and (not path.exists() or os.access(path, os.W_OK))


def connect(path: Path | None) -> sqlite3.Connection:
    """Open the file for writing, or without one, a database in memory."""
    uri = path.absolute().as_uri() if path else ":memory:"
    connection = sqlite3.connect(uri, timeout=WAIT_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
    connection.executescript(SCHEMA)
    return connection


def copy_answers(source: Path, connection: sqlite3.Connection, mode: str) -> None:
    """Add the answers in ``source``. Mode ``rw`` first rolls back an unfinished write; ``ro`` changes nothing."""
    connection.execute("attach ? as source", [f"{source.absolute().as_uri()}?mode={mode}"])
    connection.execute("insert or ignore into main.answers select key, answer from source.answers")
    connection.execute("detach source")


def move_answers(source: Path, target: Path) -> None:
    """Merge ``source`` into ``target``, and only then remove it. If either step fails, ``source`` stays whole."""
    if source.exists() and can_write(target):
        with suppress(sqlite3.Error, OSError), closing(connect(target)) as connection:
            copy_answers(source, connection, "rw")
            source.unlink()
