"""Accuracy for each value of a column, such as the category."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from autorel.evaluation.results import Slice
from autorel.routing.crossfit import Sample
from autorel.routing.skill import majority_accuracy
from autorel.stats import clustered_interval


def slices(values: Sequence[str], test: Sample, right: np.ndarray) -> list[Slice]:
    """The test rows grouped by ``values``, the largest group first."""
    rows_of = defaultdict(list)
    for row, value in enumerate(values):
        rows_of[value].append(row)
    result = []
    for value, rows in rows_of.items():
        queries, groups = np.unique(test.groups[rows], return_inverse=True)
        accuracy = clustered_interval(right[rows], groups)
        result.append(Slice(value, len(rows), len(queries), *accuracy, majority_accuracy(test.labels[rows])))
    return sorted(result, key=lambda each: (-each.pairs, each.value))
