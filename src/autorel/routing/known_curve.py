"""A cascade's accuracy on held-out queries, against how many of their grades are known."""

from collections.abc import Iterable

import msgspec
import numpy as np

from autorel.data.scores import Scores
from autorel.routing.episodes import LabelledQuery, labelled_queries
from autorel.routing.evidence import KnownQuery
from autorel.routing.known import Evidence, KnownModel
from autorel.routing.policy import Policy, Routing
from autorel.stats import clustered_interval

COUNTS = (1, 2, 5, 10)
MIN_QUERIES = 5
MAX_DRAWS = 1000
"""Each query is drawn from several times, up to this many draws in all."""
MAX_REPEATS = 5
MAX_TARGETS = 50

Draw = tuple[LabelledQuery, np.ndarray, np.ndarray]
"""A query, the positions of its known pairs, and the positions of the pairs to grade."""


class KnownPoint(msgspec.Struct):
    """The accuracy, with its 90% interval, when ``known`` random grades of each query are known."""

    known: int
    accuracy: float
    low: float
    high: float
    pairs: int
    queries: int


def route_draws(
    policy: Policy, model: KnownModel, scores: Scores, draws: Iterable[Draw], trained: bool = False
) -> tuple[np.ndarray, Routing]:
    """The rows of ``scores`` that the draws ask to grade, and their routing given each draw's known grades."""
    rows, features = [], []
    for query, known, targets in draws:
        process = KnownQuery(model.kernel, query.pairs.take(known), query.grades[known])
        rows.append(query.rows[targets])
        features.append(process.evidence(query.pairs.take(targets)))
    asked = np.concatenate(rows)
    evidence = Evidence(model, np.concatenate(features), np.full(len(asked), trained))
    return asked, policy.routed(scores.probabilities[:, asked], evidence)


def accuracy_by_known(policy: Policy, scores: Scores, seed: int = 0) -> list[KnownPoint]:
    """Points from no known grade up, all on the same pairs of the test ``scores``.

    There are none if the cascade does not use known grades, or if too few queries have several pairs.
    """
    if not (model := policy.known) or not model.updates:
        return []
    model = model.with_reference or model
    queries, rng = labelled_queries(scores, model.reference), np.random.default_rng(seed)
    sizes = np.array([len(query.rows) for query in queries])
    # A count is shown only if the queries that have more pairs than that hold at least half of all the pairs.
    counts = [n for n in COUNTS if (sizes > n).sum() >= MIN_QUERIES and 2 * sizes[sizes > n].sum() >= sizes.sum()]
    if not counts:
        return []
    most = counts[-1]
    chosen = np.tile(rng.permutation(np.flatnonzero(sizes > most)), MAX_REPEATS)[:MAX_DRAWS]
    orders = [(queries[index], rng.permutation(sizes[index])) for index in chosen]
    grades = {}
    for count in counts:
        draws = ((query, order[:count], order[most:][:MAX_TARGETS]) for query, order in orders)
        rows, routing = route_draws(policy, model, scores, draws)
        grades[count] = routing.state.grade
    grades[0], groups = policy.route(scores.probabilities[:, rows]).grade, scores.groups[rows]
    size = len(np.unique(rows)), len(np.unique(groups))
    return [
        KnownPoint(count, *clustered_interval(1.0 * (grades[count] == scores.labels[rows]), groups), *size)
        for count in sorted(grades)
    ]
