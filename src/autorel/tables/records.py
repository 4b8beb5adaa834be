"""The records of a JSON Lines file or a JSON array."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from autorel.errors import AutorelError
from autorel.tables.files import File
from autorel.tables.limits import MAX_JSON_ARRAY, MAX_JSON_DEPTH, MAX_ROW, too_long


def json_records(file: File, encoding: str) -> Iterator[dict[str, Any]]:
    with file.open_text(encoding) as stream:
        is_array = stream.read(4096).lstrip().startswith("[")
    with file.open_text(encoding) as stream:
        if is_array:
            text = stream.read(MAX_JSON_ARRAY + 1)
            if len(text) > MAX_JSON_ARRAY:
                raise AutorelError(f"{file.name}: a JSON array may hold {MAX_JSON_ARRAY:,} characters. Use JSON Lines.")
            for number, record in enumerate(_parse(text, file, 1), 1):
                yield _checked(record, f"{file.name}, item {number}")
            return
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW + 1), ""), 1):
            if len(line) > MAX_ROW:
                raise too_long(f"{file.name}, line {number}")
            if line.strip():
                yield _checked(_parse(line.rstrip(), file, number), f"{file.name}, line {number}")


def _parse(text: str, file: File, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise AutorelError(
            f"{file.name}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}). "
            "The file must hold one object a line, or one array of objects."
        ) from error
    except RecursionError as error:
        raise _too_deep(f"{file.name}, from line {first_line}") from error
    except ValueError as error:
        raise AutorelError(
            f"{file.name}, from line {first_line}: a number has over {sys.get_int_max_str_digits():,} digits. "
            "Put it in quotes."
        ) from error


def _checked(record: Any, place: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise AutorelError(f'{place}: expected an object such as {{"query": …, "title": …}}.')
    level: list[Any] = [record]
    for _ in range(MAX_JSON_DEPTH):
        values = (value for each in level for value in (each.values() if type(each) is dict else each))
        if not (level := [value for value in values if type(value) in (dict, list)]):
            return record
    raise _too_deep(place)


def _too_deep(place: str) -> AutorelError:
    return AutorelError(f"{place}: JSON may be nested {MAX_JSON_DEPTH} levels deep. Flatten or remove this value.")
