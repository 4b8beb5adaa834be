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
    """A JSON document, encoded once, with gaps for the query. What fills a gap is never searched for placeholders."""

    def __init__(self, document: dict[str, Any], k: int, syntax: Syntax) -> None:
        self._k, self._syntax = k, syntax
        self._parts: list[bytes | Escape] = []
        self._encode(document, ())
        self.has_query = any(map(callable, self._parts))

    def fill(self, query: str) -> bytes:
        return b"".join([part if isinstance(part, bytes) else _inside_quotes(part(query)) for part in self._parts])

    def _add(self, text: bytes) -> None:
        if self._parts and isinstance(self._parts[-1], bytes):
            self._parts[-1] += text
        else:
            self._parts.append(text)

    def _encode(self, value: Any, place: Place, depth: int = 0) -> None:
        if depth > MAX_JSON_DEPTH:
            raise AutorelError(f"A template may be nested {MAX_JSON_DEPTH} deep. Simplify this one.")
        if isinstance(value, dict):
            self._add(b"{")
            for index, (key, item) in enumerate(value.items()):
                if PLACEHOLDER.search(key):
                    raise AutorelError(f"The template has a placeholder in the key {key!r}. Put it in a value.")
                self._add(b"," * (index > 0) + msgspec.json.encode(key) + b":")
                self._encode(item, (*place, (key, value)), depth + 1)
            self._add(b"}")
        elif isinstance(value, list):
            self._add(b"[")
            for index, item in enumerate(value):
                self._add(b"," * (index > 0))
                self._encode(item, place, depth + 1)
            self._add(b"]")
        elif isinstance(value, str):
            self._encode_string(value, place)
        else:
            self._add(msgspec.json.encode(value))

    def _encode_string(self, text: str, place: Place) -> None:
        if (whole := PLACEHOLDER.fullmatch(text)) and whole[1] == DEPTH:
            self._add(b"%d" % self._k)
            return
        done = 0
        self._add(b'"')
        for found in PLACEHOLDER.finditer(text):
            self._add(_inside_quotes(text[done : found.start()]))
            if (name := _name(found)) == DEPTH:
                self._add(b"%d" % self._k)
            else:
                self._parts.append(self._syntax(place, text[: found.start()]) if name == QUERY else str)
            done = found.end()
        self._add(_inside_quotes(text[done:]) + b'"')


def fill_url(url: str, query: str, k: int) -> str:
    # Dots are encoded too, or the query ".." would move up the path.
    encoded = quote(query, safe="").replace(".", "%2E")
    return PLACEHOLDER.sub(lambda found: str(k) if _name(found) == DEPTH else encoded, url)


def _name(placeholder: re.Match[str]) -> str:
    if placeholder[1] not in (QUERY, RAW_QUERY, DEPTH):
        raise AutorelError(f"{placeholder[0]} means nothing here. Use {{{{query}}}}, {{{{raw_query}}}} or {{{{k}}}}.")
    return placeholder[1]


def _inside_quotes(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]
