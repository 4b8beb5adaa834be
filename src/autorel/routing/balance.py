"""Grades from cuts on the expected grade, set so that each grade is given as often as people give it."""

from dataclasses import dataclass

import numpy as np

from autorel.data.grades import Scale
from autorel.data.scores import Scores
from autorel.routing.episodes import labelled_queries, sample_episodes
from autorel.routing.known import Evidence, KnownModel
from autorel.routing.policy import Policy


def expected_grades(distributions: np.ndarray, scale: Scale) -> np.ndarray:
    """The mean of each (pairs, grades) distribution, in the scale's numbers, or 0, 1, 2 … for names."""
    return (distributions * np.array(scale.numbers or range(len(scale)))).sum(1).round(7)


def _merit(distributions: np.ndarray, scale: Scale) -> np.ndarray:
    """The expected grade, negated on a scale whose best grade has the lowest number."""
    descends = scale.numbers and scale.numbers[0] > scale.numbers[-1]
    return expected_grades(distributions, scale) * (-1 if descends else 1)


@dataclass(frozen=True)
class Balance:
    scale: Scale
    cuts: np.ndarray

    @classmethod
    def fit(cls, distributions: np.ndarray, labels: np.ndarray, scale: Scale) -> "Balance":
        """Take the cuts that come nearest to the labels' shares without splitting pairs of equal expected grade."""
        values, counts = np.unique(_merit(distributions, scale), return_counts=True)
        cuts, below = np.r_[-np.inf, (values[:-1] + values[1:]) / 2, np.inf], np.r_[0, np.cumsum(counts)]
        wanted = np.cumsum(np.bincount(labels, minlength=len(scale)))[:-1]
        return cls(scale, cuts[[np.abs(below - count).argmin() for count in wanted]])

    @classmethod
    def of(cls, policy: Policy, scores: Scores, scale: Scale, model: KnownModel | None = None) -> "Balance":
        """Fit on a policy's calibration rows. With a ``model``, some of each query's grades are known."""
        rows, evidence = np.arange(len(scores)), None
        if model:
            episodes = sample_episodes(
                model.kernel, labelled_queries(scores, model.reference), np.random.default_rng(0)
            )
            rows, evidence = episodes.rows, Evidence(model, episodes.evidence, np.zeros(len(episodes.rows), bool))
        routing = policy.routed(scores.probabilities[:, rows], evidence)
        return cls.fit(routing.distributions(len(scale)), scores.labels[rows], scale)

    def grades(self, distributions: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.cuts, _merit(distributions, self.scale))
