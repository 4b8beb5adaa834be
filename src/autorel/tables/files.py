"""Finding and opening files, on a local disk or any file system that PyArrow or fsspec knows."""

import codecs
import hashlib
import io
import os
import posixpath
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import quote

import fsspec
import pyarrow as pa

from autorel.errors import AutorelError
from autorel.settings.values import user_path
from autorel.tables.frames import as_arrow

FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
}
ARROW_SCHEMES = ("s3://", "gs://", "gcs://", "hdfs://", "abfs://", "abfss://")
URL = re.compile(r"(?P<host>\w+://[^/?]*)(?P<key>.*?)(?P<options>\?\w+=.*|)", re.DOTALL)


@dataclass(frozen=True)
class File:
    """A path on an fsspec file system, with the name that the user gave for it."""

    system: Any
    path: str
    name: str
    label: str = ""
    """The file's key, if a Python caller gave a dict of tables."""

    @classmethod
    def at(cls, name: str) -> "File":
        if "://" not in name:
            path = user_path(name).absolute().as_posix()
            return cls(fsspec.filesystem("file"), path, name)
        try:
            system, path = _arrow_place(name) if name.startswith(ARROW_SCHEMES) else fsspec.url_to_fs(name)
        except (ValueError, ImportError, OSError) as error:
            raise AutorelError(f"Cannot open {name}: {error}") from error
        return cls(system, path, name)

    @property
    def local(self) -> Path | None:
        return Path(self.path) if "file" in self.system.protocol else None

    @property
    def options(self) -> str:
        """PyArrow's options at the end of the name, such as ``?region=eu-west-1``; empty if there are none."""
        url = URL.fullmatch(self.name) if self.name.startswith(ARROW_SCHEMES) else None
        return url["options"] if url else ""

    @property
    def gzipped(self) -> bool:
        return self.path.lower().endswith(".gz")

    @property
    def plain_name(self) -> PurePosixPath:
        """The last part of the path, without ``.gz``."""
        return PurePosixPath(PurePosixPath(self.path[:-3] if self.gzipped else self.path).name)

    @property
    def format(self) -> str | None:
        return FORMATS.get(self.plain_name.suffix.lower())

    def same_as(self, other: "File") -> bool:
        if self.local and other.local:
            return self.local.exists() and other.local.exists() and self.local.samefile(other.local)
        return (self.system.protocol, self.path) == (other.system.protocol, other.path)

    def open(self) -> IO[bytes]:
        return self.system.open(self.path, "rb", compression="gzip" if self.gzipped else None)

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[IO[str]]:
        """Open as text. A byte that is not in ``encoding`` raises an error that names its line."""
        try:
            "a".encode(encoding)
        except LookupError as error:
            raise AutorelError(f"encoding={encoding} is not an encoding. Try utf-8, cp1252 or utf-16.") from error
        # utf-8-sig drops a byte order mark, which would otherwise stick to the first column's name.
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        try:
            with io.TextIOWrapper(self.open(), codec, newline="") as stream:
                yield stream
        except UnicodeError as error:
            line = 1  # It stays 1 if the codec refuses the whole file, as UTF-16 does without a byte order mark.
            with io.TextIOWrapper(self.open(), codec, "replace") as stream, suppress(UnicodeError):
                pieces = iter(lambda: stream.readline(1 << 20), "")  # One line can be the whole of a large file.
                line += sum(piece[-1] == "\n" for piece in takewhile(lambda piece: "\ufffd" not in piece, pieces))
            raise AutorelError(
                f"{self.name}, line {line}: the text is not {encoding}. "
                "Name the file's encoding, such as encoding=cp1252 or encoding=utf-16."
            ) from error

    def beside(self) -> "File":
        """A new, hidden file in the same folder."""
        return replace(self, path=posixpath.join(posixpath.dirname(self.path), f".{secrets.token_hex(6)}.partial"))

    def stamp(self) -> tuple[object, object]:
        """The size and modification time, to notice that the file has changed."""
        info = self.system.info(self.path)
        return info["size"], info.get("mtime")

    def digest(self) -> str:
        with self.system.open(self.path, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()


def _arrow_place(name: str) -> tuple[Any, str]:
    """The file system and the path of a URL that PyArrow opens."""
    from fsspec.implementations.arrow import ArrowFSWrapper
    from pyarrow.fs import FileSystem

    url = URL.fullmatch(name)
    assert url
    # PyArrow reads a URI, where a space is an error and %20 is a space. Quoting keeps the key as typed.
    system, path = FileSystem.from_uri(url["host"] + quote(url["key"]) + url["options"])
    return ArrowFSWrapper(system), path


@dataclass(frozen=True, eq=False)
class Frame(File):
    """A data frame in place of a file. Its columns have types, so it reads like Parquet."""

    table: pa.Table = None
    local, gzipped, format = None, False, "parquet"

    def same_as(self, other: File) -> bool:
        return self is other

    def stamp(self) -> tuple[object, object]:
        return len(self.table), None

    def digest(self) -> str:
        content = pa.BufferOutputStream()
        with pa.ipc.new_stream(content, self.table.schema) as writer:
            writer.write_table(self.table)
        return hashlib.sha256(content.getvalue()).hexdigest()


def find_files(tables: Any, key: str = "table") -> list[File]:
    """The files that the setting ``key`` names: files, folders, globs or data frames, alone or in a list or dict."""
    if isinstance(tables, Mapping):
        return [replace(file, label=str(name)) for name, each in tables.items() for file in find_files(each, str(name))]
    if isinstance(tables, list | tuple):
        return [file for number, each in enumerate(tables, 1) for file in find_files(each, f"{key}{number}")]
    if isinstance(tables, str | os.PathLike):
        return _expand(File.at(os.fspath(tables)), key)
    if tables is None or isinstance(tables, File):
        return [tables] if tables else []
    return [Frame(None, key, f"The data frame {key}", key, as_arrow(tables, name=key))]


def _expand(place: File, key: str) -> list[File]:
    system = place.system
    if system.isfile(place.path):  # Before globbing, so that "labels [final].csv" means itself.
        return [place]
    if system.isdir(place.path):
        if beir := _beir_files(place, key):
            return beir
        inside = {path: PurePosixPath(path).relative_to(place.path) for path in system.find(place.path)}
        # Hidden files, Spark's _SUCCESS and Excel's ~$ locks are not data.
        visible = [path for path, rest in inside.items() if not any(p.startswith((".", "_", "~$")) for p in rest.parts)]
        files = [file for path in sorted(visible) if (file := File(system, path, path)).format]
        if not files:
            raise AutorelError(f"The folder {place.name} holds no {', '.join(FORMATS)} file.")
        return files
    files = [File(system, path, path) for path in sorted(system.glob(place.path)) if system.isfile(path)]
    if not files:
        raise AutorelError(f"There is no file {place.name}. Check the path.")
    return files


def _beir_files(folder: File, key: str) -> list[File]:
    """The files that a key takes from a BEIR folder; none from any other folder.

    Training takes every split's labels. Anything else takes the test split's, or else the dev split's, as BEIR does.
    """

    def existing(*names: str) -> list[File]:
        paths = [posixpath.join(folder.path, name) for name in names]
        return [File(folder.system, path, path) for path in paths if folder.system.isfile(path)]

    splits = existing("qrels/test.tsv", "qrels/dev.tsv", "qrels/train.tsv")
    if not (splits and (queries := existing("queries.jsonl")) and (corpus := existing("corpus.jsonl"))):
        return []
    # The key of an item in a list ends in its number.
    return {"queries": queries, "products": corpus, "data": splits}.get(key.rstrip("0123456789"), splits[:1])


def refuse_overwrite(output: str, inputs: Sequence[File]) -> None:
    if any(file.same_as(File.at(output)) for file in inputs):
        raise AutorelError(f"output={output} would overwrite an input. Choose another name.")
