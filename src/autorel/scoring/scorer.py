"""The interface of an open stage, which turns pairs into grade probabilities."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from autorel.data.pairs import Pairs
from autorel.scoring.prompted.budget import Budget

STEP_SECONDS = 6.0
FIRST_STEP = 64
UNREADABLE = "the query or title is mostly characters that its tokenizer does not know"
"""The one failure that asking again cannot mend."""
NOT_GIVEN = "its cell is empty"
"""Why a judge's column gives no answer. It is no failure: the grade has not been bought yet."""


class Scorer(ABC):
    workers = 1
    cut = 0
    """How many pairs so far were too long for the model."""

    remembered = 0
    """How many were answered from a cache."""

    spending: Budget | None = None
    """The spending cap, if this is a paid service."""

    def clock(self) -> float:
        """Seconds from some start, by which to measure this scorer's speed."""
        return time.perf_counter()

    @abstractmethod
    def score(self, pairs: Pairs) -> np.ndarray:
        """float64 of shape (pairs, grades), worst grade first. A pair that could not be scored is all NaN."""

    def failure(self, pair: Pairs) -> str:
        """Why this one pair came back as NaN."""
        return "the model's output was not a number"

    def dollars_per_million(self) -> float | None:
        """The price of the pairs scored so far, if this is a paid service."""
        return None

    def record_spending(self, ledger: Path) -> None:  # noqa: B027
        """If this is a paid service, count its spending in a file, so that its cap outlasts the process."""

    _step = FIRST_STEP

    def score_in_steps(self, pairs: Pairs) -> Iterator[tuple[slice, np.ndarray]]:
        """Score in pieces of a few seconds each, so that a caller can show progress and save it."""
        done = 0
        while done < len(pairs):
            piece, began = slice(done, min(done + self._step, len(pairs))), time.monotonic()
            probabilities = self.score(pairs.take(piece))
            if len(probabilities) == self._step or time.monotonic() - began > STEP_SECONDS:
                fitting = len(probabilities) * STEP_SECONDS / max(time.monotonic() - began, 1e-6)
                self._step = int(np.clip(fitting, 1, 32 * self._step))
            yield piece, probabilities
            done = piece.stop
