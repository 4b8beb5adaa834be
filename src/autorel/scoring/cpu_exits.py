"""Early exits on the CPU back end, from an export that is cut into one graph for each exit."""

import math
from collections.abc import Iterator
from itertools import chain, compress, groupby
from pathlib import Path

import numpy as np

from autorel.models.encoding import PairEncoder, Tokens
from autorel.scoring.cpu import OnnxBackend, feed, open_session
from autorel.scoring.exits import ExitBackend, Leaves, part_path

BATCHES_TOGETHER = 8
"""So many batches pass each exit together, so that the pairs that go on can fill whole batches again."""
SHARES_FOR_EACH_WORKER = 4
"""Pairs leave at different exits, so workers finish together only if each takes several shares of a call."""


class OnnxExitBackend(ExitBackend, OnnxBackend):
    def __init__(self, folder: Path, exits: int, encoder: PairEncoder, grades: int, workers: int | None = None) -> None:
        super().__init__(part_path(folder, 0), encoder, grades, workers)
        self.parts = [self.session, *(open_session(part_path(folder, index + 1)) for index in range(exits))]
        self._hidden = [part.get_outputs()[0].name for part in self.parts]
        self.exits, self.batch_tokens, self.budget = exits, self.budget, self.budget * BATCHES_TOGETHER

    def batches(self, tokens: Tokens, rows: np.ndarray) -> list[np.ndarray]:
        """Runs of rows, longest first and of mixed lengths. A small call still gives every worker a share."""
        rows = rows[np.argsort(-tokens.lengths[rows], kind="stable")]
        ends = tokens.lengths[rows].cumsum()
        each = int(ends[-1:].sum()) / self.workers
        size = np.clip(each / SHARES_FOR_EACH_WORKER, min(each, self.batch_tokens), self.budget)
        return np.split(rows, np.flatnonzero(np.diff(np.ceil(ends / size))) + 1) if len(rows) else []

    def run(self, tokens: Tokens, rows: np.ndarray, leaves: Leaves) -> np.ndarray:
        logits, waiting = np.empty((len(rows), self.grades), np.float32), np.arange(len(rows))
        lengths = tokens.lengths[rows].tolist()
        # For each input of the next part, each waiting pair's value.
        inputs = {
            name: [row[:length] for row, length in zip(padded, lengths, strict=True)]
            for name, padded in feed(self.session, tokens, rows).items()
        }
        for index, part in enumerate(self.parts):
            results = [
                part.run(None, {name: np.array(values[batch]) for name, values in inputs.items()})
                for batch in self._of_one_length(lengths)
            ]
            outputs = np.concatenate([result[-1] for result in results])
            logits[waiting] = outputs[:, : self.grades]
            if index == self.exits or not (stay := ~leaves(index, waiting, outputs)).any():
                break
            hidden = chain.from_iterable(result[0] for result in results)
            waiting, lengths = waiting[stay], list(compress(lengths, stay))
            inputs = {self._hidden[index]: list(compress(hidden, stay))}
        return logits

    def _of_one_length(self, lengths: list[int]) -> Iterator[slice]:
        """Cut pairs that are sorted by length into even batches that need no padding."""
        start = 0
        for length, group in groupby(lengths):
            pairs = len(list(group))
            count = math.ceil(pairs / max(1, self.batch_tokens // length))
            yield from (slice(start + pairs * n // count, start + pairs * (n + 1) // count) for n in range(count))
            start += pairs
