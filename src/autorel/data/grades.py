"""A scale of grades from worst to best, in the user's own terms."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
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

    def encode(self, labels: Sequence[str], source: str) -> np.ndarray:
        """Each label's place on the scale, from 0; -1 for an empty label."""
        places = {label: self._indices.get(parse_label(label)) if label.strip() else -1 for label in set(labels)}
        if None in places.values():
            row = next(row for row, label in enumerate(labels) if places[label] is None)
            value = parse_label(labels[row])
            fix = f"Correct it, list all grades with grades=[…], or leave it out with ignore=[{labels[row].strip()}]."
            if self.numbers and isinstance(value, float) and not value.is_integer():
                fix = AVERAGED
            raise AutorelError(f"{source}, row {row + 1}: {labels[row]!r} is not one of the grades {self}. {fix}")
        return np.array([places[label] for label in labels], dtype=np.int64)

    def decode(self, places: np.ndarray) -> pa.Array:
        """The user's grade for each place on the scale; null for -1."""
        return pa.array(self.values).take(pa.array(places, mask=places < 0))


AVERAGED = (
    "It looks like an average of ratings. Round averages to whole grades, or give the single ratings "
    "with columns.label=[r1,r2,r3]. If such values are your grades, list them all, as in grades=[0,0.5,1]."
)


def refuse_strays(counts: Mapping[float, int], source: str, gap: int) -> None:
    """Refuse a number that is a slip or a code, such as 99 for "unsure", given how often each label occurs.

    In any file, that is a number far beyond the grades that run 0, 1, 2 …, if it is rare or a code like 99. In over 50
    labels, it is also a rare number that lies ``gap`` or more from every other.
    """
    total, numbers = sum(counts.values()), sorted(counts)
    rare = {number for number in numbers if counts[number] < max(2, STRAY_SHARE * total)}
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    main = max(runs, key=lambda run: (len(run) > 1, sum(counts[number] for number in run)))
    far = [number for number in numbers if not main[0] - FAR_GAP < number < main[-1] + FAR_GAP]
    # Grades such as 0, 1, 3, 7, 15 spread out on purpose, and their highest may well be rare.
    even = len(main) + len(far) == len(numbers) and 2 * sum(counts[number] for number in far) < total
    strays = [
        number for number in far if len(main) > 1 and (abs(number) in (99, 999, 9999) or (even and rare >= set(far)))
    ]
    if total > 50 and 2 < len(numbers) <= MAX_GRADES:
        strays += [number for number in sorted(rare) if sum(abs(number - other) < gap for other in numbers) == 1]
    if strays:
        raise AutorelError(
            f"{source}: {counts[strays[0]]} of the labels are {strays[0]:g}, far from the other grades. Correct them, "
            f"leave them out with ignore=[{strays[0]:g}], or list all grades with grades=[…]."
        )


def infer_scale(labels: Sequence[str], source: str) -> Scale:
    """The scale of whole numbers, or of ESCI's or WANDS's names."""
    spelt = Counter(label.strip() for label in labels if label.strip())
    counts: Counter[str | float] = Counter()
    for label, count in spelt.items():
        counts[parse_label(label)] += count
    if len(counts) < 2:
        found = f"only the grade {next(iter(spelt))!r}" if spelt else "no grades"
        raise AutorelError(f"{source} has {found}, and at least two are needed.")
    for names in KNOWN:
        if set(counts) <= set(map(fold, names)):
            return Scale(names)
    numbers = sorted(key for key in counts if isinstance(key, float))
    if len(numbers) < len(counts):
        shown = ", ".join(f"{label!r} ({count:,})" for label, count in spelt.most_common(12))
        raise AutorelError(
            f"{source} has the labels {shown}. List the grades from worst to best, as in grades=[Bad,Fair,Good], "
            "and any others with ignore=[…]."
        )
    for number in numbers:
        if not number.is_integer():
            raise AutorelError(f"{source} has the label {number:g}. {AVERAGED}")
    refuse_strays({number: counts[number] for number in numbers}, source, gap=2)
    return Scale(tuple(str(int(number)) for number in numbers))
