"""The rows that a stage learns from, and a digest of all that its weights depend on."""

import hashlib
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from autorel.data.labels import Labelled
from autorel.data.splits import TRAIN, validation_rows
from autorel.data.text import query_hashes
from autorel.training.recipe import Hardware, Recipe


@dataclass(frozen=True)
class Lesson:
    """Pairs with float32 (rows, grades) targets."""

    queries: list[str]
    titles: list[str]
    targets: np.ndarray

    @classmethod
    def of(cls, rows: pa.Table, grades: int) -> "Lesson":
        targets = np.eye(grades, dtype=np.float32)[rows["label"].to_numpy()]
        return cls(rows["query"].to_pylist(), rows["title"].to_pylist(), targets)

    def __len__(self) -> int:
        return len(self.queries)

    def __add__(self, other: "Lesson") -> "Lesson":
        return Lesson(
            self.queries + other.queries, self.titles + other.titles, np.vstack([self.targets, other.targets])
        )


def split_lessons(labelled: Labelled) -> tuple[Lesson, Lesson]:
    """The training rows, and the validation queries taken out of them."""
    rows = labelled.rows("train")
    held = validation_rows(rows["query"].to_pylist())
    return Lesson.of(rows.filter(~held), len(labelled.scale)), Lesson.of(rows.filter(held), len(labelled.scale))


def teachable(queries: list[str], titles: list[str], labelled: Labelled) -> tuple[list[str], list[str]]:
    """The distinct, unlabelled pairs whose queries are not held out now, and will not be once they are labelled."""
    table = labelled.table
    labelled_pairs = set(zip(table["query"].to_pylist(), table["title"].to_pylist(), strict=True))
    pairs = [
        pair for pair in dict.fromkeys(zip(queries, titles, strict=True)) if all(pair) and pair not in labelled_pairs
    ]
    queries = [query for query, _ in pairs]
    validating = np.isin(query_hashes(queries), query_hashes(split_lessons(labelled)[1].queries))
    kept = np.flatnonzero((labelled.splits_of(queries) == TRAIN) & ~validating)
    return [pairs[row][0] for row in kept], [pairs[row][1] for row in kept]


def inputs_digest(labelled: Labelled, recipe: Recipe, hardware: Hardware, seed: int, teaching: object) -> str:
    """Equal for two runs that would learn the same. The hardware counts only where it shortens training."""
    limits = [hardware.max_epochs, hardware.max_steps]
    digest = hashlib.sha256(msgspec.json.encode([recipe, limits, seed, labelled.scale.names, teaching]))
    for batch in labelled.rows("train").select(["query", "title", "label"]).to_batches(65_536):
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            digest.update(repr(row).encode())
    return digest.hexdigest()[:16]
