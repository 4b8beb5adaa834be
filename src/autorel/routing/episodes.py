"""Training rows for the known-grades update. In an episode, some of a query's grades are shown and the rest hidden."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autorel.data.pairs import short_titles
from autorel.data.scores import Scores
from autorel.routing.evidence import MAX_KNOWN, KnownQuery
from autorel.routing.similarity import Products, QueryPairs

KERNEL_QUERIES = 300
KERNEL_PAIRS = 48
KNOWN_COUNTS = (1, 2, 3, 5, 8, 16, 32, 64, MAX_KNOWN)
MAX_EPISODES = 3000
MAX_TARGETS = 32
RANKED_SHARE = 1 / 3
WRONG_SHARE = 0.15
"""The share of episodes with one wrong grade, so that the update learns not to rely on any single grade."""


class LabelledQuery(NamedTuple):
    """A query's pairs and (pairs, grades) labels. ``rows`` is each pair's row of held-out scores."""

    pairs: QueryPairs
    grades: np.ndarray
    rows: np.ndarray


class Episodes(NamedTuple):
    """Held-out pairs, each with the evidence of some other pairs of its query. A pair can occur many times."""

    rows: np.ndarray
    groups: np.ndarray
    grades: np.ndarray
    evidence: np.ndarray

    def take(self, rows: np.ndarray) -> "Episodes":
        return Episodes(*(column[rows] for column in self))


def labelled_queries(scores: Scores, reference: int | None, min_pairs: int = 2) -> list[LabelledQuery]:
    """The queries of a score table that have enough pairs. ``reference`` is the stage for `QueryPairs.reference`."""
    has_titles = "title" in scores.table.column_names
    titles = short_titles(scores.table) if has_titles else [""] * len(scores)
    distributions = None if reference is None else scores.probabilities[reference]
    order, grades = np.argsort(scores.groups, kind="stable"), np.eye(scores.grades)[scores.labels]
    return [
        LabelledQuery(
            QueryPairs(scores.table["query"][rows[0]].as_py(), titles, distributions).take(rows), grades[rows], rows
        )
        for rows in np.split(order, np.cumsum(np.bincount(scores.groups))[:-1])
        if len(rows) >= min_pairs
    ]


def fit_kernel(queries: Sequence[LabelledQuery], rng: np.random.Generator) -> np.ndarray:
    """The weights of the similarities, by marginal likelihood."""
    from scipy.optimize import minimize

    samples = []
    for index in rng.permutation(len(queries))[:KERNEL_QUERIES]:
        pairs, grades, _ = queries[index]
        rows = rng.permutation(len(grades))[:KERNEL_PAIRS]
        products = Products(pairs.take(rows))
        kernels = np.concatenate([products.kernels(products), np.eye(len(rows))[None]])
        samples.append((kernels, grades[rows] - 1 / grades.shape[1]))

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = 0.0, np.zeros(len(logs))
        for kernels, centred in samples:
            covariance, size = np.einsum("s,snk->nk", np.exp(logs), kernels), centred.shape[1]
            precision = np.linalg.inv(covariance)
            solved = precision @ centred
            value += (solved * centred).sum() + size * np.linalg.slogdet(covariance)[1]
            gradient += np.einsum("snk,nk->s", kernels, size * precision - solved @ solved.T)
        return value / len(samples), gradient * np.exp(logs) / len(samples)

    start = np.full(len(samples[0][0]), -4.0)
    logs = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=[(-7, 0)] * len(start), tol=1e-4).x
    return np.exp(logs[:-1] - logs[-1]).round(5)


def _draws(query: LabelledQuery, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Orders in which a query's pairs might have been graded: at random, or by a noisy ranker."""
    pairs = query.pairs
    merit = Products(pairs).overlap
    if pairs.reference is not None:
        merit = merit + pairs.reference @ np.linspace(0, 1, pairs.reference.shape[1])
    for ranked in rng.random(count) < RANKED_SHARE:
        yield np.argsort(rng.normal(size=len(merit)) - ranked * 2 * merit / (merit.std() + 1e-9))


def sample_episodes(kernel: np.ndarray, queries: Sequence[LabelledQuery], rng: np.random.Generator) -> Episodes:
    """Reveal from one to nearly all of each query's grades, and gather the evidence for its other pairs."""
    plans = [
        (group, min(count, len(query.rows) * 9 // 10))
        for group, query in enumerate(queries)
        for count in KNOWN_COUNTS
        if count < 2 * len(query.rows) - 2
    ]
    parts, repeats = [], int(np.clip(MAX_EPISODES // max(len(plans), 1), 1, 4))
    for index in rng.permutation(len(plans))[:MAX_EPISODES]:
        group, count = plans[index]
        pairs, grades, rows = queries[group]
        for order in _draws(queries[group], repeats, rng):
            known, hidden = order[:count], order[count:]
            targets = rng.permutation(hidden)[: np.clip(len(rows) // 8, 6, MAX_TARGETS)]
            shown = grades[known]
            if rng.random() < WRONG_SHARE:
                shown[-1] = np.roll(shown[-1], rng.integers(1, grades.shape[1]))
            evidence = KnownQuery(kernel, pairs.take(known), shown).evidence(pairs.take(targets))
            parts.append((rows[targets], np.full(len(targets), group), grades[targets], evidence))
    return Episodes(*map(np.concatenate, zip(*parts, strict=True)))
