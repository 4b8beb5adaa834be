"""Errors that users can fix."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class AutorelError(Exception):
    """A fault in the input or settings. Its message names the cause and the fix."""


class CapReached(AutorelError):
    """A paid stage stopped at its spending cap."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    near = get_close_matches(word, list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def require(module: str, extra: str, purpose: str) -> None:
    """Refuse to go on without an optional dependency, naming the extra that holds it."""
    if find_spec(module) is None:
        raise AutorelError(f"{purpose} needs {module}. Install autorel with its [{extra}] extra.")
