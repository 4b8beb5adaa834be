"""What a query's known grades say about its other pairs. No stage has to score a known pair for this."""

import zlib

import numpy as np

from autorel.routing.similarity import Products, QueryPairs

MAX_KNOWN = 256
"""A query's known grades beyond this many are left out, by a hash of the title."""
BATCH = 128
CONTEXTS = 3
"""How many of the evidence's features, at its end, measure its reliability. They are the same for every grade."""


class KnownQuery:
    """A Gaussian process over one query's products, conditioned on their known grades.

    Parameters
    ----------
    kernel : ndarray of shape (kinds,)
        The weight of each similarity, relative to the noise in a grade. It comes from ``fit_kernel``.
    pairs : QueryPairs
        At least one pair. The order of distinct titles does not matter.
    grades : ndarray of shape (pairs, grades)
        One-hot rows, or each grade's share among several raters.
    """

    def __init__(self, kernel: np.ndarray, pairs: QueryPairs, grades: np.ndarray) -> None:
        keys = [(zlib.crc32(title.encode()), title) for title in pairs.titles]
        kept = np.array(sorted(range(len(keys)), key=keys.__getitem__)[:MAX_KNOWN])
        self.kernel, self.known, self.grades = kernel, Products(pairs.take(kept)), grades[kept]
        self.precision = np.linalg.inv(self._covariance(self.known) + np.eye(len(kept)))

    def _covariance(self, products: Products) -> np.ndarray:
        return np.einsum("s,snk->nk", self.kernel, products.kernels(self.known))

    def evidence(self, pairs: QueryPairs) -> np.ndarray:
        """Features of shape (pairs, grades, features) for other pairs of the query. They depend on no stage."""
        if len(pairs.titles) > BATCH:
            batches = np.split(np.arange(len(pairs.titles)), range(BATCH, len(pairs.titles), BATCH))
            return np.concatenate([self.evidence(pairs.take(batch)) for batch in batches])
        products, (count, size) = Products(pairs), self.grades.shape
        covariance = self._covariance(products)
        weights = covariance @ self.precision
        local = weights @ (self.grades - 1 / size) + 1 / size
        position = np.linspace(-1, 1, size)
        features = [
            local,
            np.log(np.maximum(local, 0) + 0.05),
            # Known pairs that match the query better than this one say less in its favour.
            position * products.overlap[:, None],
            position * self.known.overlap.mean(),
        ]
        if (reference := self.known.reference) is not None:
            features += [weights @ (reference - 1 / size), reference.mean(0), np.log(reference.mean(0) + 0.02)]
        unexplained = 1 - (weights * covariance).sum(1, keepdims=True) / self.kernel.sum()
        evidence = np.empty((*local.shape, len(features) + CONTEXTS))
        for index, feature in enumerate([*features, count**-0.5, count**-2.0, np.sqrt(np.maximum(unexplained, 0))]):
            evidence[..., index] = feature
        return evidence
