"""Converting between Python values, Arrow columns and numbers, without changing any value."""

import json
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.errors import AutorelError
from autorel.tables.text import as_text

EXACT_IN_A_FLOAT = 2**53
# For each decimal mark, what may group thousands and how a number is written, in the syntax of Arrow's RE2.
GROUPING = {".": "[, '\xa0\u202f]", ",": "[. '\xa0\u202f]"}
NOTATIONS = {
    point: rf"[+-]?([1-9]\d?\d?({group}\d\d\d)+|\d*)([{point}]\d*)?([eE][+-]?\d+)?" for point, group in GROUPING.items()
}
# A column takes the first Arrow type that holds all its kinds of value.
TYPES = (
    (pa.string(), {str}),
    (pa.bool_(), {bool}),
    (pa.int64(), {int, "long"}),
    (pa.float64(), {int, float}),
    (pa.date32(), {date}),
    (pa.timestamp("us"), {datetime}),
)


def kind(value: Any) -> object:
    """A value's type. An integer that a float cannot hold is "long", or "huge" if int64 cannot hold it either."""
    if type(value) is int and abs(value) > EXACT_IN_A_FLOAT:
        return "long" if abs(value) < 2**63 else "huge"
    return type(value)


def common_type(kinds: Iterable[object], mixed: pa.DataType) -> pa.DataType:
    """The type that holds all these kinds of value, or ``mixed`` (text or JSON text) if there is none."""
    present = set(kinds) - {type(None)}
    return next((datatype for datatype, held in TYPES if present <= held), mixed)


def to_column(values: Sequence[Any]) -> pa.Array:
    """Values of one type keep it, and any mixture becomes text."""
    return to_array(values, common_type(map(kind, values), pa.string()))


def to_array(values: Sequence[Any], datatype: pa.DataType) -> pa.Array:
    if datatype == pa.json_():
        return pa.array([None if v is None else json.dumps(v, ensure_ascii=False) for v in values], datatype)
    if datatype == pa.string():
        return pa.array([None if value is None else as_text(value) for value in values], datatype)
    return pa.array(values, datatype)


def to_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """A column's values in Python, with JSON text parsed again."""
    try:
        values = column.to_pylist()
    except (ValueError, OverflowError):  # Python's times have no nanoseconds, and no year past 9999.
        return column.cast(pa.string()).to_pylist()
    return [value and json.loads(value) for value in values] if column.type == pa.json_() else values


def flat_values(column: pa.ChunkedArray) -> list[Any]:
    """A column's values for a CSV file or a sheet, whose cells can hold lists, records and bytes only as text."""
    values = to_values(column)
    if is_text(column) or pa.types.is_primitive(column.type):
        return values
    return [as_text(value) if isinstance(value, list | dict | bytes) else value for value in values]


def is_text(column: pa.Array | pa.ChunkedArray) -> bool:
    return column.type in (pa.string(), pa.large_string())


def texts(column: pa.Array | pa.ChunkedArray) -> list[str]:
    return [value if type(value) is str else as_text(value) for value in to_values(column)]


def to_numbers(column: pa.Array | pa.ChunkedArray, source: str) -> np.ndarray:
    """A column as float64, with NaN for empty cells. Text may have a decimal comma and grouped thousands."""
    try:
        if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
            column = _in_plain_notation(pa.array([text.strip() or None for text in texts(column)], pa.string()), source)
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid as error:
        raise AutorelError(f"{source} must hold numbers: {str(error)[:200]}") from error


def _in_plain_notation(column: pa.Array, source: str) -> pa.Array:
    """Numbers with a decimal point and no grouping. The whole column decides what "1,000" means."""

    def first(pattern: str, among: pa.Array = column) -> str | None:
        found = among.filter(pc.match_substring_regex(among, pattern))
        return found[0].as_py() if len(found) else None

    # For each decimal mark, the first number that is not written with it. Words such as "inf" have no digit.
    misfits = {
        point: first(r"\d", among=column.filter(pc.invert(pc.match_substring_regex(column, f"^{notation}$"))))
        for point, notation in NOTATIONS.items()
    }
    if all(misfits.values()):
        shown = " and ".join(repr(text[:40]) for text in dict.fromkeys(misfits.values()) if text)
        raise AutorelError(f"{source} must hold numbers, all written one way, and it has {shown}.")
    if not any(misfits.values()):
        # Both notations fit. A point is then a decimal point, unless the column mixes forms such as 30 and 1.000.
        unclear = first(",") or (first(r"^[+-]?[1-9]\d*$") and first(r"\.\d\d0$"))
        if unclear:
            raise AutorelError(
                f"{source} has {unclear!r}, which can be a decimal or a number of thousands. "
                "Write numbers without a thousands separator, and decimals with a point, as in 1000 or 1.5."
            )
    point = "," if misfits["."] else "."
    return pc.replace_substring(pc.replace_substring_regex(column, GROUPING[point], ""), ",", ".")
