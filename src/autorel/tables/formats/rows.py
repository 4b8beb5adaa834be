"""What the formats' readers and writers share."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from autorel.errors import AutorelError

Record = dict[str, Any]


def rated_rows(query: Record, ratings: Iterable[tuple[Any, Any]]) -> Iterator[Record]:
    """A row for each of a query's product ids and its rating."""
    return (query | {"product_id": id, "label": rating} for id, rating in ratings)


def refuse_matching(values: Iterable[str], pattern: str, format: str, what: str, fault: str) -> None:
    """Refuse to write an id or a query that the other tool would reject or misread."""
    if value := next(filter(re.compile(pattern).search, dict.fromkeys(values)), None):
        raise cannot_hold(format, what, value, fault)


def cannot_hold(format: str, what: str, value: str, fault: str) -> AutorelError:
    return AutorelError(
        f"format={format} cannot hold the {what} {value[:100]!r}, which has {fault}. "
        "Change it in the input, or choose another format."
    )
