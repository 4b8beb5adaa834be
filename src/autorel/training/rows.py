"""The rows that a stage trains on, and a digest of everything that its weights depend on."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from itertools import product

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.data.labels import Labelled
from autorel.data.splits import TRAIN, validation_rows
from autorel.models.encoding import SLAB
from autorel.tables.text import query_hashes
from autorel.training.recipe import SAME_WEIGHTS, Hardware, Recipe


@dataclass(frozen=True)
class TrainingRows:
    """Some ``rows`` of a table of pairs, as ascending indices, with their float32 (rows, grades) ``targets``."""

    table: pa.Table
    rows: np.ndarray
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def chunks(self) -> Iterator[tuple[list[str], list[str]]]:
        """Queries and titles, a few thousand at a time."""
        for start in range(0, len(self), SLAB):
            rows = self.rows[start : start + SLAB]
            # Sliced first, since Arrow joins all of a column's chunks to take from it.
            chunk = self.table.select(["query", "title"])[rows[0] : rows[-1] + 1].take(rows - rows[0])
            yield chunk["query"].to_pylist(), chunk["title"].to_pylist()

    def query_hashes(self) -> np.ndarray:
        return query_hashes(self.table["query"].take(self.rows).unique().to_pylist())


def split_validation(labelled: Labelled) -> tuple[TrainingRows, TrainingRows]:
    """Divide the train split, by query, into training rows and validation rows."""
    table, one_hot = labelled.table, np.eye(len(labelled.scale), dtype=np.float32)
    rows, labels = labelled.places("train"), table["label"].to_numpy()
    held = validation_rows(table["query"].take(rows).to_pylist())
    train, validation = (TrainingRows(table, part, one_hot[labels[part]]) for part in (rows[~held], rows[held]))
    return train, validation


def distillation_pairs(queries: list[str], titles: list[str], labelled: Labelled) -> tuple[list[str], list[str]]:
    """The pairs that a student may train on: distinct, unlabelled, and of queries that fall in the training rows."""
    table = labelled.table
    labelled_pairs = set(zip(table["query"].to_pylist(), table["title"].to_pylist(), strict=True))
    pairs = [
        pair for pair in dict.fromkeys(zip(queries, titles, strict=True)) if all(pair) and pair not in labelled_pairs
    ]
    queries = [query for query, _ in pairs]
    validating = np.isin(query_hashes(queries), split_validation(labelled)[1].query_hashes())
    kept = np.flatnonzero((labelled.splits_of(queries) == TRAIN) & ~validating)
    return [pairs[row][0] for row in kept], [pairs[row][1] for row in kept]


def inputs_digests(
    labelled: Labelled, recipe: Recipe, hardware: Hardware, seed: int, distillation: object, models: Iterable[str] = ()
) -> list[str]:
    """The digest of this run's inputs, followed by the digests of all other runs that would give the same weights.

    Those runs differ only in ``SAME_WEIGHTS``, or name the model's folder by another path in ``models``.
    Of the hardware, only the caps on epochs and steps count. A recipe field that is at its default is left out.
    """
    settings = asdict(recipe)
    for field in fields(recipe):
        if getattr(recipe, field.name) == field.default:
            del settings[field.name]
    choices: dict[str, Iterable[object]] = {**SAME_WEIGHTS, "model": dict.fromkeys([recipe.model, *models])}
    others = [settings | dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    rest = [[hardware.max_epochs, hardware.max_steps], seed, labelled.scale.names, distillation]
    digests = [hashlib.sha256(msgspec.json.encode([each, *rest])) for each in (settings, *others)]
    for batch in labelled.table.to_batches(SLAB):
        rows = batch.filter(pc.equal(batch["split"], "train"))
        columns = (rows[key].to_pylist() for key in ("query", "title", "label"))
        content = "".join(map(repr, zip(*columns, strict=True))).encode()
        for digest in digests:
            digest.update(content)
    return list(dict.fromkeys(digest.hexdigest()[:16] for digest in digests))
