"""Link functions that are safe at 0 and 1, without SciPy's start-up time."""

import numpy as np

LOG_FLOOR = 1e-12
LOGIT_CLIP = 1e-4


def log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, LOG_FLOOR))


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 * (1 + np.tanh(0.5 * logits))


def logit(chances: np.ndarray) -> np.ndarray:
    chances = np.clip(chances, LOGIT_CLIP, 1 - LOGIT_CLIP)
    return np.log(chances / (1 - chances))


def binary_loss(logits: np.ndarray, outcomes: np.ndarray) -> float:
    return float((np.logaddexp(0, logits) - outcomes * logits).sum())


def fit_line(chances: np.ndarray, outcomes: np.ndarray) -> tuple[float, float]:
    """Slope and intercept of a logistic regression on the log-odds, with an L2 penalty towards the identity."""
    from scipy.optimize import minimize

    design = np.column_stack([logit(chances), np.ones(len(chances))])
    identity = np.array([1.0, 0.0])

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        logits, shift = design @ line, line - identity
        return binary_loss(logits, outcomes) + shift @ shift / 2, design.T @ (sigmoid(logits) - outcomes) + shift

    slope, intercept = minimize(loss, identity, jac=True, method="L-BFGS-B").x
    return float(slope), float(intercept)
