"""The values of keys: read from ``key=value`` text, checked against their types, and written as text again."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from autorel.errors import AutorelError, suggest

ITEM = re.compile(r"""\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^,]*?))\s*(?:,|\Z)""", re.DOTALL)
"""One item of a list, up to its comma: in double quotes, in single quotes, or bare."""


def parse_arguments(arguments: Iterable[str]) -> dict[str, str]:
    """Each key with its value as typed. Of two values for a key, the later counts."""
    given = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not re.fullmatch(r"\+{0,2}[\w.]+", key):
            raise AutorelError(f"{argument!r} is not key=value. Put quotes around an argument that holds spaces.")
        given[key.lstrip("+")] = value
    return given


def parse_value(key: str, typed: str, may_be_list: bool = True) -> str | list[str] | None:
    """``null``, a list in brackets, or text. Hydra's grammar is not used, since it refuses many paths and names."""
    if typed == "null":
        return None
    if may_be_list and typed.startswith("[") and typed.endswith("]") and not names_a_file(typed):
        return split_items(typed[1:-1])
    if not typed:
        raise AutorelError(f"{key}= has no value.")
    match = ITEM.fullmatch(typed)
    return _unquoted(match) if match and match[3] is None else typed


def names_a_file(typed: str) -> bool:
    return os.path.exists(typed)  # noqa: PTH110  Path.exists raises an error on a text that is too long for a name.


def user_path(typed: str | os.PathLike) -> Path:
    """The path with ``~`` expanded."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111  Path.expanduser raises an error on a name such as ~draft.


def split_items(text: str) -> list[str]:
    """Items between commas. One that holds a comma goes in quotes."""
    return [item for match in ITEM.finditer(text) if (item := _unquoted(match))]


def _unquoted(match: re.Match[str]) -> str:
    return re.sub(r'\\(["\\])', r"\1", match[1]) if match[1] is not None else match[2] or match[3] or ""


def as_typed(value: object) -> str:
    """A Python value as it would be typed on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        plain = re.fullmatch(r"[\w./-]+", text) and text != "null"
        return text if plain else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return str(value).lower() if isinstance(value, bool) else "null" if value is None else str(value)


def checked(key: str, value: Any, kind: Any) -> Any:
    """The value as that type. Text can stand for a number or a list, and a number for text, such as a grade."""
    value = _each(value, lambda item: os.fspath(item) if isinstance(item, os.PathLike) else item)
    as_text = _each(value, lambda item: str(item) if isinstance(item, int | float) else item)
    as_items, errors = split_items(value) if isinstance(value, str) else value, []
    for form in (value, as_numbers(value), as_text, as_items, as_numbers(as_items)):
        try:
            return msgspec.convert(form, kind)
        except msgspec.ValidationError as error:
            errors.append(str(error))
    cause, _, path = errors[1].partition(" - at `$")  # With its numbers parsed, the value gets the clearest message.
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        cause = f"it must be {' or '.join(get_args(kind))}"
    inner = re.sub(r"\[\d+\]|`", "", path)
    raise AutorelError(f"{key}{inner or '=' + as_typed(value)[:100]} is not valid: {cause}.")


def checked_struct[T](section: str, values: Mapping[str, Any], kind: type[T]) -> T:
    """A dataclass from a preset's values."""
    types = {field.name: field.type for field in fields(kind)}  # type: ignore[arg-type]
    if key := next((key for key in values if key not in types), None):
        raise AutorelError(f"The config has the unknown key {section}.{key}.{suggest(key, types)}")
    converted = {key: checked(f"{section}.{key}", value, types[key]) for key, value in values.items()}
    return checked(section, msgspec.to_builtins(converted), kind)


def as_numbers(value: Any) -> Any:
    """The value with each text that spells a number, ``true`` or ``false`` turned into it."""

    def parsed(item: Any) -> Any:
        if isinstance(item, str):
            for number in (int, float):
                with suppress(ValueError):
                    return number(item)
            return {"true": True, "false": False}.get(item.lower(), item)
        return item

    return _each(value, parsed)


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's and pandas's numbers and arrays.
    if isinstance(value, Mapping):
        return {key: _each(item, change) for key, item in value.items()}
    return [_each(item, change) for item in value] if isinstance(value, list | tuple | range) else change(value)
