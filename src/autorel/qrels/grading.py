"""The scale that some labels are on, what each grade is worth, and which grades count as relevant."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autorel.data.grades import AVERAGED, KNOWN, Scale, infer_scale, parse_label, refuse_strays
from autorel.errors import AutorelError
from autorel.qrels.ratings import Ratings

BY_CHANCE = 0.001
"""A file is on another scale if a sample of the other labels would lack their higher grades less often than this."""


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


def choose_scale(
    ratings: Sequence[Ratings], remembered: Scale | None, size: int | None, stages: Sequence[str] = ()
) -> Scale:
    """A work directory's scale if the labels are plainly on it, and otherwise their own.

    ``size`` is the number of gains, and ``stages`` names the work directory's stages.
    """

    def suits(scale: Scale) -> bool:
        return size in (None, len(scale)) and all(each.fits(scale) for each in ratings)

    counts = sum((each.counts for each in ratings), Counter[str | float]())
    if remembered and not ratings:
        return remembered
    _refuse_binary_beside_graded(ratings, counts)
    if remembered and suits(remembered):
        # The labels 0 and 1 fit the grades 0 to 3 too, so numbers need more to show for it than that they fit.
        numbers = remembered.numbers
        if not numbers or size or {numbers[0], numbers[-1]} <= {0, *counts} or _from_stages(ratings, stages):
            return remembered
    origin = ", ".join(each.source.file.name for each in ratings)
    if not counts:
        raise AutorelError(f"{origin} has no graded row.")
    whole = {value: count for value, count in counts.items() if isinstance(value, float)}
    if len(whole) < len(counts):
        if known := next(filter(suits, map(Scale, KNOWN)), None):
            return known
        _refuse_names_beside_numbers(ratings, remembered)
        if len(counts) == 1:
            only = next(label for each in ratings for label in each.written)
            raise AutorelError(f"{origin} has only the label {only!r}. List all grades with grades=[…].")
        # This finds a known scale that the gains do not suit, or asks for grades=.
        return infer_scale([cell for each in ratings for cell in each.cells], origin)
    if fraction := next((number for number in sorted(whole) if not number.is_integer()), None):
        raise AutorelError(f"{origin} has the label {fraction:g}. {AVERAGED}")
    if size is None:
        refuse_strays(whole, origin, gap=3)  # A sample may lack a grade, so one missing neighbour shows nothing.
    # As in trec_eval, there is a grade 0, listed or not: files often hold only what is relevant.
    seen, implied = {int(number) for number in whole}, {0}
    choices = [seen | implied, seen, *(set(range(first, first + (size or 0))) for first in (0, min(seen)))]
    grades = next((choice for choice in choices if len(choice) == size and seen <= choice), choices[0])
    return Scale(tuple(map(str, sorted(grades if len(grades) > 1 else grades | {1}))))


def _from_stages(ratings: Sequence[Ratings], stages: Sequence[str]) -> bool:
    return bool(stages) and any(each.given_by(stages) for each in ratings)


def _refuse_binary_beside_graded(ratings: Sequence[Ratings], counts: Counter[str | float]) -> None:
    """A 1 that means "relevant" must not pass for the second-worst of several grades."""
    higher = sum(count for value, count in counts.items() if isinstance(value, float) and value > 1)
    for each in ratings:
        own = each.counts
        if higher and set(own) == {0, 1} and (1 - higher / (counts - own).total()) ** own.total() < BY_CHANCE:
            raise AutorelError(
                f"{each.source.file.name} has only the grades 0 and 1, and the other labels go higher, so they seem to "
                "be on two scales. Bring them to one, or if they are on one, list its grades with grades=[…]."
            )


def _refuse_names_beside_numbers(ratings: Sequence[Ratings], remembered: Scale | None) -> None:
    kinds = {frozenset(map(type, each.counts)): each for each in ratings}
    named, numbered = kinds.get(frozenset({str})), kinds.get(frozenset({float}))
    if named and numbered:
        scales = [*([remembered] if remembered else []), *map(Scale, KNOWN)]
        raise AutorelError(
            f"{named.source.file.name} has named grades, and {numbered.source.file.name} has "
            f"numbers. If 0, 1, 2 … stand "
            f"for the names from the worst, say so with grades={next(filter(named.fits, scales), '[…]')}."
        )
