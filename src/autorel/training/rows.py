"""The rows that a stage trains on, and a digest of everything that its weights depend on."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import product

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.data.labels import Labelled
from autorel.data.pairs import PREFIX, TITLE_FIELDS, Pairs
from autorel.data.splits import TRAIN, validation_rows
from autorel.models.encoding import SLAB
from autorel.tables.text import query_hashes
from autorel.training.recipe import SAME_WEIGHTS, Hardware, Recipe

TEXT_COLUMNS = ("query", "title", PREFIX + TITLE_FIELDS)


@dataclass(frozen=True)
class TrainingRows:
    """Some ``rows`` of a table of pairs, as ascending indices, with their float32 (rows, grades) ``targets``.

    If they are ``noisy``, each target is the likelihood of a judge's answer under each grade, up to a factor.
    """

    table: pa.Table
    rows: np.ndarray
    targets: np.ndarray
    noisy: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def chunks(self) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
        """Queries and `Pairs.products`, a few thousand at a time."""
        table = self.table.select([name for name in self.table.column_names if name in TEXT_COLUMNS])
        for start in range(0, len(self), SLAB):
            rows = self.rows[start : start + SLAB]
            # Sliced first, since Arrow joins all of a column's chunks to take from it.
            pairs = Pairs.stored(table[rows[0] : rows[-1] + 1].take(rows - rows[0]), [TITLE_FIELDS])
            yield pairs.queries, pairs.products

    def query_hashes(self) -> np.ndarray:
        return query_hashes(self.table["query"].take(self.rows).unique().to_pylist())


def split_validation(labelled: Labelled) -> tuple[TrainingRows, TrainingRows]:
    """Divide the train split, by query, into training rows and validation rows. Only the first get soft targets."""
    table, one_hot = labelled.table, np.eye(len(labelled.scale), dtype=np.float32)
    rows, labels = labelled.places("train"), table["label"].to_numpy()
    held = validation_rows(table["query"].take(rows).to_pylist())
    train, validation = rows[~held], rows[held]
    return TrainingRows(table, train, labelled.targets(train)), TrainingRows(
        table, validation, one_hot[labels[validation]]
    )


def distillation_pairs(queries: list[str], titles: list[str], labelled: Labelled) -> tuple[list[str], list[str]]:
    """The pairs that a student may train on: distinct, unlabelled, and of queries that fall in the training rows."""
    table = labelled.table
    labelled_pairs = set(zip(table["query"].to_pylist(), table["title"].to_pylist(), strict=True))
    pairs = [
        pair for pair in dict.fromkeys(zip(queries, titles, strict=True)) if all(pair) and pair not in labelled_pairs
    ]
    queries = [query for query, _ in pairs]
    validating = np.isin(query_hashes(queries), split_validation(labelled.for_training())[1].query_hashes())
    kept = np.flatnonzero((labelled.splits_of(queries) == TRAIN) & ~validating)
    return [pairs[row][0] for row in kept], [pairs[row][1] for row in kept]


def inputs_digests(
    labelled: Labelled,
    recipe: Recipe,
    hardware: Hardware,
    seed: int,
    distillation: object,
    models: Iterable[str] = (),
    older: bool = False,
) -> list[str]:
    """The digest of this run's inputs, followed by the digests of all other runs that would give the same weights.

    Those runs differ only in ``SAME_WEIGHTS``, or name the model's folder by another path in ``models``.
    Of the hardware, only the caps on epochs and steps count. A recipe field that is at its default is left out.
    With ``older``, the list also has the digests of runs that knew neither soft targets nor title fields.
    """
    settings = asdict(recipe)
    for field in fields(recipe):
        if getattr(recipe, field.name) == field.default:
            del settings[field.name]
    choices: dict[str, Iterable[object]] = {**SAME_WEIGHTS, "model": dict.fromkeys([recipe.model, *models])}
    others = [settings | dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    rest = [[hardware.max_epochs, hardware.max_steps], seed, labelled.scale.names, distillation]
    digests = [hashlib.sha256(msgspec.json.encode([each, *rest])) for each in (settings, *others)]
    newer = hashlib.sha256()
    for batch in labelled.table.to_batches(SLAB):
        rows = batch.filter(pc.equal(batch["split"], "train"))
        columns = (rows[key].to_pylist() for key in ("query", "title", "label"))
        content = "".join(map(repr, zip(*columns, strict=True))).encode()
        for digest in digests:
            digest.update(content)
        newer.update(_soft_targets_and_fields(rows).encode())
    found = [digest.hexdigest()[:16] for digest in digests]
    if newer.digest() != hashlib.sha256().digest():
        found = [hashlib.sha256(each.encode() + newer.digest()).hexdigest()[:16] for each in found] + (
            found if older else []
        )
    return list(dict.fromkeys(found))


def _soft_targets_and_fields(rows: pa.RecordBatch) -> str:
    """What training reads of these rows besides their query, title and label; empty if there is nothing."""
    names = rows.schema.names
    if "target" not in names and PREFIX + TITLE_FIELDS not in names:
        return ""
    pairs = Pairs.stored(rows, [TITLE_FIELDS])
    targets = rows["target"].to_pylist() if "target" in names else [None] * len(rows)
    read = zip(pairs.queries, pairs.titles, pairs.products, targets, strict=True)
    return "".join(
        repr((query, product, target)) for query, title, product, target in read if target or product != title
    )
