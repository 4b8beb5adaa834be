"""The JSON files of a work directory, with their format version and the migrations between formats."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from autorel.atomic import write_bytes
from autorel.bounds import Count
from autorel.errors import AutorelError
from autorel.routing.calibrators import Calibrator
from autorel.store.registry import class_name, find_calibrator

FORMAT = 2
"""Raise this when a document gains a field that an older autorel must not ignore, or when a field changes."""

MIGRATIONS: dict[tuple[int, str], Callable[[dict[str, Any]], dict[str, Any]]] = {}
"""By format and file name, the function that upgrades a file's JSON to the next format. Unchanged files need none.

Format 2 only adds fields, and their defaults are the behaviour of format 1.
"""


class Document(msgspec.Struct, kw_only=True):
    format: Count = FORMAT


def encode(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document, enc_hook=_to_json), indent=1)


def save(document: object, path: Path) -> None:
    if where := _not_finite(msgspec.to_builtins(document, enc_hook=_to_json), "$"):
        raise AutorelError(f"Cannot store {path}: {where} is not a finite number. The file is left as it was.")
    write_bytes(path, encode(document))


def _not_finite(value: Any, where: str) -> str | None:
    """Where a document has NaN or infinity, which JSON would turn into null."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return next(filter(None, (_not_finite(item, f"{where}.{key}") for key, item in items)), None)
    return where if isinstance(value, float) and not math.isfinite(value) else None


def load[T](kind: type[T], path: Path) -> T:
    """Read a document. One of an older format is upgraded in memory, and its file is left as it is."""
    content = path.read_bytes()
    try:
        if (version := msgspec.json.decode(content, type=Document).format) > FORMAT:
            raise AutorelError(f"{path} has format {version}, and this autorel reads up to {FORMAT}. Upgrade autorel.")
        for older in range(version, FORMAT):
            migrate = MIGRATIONS.get((older, path.name), dict)
            content = msgspec.json.encode(migrate(msgspec.json.decode(content)) | {"format": older + 1})
        return msgspec.json.decode(content, type=kind, dec_hook=_from_json)
    except (msgspec.DecodeError, KeyError, RecursionError, UnicodeError) as error:
        raise damaged(path, error) from error


def load_table(path: Path) -> pa.Table:
    try:
        return pq.ParquetFile(path).read()
    except (pa.ArrowException, OSError) as error:
        raise damaged(path, error) from error


def table_metadata[T](kind: type[T], table: pa.Table, path: Path) -> T:
    """The JSON that autorel stored in the schema of the table at ``path``."""
    try:
        return msgspec.json.decode((table.schema.metadata or {}).get(b"autorel", b""), type=kind)
    except msgspec.DecodeError as error:
        raise damaged(path, error) from error


def damaged(path: Path, cause: object) -> AutorelError:
    return AutorelError(f"{path} is damaged ({cause}). Restore it from a copy, or remove it and make it again.")


def _to_json(value: Any) -> Any:
    if isinstance(value, Calibrator):
        registered = find_calibrator(class_name(type(value)))  # Refuses a class that could not be loaded again.
        return {"class": class_name(registered), "state": vars(value)}
    return value.tolist()


def _from_json(kind: type, value: Any) -> Any:
    if kind is not Calibrator:
        return np.array(value, dtype=np.float64)
    found = find_calibrator(value["class"])
    calibrator = found.__new__(found)
    vars(calibrator).update(value["state"])
    return calibrator
