"""A scale of grades from worst to best, in the user's own terms."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from autorel.errors import AutorelError
from autorel.tables.text import fold

ESCI = ("Irrelevant", "Complement", "Substitute", "Exact")
WANDS = ("Irrelevant", "Partial", "Exact")
KNOWN = (("Irrelevant", "Exact"), WANDS, ESCI, ("I", "C", "S", "E"), ("False", "True"))
MAX_GRADES = 101
STRAY_SHARE = 0.005
FAR_GAP = 5


def parse_label(label: str) -> str | float:
    """A label's number, whether typed ``3``, ``3.0`` or ``3,0``, or else its folded name."""
    name = fold(label)
    if re.fullmatch(r"[+-]?\d+([.,]\d*)?(e[+-]?\d+)?", name) and math.isfinite(number := float(name.replace(",", "."))):
        return number
    return name


@dataclass(frozen=True)
class Scale:
    names: tuple[str, ...]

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
        numbers = self.numbers
        return (
            [int(n) for n in numbers] if numbers and all(n.is_integer() for n in numbers) else numbers or [*self.names]
        )

    def same_as(self, other: "Scale") -> bool:
        return self._indices == other._indices

    def encode(self, labels: Sequence[str], where: str | Callable[[int], str], fix: str = "") -> np.ndarray:
        """Each label's index; -1 for an empty label.

        Any other label is an error. ``where`` is its file's name, or a function that describes a row, and ``fix``
        replaces the usual advice.
        """
        indices = {label: self.index(label) if label.strip() else -1 for label in set(labels)}
        if None not in indices.values():
            return np.array([indices[label] for label in labels], dtype=np.int64)
        row, label = next((row, label) for row, label in enumerate(labels) if indices[label] is None)
        if self.numbers and isinstance(value := parse_label(label), float) and not value.is_integer():
            fix = fix or AVERAGED
        fix = fix or f"Correct it, list all grades with grades=[…], or leave it out with ignore=[{label.strip()}]."
        where = f"{where}, row {row + 1}" if isinstance(where, str) else where(row)
        raise AutorelError(f"{where}: {label[:40]!r} is not one of the grades {self}. {fix}")

    def decode(self, indices: np.ndarray) -> pa.Array:
        """The user's grade for each index; null for -1."""
        return pa.array(self.values).take(pa.array(indices, mask=indices < 0))


AVERAGED = (
    "It looks like an average of ratings. Round averages to whole grades, or give the single ratings "
    "with columns.label=[r1,r2,r3]. If such values are your grades, list them all, as in grades=[0,0.5,1]."
)


def count_values(spellings: Mapping[str, int]) -> Counter[str | float]:
    """Add up the counts of the labels that spell one number or name."""
    counts = Counter[str | float]()
    for label, count in spellings.items():
        counts[parse_label(label)] += count
    return counts


def infer_scale(labels: Iterable[str], source: str) -> Scale:
    """The scale of whole numbers, or of ESCI's or WANDS's names. ``labels`` may be a ``Counter``."""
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
    """The sorted grades, given how often each number occurs. Refuses fractions and, with a ``gap``, stray numbers."""
    if fraction := next((number for number in sorted(counts) if not number.is_integer()), None):
        raise AutorelError(f"{source} has the label {fraction:g}. {AVERAGED}")
    if gap and (strays := _strays(counts, gap)):
        raise AutorelError(
            f"{source}: {counts[strays[0]]} of the labels are {strays[0]:g}, far from the other grades. Correct them, "
            f"leave them out with ignore=[{strays[0]:g}], or list all grades with grades=[…]."
        )
    return sorted(map(int, counts))


def _strays(counts: Mapping[float, int], gap: int) -> list[float]:
    """The numbers that look like typing errors, or like codes such as 99 for "unsure"."""
    total, numbers = sum(counts.values()), sorted(counts)
    rare = {number for number in numbers if counts[number] < max(2, STRAY_SHARE * total)}
    # The grades proper are the most used sequence of consecutive numbers, such as 0, 1, 2.
    sequences = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    main = max(sequences, key=lambda each: (len(each) > 1, sum(counts[number] for number in each)))
    far = [number for number in numbers if len(main) > 1 and not main[0] - FAR_GAP < number < main[-1] + FAR_GAP]
    # Grades such as 0, 1, 3, 7, 15 are spread out on purpose, and their highest may well be rare.
    is_spread_out = len(main) + len(far) < len(numbers) or 2 * sum(counts[number] for number in far) >= total
    strays = [number for number in far if abs(number) in (99, 999, 9999) or (rare >= set(far) and not is_spread_out)]
    if total > 50 and 2 < len(numbers) <= MAX_GRADES:
        # With this many labels, a rare number with no neighbour within the gap is a stray too.
        strays += [number for number in sorted(rare) if sum(abs(number - other) < gap for other in numbers) == 1]
    return strays
