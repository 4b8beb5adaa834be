"""The labels that an export writes: one row for each graded pair, query by query."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from autorel.console import say
from autorel.data.grades import Scale
from autorel.data.scores import SUM_TOLERANCE
from autorel.errors import AutorelError
from autorel.qrels.catalogue import Catalogue, product_of, query_of
from autorel.qrels.grading import ContinuousScale, Grading
from autorel.qrels.inputs import PRODUCT, QUERY, Entity
from autorel.qrels.judgements import Judgements
from autorel.qrels.ratings import Ratings
from autorel.tables.cells import to_numbers
from autorel.tables.columns import find_column
from autorel.tables.formats.opensearch import RatedQuery
from autorel.tables.reading import concatenate

EXPECTED_DECIMALS = 6


class ExportRows:
    """``grades`` holds indices into the scale, and ``ratings`` the number that each row is written as.

    With ``expected``, a model's rating is the mean of the grades' numbers, weighted by its probabilities.
    """

    def __init__(
        self,
        files: Sequence[Ratings],
        catalogue: Catalogue,
        grading: Grading,
        numbers: Sequence[float] | None,
        min_confidence: float | None,
        expected: bool = False,
    ) -> None:
        self.files, self.catalogue, self.grading = files, catalogue, grading
        self.numbers = np.array(numbers or grading.scale.numbers or range(len(grading.scale)), float)
        labels = Judgements.read(files, catalogue, grading.scale, _kept_rows(files, grading.scale, min_confidence))
        order = np.lexsort((labels.rows, query_of(labels.pairs)))
        self.pairs, self.grades, self._rows = labels.pairs[order], labels.grades[order], labels.rows[order]
        self._by_model, self._expected = labels.by_model[order], expected
        self.ratings = self.values(self.numbers)

    def values(self, of_grades: np.ndarray) -> np.ndarray:
        """Each row's value, given a value for each grade."""
        values = of_grades[self.grades]
        if self._expected:
            values[self._by_model] = (self._probabilities @ of_grades).round(EXPECTED_DECIMALS)
        return values

    @cached_property
    def _probabilities(self) -> np.ndarray:
        """A (rows, grades) array for the rows that a model graded, from the columns ``p.<grade>``."""
        table, scale = self.table.filter(self._by_model), self.grading.scale
        if not len(table):
            raise AutorelError("expected=true would have no effect, as no grade is a model's. Leave it out.")
        probabilities = np.zeros((len(table), len(scale)))
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name.startswith("p.") and (grade := scale.index(name[2:])) is not None:
                probabilities[:, grade] = to_numbers(column, f"The column {name!r}")
        if not np.allclose(probabilities.sum(1), 1, atol=SUM_TOLERANCE):
            raise AutorelError(
                f"expected=true needs columns p.<grade> that sum to 1 over the grades {scale}. "
                "Label with annotate probabilities=true, and list all its grades with grades=[…]."
            )
        return probabilities

    def __len__(self) -> int:
        return len(self.pairs)

    @cached_property
    def groups(self) -> list[range]:
        """The rows of each query."""
        starts = np.flatnonzero(np.diff(query_of(self.pairs), prepend=-1)).tolist()
        return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(self)], strict=True)]

    @cached_property
    def table(self) -> pa.Table:
        """The input's own columns."""
        return concatenate([ratings.source.table for ratings in self.files]).take(self._rows)

    def keys(self, entity: Entity) -> list[str]:
        """Each row's id, or its text if there are no ids."""
        codes = query_of(self.pairs) if entity is QUERY else product_of(self.pairs)
        return self.catalogue.index(entity).keys.take(codes).to_pylist()

    def ids(self, entity: Entity, format: str) -> list[str]:
        if not self.catalogue.index(entity).by_id:
            raise AutorelError(
                f"format={format} needs {entity.noun} ids, and not every file has a column {entity.id!r}. "
                f"Name yours with columns.{entity.id}=NAME."
            )
        return self.keys(entity)

    def texts(self, entity: Entity) -> list[str]:
        texts = self.catalogue.text(entity, self.pairs)
        if "" in texts:
            raise self.catalogue.index(entity).no_text(repr(self.keys(entity)[texts.index("")]))
        return texts

    def by_query(self, format: str, ratings: Sequence[float]) -> list[RatedQuery]:
        ids, texts, products = self.keys(QUERY), self.texts(QUERY), self.ids(PRODUCT, format)
        return [
            RatedQuery(ids[rows[0]], texts[rows[0]], {products[row]: ratings[row] for row in rows})
            for rows in self.groups
        ]

    def whole_ratings(self, format: str, lowest: int, highest: int) -> list[int]:
        for grade, number in zip(self.grading.scale.names, self.numbers.tolist(), strict=True):
            if not number.is_integer() or not lowest <= number <= highest:
                fix = f"Give a number for each of {self.grading.scale} with gains=[…]."
                if isinstance(self.grading.scale, ContinuousScale):
                    fix = "Round the labels, or choose format=quepid, opensearch or pairs."
                raise AutorelError(
                    f"format={format} holds whole numbers from {lowest} to {highest}, and the grade {grade} would be "
                    f"{number:g}. {fix}"
                )
        return self.ratings.astype(int).tolist()


def _kept_rows(files: Sequence[Ratings], scale: Scale, min_confidence: float | None) -> list[np.ndarray]:
    """For each file, a mask of the rows that have a grade and enough confidence. A message counts the rest."""
    kept = graded = [ratings.encode(scale).max(1) >= 0 for ratings in files]
    if min_confidence is not None:
        if not any(ratings.source.holds("confidence") for ratings in files):
            name = files[0].origin
            raise AutorelError(
                f"min_confidence would have no effect, as {name} has no column 'confidence'. Leave it out."
            )
        kept = [mask & _confident(ratings, mask, min_confidence) for mask, ratings in zip(graded, files, strict=True)]
    total, with_grade, left = sum(map(len, graded)), sum(map(np.sum, graded)), sum(map(np.sum, kept))
    if total > with_grade:
        say(f"Left out {total - with_grade:,} of {total:,} rows, which have no grade.")
    if with_grade > left:
        say(f"Left out {with_grade - left:,} of {total:,} rows, whose confidence is under {min_confidence:g}.")
    if not left:
        raise AutorelError("No row is left to export." + (" Lower min_confidence." if with_grade else ""))
    return kept


def _confident(ratings: Ratings, graded: np.ndarray, minimum: float) -> np.ndarray | bool:
    """A mask of the rows whose confidence reaches ``minimum``. People's grades need no confidence."""
    name, column = ratings.source.file.name, find_column(ratings.source.table, "confidence")
    by_people = ~ratings.by_model.any(1)
    if column is None:
        if not by_people.all():
            raise AutorelError(f"{name} has a model's grades and no column 'confidence'. Leave out min_confidence.")
        return True
    confidence = to_numbers(column, f"{name}: the column 'confidence'")
    if (by_model := graded & ~by_people).any() and np.isnan(confidence[by_model]).all():
        raise AutorelError(
            f"The model's grades in {name} have no confidences, as an unchecked cascade gives none. "
            "Leave out min_confidence, or check the cascade against people's grades and label again."
        )
    return (confidence >= minimum) | (by_people & np.isnan(confidence))
