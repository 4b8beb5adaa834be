"""A small network that learns a correction to given logits.

scikit-learn's has no offset to start from, and takes too long for the many fits that cross-fitting needs.
"""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from autorel.routing.logistic import logit, sigmoid

HIDDEN = 48
BATCH = 256
MAX_STEPS = 2000
MAX_EPOCHS = 25
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.1
GAIN_L2 = 1e-6


class Network(msgspec.Struct):
    """One hidden ReLU layer. The last row of each matrix is its bias."""

    first: np.ndarray
    second: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        hidden = np.maximum(features @ self.first[:-1] + self.first[-1], 0)
        return hidden @ self.second[:-1] + self.second[-1]


def fit_network(
    features: np.ndarray,
    offsets: np.ndarray,
    targets: np.ndarray,
    link: Callable[[np.ndarray], np.ndarray],
    penalty: float,
    seed: int,
) -> Network:
    """Make ``link(offsets + network(features))`` predict ``targets``, by AdamW on the cross-entropy.

    ``link`` is the softmax or the sigmoid. ``penalty`` times half the squared weights joins the mean loss.
    """
    (rows, width), rng = features.shape, np.random.default_rng(seed)
    centre, spread = features.mean(0), features.std(0) + 1e-3
    inputs = np.column_stack([(features - centre) / spread, np.ones(rows)]).astype(np.float32)
    offsets, targets = offsets.astype(np.float32), targets.astype(np.float32)

    # One flat vector, so that each step of the optimiser is a handful of NumPy calls.
    split = (width + 1) * HIDDEN
    weights, gradient, momentum, variance = np.zeros((4, split + (HIDDEN + 1) * targets.shape[1]), np.float32)
    first, second = weights[:split].reshape(-1, HIDDEN), weights[split:].reshape(HIDDEN + 1, -1)
    first_gradient, second_gradient = gradient[:split].reshape(first.shape), gradient[split:].reshape(second.shape)
    first[:] = rng.normal(scale=width**-0.5, size=first.shape)

    steps = int(np.clip(MAX_EPOCHS * rows / BATCH, 100, MAX_STEPS))
    for step, batch in enumerate(rng.integers(rows, size=(steps, BATCH)), 1):
        taken = inputs.take(batch, 0)
        hidden = np.maximum(taken @ first, 0)
        error = (link(offsets.take(batch, 0) + hidden @ second[:-1] + second[-1]) - targets.take(batch, 0)) / BATCH
        second_gradient[:-1], second_gradient[-1] = hidden.T @ error, error.sum(0)
        first_gradient[:] = taken.T @ ((error @ second[:-1].T) * (hidden > 0))
        gradient += penalty * weights
        momentum += 0.1 * (gradient - momentum)
        variance += 0.01 * (gradient * gradient - variance)
        rate = LEARNING_RATE * (1 - step / steps) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        weights -= rate * (momentum / (np.sqrt(variance) + 1e-8) + WEIGHT_DECAY * weights)

    # The standardising of the features is folded into the first layer.
    scaled = first[:-1] / spread[:, None]
    return Network(np.vstack([scaled, first[-1] - centre @ scaled]).round(7), second.astype(np.float64).round(7))


def fit_gains(
    features: np.ndarray, now: np.ndarray, later: Sequence[np.ndarray], seed: int
) -> tuple[np.ndarray, Network]:
    """Offsets and a network that predict how much more accurate each ``later`` distribution is than that of ``now``.

    The target is the gain that the later distribution expects. The labels would give a far noisier one.
    """
    answers = np.arange(len(now)), now.argmax(1)
    gains = np.column_stack([each.max(1) - each[answers] for each in later])
    offsets = logit(gains.mean(0))
    return offsets, fit_network(features, np.broadcast_to(offsets, gains.shape), gains, sigmoid, GAIN_L2, seed)
