"""``key=value`` arguments. Paths and names are taken as typed, since Hydra's grammar refuses many of them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from autorel.errors import AutorelError

LISTS = {"grades", "ignore", "stages", "runs", "by", "features"}
"""Keys that are always lists of text."""
TEXTS_OR_LISTS = {
    *("data.path", "input", "known", "unlabelled", "labels", "human", "filled", "columns.title", "columns.label"),
}
TEXTS = {
    *("workdir", "scores", "output", "queries", "products", "teacher", "encoding", "name", "index", "relevant"),
    *("columns.query", "columns.query_id", "columns.product_id", "ray.address", "stage.key_env"),
    *("score", "rank", "field", "rater"),
    *("stage.model", "stage.name", "stage.rubric", "stage.url", "logger.project", "logger.entity", "logger.group"),
}
AS_TYPED = LISTS | TEXTS_OR_LISTS | TEXTS
ITEM = re.compile(r"""\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^,]*?))\s*(?:,|\Z)""", re.DOTALL)


def parse_arguments(arguments: Iterable[str]) -> dict[str, str]:
    """Each key with its value as typed. Of two values for a key, the later counts."""
    given = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals or not re.fullmatch(r"\+{0,2}[\w.]+", key):
            raise AutorelError(f"{argument!r} is not key=value. Put quotes around an argument that holds spaces.")
        given[key.lstrip("+")] = value
    return given


def text_value(key: str, typed: str) -> str | list[str] | None:
    if typed == "null":
        return None
    if key not in TEXTS and typed.startswith("[") and typed.endswith("]") and not names_a_file(typed):
        return split_items(typed[1:-1])
    if not typed:
        raise AutorelError(f"{key}= has no value.")
    match = ITEM.fullmatch(typed)
    text = _unquoted(match) if match and match[3] is None else typed
    if key in LISTS:
        return split_items(typed)
    return text


def names_a_file(typed: str) -> bool:
    return os.path.exists(typed)  # noqa: PTH110  Path.exists raises an error on a text that is too long for a name.


def split_items(text: str) -> list[str]:
    """Items between commas. One that holds a comma goes in quotes."""
    return [item for match in ITEM.finditer(text) if (item := _unquoted(match))]


def _unquoted(match: re.Match[str]) -> str:
    return re.sub(r'\\(["\\])', r"\1", match[1]) if match[1] is not None else match[2] or match[3] or ""


def as_typed(value: object) -> str:
    """A Python value as it would be typed on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_typed, value))}]"
    if isinstance(value, str | Path):
        text = str(value)
        plain = re.fullmatch(r"[\w./-]+", text) and text != "null"
        return text if plain else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return "null" if value is None else str(value)
