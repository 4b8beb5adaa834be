"""The scale that some labels are on, each grade's gain, and which grades count as relevant."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autorel.data.grades import KNOWN, Scale, count_values, infer_scale, parse_label, whole_grades
from autorel.errors import AutorelError
from autorel.qrels.ratings import Ratings
from autorel.tables.text import as_text

BY_CHANCE = 0.001
"""A file is taken to be on another scale if its labels are less likely than this."""


class ContinuousScale(Scale):
    """Fractional labels, such as a click model's. Each different number is a grade, and there may be any number."""

    def __post_init__(self) -> None:
        """There is no limit on the number of grades."""

    def __str__(self) -> str:
        return f"[{self.names[0]} to {self.names[-1]}]"

    def lowest_from(self, label: str) -> int | None:
        """The index of the lowest grade that reaches a number, if any does."""
        number = parse_label(label)
        index = int(np.searchsorted(self.numbers or [], number)) if isinstance(number, float) else len(self)
        return index if index < len(self) else None


@dataclass(frozen=True)
class Grading:
    """``gains`` has a gain for each grade. Grades from the index ``relevant`` up count for precision and MRR.

    Those below the index ``fair`` are reported as irrelevant.
    """

    scale: Scale
    gains: np.ndarray
    relevant: int
    fair: int

    @classmethod
    def of(cls, scale: Scale, gains: Sequence[float] | None = None, relevant: str | None = None) -> "Grading":
        # As in trec_eval, a grade is its own gain by default, and a negative grade has the gain 0.
        own = np.maximum(scale.numbers or np.arange(len(scale), dtype=float), 0)
        if gains is None and own[0] >= own[-1]:
            raise AutorelError(f"The grades {scale} do not rise from worst to best. Give each a gain with gains=[…].")
        if gains is not None and (len(gains) != len(scale) or gains[0] >= gains[-1]):
            raise AutorelError(
                f"gains= needs a number for each of the grades {scale}, from worst to best. "
                "If there are other grades, list them all with grades=[…]."
            )
        fair = max(1, int(np.argmax(own > 0)))
        find = scale.lowest_from if isinstance(scale, ContinuousScale) else scale.index
        lowest_relevant = fair if relevant is None else find(relevant)
        if not lowest_relevant:
            raise AutorelError(f"relevant={relevant} must be one of the grades {scale}, other than the worst.")
        return cls(scale, own if gains is None else np.array(gains, float), lowest_relevant, min(fair, lowest_relevant))


def choose_scale(
    files: Sequence[Ratings], remembered: Scale | None, size: int | None, stages: Sequence[str] = ()
) -> Scale:
    """The work directory's ``remembered`` scale if the labels are clearly on it, and otherwise the labels' own.

    ``size`` is the number of gains that the user gave, and ``stages`` names the work directory's stages.
    """

    def suits(scale: Scale) -> bool:
        return size in (None, len(scale)) and all(file.fits(scale) for file in files)

    if remembered and not files:
        return remembered
    spellings = sum((file.spellings for file in files), Counter[str]())
    counts, origin = count_values(spellings), ", ".join(file.origin for file in files)
    _refuse_binary_beside_graded(files, counts)
    if remembered and suits(remembered):
        # Binary labels also fit the grades 0 to 3. So numbers must span the scale, or come from its cascade.
        numbers = remembered.numbers
        spans = not numbers or {numbers[0], numbers[-1]} <= {0, *counts}
        if spans or size or any(file.given_by(stages) for file in files):
            return remembered
    if not counts:
        raise AutorelError(f"{origin} has no graded row.")
    if all(isinstance(value, float) for value in counts):
        if any(float(value) % 1 for value in counts):
            _refuse_unclear_fractions(files, size)
            return ContinuousScale(tuple(map(as_text, sorted({0.0, *counts}))))
        # A sample may lack a grade, so only a wide gap shows a stray one. With gains=, every number is meant.
        return _numbered_scale(set(whole_grades(counts, origin, gap=None if size else 3)), size)
    if known := next(filter(suits, map(Scale, KNOWN)), None):
        return known
    _refuse_names_beside_numbers(files, remembered)
    return infer_scale(spellings, origin)  # This finds a known scale that the gains do not suit, or asks for grades=.


def _numbered_scale(seen: set[int], size: int | None) -> Scale:
    """The grades that were seen and 0, since files often list only relevant products.

    With ``size`` gains, it is the first of a few usual scales of that size that holds all the grades seen.
    """
    grades = seen | {0}
    if size:
        candidates = [grades, seen, set(range(size)), set(range(min(seen), min(seen) + size))]
        grades = next((each for each in candidates if len(each) == size and seen <= each), grades)
    return Scale(tuple(map(str, sorted(grades if len(grades) > 1 else grades | {1}))))


def _refuse_unclear_fractions(files: Sequence[Ratings], size: int | None) -> None:
    for file in files:
        fraction = next((value for value in count_values(file.spellings) if float(value) % 1), None)
        if fraction and (size or file.source.trec):
            reason = "for which gains= has no gain" if size else "which trec_eval would cut to a whole number"
            raise AutorelError(
                f"{file.origin} has the label {fraction}, {reason}. If such values are your grades, list them all, as "
                "in grades=[0,0.5,1]. In a table, and without gains=, each fraction is its own gain."
            )


def _refuse_binary_beside_graded(files: Sequence[Ratings], counts: Counter[str | float]) -> None:
    """Refuse a file of only 0 and 1 beside higher grades, since its 1 means "relevant" and not "second worst".

    A file passes if it is so small that a sample of the other labels could lack the higher grades by chance.
    """
    higher = sum(count for value, count in counts.items() if isinstance(value, float) and value > 1)
    for file in files:
        own = count_values(file.spellings)
        if not higher or set(own) != {0, 1}:
            continue
        chance_of_no_higher = (1 - higher / (counts - own).total()) ** own.total()
        if chance_of_no_higher < BY_CHANCE:
            raise AutorelError(
                f"{file.origin} has only the grades 0 and 1, and the other labels go higher, so they seem to "
                "be on two scales. Convert one file. If they do share a scale, list its grades with grades=[…]."
            )


def _refuse_names_beside_numbers(files: Sequence[Ratings], remembered: Scale | None) -> None:
    by_types = {frozenset(map(type, count_values(file.spellings))): file for file in files}
    named, numbered = by_types.get(frozenset({str})), by_types.get(frozenset({float}))
    if named and numbered:
        scales = [*([remembered] if remembered else []), *map(Scale, KNOWN)]
        raise AutorelError(
            f"{named.origin} has named grades, and {numbered.origin} has numbers. If 0, 1, 2 … stand "
            f"for the names from the worst, say so with grades={next(filter(named.fits, scales), '[…]')}."
        )
