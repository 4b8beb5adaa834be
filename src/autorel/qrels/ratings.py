"""Which column of an input file holds its grades, and whose they are."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from autorel.console import say
from autorel.data.grades import Scale
from autorel.data.ratings import HUMAN, RatingColumns
from autorel.errors import AutorelError
from autorel.qrels.inputs import InputTable
from autorel.tables.text import fold


class Ratings(RatingColumns):
    """The label columns of an input file, its ``source``."""

    def __init__(self, source: InputTable, names: Sequence[str], ignore: Sequence[str]) -> None:
        if not source.holds(*names):
            raise AutorelError(
                f"{source.file.name} has no column 'grade' or 'label'. Name yours with columns.label=NAME."
            )
        super().__init__(source.table, names, ignore, source.file.name)
        self.source = source

    def given_by(self, stages: Sequence[str]) -> bool:
        """Whether ``annotate`` wrote these grades, and used only these stages."""
        if not stages or not self.by_model.any() or not self.source.holds("stage"):
            return False
        return set(pc.unique(self.source.strings("stage")).to_pylist()) <= {*stages, HUMAN, ""}

    def fits(self, scale: Scale) -> bool:
        return all(label in scale for label in self.spellings)

    def encode(self, scale: Scale) -> np.ndarray:
        """Every label must be a grade: rounding a fraction to one would change its gain."""
        # Qrels cannot hold names, so 0, 1, 2 … may stand for the named grades of grades=, from the worst.
        if not scale.numbers and not self.fits(scale) and self.fits(numbered := Scale.numbered(len(scale))):
            scale = numbered
        return scale.encode(self.labels, self.first_row)[self.codes]


def model_ratings(source: InputTable, ignore: Sequence[str], named: bool, beside_human: bool = False) -> Ratings:
    """A file's grades, whether a model's or people's: the column ``grade`` if it has one, or else the label column.

    The label column wins if the user ``named`` it with ``columns.label``, and in a review queue.
    """
    name, label = source.file.name, source.columns.names("label")
    annotated = source.holds("stage") or source.holds("confidence")
    # With human=, columns.label names people's column, which annotate may have copied into its output.
    named = named and not (beside_human and annotated)
    is_queue = source.holds("review_id")  # Its 'grade' is only the model's hint to the rater.
    label_wins = [*map(fold, label)] == ["grade"] or ((named or is_queue) and source.has("label"))
    if label_wins or not source.holds("grade"):
        return Ratings(source, label, ignore)
    if source.has("label"):
        if not annotated:
            raise AutorelError(f"{name} has both 'grade' and {label[0]!r}. Choose one with columns.label=NAME.")
        say(f"{name}: taking the column 'grade', not {label[0]!r}.")
    return Ratings(source, ["grade"], ignore)


def human_ratings(source: InputTable, ignore: Sequence[str]) -> Ratings:
    """The label column, and never a model's ``grade``."""
    ratings = Ratings(source, source.columns.names("label") if source.has("label") else ["grade"], ignore)
    if ratings.by_model.any():
        raise AutorelError(
            f"human={source.file.name} holds a model's grades. Put people's in a column 'label', "
            "or name theirs with columns.label=NAME."
        )
    return ratings
