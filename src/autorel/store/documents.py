"""The JSON files of a work directory, with their format version."""

from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from autorel.atomic import write_bytes
from autorel.errors import AutorelError
from autorel.routing.calibrators import Calibrator

FORMAT = 1

T = TypeVar("T")


class Document(msgspec.Struct, kw_only=True):
    format: int = FORMAT


def encode(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document, enc_hook=_plain), indent=1)


def save(document: object, path: Path) -> None:
    write_bytes(path, encode(document))


def load(kind: type[T], path: Path) -> T:
    content = path.read_bytes()
    try:
        if (version := msgspec.json.decode(content, type=Document).format) > FORMAT:
            raise AutorelError(f"{path} has format {version}, and this autorel reads up to {FORMAT}. Upgrade autorel.")
        return msgspec.json.decode(content, type=kind, dec_hook=_revived)
    except (msgspec.DecodeError, KeyError) as error:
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
        return {"class": f"{type(value).__module__}.{type(value).__name__}", "state": vars(value)}
    return value.tolist()


def _revived(kind: type, value: Any) -> Any:
    if kind is not Calibrator:
        return np.array(value, dtype=np.float64)
    module, _, name = value["class"].rpartition(".")
    try:
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise AutorelError(f"The cascade's calibrator {value['class']} is not installed here.") from error
    if not issubclass(found, Calibrator):
        raise TypeError(f"{value['class']} is not a calibrator")
    calibrator = found.__new__(found)
    vars(calibrator).update(value["state"])
    return calibrator
