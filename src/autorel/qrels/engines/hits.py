"""Finding the ranked products, and their fields, in an engine's reply."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from autorel.errors import AutorelError
from autorel.qrels.engines.connection import Fault
from autorel.tables.text import as_text, fold

OWN_COLUMNS = ("query_id", "query", "product_id", "rank", "score", "engine_score")
ROOT = "."
CONTAINERS = (list, dict)


class Hit(msgspec.Struct, array_like=True, gc=False):
    id: str
    score: float | None
    fields: list[Any]


@dataclass(frozen=True)
class HitPaths:
    """Dotted paths: ``hits`` in a reply, and the rest in a hit. ``fields`` maps each column's name to its path.

    ``sources`` are the objects in a hit that hold the product's fields, such as ``_source``.
    """

    hits: str
    id: str
    score: str
    fields: dict[str, str]
    sources: tuple[str, ...] = ()

    def read(self, reply: Any, k: int) -> list[Hit]:
        found = reply if self.hits == ROOT else find(reply, self.hits)
        if not isinstance(found, list):
            raise Fault(f"sent no list at {self.hits!r}{_keys_of(reply)}. Give the results' path with hits=")
        hits = [self._hit(each) for each in found[:k]]
        if len({hit.id for hit in hits}) < len(hits):
            raise Fault(f"gave two results the same {self.id}. Collapse them in the template, or change id=")
        return hits

    def _hit(self, hit: Any) -> Hit:
        id = self._field(hit, self.id) if isinstance(hit, dict) else hit
        id = id[0] if isinstance(id, list) and len(id) == 1 else id
        if isinstance(id, CONTAINERS) or not (id := as_text(id).strip()):
            raise Fault(f"sent a result with no single {self.id!r}{_keys_of(hit)}. Name the id's field with id=")
        fields = [_cell(self._field(hit, path)) for path in self.fields.values()]
        return Hit(id, _number(find(hit, self.score)), fields)

    def _field(self, hit: Any, path: str) -> Any:
        for source in self.sources if isinstance(hit, dict) else ():
            if source in hit and (value := find(hit[source], path)) is not None:
                return value
        return find(hit, path)


def parse_fields(fields: Sequence[str]) -> dict[str, str]:
    """Each column's name and path, from ``path`` or ``name=path``."""
    paths: dict[str, str] = {}
    for field in fields:
        name, _, path = map(str.strip, field.partition("="))
        if not name or fold(name) in map(fold, (*OWN_COLUMNS, *paths)):
            raise AutorelError(f"fields= cannot add a column {name!r}. Rename it, as in fields=[my_{name}={name}].")
        paths[name] = path or name
    return paths


def find(value: Any, path: str) -> Any:
    """The value at a dotted path, or None. A key may itself hold dots.

    In a list, a number picks one item, and a name picks that field of every item.
    """
    if isinstance(value, dict):
        if path in value:
            return value[path]
        cut = 0
        while cut := path.find(".", cut) + 1:
            if (found := find(value.get(path[: cut - 1]), path[cut:])) is not None:
                return found
    elif isinstance(value, list):
        first, _, rest = path.partition(".")
        if not first.isdecimal():
            return [found for item in value if (found := find(item, path)) is not None] or (None if value else [])
        if int(first) < len(value):
            return find(value[int(first)], rest) if rest else value[int(first)]
    return None


def _cell(value: Any) -> Any:
    """A list or an object becomes its values, joined by commas."""
    if not isinstance(value, CONTAINERS):
        return value
    leaves = list(_leaves(value))
    return ", ".join(map(as_text, leaves)) if len(leaves) > 1 else next(iter(leaves), None)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None and value != "":
        yield value


def _number(value: Any) -> float | None:
    if type(value) is float:  # JSON has no infinity.
        return value
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    return None


def _keys_of(value: Any) -> str:
    return f" (it has {', '.join(repr(key[:40]) for key in list(value)[:20])})" if isinstance(value, dict) else ""
