"""Whether a cascade predicts people's grades better than the grades' shares alone."""

from dataclasses import dataclass

import numpy as np

from autorel.data.splits import FEW_QUERIES
from autorel.errors import AutorelError
from autorel.routing.crossfit import Predictions, Sample
from autorel.routing.policy import Policy, fit_corrections
from autorel.routing.router import RouteState, Rule
from autorel.stats import ROUNDING, StudentMean, student_mean

RISK = 0.05
"""The accepted chance of passing a cascade that has no skill."""
ASSOCIATION_RISK = 0.04
"""The part of that chance which the test of association takes. On few queries, the log loss needs almost none."""
QUERY_VARIANCE = 0.5
"""The variance of grades between queries, as a multiple of that within one. It affects only the test's power."""
SMOOTHING = 0.1
"""The weight of the grades' shares in each prediction, so that a few probabilities of 0 cannot decide the result."""


@dataclass(frozen=True)
class Skill:
    """The cascade's cross-validated log loss, that of the grades' shares, and the margin by which it must be lower.

    Few queries can seldom show that. There it is enough that the log loss is not clearly higher, if the stages' answers
    are clearly ``associated`` with people's grades.
    """

    log_loss: float
    shares_log_loss: float
    margin: float
    queries: int
    associated: bool = False

    @property
    def is_clear(self) -> bool:
        return self.log_loss < self.shares_log_loss + (self.margin if self.associated else -self.margin)

    def __str__(self) -> str:
        return (
            f"on {self.queries:,} calibration queries its log loss is {self.log_loss:.3f} ± {self.margin:.3f}, "
            f"against {self.shares_log_loss:.3f} for guessing from the grades' shares alone"
        )

    def require(self) -> None:
        if not self.is_clear:
            raise AutorelError(
                f"The cascade shows no skill, so it was not put in use: {self}. Check the labels and the order of "
                "grades, label more queries, or try other stages or another target. force=true uses it anyway."
            )


def majority_accuracy(labels: np.ndarray) -> float:
    """The accuracy of always giving the commonest grade."""
    return float(np.bincount(labels).max() / len(labels))


def measure_skill(predictions: Predictions, rule: Rule, corrects: bool) -> Skill:
    """Score the probabilities that ``rule`` would serve, each from a policy fitted without its query.

    Each query counts once, whatever its size, so that one very large query cannot hide the skill on all the others.
    """
    sample, state = predictions.sample, predictions.route(rule)
    labels, grades = sample.labels, sample.probabilities.shape[2]
    predicted = np.empty(len(labels))
    for combiner, rows in predictions.folds:
        others = np.ones(len(labels), bool)
        others[rows] = False
        policy = Policy(combiner, rule, fit_corrections(state, labels, others) if corrects else {})
        distributions = policy.routed(sample.probabilities[:, rows]).distributions(grades)
        predicted[rows] = distributions[np.arange(len(rows)), labels[rows]]

    _, queries, sizes = np.unique(sample.groups, return_inverse=True, return_counts=True)
    weights = 1 / sizes[queries]
    # Taken from these very rows, so no constant prediction can beat them.
    shares = (np.bincount(labels, weights) / len(sizes))[labels]
    own, baseline = (
        np.bincount(queries, -weights * np.log(chance))
        for chance in ((1 - SMOOTHING) * predicted + SMOOTHING * shares, shares)
    )
    margin = student_mean(baseline - own, np.arange(len(sizes))).margin(RISK)
    risk = ASSOCIATION_RISK / len(sample.stages)
    associated = len(sizes) < FEW_QUERIES and _p_of_no_association(sample, state) < risk
    return Skill(float(own.mean()), float(baseline.mean()), margin, len(sizes), associated)


def _p_of_no_association(sample: Sample, state: RouteState) -> float:
    """A one-sided t-test over queries, of the covariance between labels and the scoring stages' expected grades.

    It fits nothing, so it has power on few queries. Part of each query's mean is taken off both, as in a
    random-effects regression, since a difference between two queries is only one observation.
    """
    _, queries, sizes = np.unique(sample.groups, return_inverse=True, return_counts=True)
    expected = sample.probabilities @ np.arange(sample.probabilities.shape[2])
    answers = np.average(expected, axis=0, weights=np.array([state.reached(stage) for stage in sample.stages]))

    def centred(values: np.ndarray) -> np.ndarray:
        values = values - values.mean()
        return values - ((1 - (1 + QUERY_VARIANCE * sizes) ** -0.5) * np.bincount(queries, values) / sizes)[queries]

    terms = np.bincount(queries, centred(answers) * centred(sample.labels)) / sizes
    if terms.mean() <= ROUNDING:
        return 1.0
    error = terms.std(ddof=1) / np.sqrt(len(terms)) + ROUNDING
    return StudentMean(terms.mean(), error, len(terms) - 1).p_value / 2
