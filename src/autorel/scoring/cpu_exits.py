"""Early exits on the CPU back end, from an export that is cut into one graph for each exit."""

from itertools import chain, compress
from pathlib import Path

import numpy as np

from autorel.models.encoding import PairEncoder, Tokens
from autorel.scoring.cpu import OnnxBackend, feed, open_session
from autorel.scoring.exits import ExitBackend, Leaves, part_path

BATCHES_TOGETHER = 8
"""So many batches pass each exit together, so that the pairs that go on can fill whole batches again."""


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
            hidden = np.array(list(compress(chain.from_iterable(result[0] for result in results), stay)))  # One copy.
            waiting, inputs = waiting[stay], {part.get_outputs()[0].name: hidden}
        return logits
