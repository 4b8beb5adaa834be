"""Judges turn the probabilities seen so far into a view: a grade, a confidence and what more stages would add."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import combinations

import msgspec
import numpy as np

from autorel.routing.calibrators import Calibrator
from autorel.routing.logistic import log, logit, sigmoid, softmax
from autorel.routing.network import Network, fit_network
from autorel.routing.router import VOTE, Prediction, StagePath
from autorel.stats import effective_groups

ALL_SUBSETS_UP_TO = 4
FITTED_ROWS = 200_000
POOLED_ROWS = 10_000
BIAS_L2 = 2.0
NETWORK_L2 = 35.0
GAIN_L2 = 1e-6


class Separate(msgspec.Struct, tag="separate"):
    """The paper's judge: only the latest stage counts, and at the end the majority."""

    calibrators: list[Calibrator]

    @classmethod
    def fit(cls, probabilities: np.ndarray, labels: np.ndarray, calibrator: Calibrator) -> "Separate":
        return cls([deepcopy(calibrator).fit(stage, labels) for stage in probabilities])

    def distribution(self, seen: StagePath, probabilities: Sequence[np.ndarray]) -> np.ndarray:
        return np.mean(probabilities, axis=0) if seen[-1] == VOTE else probabilities[-1]

    def view(self, seen: StagePath, probabilities: Sequence[np.ndarray]) -> Prediction:
        """``probabilities`` has one (rows, grades) array for each stage in ``seen``."""
        belief = self.distribution(seen, probabilities)
        if seen[-1] != VOTE:
            return Prediction(belief.argmax(1), self.calibrators[seen[-1]].confidence(belief))
        grades = np.arange(belief.shape[1])
        votes = np.sum([stage.argmax(1)[:, None] == grades for stage in probabilities], axis=0)
        grade = grades[-1] - votes[:, ::-1].argmax(1)  # Reversed, so that a tie goes to the higher grade.
        return Prediction(grade, belief[np.arange(len(grade)), grade])


class Fusion(msgspec.Struct):
    """One distribution from the stages in ``seen``: a weighted sum of their logs, plus a learnt correction."""

    seen: StagePath
    weights: np.ndarray
    bias: np.ndarray
    correction: Network
    calibrator: Calibrator
    onward: list[StagePath] = []
    gain: Network | None = None
    gain_offsets: np.ndarray = msgspec.field(default_factory=lambda: np.zeros(0))

    def distribution(self, probabilities: Sequence[np.ndarray], features: np.ndarray) -> np.ndarray:
        pooled = _pool(log(np.stack(probabilities)), self.weights, self.bias)
        # Rounded, since BLAS varies the last bits with the batch's size and no answer may depend on that.
        return softmax(pooled + self.correction(features)).round(7)


