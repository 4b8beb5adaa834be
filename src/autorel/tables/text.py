"""Text normalisation, and hashes of queries and pairs."""

import ast
import hashlib
import json
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np


def clean(text: str) -> str:
    """Compose accents and collapse white space, so that the way a file was saved changes no answer."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def fold(text: str) -> str:
    """A key under which names and queries match, whatever their letter case, width or spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def as_text(value: object) -> str:
    """A cell as people would read it: nothing for a missing one, and ``3`` for the number 3.0."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if value is None or str(value) in ("nan", "NaT", "<NA>"):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def as_list(value: object) -> list[Any]:
    """The items of a list, or of a list that was written as text, by JSON or by pandas. Any other cell is one item."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(items := parse(value), list):
                    return items
    return value if isinstance(value, list) else [] if value is None else [value]


def joined_text(value: object) -> str:
    """A cell as text, with the items of a list joined, as a search engine's multi-valued field needs."""
    if isinstance(value, str) and not value.startswith(('["', "['")):  # A title such as "[2024]" is no list.
        return value
    return " ".join(map(as_text, as_list(value)))


def pair_key(query: str, title: str) -> bytes:
    """A 16-byte hash of a cleaned query and title."""
    return hashlib.blake2b(f"{query}\n{title}".encode(), digest_size=16).digest()


def query_hashes(queries: Iterable[str]) -> np.ndarray:
    """A stable uint64 for each query. Splits and stored stages depend on it, so it must never change."""
    queries = list(queries)
    digests = {query: hashlib.blake2b(fold(query).encode(), digest_size=8).digest() for query in set(queries)}
    return np.frombuffer(b"".join(digests[query] for query in queries), dtype="<u8")


def query_groups(queries: Iterable[str]) -> np.ndarray:
    """Number the queries from 0, by their hashes, so that the order of the rows does not matter."""
    return np.unique(query_hashes(queries), return_inverse=True)[1]
