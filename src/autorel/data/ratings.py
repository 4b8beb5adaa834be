"""A table's label columns as grades, and the median of a pair's several ratings."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import say
from autorel.data.grades import Scale, parse_label
from autorel.tables.cells import texts
from autorel.tables.columns import find_column
from autorel.tables.text import fold

HUMAN = "human"
"""The ``stage`` of a grade that ``annotate`` copied from people's labels."""


class RatingColumns:
    """The label columns of one table, without the labels in ``ignore``.

    ``labels`` has the distinct labels as written, and ``codes`` is a (rows, raters) array of indices into it.
    ``by_model`` has the same shape, and marks the grades that a model gave.
    """

    def __init__(self, table: pa.Table, names: Sequence[str], ignore: Sequence[str], origin: str) -> None:
        self.origin = origin
        self.labels: list[str] = []
        codes = []
        for name in names:
            encoded = _encodable(find_column(table, name)).dictionary_encode(null_encoding="encode")
            codes.append(encoded.indices.to_numpy() + len(self.labels))
            self.labels += texts(encoded.dictionary)
        self.codes = np.column_stack(codes)
        self.by_model = _graded_by_model(table, names)
        ignored = {parse_label(label) for label in ignore}
        for label, count in self.spellings.items():
            if parse_label(label) in ignored:
                say(f"Left out {count:,} ratings of {label!r}.")
        self.labels = ["" if parse_label(label) in ignored else label for label in self.labels]

    @property
    def spellings(self) -> Counter[str]:
        """How often each label occurs, as it is written."""
        counts = Counter[str]()
        for label, count in zip(self.labels, np.bincount(self.codes.ravel()).tolist(), strict=True):
            if label.strip():
                counts[label.strip()] += count
        return counts

    def first_row(self, code: int) -> str:
        """Where ``labels[code]`` first occurs, for a message."""
        return f"{self.origin}, row {np.argmax((self.codes == code).any(1)) + 1}"

    def encode(self, scale: Scale) -> np.ndarray:
        """A (rows, raters) array of indices into the scale, with -1 for no grade. An average takes the nearest."""
        return nearest(self.positions(scale))

    def positions(self, scale: Scale) -> np.ndarray:
        """As `encode`, but as floats: an average lies between the indices of two grades."""
        return scale.positions(self.labels, self.first_row)[self.codes]


def nearest(positions: np.ndarray) -> np.ndarray:
    """The index of the nearest grade. As with a median, a tie goes to the lower one."""
    return np.ceil(positions - 0.5).astype(np.int64)


def _encodable(column: pa.ChunkedArray) -> pa.Array:
    """Numbers and text as they are, and any other type as text, since Arrow's functions take few other types."""
    if pa.types.is_floating(column.type) or column.type in (pa.string(), pa.int64()):
        return column.combine_chunks()
    return pa.array(texts(column), pa.string())


def _graded_by_model(table: pa.Table, names: Sequence[str]) -> np.ndarray:
    """A (rows, label columns) mask of a model's grades: the ``grade`` of ``annotate``'s output, unless stage=human."""
    mask = np.zeros((len(table), len(names)), bool)
    is_grade = np.array([fold(name) == "grade" for name in names])
    source = find_column(table, "stage")
    source = find_column(table, "confidence") if source is None else source
    if is_grade.any() and source is not None:
        # The cell is empty in the rows of a people's file that was read together with annotate's output.
        cells = pc.utf8_lower(pc.utf8_trim_whitespace(_encodable(source).cast(pa.string()).fill_null("")))
        mask[:, is_grade] = ~pc.is_in(cells, pa.array(["", HUMAN])).to_numpy(zero_copy_only=False)[:, None]
    return mask


def median_ratings(pairs: np.ndarray, grades: np.ndarray, by_model: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each pair's median rating, the lower on a tie. A model's ratings count only where no person gave one.

    The arguments have an entry for each rating, and ``pairs`` holds any integers that identify them. Returns the
    indices of the ratings that count, sorted by pair and then by grade, and the index of each pair's median.
    """
    overruled = by_model & np.isin(pairs, pairs[~by_model]) if by_model.any() else by_model
    counted = np.flatnonzero(~overruled)
    counted = counted[np.lexsort((grades[counted], pairs[counted]))]
    starts = np.flatnonzero(np.diff(pairs[counted], prepend=-1))
    sizes = np.diff(starts, append=len(counted))
    return counted, counted[starts + (sizes - 1) // 2]


def merge_ratings(
    keys: Sequence[object], ratings: np.ndarray, grades: int, by_model: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the (rows, raters) ``ratings`` of rows with equal keys, by ``median_ratings``.

    Returns, for each pair that has a rating: its first row, its label, and its (K,) count of each grade.
    Ratings may be floats from `RatingColumns.positions`. An average then counts in part for each of its two grades.
    """
    first_rows: dict[object, int] = {}
    owners = np.array([first_rows.setdefault(key, row) for row, key in enumerate(keys)], dtype=np.int64)
    rated = ratings >= 0
    pairs, given = owners[np.nonzero(rated)[0]], ratings[rated]
    counted, medians = median_ratings(pairs, given, np.zeros(len(pairs), bool) if by_model is None else by_model[rated])
    votes = np.zeros((len(medians), grades), np.float32 if ratings.dtype.kind == "f" else np.int32)
    merged, lower = np.searchsorted(pairs[medians], pairs[counted]), given[counted].astype(np.int64)
    upper_share = (given[counted] - lower).astype(votes.dtype)
    np.add.at(votes, (merged, lower), 1 - upper_share)
    np.add.at(votes, (merged, np.minimum(lower + 1, grades - 1)), upper_share)
    return pairs[medians], nearest(given[medians]), votes


def precedence(pick: str) -> int:
    """How the grades of a review queue rank, by its ``pick``. Of a pair's grades, only the highest-ranked count.

    A second look at a suspect label outranks ordinary grades, and the settling of a dispute outranks both.
    """
    return {"suspect": 1, "disputed": 2}.get(pick, 0)
