"""When a pair may leave a model before its last layer.

An exit reads the hidden states after some layer. Its output for a pair is an estimate of the whole model's logits,
followed by the logarithm of the error that it expects in the gap between the two highest.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from autorel.routing.combiners import Combiner, Remapped
from autorel.routing.logistic import softmax

EARLY, WHOLE = 0, 1
"""The indices of an early-exit stage and of its whole model, in a cascade that is tuned for early exits."""
DEFAULT_MARGIN = 3.0
"""Cautious, for a line-up in which the margin is not tuned."""


@dataclass(frozen=True)
class ExitRule:
    """A pair leaves at the first exit where its grade would survive an error of ``margin`` times the expected one.

    ``grades`` turns (pairs, grades) probabilities into the grades that are served, which calibration may have remapped.
    """

    margin: float = DEFAULT_MARGIN
    grades: Callable[[np.ndarray], np.ndarray] = lambda probabilities: probabilities.argmax(1)

    @classmethod
    def serving(cls, combiner: Combiner, stage: int, margin: float = DEFAULT_MARGIN) -> "ExitRule":
        """The rule for the grades that a combiner gives this stage."""
        if isinstance(combiner, Remapped) and stage in combiner.regraded:
            return cls(margin, lambda probabilities: combiner.predict((stage,), [probabilities]).grade)
        return cls(margin)

    def leaves(self, outputs: np.ndarray) -> np.ndarray:
        """Which pairs leave, given one exit's (pairs, grades + 1) outputs."""
        logits, errors = outputs[:, :-1].astype(np.float64), np.exp(outputs[:, -1:].astype(np.float64))
        count = logits.shape[1]
        # The logits as they are, and then with each grade's raised in turn.
        shifted = logits + self.margin * errors * np.eye(count + 1, count, -1)[:, None]
        grades = self.grades(softmax(shifted.reshape(-1, count))).reshape(count + 1, -1)
        return (grades == grades[0]).all(0)

    def apply(self, outputs: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities that would be served and the index of each pair's exit, from stored outputs.

        ``outputs`` has the shape (exits, pairs, grades + 1), and ``whole`` holds the whole model's probabilities.
        A pair that takes no exit gets the index after the last.
        """
        probabilities, exits = whole.copy(), np.full(len(whole), len(outputs))
        for index in reversed(range(len(outputs))):
            rows = self.leaves(outputs[index])
            probabilities[rows], exits[rows] = softmax(outputs[index, rows, :-1].astype(np.float64)), index
        return probabilities, exits
