"""Intervals and the guarantee, measured against a known truth."""

import numpy as np
import pytest
from routing import guarantee_rates, ratio_interval, simulation
from scipy import stats

from autorel.routing.crossfit import Sample
from autorel.routing.guarantee import lower_bound
from autorel.routing.target import Target
from autorel.stats import clustered_interval, clustered_mean


def test_five_queries_that_agree_by_chance_give_no_narrower_an_interval_than_independent_pairs():
    sizes, hits = [14, 18, 14, 18, 14], [11, 14, 11, 14, 11]
    right = np.concatenate([np.arange(size) < hit for size, hit in zip(sizes, hits, strict=True)])
    _, low, high = clustered_interval(right, np.repeat(np.arange(5), sizes))
    exact = stats.binomtest(61, 78).proportion_ci(0.9)
    assert low < exact.low < exact.high < high <= 1


def test_a_sample_with_no_mistakes_or_of_one_query_leaves_doubt():
    assert clustered_interval(np.ones(78, bool), np.arange(78) % 5).low < 0.9
    assert clustered_interval(np.arange(78) < 60, np.zeros(78, int))[1:] == (0, 1)


def test_the_standard_error_of_single_rows_equals_scipys():
    values = np.random.default_rng(0).normal(size=20)
    assert clustered_mean(values, np.arange(20))[1] == pytest.approx(stats.sem(values))


@pytest.mark.parametrize("queries", [5, 10, 30, 300])
def test_intervals_and_bounds_hold_on_unequal_correlated_queries(queries):
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        groups = np.repeat(np.arange(queries), rng.lognormal(2.3, 1, queries).astype(int) + 1)
        right, other = (rng.random(len(groups)) < rng.beta(a, 1, queries)[groups] for a in (4, 3))
        estimates = {
            0.8: clustered_interval(right, groups),
            0.05: clustered_interval(1.0 * right - other, groups),
            1.8 / 1.75: ratio_interval(1.0 + right, 1.0 + other, groups),
        }
        inside = [low <= truth <= high for truth, (_, low, high) in estimates.items()]
        held.append([*inside, lower_bound(right, groups, 0.1).low <= 0.8])
    coverage = np.mean(held, axis=0)
    assert coverage.min() > 0.88
    assert queries < 300 or coverage.max() < 0.97  # With many queries, the extra caution fades.


@pytest.mark.parametrize(("queries", "draws"), [(100, 24), (260, 12)])
def test_the_guarantee_misses_one_sample_in_ten_and_not_one_in_four(queries, draws):
    """The looser target shows that the limit would catch a bound that misses one time in four."""
    rows = simulation(10, 200_000, 0.5, 1)[1]
    world = Sample(rows.probabilities[::2], rows.labels, rows.groups, rows.costs[::2])
    targets = [Target(accuracy=0.87), Target(accuracy=0.87, confidence=0.7)]
    (_, missed, _, refused, _), (_, loosely_missed, *_) = guarantee_rates(world, queries, draws, targets)
    assert missed < 0.14 < loosely_missed
    assert refused < 0.5
