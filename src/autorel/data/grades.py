"""A scale of grades from worst to best, in the user's own terms."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from autorel.errors import AutorelError
from autorel.tables.text import fold

ESCI = ("Irrelevant", "Complement", "Substitute", "Exact")
WANDS = ("Irrelevant", "Partial", "Exact")
KNOWN = (("Irrelevant", "Exact"), WANDS, ESCI, ("I", "C", "S", "E"), ("False", "True"))
MAX_GRADES = 101
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?")
RARE_SHARE = 0.005
FAR_GAP = 5
"""A number that is at least this far from the other grades may be a code or a typing error."""
MANY_LABELS = 50
"""With more labels than this, a smaller gap also counts."""
DECIMALS = 6
"""Averages are rounded to this many places, so that 3.0000001 is the grade 3."""


def parse_label(label: str) -> str | float:
    """A label's number, whether typed ``3``, ``3.0`` or ``3,0``, or else its folded name."""
    name = fold(label)
    if NUMBER.fullmatch(name) and math.isfinite(number := float(name.replace(",", "."))):
        return number
    return name


@dataclass(frozen=True)
class Scale:
    """Grades from worst to best. A label matches a grade that has the same number, or the same name in any case."""

    names: tuple[str, ...]

    @classmethod
    def numbered(cls, grades: int) -> "Scale":
        return cls(tuple(map(str, range(grades))))

    def __post_init__(self) -> None:
        if not 2 <= len(self.names) <= MAX_GRADES or len(self._indices) < len(self.names):
            raise AutorelError(f"A scale needs 2 to {MAX_GRADES} different grades, and this one is {self}.")

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        return f"[{','.join(self.names)}]"

    def __contains__(self, label: str) -> bool:
        return self.index(label) is not None

    def index(self, label: str) -> int | None:
        """A label's index, from 0 for the worst grade; None if it is not a grade."""
        return self._indices.get(parse_label(label))

    def position(self, label: str) -> float | None:
        """A label's index, or for an average such as 2.33 the point between its two grades' indices; or else None."""
        if (index := self.index(label)) is not None:
            return index
        value, numbers = parse_label(label), self.numbers
        if isinstance(value, str) or not numbers:
            return None
        if (value := round(value, DECIMALS)) in self._indices:
            return self._indices[value]
        for index, (before, after) in enumerate(pairwise(numbers)):
            if min(before, after) < value < max(before, after):
                return index + (value - before) / (after - before)
        return None

    @cached_property
    def _indices(self) -> dict[str | float, int]:
        return {parse_label(name): index for index, name in enumerate(self.names)}

    @property
    def numbers(self) -> list[float] | None:
        """The grades as numbers, if all of them are."""
        numbers = [key for key in self._indices if isinstance(key, float)]
        return numbers if len(numbers) == len(self) else None

    @property
    def values(self) -> list[Any]:
        """The grades as outputs hold them: integers, floats or names."""
        if not (numbers := self.numbers):
            return list(self.names)
        return list(map(int, numbers)) if all(map(float.is_integer, numbers)) else numbers

    def same_as(self, other: "Scale") -> bool:
        return self._indices == other._indices

    def is_rescaled(self, other: "Scale") -> bool:
        """Whether the two scales have different grades, whatever their order."""
        return self._indices.keys() != other._indices.keys()

    def stretched(self, probabilities: np.ndarray) -> np.ndarray:
        """Interpolate another scale's (pairs, grades) probabilities onto this one, so that their ends line up."""
        if (count := probabilities.shape[1]) == len(self):
            return probabilities
        positions = np.linspace(0, len(self) - 1, count)
        shares = np.maximum(1 - np.abs(positions[:, None] - np.arange(len(self))), 0)
        return (probabilities[:, :, None] * shares).sum(1)

    def encode(self, labels: Sequence[str], where: str | Callable[[int], str], fix: str = "") -> np.ndarray:
        """Each label's index; -1 for an empty label.

        Any other label is an error. ``where`` is its file's name, or a function that describes a row, and ``fix``
        replaces the usual advice.
        """
        return self._read(self.index, labels, where, fix).astype(np.int64)

    def positions(self, labels: Sequence[str], where: str | Callable[[int], str]) -> np.ndarray:
        """As `encode`, but an average gives its `position` between two grades."""
        # Among whole numbers, one that is not a grade is a mistake. It can be an average only beside fractions.
        others = [parse_label(label) for label in set(labels) if label not in self]
        averaged = any(isinstance(value, float) and not value.is_integer() for value in others)
        return self._read(self.position if averaged else self.index, labels, where, "")

    def _read(
        self, find: Callable[[str], float | None], labels: Sequence[str], where: str | Callable[[int], str], fix: str
    ) -> np.ndarray:
        indices = {label: find(label) if label.strip() else -1 for label in set(labels)}
        if None not in indices.values():
            return np.array([indices[label] for label in labels], dtype=np.float64)
        row, label = next((row, label) for row, label in enumerate(labels) if indices[label] is None)
        fix = fix or f"Correct it, list all grades with grades=[…], or leave it out with ignore=[{label.strip()}]."
        where = f"{where}, row {row + 1}" if isinstance(where, str) else where(row)
        raise AutorelError(f"{where}: {label[:40]!r} is not one of the grades {self}. {fix}")

    def decode(self, indices: np.ndarray) -> pa.Array:
        """The user's grade for each index; null for -1."""
        return pa.array(self.values).take(pa.array(indices, mask=indices < 0))


