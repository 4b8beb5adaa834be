"""A JSON request or a URL with ``{{query}}`` in it."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import msgspec

from autorel.errors import AutorelError
from autorel.tables.files import File
from autorel.tables.limits import MAX_FIELD, MAX_JSON_DEPTH

PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")
QUERY, RAW_QUERY, DEPTH = "query", "raw_query", "k"

Escape = Callable[[str], str]
Place = tuple[tuple[str, dict[str, Any]], ...]
"""The way to a string in a template: each key, with the object that holds it."""
Syntax = Callable[[Place, str], Escape]
"""Given a string's place and its text before ``{{query}}``, the escape that keeps a query plain text there."""


def is_inline(value: str) -> bool:
    """Whether the value of ``template=`` is JSON, and not a file's name."""
    return value.lstrip().startswith("{")


def read_template(value: str, encoding: str) -> dict[str, Any]:
    """The JSON object in this text, or in the file that it names."""
    name, text = "template=", value
    if not is_inline(value):
        name, file = value, File.at(value)
        if not file.system.isfile(file.path):
            raise AutorelError(f"There is no file {value}. Check the path in template=.")
        with file.open_text(encoding) as stream:
            text = stream.read(MAX_FIELD + 1)
    if len(text) > MAX_FIELD:
        raise AutorelError(f"{name} is too long for a template, which may have {MAX_FIELD:,} characters.")
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise AutorelError(
            f'{name} is not a JSON object: {error}. Placeholders go inside quotes, as in {{"q": "{{{{query}}}}"}}.'
        ) from error


class Template:
    """A JSON document with placeholders in its strings. Text that fills one is never searched for placeholders."""

    def __init__(self, document: dict[str, Any], k: int, syntax: Syntax) -> None:
        self._k, self._syntax, self.has_query = k, syntax, False
        self._document = self._compile(document, ())

    def fill(self, query: str) -> bytes:
        return msgspec.json.encode(self._document, enc_hook=lambda fill_string: fill_string(query))

    def _compile(self, value: Any, place: Place, depth: int = 0) -> Any:
        """A copy in which each string with placeholders is a function of the query."""
        if depth > MAX_JSON_DEPTH:
            raise AutorelError(f"A template may be nested {MAX_JSON_DEPTH} deep. Simplify this one.")
        if isinstance(value, dict):
            if key := next(filter(PLACEHOLDER.search, value), None):
                raise AutorelError(f"The template has a placeholder in the key {key!r}. Put it in a value.")
            return {key: self._compile(item, (*place, (key, value)), depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._compile(item, place, depth + 1) for item in value]
        return self._compile_string(value, place) if isinstance(value, str) and PLACEHOLDER.search(value) else value

    def _compile_string(self, text: str, place: Place) -> int | Callable[[str], str]:
        if (whole := PLACEHOLDER.fullmatch(text)) and whole[1] == DEPTH:
            return self._k
        escapes: dict[int, Escape] = {}  # By where each placeholder for the query starts.
        for found in PLACEHOLDER.finditer(text):
            if (name := _name(found)) != DEPTH:
                escapes[found.start()] = self._syntax(place, text[: found.start()]) if name == QUERY else str
                self.has_query = True
        return lambda query: PLACEHOLDER.sub(
            lambda found: str(self._k) if found[1] == DEPTH else escapes[found.start()](query), text
        )


def fill_url(url: str, query: str, k: int) -> str:
    # Dots are encoded too, or the query ".." would move up the path.
    encoded = quote(query, safe="").replace(".", "%2E")
    return PLACEHOLDER.sub(lambda found: str(k) if _name(found) == DEPTH else encoded, url)


def _name(placeholder: re.Match[str]) -> str:
    if placeholder[1] not in (QUERY, RAW_QUERY, DEPTH):
        raise AutorelError(f"{placeholder[0]} means nothing here. Use {{{{query}}}}, {{{{raw_query}}}} or {{{{k}}}}.")
    return placeholder[1]
