"""The JSON files of a work directory, with their format version."""

import math
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from autorel.atomic import write_bytes
from autorel.errors import AutorelError
from autorel.routing.calibrators import Calibrator
from autorel.store.registry import class_name, find_calibrator

FORMAT = 1

T = TypeVar("T")


class Document(msgspec.Struct, kw_only=True):
    format: int = FORMAT


def encode(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document, enc_hook=_plain), indent=1)


def save(document: object, path: Path) -> None:
    if place := _not_finite(msgspec.to_builtins(document, enc_hook=_plain), "$"):
        raise AutorelError(f"Cannot store {path}: {place} is not a finite number. The file is left as it was.")
    write_bytes(path, encode(document))


def _not_finite(value: Any, place: str) -> str | None:
    """Where a document has NaN or infinity, which JSON would turn into null."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return next(filter(None, (_not_finite(item, f"{place}.{key}") for key, item in items)), None)
    return place if isinstance(value, float) and not math.isfinite(value) else None


def load(kind: type[T], path: Path) -> T:
    content = path.read_bytes()
    try:
        if (version := msgspec.json.decode(content, type=Document).format) > FORMAT:
            raise AutorelError(f"{path} has format {version}, and this autorel reads up to {FORMAT}. Upgrade autorel.")
        return msgspec.json.decode(content, type=kind, dec_hook=_revived)
    except (msgspec.DecodeError, KeyError, RecursionError, UnicodeError) as error:
        raise damaged(path, error) from error


def load_table(path: Path) -> pa.Table:
    try:
        return pq.ParquetFile(path).read()
    except (pa.ArrowException, OSError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, cause: object) -> AutorelError:
    return AutorelError(f"{path} is damaged ({cause}). Restore it from a copy, or remove it and make it again.")


def _plain(value: Any) -> Any:
    if isinstance(value, Calibrator):
        registered = find_calibrator(class_name(type(value)))  # Or it could be stored, but never loaded.
        return {"class": class_name(registered), "state": vars(value)}
    return value.tolist()


def _revived(kind: type, value: Any) -> Any:
    if kind is not Calibrator:
        return np.array(value, dtype=np.float64)
    found = find_calibrator(value["class"])
    calibrator = found.__new__(found)
    vars(calibrator).update(value["state"])
    return calibrator
