"""The scale that some labels are on, what each grade is worth, and which grades count as relevant."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autorel.data.grades import AVERAGED, KNOWN, Scale, infer_scale, parse_label
from autorel.errors import AutorelError
from autorel.ranking.ratings import Ratings


@dataclass(frozen=True)
class Grading:
    """``gains`` goes by place on the scale. Places from ``relevant`` up are good, and below ``fair`` irrelevant."""

    scale: Scale
    gains: np.ndarray
    relevant: int
    fair: int

    @classmethod
    def of(cls, scale: Scale, gains: Sequence[float] | None = None, relevant: str | None = None) -> "Grading":
        # As in trec_eval, a grade is its own gain, and one below zero costs nothing.
        own = np.maximum(scale.numbers or np.arange(len(scale), dtype=float), 0)
        if gains is None and own[0] >= own[-1]:
            raise AutorelError(f"The grades {scale} do not rise from worst to best. Give their worth with gains=[…].")
        if gains is not None and (len(gains) != len(scale) or gains[0] >= gains[-1]):
            raise AutorelError(
                f"gains= needs a number for each of the grades {scale}, from worst to best. "
                "If there are other grades, list them all with grades=[…]."
            )
        fair = max(1, int(np.argmax(own > 0)))
        places = {parse_label(name): place for place, name in enumerate(scale.names)}
        lowest = fair if relevant is None else places.get(parse_label(relevant), 0)
        if not lowest:
            raise AutorelError(f"relevant={relevant} must be one of the grades {scale}, other than the worst.")
        return cls(scale, own if gains is None else np.array(gains, float), lowest, min(fair, lowest))


def choose_scale(ratings: Sequence[Ratings], remembered: Scale | None, size: int | None) -> Scale:
    """A work directory's scale if the labels fit it, and otherwise their own. ``size`` is the number of gains."""

    def suits(scale: Scale) -> bool:
        return size in (None, len(scale)) and all(each.fits(each.reading(scale)) for each in ratings)

    if remembered and (suits(remembered) or not ratings):
        return remembered
    source = ", ".join(each.sheet.file.name for each in ratings)
    labels = {label: parse_label(label) for each in ratings for label in each.written}
    if not labels:
        raise AutorelError(f"{source} has no graded row.")
    if names := [label for label, value in labels.items() if isinstance(value, str)]:
        if known := next(filter(suits, map(Scale, KNOWN)), None):
            return known
        if len(set(labels.values())) == 1:
            raise AutorelError(f"{source} has only the label {names[0]!r}. List all grades with grades=[…].")
        # This finds a known scale that the gains do not suit, or asks for grades=.
        return infer_scale([cell for each in ratings for cell in each.cells], source)
    numbers = {float(value) for value in labels.values()}
    if fraction := next((number for number in sorted(numbers) if not number.is_integer()), None):
        raise AutorelError(f"{source} has the label {fraction:g}. {AVERAGED}")
    seen = {int(number) for number in numbers}
    span, qrels = max(seen) - min(seen) + 1, any(each.sheet.trec for each in ratings)
    if span > len(seen) and not qrels and size is None:  # This refuses a stray code, such as 99 for "unsure".
        return infer_scale([cell for each in ratings for cell in each.cells], source)
    # A sample may lack a grade, and qrels often list only what is relevant.
    implied = {0} if len(seen) == 1 or qrels else set()
    choices = [seen | implied, seen, *(set(range(first, first + (size or 0))) for first in (0, min(seen)))]
    grades = next((choice for choice in choices if len(choice) == size and seen <= choice), choices[0])
    return Scale(tuple(map(str, sorted(grades if len(grades) > 1 else grades | {1}))))
