"""A model's grade distributions, recalibrated on an audit, with a random effect for each query.

The log-probability of a grade is linear in the model's own, in the pair's features and in its query's effect, which
is normal. This removes most of a model's bias before its forecasts are used as a control variate.
"""

from dataclasses import dataclass

import numpy as np

EFFECTS = np.linspace(-2.4, 2.4, 7)
"""The values that a query's effect can take, in standard deviations."""
LOG_PRIOR = -(EFFECTS**2) / 2 - np.log(np.exp(-(EFFECTS**2) / 2).sum())
SMOOTHING = 0.06
"""The share of each distribution that is spread evenly, so that no grade is taken to be impossible."""
EFFECT_SIZE = 1.0
"""The standard deviation of the query effect before any audit, in log-odds between the middle and an end grade."""
L2_WEIGHT, L2_EFFECT, L2_FEATURE, L2_INTERCEPT = 4.0, 4.0, 12.0, 0.5


@dataclass(frozen=True)
class GradeForecast:
    """What `forecast_grades` finds.

    Attributes
    ----------
    probabilities : (grades, effects, pairs) array
    posterior : (effects, queries) array
        The distribution of each query's effect.
    held_out : (effects, audited pairs) array
        The same for each audited pair's query, given only that query's other audited pairs.
    """

    probabilities: np.ndarray
    posterior: np.ndarray
    held_out: np.ndarray


def forecast_grades(
    probabilities: np.ndarray, features: np.ndarray, queries: np.ndarray, audited: np.ndarray, grades: np.ndarray
) -> GradeForecast:
    """Each pair's distribution for each value of its query's effect.

    Parameters
    ----------
    probabilities : (pairs, grades) array
    features : (pairs, features) array
    queries : (pairs,) array
        Each pair's query, numbered from 0 without gaps.
    audited, grades : (audited pairs,) arrays
        The indices of the audited pairs, and people's grades for them.

    Notes
    -----
    A query's coefficients are fitted without its own grades, by one Newton step back from the fit on all queries.
    """
    count, sampled = probabilities.shape[1], queries[audited]
    log_model = np.log((1 - SMOOTHING) * probabilities.T + SMOOTHING / count)
    positions = np.linspace(-1, 1, count)
    # The coefficients: the model's weight, the effect's size, a slope for each feature, an intercept for each grade.
    sizes = [1, 1, features.shape[1], count]
    start = np.repeat([1, EFFECT_SIZE, 0, 0], sizes)
    penalty = np.repeat([L2_WEIGHT, L2_EFFECT, L2_FEATURE, L2_INTERCEPT], sizes)

    def predict(coefficients: np.ndarray, pairs: np.ndarray | slice) -> np.ndarray:
        """``coefficients`` has one column, or one for each pair."""
        tilt = coefficients[1] * EFFECTS[:, None] + (coefficients[2:-count] * features[pairs].T).sum(0)
        logits = (coefficients[0] * log_model[:, pairs] + coefficients[-count:])[:, None] + positions[
            :, None, None
        ] * tilt
        odds = np.exp(logits - logits.max(0))
        return odds / odds.sum(0)

    def by_query(values: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(sampled, row, queries.max() + 1) for row in values])

    def infer(predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The likelihood of each audited grade, the effects' posterior, and the log-likelihood of the audit."""
        likelihood = np.maximum(predicted[grades, :, np.arange(len(grades))].T, 1e-12)
        joint = LOG_PRIOR[:, None] + by_query(np.log(likelihood))
        evidence = np.logaddexp.reduce(joint)
        return likelihood, np.exp(joint - evidence), evidence.sum()

    def gradients(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        """The log-likelihood, and each audited pair's part in its gradient."""
        predicted = predict(coefficients[:, None], audited)
        _, posterior, evidence = infer(predicted)
        by_effect = (np.eye(count)[:, None, grades] - predicted) * posterior[:, sampled]
        errors = by_effect.sum(1)
        weight, effect = (errors * log_model[:, audited]).sum(0), positions @ (EFFECTS @ by_effect)
        return evidence, np.vstack([weight, effect, features[audited].T * (positions @ errors), errors])

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        (evidence, parts), shift = gradients(coefficients), coefficients - start
        return penalty @ shift**2 / 2 - evidence, penalty * shift - parts.sum(1)

    from scipy.optimize import minimize  # Slow to import, and only an audit needs it.

    fitted = minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-5}).x
    scores = by_query(gradients(fitted)[1])
    without_own = fitted[:, None] - np.linalg.solve(scores @ scores.T + np.diag(penalty), scores)
    predicted = predict(without_own[:, queries], slice(None))
    likelihood, posterior, _ = infer(predicted[:, :, audited])
    held_out = posterior[:, sampled] / likelihood
    return GradeForecast(predicted, posterior, held_out / held_out.sum(0))
