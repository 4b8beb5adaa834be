"""Rounding a (channels, columns) matrix of weights to int8.

Without VNNI, x86 adds the products of rows 2k and 2k + 1 in 16 bits, so that with activations of up to 255
their two weights may sum to 128 at most.
"""

import numpy as np

BLOCK = 64
DAMPING = 0.1


def weight_steps(weights: np.ndarray) -> np.ndarray:
    """Each column's step, as fine as it can be without overflow on any CPU. Rounding adds up to 1 to a pair."""
    pairs = weights[: len(weights) // 2 * 2].reshape(-1, 2, weights.shape[1]).sum(1)
    return np.maximum(np.maximum(np.abs(weights).max(0), np.abs(pairs).max(0, initial=0)), 1e-20) / 127


def round_together(weights: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Round weights, given in steps, so that later rows make up for the errors of earlier ones (GPTQ).

    ``covariance`` is that of the activations which the rows multiply.
    """
    variances = np.maximum(np.diag(covariance), 0).astype(np.float64)
    damped = covariance + np.diag(DAMPING * (variances + DAMPING * variances.mean()) + 1e-12)
    lower = np.linalg.cholesky(np.linalg.inv(damped))
    passed_on = (lower / np.diag(lower)).astype(np.float32)
    integers, errors = np.zeros((2, *weights.shape), np.float32)
    for start in range(0, len(weights), BLOCK):
        block = weights[start : start + BLOCK] - passed_on[start : start + BLOCK, :start] @ errors[:start]
        for row, wanted in enumerate(block, start):
            wanted -= passed_on[row, start:row] @ errors[start:row]
            partner = integers[row - 1] if row % 2 else 0
            integers[row] = np.rint(wanted).clip(np.maximum(-127, -128 - partner), np.minimum(127, 128 - partner))
            errors[row] = wanted - integers[row]
    return integers
