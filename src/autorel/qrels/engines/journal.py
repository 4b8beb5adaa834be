"""The results of an unfinished search, on disk, so that the same command carries on from them."""

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from autorel.errors import AutorelError
from autorel.qrels.engines.hits import Hit
from autorel.qrels.engines.services import SearchSpec

# The lock is held until the connection closes, which keeps a second search off the same output.
SETUP = """
pragma locking_mode = exclusive;
pragma journal_mode = wal;
pragma synchronous = normal;
begin exclusive;
create table if not exists digests (key text primary key, digest text);
create table if not exists results (query text primary key, hits blob);
commit;
"""


class Journal:
    """``results`` has each answered query's hits. Of the settings, only digests are stored."""

    def __init__(self, database: sqlite3.Connection, spec: SearchSpec, restart: bool) -> None:
        self._database = database
        database.executescript(SETUP)
        if restart:
            self.clear()
        rows = database.execute("select query, hits from results")
        self.results = {query: msgspec.json.decode(hits, type=list[Hit]) for query, hits in rows}
        digests = {key: hashlib.sha256(msgspec.json.encode(value)).hexdigest() for key, value in vars(spec).items()}
        stored = dict(database.execute("select key, digest from digests"))
        if self.results and (changed := [f"{key}=" for key in digests if stored.get(key) != digests[key]]):
            raise AutorelError(
                f"A stopped search for this output had another {' and '.join(changed)}, so its results cannot be "
                "mixed with these. Change that back, or discard them with restart=true."
            )
        with database:
            database.executemany("insert or replace into digests values (?, ?)", digests.items())

    def add(self, results: Mapping[str, list[Hit]]) -> None:
        rows = [(query, msgspec.json.encode(hits)) for query, hits in results.items()]
        with self._database:
            self._database.executemany("insert or replace into results values (?, ?)", rows)
        self.results.update(results)

    def clear(self) -> None:
        with self._database:
            self._database.execute("delete from results")
        self.results = {}


@contextmanager
def open_journal(path: Path | None, spec: SearchSpec, restart: bool) -> Iterator[Journal]:
    """The file stays only if the block fails while it holds results. With no path, nothing is stored."""
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
    remove = False
    try:
        with closing(sqlite3.connect(path or ":memory:", timeout=0)) as database:
            journal = Journal(database, spec, restart)
            try:
                yield journal
                remove = True
            finally:
                remove = remove or not journal.results
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise AutorelError("Another search is writing this output. Wait for it, or change output=.") from error
        raise AutorelError(
            f"Cannot keep the search's progress in {path}: {error}. If it is damaged, remove it."
        ) from error
    finally:
        if path and remove:
            path.unlink(missing_ok=True)
