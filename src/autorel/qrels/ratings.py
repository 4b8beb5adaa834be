"""Which column of a file holds its grades, and what it says."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import say
from autorel.data.grades import Scale, parse_label
from autorel.data.labels import HUMAN, graded_by_model
from autorel.errors import AutorelError
from autorel.qrels.inputs import InputTable
from autorel.tables.cells import texts
from autorel.tables.columns import find_column
from autorel.tables.text import fold


@dataclass(frozen=True)
class Ratings:
    """``labels`` are the distinct labels as written, and ``codes`` a (rows, raters) array of indices into them.

    ``by_model`` has the same shape, and marks the grades that a model gave.
    """

    source: InputTable
    labels: list[str]
    codes: np.ndarray
    by_model: np.ndarray

    @property
    def written(self) -> set[str]:
        return {label for label in self.labels if label.strip()}

    @property
    def cells(self) -> list[str]:
        return [self.labels[code] for code in self.codes.ravel().tolist()]

    @property
    def counts(self) -> Counter[str | float]:
        """How often each label occurs, by its number or folded name."""
        counts = Counter[str | float]()
        for label, count in zip(self.labels, np.bincount(self.codes.ravel()).tolist(), strict=True):
            if label.strip():
                counts[parse_label(label)] += count
        return counts

    def given_by(self, stages: Sequence[str]) -> bool:
        """Whether these are ``annotate``'s grades, from no stages but these."""
        if not self.by_model.any() or not self.source.holds("stage"):
            return False
        return set(pc.unique(self.source.strings("stage")).to_pylist()) <= {*stages, HUMAN, ""}

    def fits(self, scale: Scale) -> bool:
        return {parse_label(label) for label in self.written} <= {parse_label(name) for name in scale.names}

    def reading(self, scale: Scale) -> Scale:
        """Qrels cannot hold names, so numbers stand for the named grades of ``grades=``: 0 for the worst."""
        places = Scale(tuple(map(str, range(len(scale)))))
        return places if not scale.numbers and not self.fits(scale) and self.fits(places) else scale

    def places(self, scale: Scale) -> np.ndarray:
        """A (rows, raters) array of places on the scale, -1 where there is no grade."""
        scale, name = self.reading(scale), self.source.file.name
        if not self.fits(scale):  # Encoding row by row is slow, but its error names the row.
            for rater in self.codes.T:
                scale.encode([self.labels[code] for code in rater], name)
        return scale.encode(self.labels, name)[self.codes]

    @property
    def by_people(self) -> np.ndarray:
        """The rows of ``annotate``'s output that it copied from people's labels."""
        if not self.source.holds("stage"):
            return np.zeros(len(self.source), bool)
        return pc.equal(self.source.strings("stage"), HUMAN).to_numpy()


def model_ratings(source: InputTable, ignore: Sequence[str], named: bool, beside_human: bool = False) -> Ratings:
    """The ``grade`` of ``annotate``'s output, unless another column was ``named``; or else the label column."""
    name, label = source.file.name, source.columns.names("label")
    # Beside people's labels the name is of their column, which annotate may have carried through.
    named = named and not (beside_human and _annotated(source))
    is_queue = source.holds("review_id")  # Its 'grade' is only the model's hint to the rater.
    if not source.holds("grade") or _is_grade(label) or ((named or is_queue) and source.has("label")):
        return _ratings(source, label, ignore)
    if source.has("label"):
        if not _annotated(source):
            raise AutorelError(f"{name} has both 'grade' and {label[0]!r}. Choose one with columns.label=NAME.")
        say(f"{name}: taking the column 'grade', not {label[0]!r}.")
    return _ratings(source, ["grade"], ignore)


def human_ratings(source: InputTable, ignore: Sequence[str]) -> Ratings:
    """The label column, and never a model's ``grade``."""
    names = source.columns.names("label") if source.has("label") else ["grade"]
    ratings = _ratings(source, names, ignore)
    if ratings.by_model.any():
        raise AutorelError(
            f"human={source.file.name} holds a model's grades. Put people's in a column 'label', "
            "or name theirs with columns.label=NAME."
        )
    return ratings


def _is_grade(names: Sequence[str]) -> bool:
    return [fold(name) for name in names] == ["grade"]


def _annotated(source: InputTable) -> bool:
    return source.holds("stage") or source.holds("confidence")


def _ratings(source: InputTable, names: Sequence[str], ignore: Sequence[str]) -> Ratings:
    if not source.holds(*names):
        raise AutorelError(f"{source.file.name} has no column 'grade' or 'label'. Name yours with columns.label=NAME.")
    labels: list[str] = []
    codes = []
    for name in names:
        column = find_column(source.table, name)
        assert column is not None
        column = column if pa.types.is_floating(column.type) else source.strings(name)
        encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
        codes.append(encoded.indices.to_numpy() + len(labels))
        labels += texts(encoded.dictionary)
    ignored = {parse_label(label) for label in ignore}
    counts = np.bincount(np.concatenate(codes))
    for code, label in enumerate(labels):
        if parse_label(label) in ignored:
            say(f"Left out {counts[code]:,} ratings of {label.strip()!r}.")
            labels[code] = ""
    return Ratings(source, labels, np.column_stack(codes), graded_by_model(source.table, names))
