"""What each labelled pair's grade should be, by predictions that never saw its label."""

from collections.abc import Sequence

import numpy as np

from autorel.routing.episodes import LabelledQuery, fit_kernel
from autorel.routing.evidence import MAX_KNOWN
from autorel.routing.regression import MIN_PROBABILITY, GradeRegression
from autorel.routing.similarity import Products, QueryPairs

FOLDS = 5
MIN_QUERIES = 2 * FOLDS
MAX_FIT_ROWS = 20_000
MIN_STAGE_QUERIES = 10
"""With fewer held-out queries, the stages' weight cannot be fitted, and they are left out."""


def unseen_distributions(
    queries: Sequence[LabelledQuery], probabilities: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each pair's distribution over the grades, of shape (rows, grades), whatever its own label is.

    A pair is predicted from the other labels of its query, with weights that were fitted on other queries.

    Parameters
    ----------
    queries : sequence of LabelledQuery
        At least `MIN_QUERIES` of them. Their ``rows`` together number the pairs from 0.
    probabilities : ndarray of shape (stages, rows, grades)
        The stages' own probabilities, with NaN for the pairs that they trained on. There may be no stages.
    """
    result, folds = np.zeros(probabilities.shape[1:]), rng.permutation(len(queries)) % FOLDS
    scored = np.isfinite(probabilities).all((0, 2)) & bool(len(probabilities))
    groups, labels = np.zeros(len(result), int), np.zeros_like(result)
    for group, query in enumerate(queries):
        groups[query.rows], labels[query.rows] = group, query.grades
    blocks = [[_block(query, rows) for rows in _parts(len(query.rows), rng)] for query in queries]
    for fold in range(FOLDS):
        others = [block for group in rng.permutation(np.flatnonzero(folds != fold)) for block in blocks[group]]
        others = others[: np.searchsorted(np.cumsum([len(block.rows) for block in others]), MAX_FIT_ROWS) + 1]
        shared = [block for block in others if len(block.rows) > 1]
        kernel = fit_kernel(shared, rng) if shared else np.ones(1)
        fit_rows, *fit_inputs = _inputs(kernel, others)
        rows, *inputs = _inputs(kernel, [block for group in np.flatnonzero(folds == fold) for block in blocks[group]])
        # First predict every pair without the stages. Then predict again, with them, the pairs that they scored.
        for stages, usable in ((probabilities[:0], np.ones_like(scored)), (probabilities, scored)):
            fitted, asked = usable[fit_rows], usable[rows]
            if usable is scored and len(np.unique(groups[fit_rows[fitted]])) < MIN_STAGE_QUERIES:
                continue
            features, context = _with_stages(stages[:, fit_rows[fitted]], *(each[fitted] for each in fit_inputs))
            regression = GradeRegression.averaging(len(stages) + 1, features, context).refitted(
                features, context, labels[fit_rows[fitted]], groups[fit_rows[fitted]]
            )
            result[rows[asked]] = regression.predict(
                *_with_stages(stages[:, rows[asked]], *(each[asked] for each in inputs))
            )
    return result


def _parts(size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """A large query is divided at random, so that time grows with its pairs and not with their cube."""
    return np.array_split(rng.permutation(size), -(-size // MAX_KNOWN))


def _block(query: LabelledQuery, rows: np.ndarray) -> LabelledQuery:
    return LabelledQuery(query.pairs.take(rows), query.grades[rows], query.rows[rows])


def _inputs(kernel: np.ndarray, blocks: Sequence[LabelledQuery]) -> list[np.ndarray]:
    """The blocks' rows, with the features and context of a `GradeRegression`."""
    parts = [(block.rows, *_left_out(kernel, block.pairs, block.grades)) for block in blocks]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _left_out(kernel: np.ndarray, pairs: QueryPairs, grades: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Leave-one-out predictions from the Gaussian process of `KnownQuery`, all from one matrix inverse."""
    products, (count, size) = Products(pairs), grades.shape
    precision = np.linalg.inv(np.tensordot(kernel, products.kernels(products)[: len(kernel)], 1) + np.eye(count))
    weights = np.eye(count) - precision / precision.diagonal()[:, None]
    local, position = weights @ (grades - 1 / size) + 1 / size, np.linspace(-1, 1, size)
    features = [
        np.log(np.maximum(local, 0) + 0.05),
        local,
        np.ones_like(local),
        position * products.overlap[:, None],
        position * np.full((count, 1), products.overlap.mean()),
    ]
    unexplained = np.maximum(1 / precision.diagonal() - 1, 0) / kernel.sum()
    return np.dstack(features), np.column_stack([np.ones(count), np.full(count, 1 / count), np.sqrt(unexplained)])


def _with_stages(stages: np.ndarray, features: np.ndarray, context: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.dstack([*np.log(stages + MIN_PROBABILITY), features]), context
