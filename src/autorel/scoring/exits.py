"""Scoring with early exits. A pair that goes on keeps its hidden states, so no layer runs twice."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path

import numpy as np

from autorel.data.pairs import Pairs
from autorel.models.encoding import PairEncoder, Tokens
from autorel.routing.early_exit import ExitRule
from autorel.scoring.backend import Backend
from autorel.scoring.cpu import OnnxBackend, feed, open_session

BATCHES_TOGETHER = 8
"""So many batches pass each exit together, so that the pairs that go on can fill whole batches again."""

Leaves = Callable[[int, np.ndarray, np.ndarray], np.ndarray]
"""Is given an exit's index, the indices of some pairs and the exit's output for them, and says which of them leave."""


def part_path(folder: Path, index: int) -> Path:
    return folder / f"part{index}.onnx"


class ExitBackend(Backend):
    """What the CPU and GPU back ends share. A cascade replaces ``rule`` with the one that it has certified."""

    rule = ExitRule()
    exits: int

    @abstractmethod
    def run(self, tokens: Tokens, rows: np.ndarray, leaves: Leaves) -> np.ndarray:
        """Each pair's logits, from the exit where it leaves or else from the last layer."""

    def logits(self, tokens: Tokens, rows: np.ndarray) -> np.ndarray:
        return self.run(tokens, rows, lambda index, pairs, outputs: self.rule.leaves(outputs))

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


class OnnxExitBackend(ExitBackend, OnnxBackend):
    def __init__(self, folder: Path, exits: int, encoder: PairEncoder, grades: int, workers: int | None = None) -> None:
        super().__init__(part_path(folder, 0), encoder, grades, workers)
        self.parts = [self.session, *(open_session(part_path(folder, index + 1)) for index in range(exits))]
        self.exits, self.batch_tokens, self.budget = exits, self.budget, self.budget * BATCHES_TOGETHER

    def run(self, tokens: Tokens, rows: np.ndarray, leaves: Leaves) -> np.ndarray:
        logits, waiting = np.empty((len(rows), self.grades), np.float32), np.arange(len(rows))
        inputs, size = feed(self.session, tokens, rows), max(1, self.batch_tokens // int(tokens.lengths[rows[0]]))
        for index, part in enumerate(self.parts):
            count = -(-len(waiting) // size)
            batches = (slice(len(waiting) * n // count, len(waiting) * (n + 1) // count) for n in range(count))
            results = [part.run(None, {name: value[batch] for name, value in inputs.items()}) for batch in batches]
            outputs = np.concatenate([result[-1] for result in results])
            logits[waiting] = outputs[:, : self.grades]
            if index == self.exits or not (stay := ~leaves(index, waiting, outputs)).any():
                break
            hidden = np.concatenate([result[0] for result in results])
            waiting, inputs = waiting[stay], {part.get_outputs()[0].name: hidden[stay]}
        return logits
