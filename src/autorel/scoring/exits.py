"""Scoring with early exits. A pair that goes on keeps its hidden states, so no layer runs twice."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path

import numpy as np

from autorel.data.pairs import Pairs
from autorel.models.encoding import Tokens
from autorel.routing.early_exit import ExitRule
from autorel.routing.logistic import softmax
from autorel.scoring.backend import Backend

Leaves = Callable[[int, np.ndarray, np.ndarray], np.ndarray]
"""Is given an exit's index, the indices of some pairs and the exit's output for them, and says which of them leave."""


def part_path(folder: Path, index: int) -> Path:
    return folder / f"part{index}.onnx"


class ExitBackend(Backend):
    """What the CPU and GPU back ends share. A cascade replaces ``rule`` with the one that it has certified.

    With ``marks_whole``, `score` gives one more column, which is 1 for the pairs that took no exit.
    """

    rule = ExitRule()
    marks_whole = False
    exits: int

    @abstractmethod
    def run(self, tokens: Tokens, rows: np.ndarray, leaves: Leaves) -> np.ndarray:
        """Each pair's logits, from the exit where it leaves or else from the last layer."""

    def logits(self, tokens: Tokens, rows: np.ndarray) -> np.ndarray:
        return self.run(tokens, rows, lambda index, pairs, outputs: self.rule.leaves(outputs))

    def score(self, pairs: Pairs) -> np.ndarray:
        def marked(tokens: Tokens, rows: np.ndarray) -> np.ndarray:
            whole = np.ones(len(rows))

            def leaves(index: int, pairs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
                leaving = self.rule.leaves(outputs)
                whole[pairs[leaving]] = 0
                return leaving

            return np.column_stack([self.run(tokens, rows, leaves), whole])

        if not self.marks_whole:
            return super().score(pairs)
        scores = self.in_batches(pairs, marked, (self.grades + 1,))
        return np.column_stack([softmax(scores[:, :-1]), scores[:, -1]])

    def outputs(self, pairs: Pairs) -> np.ndarray:
        """Every exit's output for every pair, as (exits + 1, pairs, grades + 1). The whole model's logits come last."""

        def every_exit(tokens: Tokens, rows: np.ndarray) -> np.ndarray:
            found = np.zeros((len(rows), self.exits + 1, self.grades + 1))

            def keep(index: int, pairs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
                found[pairs, index] = outputs
                return np.zeros(len(pairs), bool)

            found[:, -1, :-1] = self.run(tokens, rows, keep)
            return found

        return self.in_batches(pairs, every_exit, (self.exits + 1, self.grades + 1)).swapaxes(0, 1)