def count_values(spellings: Mapping[str, int]) -> Counter[str | float]:
    """Add up the counts of the labels that spell one number or name."""
    counts = Counter[str | float]()
    for label, count in spellings.items():
        counts[parse_label(label)] += count
    return counts


def infer_scale(labels: Iterable[str], source: str) -> Scale:
    """The whole numbers that span the labels, or ESCI's or WANDS's names. ``labels`` may be a ``Counter``."""
    spellings = Counter({label: count for label, count in Counter(labels).items() if label.strip()})
    counts = count_values(spellings)
    if len(counts) < 2:
        found = f"only the grade {next(iter(spellings))!r}" if spellings else "no grades"
        raise AutorelError(f"{source} has {found}, and at least two are needed. List them all with grades=[…].")
    for names in KNOWN:
        if set(counts) <= set(map(fold, names)):
            return Scale(names)
    if any(isinstance(value, str) for value in counts):
        shown = ", ".join(f"{label!r} ({count:,})" for label, count in spellings.most_common(12))
        raise AutorelError(
            f"{source} has the labels {shown}. List the grades from worst to best, as in grades=[Bad,Fair,Good], "
            "and any others with ignore=[…]."
        )
    return Scale(tuple(map(str, whole_grades(counts, source, gap=2))))


def whole_grades(counts: Mapping[Any, int], source: str, gap: int | None) -> list[int]:
    """The sorted grades, given how often each number occurs. With a ``gap``, stray numbers are refused.

    If some numbers are averages, the grades are all the whole numbers that span them.
    """
    rounded = [round(number, DECIMALS) for number in counts]
    averaged = not all(number.is_integer() for number in rounded)
    if gap and (strays := _stray_averages(counts) if averaged else _strays(counts, gap)):
        raise AutorelError(
            f"{source}: {counts[strays[0]]} of the labels are {strays[0]:.15g}, far from the other grades. Correct "
            f"them, leave them out with ignore=[{strays[0]:.15g}], or list all grades with grades=[…]."
        )
    if not averaged:
        return sorted(set(map(int, rounded)))
    lowest, highest = math.floor(min(rounded)), math.ceil(max(rounded))
    if highest - lowest >= MAX_GRADES:
        raise AutorelError(
            f"{source} has labels from {min(counts):g} to {max(counts):g}, which is more than {MAX_GRADES} grades. "
            "Correct them, or list the grades that they lie between with grades=[…]."
        )
    return list(range(lowest, highest + 1))


def _stray_averages(counts: Mapping[float, int]) -> list[float]:
    """The numbers that a wide gap separates from the median. Real averages leave no such gap."""
    numbers = np.array(sorted(counts))
    below = np.cumsum([counts[number] for number in numbers])
    lower, median, upper = np.searchsorted(below, below[-1] * np.array([0.25, 0.5, 0.75]))
    gap = max(2 if below[-1] > MANY_LABELS else FAR_GAP, (numbers[upper] - numbers[lower]) / 2)
    groups = np.cumsum(np.diff(numbers, prepend=numbers[0]) >= gap)
    return numbers[groups != groups[median]][::-1].tolist()


def _strays(counts: Mapping[float, int], gap: int) -> list[float]:
    """The numbers that look like typing errors, or like codes such as 99 for "unsure"."""
    total, numbers = sum(counts.values()), sorted(counts)
    rare = {number for number in numbers if counts[number] < max(2, RARE_SHARE * total)}
    # The real grades are taken to be the most used run of consecutive numbers, such as 0, 1, 2.
    sequences = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    main = max(sequences, key=lambda each: (len(each) > 1, sum(counts[number] for number in each)))
    far = [number for number in numbers if len(main) > 1 and not main[0] - FAR_GAP < number < main[-1] + FAR_GAP]
    # Grades such as 0, 1, 3, 7, 15 are spread out on purpose, and their highest may well be rare.
    is_spread_out = len(main) + len(far) < len(numbers) or 2 * sum(counts[number] for number in far) >= total
    are_typos = rare >= set(far) and not is_spread_out
    strays = [number for number in far if are_typos or abs(number) in (99, 999, 9999)]
    if total > MANY_LABELS and 2 < len(numbers) <= MAX_GRADES:
        # With this many labels, a rare number with no neighbour within the gap is a stray too.
        strays += [number for number in sorted(rare) if sum(abs(number - other) < gap for other in numbers) == 1]
    return strays