class Fused(msgspec.Struct, tag="fused"):
    """A fusion for each set of stages that a pair can have seen."""

    fusions: list[Fusion]

    @classmethod
    def fit(
        cls,
        probabilities: np.ndarray,
        labels: np.ndarray,
        groups: np.ndarray,
        calibrator: Calibrator,
        sets: Sequence[StagePath],
        seed: int,
    ) -> "Fused":
        rows = np.random.default_rng(seed).permutation(len(labels))[:FITTED_ROWS]
        probabilities, labels, groups = probabilities[:, rows], labels[rows], groups[rows]
        truth = np.eye(probabilities.shape[2])[labels]
        queries = effective_groups(groups)
        by_stage = [_stage_features(stage) for stage in probabilities]

        fusions, beliefs = [], {}
        for seen in sets:
            own, features = probabilities[list(seen)], np.hstack([by_stage[stage] for stage in seen])
            weights, bias = _fit_pool(log(own), truth, BIAS_L2 / queries)
            pooled = _pool(log(own), weights, bias)
            correction = fit_network(features, pooled, truth, softmax, NETWORK_L2 / queries**1.5, seed)
            beliefs[seen] = softmax(pooled + correction(features))
            fusions.append(Fusion(seen, weights, bias, correction, deepcopy(calibrator).fit(beliefs[seen], labels)))

        for fusion in fusions:
            seen, belief = fusion.seen, beliefs[fusion.seen]
            fusion.onward = [later[len(seen) :] for later in sets if later[: len(seen)] == seen and later != seen]
            if fusion.onward:
                # What the better informed fusion expects to gain is far less noisy than what the label shows.
                answers = np.arange(len(belief)), belief.argmax(1)
                gains = np.column_stack([(b := beliefs[seen + more]).max(1) - b[answers] for more in fusion.onward])
                fusion.gain_offsets = logit(gains.mean(0))
                features = _gain_features(np.hstack([by_stage[stage] for stage in seen]), belief)
                offsets = np.broadcast_to(fusion.gain_offsets, gains.shape)
                fusion.gain = fit_network(features, offsets, gains, sigmoid, GAIN_L2, seed)
        return cls(fusions)

    def _fusion(self, seen: StagePath) -> Fusion:
        stages = tuple(stage for stage in seen if stage != VOTE)
        return next(fusion for fusion in self.fusions if fusion.seen == stages)

    def distribution(self, seen: StagePath, probabilities: Sequence[np.ndarray]) -> np.ndarray:
        return self._fusion(seen).distribution(probabilities, np.hstack(list(map(_stage_features, probabilities))))

    def view(self, seen: StagePath, probabilities: Sequence[np.ndarray]) -> Prediction:
        fusion, features = self._fusion(seen), np.hstack(list(map(_stage_features, probabilities)))
        belief = fusion.distribution(probabilities, features)
        view = Prediction(belief.argmax(1), fusion.calibrator.confidence(belief))
        if fusion.gain is not None:
            gains = sigmoid(fusion.gain_offsets + fusion.gain(_gain_features(features, belief)))
            view.gains = dict(zip(fusion.onward, gains.T, strict=True))
        return view


Combiner = Separate | Fused


def stage_sets(stages: int) -> list[StagePath]:
    """The sets of stages to fuse: all of them, or for a long line-up, all pairs and unbroken runs."""
    subsets = [seen for size in range(1, stages + 1) for seen in combinations(range(stages), size)]
    return [s for s in subsets if stages <= ALL_SUBSETS_UP_TO or len(s) <= 2 or s[-1] - s[0] < len(s)]


def _stage_features(probabilities: np.ndarray) -> np.ndarray:
    """Log-probabilities over their range show a stage's opinion apart from how loudly it gives it."""
    logs = log(probabilities)
    logs -= logs.max(1, keepdims=True)
    reach = 0.1 - logs.min(1, keepdims=True)
    return np.hstack([logs / reach, probabilities, np.log(reach)])


def _gain_features(features: np.ndarray, belief: np.ndarray) -> np.ndarray:
    top = np.sort(belief, axis=1)[:, :-3:-1]
    return np.hstack([features, top, np.log(top[:, :1] - top[:, 1:] + 0.05), np.log(top[:, 1:] + 1e-3)])


def _pool(logs: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return np.tensordot(weights, logs, 1) + bias


def _fit_pool(logs: np.ndarray, truth: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """A weight for each stage and a bias for each grade, drawn towards the plain mean of the logs."""
    from scipy.optimize import minimize

    logs, truth = logs[:, :POOLED_ROWS], truth[:POOLED_ROWS]
    stages, rows, grades = logs.shape
    start = np.r_[np.full(stages, 1 / stages), np.zeros(grades)]

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        belief, pull = softmax(_pool(logs, parameters[:stages], parameters[stages:])), parameters - start
        error = (belief - truth) / rows
        value = -(truth * log(belief)).sum() / rows + penalty * pull @ pull / 2
        return value, np.r_[np.tensordot(logs, error, 2), error.sum(0)] + penalty * pull

    fitted = minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-6}).x
    return fitted[:stages], fitted[stages:]
