"""One Arrow type for a column of JSON or spreadsheet cells, chosen so that no value changes."""

import json
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from typing import Any

import numpy as np
import pyarrow as pa

from autorel.data.text import as_text
from autorel.errors import AutorelError

EXACT_IN_A_FLOAT = 2**53
TYPES = {
    frozenset(): pa.string(),
    frozenset({str}): pa.string(),
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({"long"}): pa.int64(),
    frozenset({int, "long"}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({date}): pa.date32(),
    frozenset({datetime}): pa.timestamp("us"),
}


def kind(value: Any) -> object:
    if type(value) is int and abs(value) > EXACT_IN_A_FLOAT:
        return "long" if abs(value) < 2**63 else "huge"
    return type(value)


def common_type(kinds: Iterable[object], mixed: pa.DataType) -> pa.DataType:
    """The type that holds all these kinds of value, or ``mixed`` (text or JSON text) if there is none."""
    return TYPES.get(frozenset(kinds) - {type(None)}, mixed)


def to_array(values: Sequence[Any], datatype: pa.DataType) -> pa.Array:
    if datatype == pa.json_():
        return pa.array([None if v is None else json.dumps(v, ensure_ascii=False) for v in values], datatype)
    if datatype == pa.string():
        return pa.array([None if value is None else as_text(value) for value in values], datatype)
    return pa.array(values, datatype)


def to_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """A column's values in Python, with JSON text parsed again."""
    values = column.to_pylist()
    return [value and json.loads(value) for value in values] if column.type == pa.json_() else values


def texts(column: pa.Array | pa.ChunkedArray) -> list[str]:
    return [value if type(value) is str else as_text(value) for value in to_values(column)]


def to_numbers(column: pa.Array | pa.ChunkedArray, source: str) -> np.ndarray:
    """A column as float64, with NaN for empty cells. A decimal comma is read as a point."""
    try:
        if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
            column = pa.array([text.strip().replace(",", ".") or None for text in texts(column)], pa.string())
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid as error:
        raise AutorelError(f"{source} must hold numbers: {error}") from error
