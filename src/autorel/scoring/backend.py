"""What the CPU and GPU back ends share: batches by length, a pool of workers, and tokenising ahead of them."""

from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from autorel.data.pairs import Pairs
from autorel.models.encoding import SLAB, PairEncoder, Tokens
from autorel.routing.logistic import softmax
from autorel.scoring.scorer import UNREADABLE, Scorer


def plan_batches(lengths: np.ndarray, budget: int, pad: bool) -> list[np.ndarray]:
    """Rows in batches of at most ``budget`` tokens, longest first. Without ``pad``, a batch has one length."""
    order = np.argsort(-lengths, kind="stable")
    descending, batches, start = -lengths[order], [], 0
    while start < len(order):
        length = -descending[start]
        stop = start + max(1, budget // length)
        if not pad:
            stop = min(stop, np.searchsorted(descending, -length, "right"))
        batches.append(order[start:stop])
        start = stop
    return batches


class Backend(Scorer):
    def __init__(self, encoder: PairEncoder, grades: int, workers: int, budget: int, pad: bool) -> None:
        self.encoder, self.grades, self.workers, self.budget, self.pad = encoder, grades, workers, budget, pad
        self._pool = ThreadPoolExecutor(workers)

    @abstractmethod
    def logits(self, tokens: Tokens, rows: np.ndarray) -> np.ndarray:
        """One batch's (rows, grades) logits. Up to ``workers`` threads call this at once."""

    def batches(self, tokens: Tokens, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[batch] for batch in plan_batches(tokens.lengths[rows], self.budget, self.pad)]

    def failure(self, pair: Pairs) -> str:
        return UNREADABLE if self.encoder.encode(pair.queries, pair.products).unreadable[0] else super().failure(pair)

    def score(self, pairs: Pairs) -> np.ndarray:
        return softmax(self.in_batches(pairs, self.logits, (self.grades,)))

    def in_batches(
        self, pairs: Pairs, compute: Callable[[Tokens, np.ndarray], np.ndarray], shape: tuple[int, ...]
    ) -> np.ndarray:
        """What ``compute`` gives for each pair, an array of this ``shape``; NaN for a pair that cannot be read."""
        results = np.full((len(pairs), *shape), np.nan)

        def run(tokens: Tokens, rows: np.ndarray, offset: int) -> None:
            results[offset + rows] = compute(tokens, rows)

        products = pairs.products
        running: list = []
        try:
            for start in range(0, len(pairs), SLAB):
                tokens = self.encoder.encode(pairs.queries[start : start + SLAB], products[start : start + SLAB])
                self.cut += tokens.cut
                batches, earlier = self.batches(tokens, np.flatnonzero(~tokens.unreadable)), len(running)
                if len(pairs) == 1 and batches:
                    run(tokens, batches.pop(), start)
                running += [self._pool.submit(run, tokens, rows, start) for rows in batches]
                for future in running[:earlier]:  # The workers stay busy while the next slab is tokenised.
                    future.result()
                del running[:earlier]
            for future in running:
                future.result()
        finally:
            for future in running:
                future.cancel()
        return results
