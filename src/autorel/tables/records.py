"""The records of a JSON Lines file, a JSON array or one JSON object."""

import json
from collections.abc import Iterator
from typing import Any

from autorel.errors import AutorelError
from autorel.tables.files import File
from autorel.tables.limits import MAX_JSON_ARRAY, MAX_JSON_DEPTH, MAX_ROW, too_long

SHAPE = 'The file must hold one object a line, or one array of objects, such as {"query": …, "title": …}.'


def json_records(file: File, encoding: str, hint: str = "") -> Iterator[dict[str, Any]]:
    """Yield a file's objects. If it holds anything else, the error ends with ``hint``."""
    with file.open_text(encoding) as stream:
        may_be_one_object = file.format != "jsonl"
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW + 1), ""), 1):
            start = line.strip()
            # An array, or an object that does not end on its line, takes up the rest of the file.
            if start.startswith("[") or (may_be_one_object and start.startswith("{") and not _is_json(line)):
                if len(text := line + stream.read(MAX_JSON_ARRAY + 1 - len(line))) > MAX_JSON_ARRAY:
                    raise AutorelError(
                        f"{file.name} is an array or object of over {MAX_JSON_ARRAY:,} characters. Use JSON Lines."
                    )
                yield from _parse(text, file, number, hint)
            elif len(line) > MAX_ROW:
                raise too_long(f"{file.name}, line {number}")
            elif start:
                may_be_one_object = False
                yield from _parse(line.rstrip(), file, number, hint)


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return len(line) <= MAX_ROW


def _parse(text: str, file: File, line: int, hint: str) -> list[dict[str, Any]]:
    """The records in a text that starts on this line of the file."""
    try:
        records = parsed if isinstance(parsed := json.loads(text), list) else [parsed]
        _check_depth(records, MAX_JSON_DEPTH)
    except json.JSONDecodeError as error:
        place = f"{file.name}, line {line + error.lineno - 1}"
        raise AutorelError(f"{place}: not valid JSON ({error.msg}). {SHAPE}") from error
    except RecursionError as error:
        raise AutorelError(f"{file.name}, from line {line}: flatten JSON of over {MAX_JSON_DEPTH} levels.") from error
    except ValueError as error:
        raise AutorelError(f"{file.name}, from line {line}: a number has too many digits. Put it in quotes.") from error
    for number, record in enumerate(records, 1):
        if type(record) is not dict:
            raise AutorelError(f"{file.name}, from line {line}: item {number} is not an object. {SHAPE}{hint}")
    return records


def _check_depth(values: Any, levels: int) -> None:
    for value in values:
        if type(value) in (dict, list):
            if not levels:
                raise RecursionError
            _check_depth(value.values() if type(value) is dict else value, levels - 1)
