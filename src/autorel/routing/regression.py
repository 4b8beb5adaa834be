"""A logistic regression over grades, whose weights the grades mostly share. It suits few labelled queries."""

import msgspec
import numpy as np

from autorel.routing.logistic import log, softmax
from autorel.stats import effective_groups

MIN_PROBABILITY = 1e-3
"""Added to a stage's probabilities before their logarithm becomes a feature."""
SHARED_L2 = 0.05
GRADE_L2 = 1.0


class GradeRegression(msgspec.Struct):
    """A conditional logit. A feature's weight is linear in the pair's context, plus a small part for each grade."""

    shared: np.ndarray
    by_grade: np.ndarray

    @classmethod
    def averaging(cls, count: int, features: np.ndarray, context: np.ndarray) -> "GradeRegression":
        """The regression that takes the mean of the first ``count`` features. The first context must be 1."""
        shared = np.zeros((context.shape[1], features.shape[2]))
        shared[0, :count] = 1 / count
        return cls(shared, np.zeros(features.shape[1:]))

    def logits(self, features: np.ndarray, context: np.ndarray) -> np.ndarray:
        shared = np.einsum("ngf,nf->ng", features, context @ self.shared)
        return shared + np.einsum("ngf,gf->ng", features, self.by_grade)

    def predict(self, features: np.ndarray, context: np.ndarray) -> np.ndarray:
        """Probabilities (pairs, grades), from features (pairs, grades, features) and context (pairs, contexts)."""
        # Rounded, since BLAS varies the last bits with the batch's size and no answer may depend on that.
        return softmax(self.logits(features, context)).round(7)

    def refitted(
        self,
        features: np.ndarray,
        context: np.ndarray,
        targets: np.ndarray,
        groups: np.ndarray,
        grade_l2: float | np.ndarray = GRADE_L2,
    ) -> "GradeRegression":
        """Fit to (pairs, grades) ``targets``. The fewer the queries, the nearer the weights stay to these.

        ``grade_l2`` is the penalty on each grade's own weights: one number, or one for each feature.
        """
        from scipy.optimize import minimize

        start, split = np.vstack([self.shared, self.by_grade]), len(self.shared)
        l2 = np.where(np.arange(len(start))[:, None] < split, SHARED_L2, grade_l2) / effective_groups(groups)

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = flat.reshape(start.shape)
            predicted = softmax(GradeRegression(weights[:split], weights[split:]).logits(features, context))
            error, moved = (predicted - targets) / len(targets), weights - start
            shared = context.T @ np.einsum("ng,ngf->nf", error, features)
            gradient = np.vstack([shared, np.einsum("ng,ngf->gf", error, features)]) + l2 * moved
            return (l2 * moved**2).sum() / 2 - (targets * log(predicted)).sum() / len(targets), gradient.ravel()

        fitted = minimize(loss, start.ravel(), jac=True, method="L-BFGS-B", options={"ftol": 1e-6}).x
        return GradeRegression(*np.split(fitted.reshape(start.shape).round(7), [split]))
