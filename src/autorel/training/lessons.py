"""The rows that a stage learns from, and a digest of all that its weights depend on."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.data.labels import Labelled
from autorel.data.splits import TRAIN, validation_rows
from autorel.data.text import query_hashes
from autorel.scoring.encoding import SLAB
from autorel.training.recipe import Hardware, Recipe


@dataclass(frozen=True)
class Lesson:
    """Ascending ``rows`` of a table of pairs, whose text is never copied whole, with float32 (rows, grades) targets."""

    table: pa.Table
    rows: np.ndarray
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def slabs(self) -> Iterator[tuple[list[str], list[str]]]:
        """Queries and titles, a few thousand at a time."""
        for start in range(0, len(self), SLAB):
            rows = self.rows[start : start + SLAB]
            # Sliced first, since Arrow joins all of a column's chunks to take from it.
            slab = self.table.select(["query", "title"])[rows[0] : rows[-1] + 1].take(rows - rows[0])
            yield slab["query"].to_pylist(), slab["title"].to_pylist()

    def query_hashes(self) -> np.ndarray:
        return query_hashes(self.table["query"].take(self.rows).unique().to_pylist())


def split_lessons(labelled: Labelled) -> tuple[Lesson, Lesson]:
    """The training rows, and the validation queries taken out of them."""
    table, one_hot = labelled.table, np.eye(len(labelled.scale), dtype=np.float32)
    rows, labels = labelled.places("train"), table["label"].to_numpy()
    held = validation_rows(table["query"].take(rows).to_pylist())
    train, validation = (Lesson(table, part, one_hot[labels[part]]) for part in (rows[~held], rows[held]))
    return train, validation


def teachable(queries: list[str], titles: list[str], labelled: Labelled) -> tuple[list[str], list[str]]:
    """The distinct, unlabelled pairs whose queries are not held out now, and will not be once they are labelled."""
    table = labelled.table
    labelled_pairs = set(zip(table["query"].to_pylist(), table["title"].to_pylist(), strict=True))
    pairs = [
        pair for pair in dict.fromkeys(zip(queries, titles, strict=True)) if all(pair) and pair not in labelled_pairs
    ]
    queries = [query for query, _ in pairs]
    validating = np.isin(query_hashes(queries), split_lessons(labelled)[1].query_hashes())
    kept = np.flatnonzero((labelled.splits_of(queries) == TRAIN) & ~validating)
    return [pairs[row][0] for row in kept], [pairs[row][1] for row in kept]


def inputs_digest(labelled: Labelled, recipe: Recipe, hardware: Hardware, seed: int, teaching: object) -> str:
    """Equal for two runs that would learn the same. The hardware counts only where it shortens training."""
    limits = [hardware.max_epochs, hardware.max_steps]
    digest = hashlib.sha256(msgspec.json.encode([recipe, limits, seed, labelled.scale.names, teaching]))
    for batch in labelled.table.to_batches(SLAB):
        rows = batch.filter(pc.equal(batch["split"], "train"))
        for row in zip(*(rows[key].to_pylist() for key in ("query", "title", "label")), strict=True):
            digest.update(repr(row).encode())
    return digest.hexdigest()[:16]
