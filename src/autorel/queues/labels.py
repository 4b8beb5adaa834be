"""Labels on a scale that is already fixed, where the only cure for a stray one is to correct it."""

from collections.abc import Callable, Sequence

from autorel.data.grades import Scale, parse_label
from autorel.errors import AutorelError


def places_of(labels: Sequence[str], scale: Scale, where: Callable[[int], str], fix: str) -> list[int]:
    """Each label's grade on the scale, or -1 for an empty one. ``where`` names a row for the error."""
    known = {"", *map(parse_label, scale.names)}
    if strays := {label for label in set(labels) if parse_label(label) not in known}:
        row = next(row for row, label in enumerate(labels) if label in strays)
        raise AutorelError(f"{where(row)}: {labels[row][:40]!r} is not one of the grades {scale}. {fix}")
    return scale.encode(labels, "").tolist()
