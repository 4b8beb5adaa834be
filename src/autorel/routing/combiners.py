"""Combiners turn the probabilities of the stages that have scored a pair into one prediction."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import combinations

import msgspec
import numpy as np

from autorel.routing.calibrators import Calibrator
from autorel.routing.logistic import log, sigmoid, softmax
from autorel.routing.network import Network, fit_gains, fit_network
from autorel.routing.remap import Remap
from autorel.routing.router import VOTE, Prediction, StagePath
from autorel.stats import effective_groups

ALL_SUBSETS_UP_TO = 4
MAX_FITTED_ROWS = 200_000
MAX_POOLED_ROWS = 10_000
BIAS_L2 = 2.0
NETWORK_L2 = 35.0

OwnGrades = dict[StagePath, int]
"""The sets of stages for which remapping does not help, each with the stage whose own grade is given instead."""


class Separate(msgspec.Struct, tag="separate", omit_defaults=True):
    """The paper's combiner: the latest stage answers alone, and after the last one the majority does."""

    calibrators: list[Calibrator]

    @classmethod
    def fit(cls, probabilities: np.ndarray, labels: np.ndarray, calibrator: Calibrator) -> "Separate":
        return cls([deepcopy(calibrator).fit(stage, labels) for stage in probabilities])

    def distribution(self, path: StagePath, probabilities: Sequence[np.ndarray]) -> np.ndarray:
        return np.mean(probabilities, axis=0) if path[-1] == VOTE else probabilities[-1]

    def predict(self, path: StagePath, probabilities: Sequence[np.ndarray]) -> Prediction:
        """``probabilities`` has one (rows, grades) array for each stage in ``path``."""
        distribution = self.distribution(path, probabilities)
        if path[-1] != VOTE:
            return Prediction(distribution.argmax(1), self.calibrators[path[-1]].confidence(distribution))
        return _answer(_vote([stage.argmax(1) for stage in probabilities], distribution.shape[1]), distribution)


class Remapped(msgspec.Struct, tag="remapped", omit_defaults=True):
    """Like ``Separate``, with each stage's probabilities remapped onto people's grades.

    The stages in ``regraded`` give the most probable grade after remapping, and the others keep their own.
    """

    remaps: list[Remap]
    regraded: StagePath

    @classmethod
    def fit(
        cls, probabilities: np.ndarray, labels: np.ndarray, groups: np.ndarray, no_biases: StagePath = ()
    ) -> "Remapped":
        """All stages are regraded. Those in ``no_biases`` take the simpler remap."""
        stages = tuple(range(len(probabilities)))
        return cls(
            [Remap.fit(probabilities[stage], labels, groups, stage not in no_biases) for stage in stages], stages
        )

    def keeping(self, own: OwnGrades) -> "Remapped":
        """A copy in which these stages keep their own grades."""
        return Remapped(self.remaps, tuple(stage for stage in range(len(self.remaps)) if (stage,) not in own))

    def distribution(self, path: StagePath, probabilities: Sequence[np.ndarray]) -> np.ndarray:
        return self._grades_and_distribution(path, probabilities)[1]

    def predict(self, path: StagePath, probabilities: Sequence[np.ndarray]) -> Prediction:
        return _answer(*self._grades_and_distribution(path, probabilities))

    def _grades_and_distribution(
        self, path: StagePath, probabilities: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        if path[-1] != VOTE:
            distribution = self.remaps[path[-1]].distribution(probabilities[-1])
            return (distribution if path[-1] in self.regraded else probabilities[-1]).argmax(1), distribution
        voters = zip(path[:-1], probabilities, strict=True)
        grades, distributions = zip(*(self._grades_and_distribution((s,), [own]) for s, own in voters), strict=True)
        return _vote(grades, distributions[0].shape[1]), np.mean(distributions, axis=0)


class Fusion(msgspec.Struct, omit_defaults=True):
    """One distribution from several stages: a weighted sum of their log-probabilities, plus a learnt correction.

    ``gain`` predicts the accuracy that each sequence of further stages in ``onward`` would add. With ``own``, the grade
    is that stage's, and the distribution only gives its confidence.
    """

    stages: StagePath = msgspec.field(name="seen")
    weights: np.ndarray
    bias: np.ndarray
    correction: Network
    calibrator: Calibrator
    onward: list[StagePath]
    gain: Network | None
    gain_offsets: np.ndarray
    own: int | None = None

    def distribution(self, probabilities: Sequence[np.ndarray], features: np.ndarray) -> np.ndarray:
        pooled = _pool(log(np.stack(probabilities)), self.weights, self.bias)
        # Rounded, since BLAS varies the last bits with the batch's size and no answer may depend on that.
        return softmax(pooled + self.correction(features)).round(7)


class Fused(msgspec.Struct, tag="fused", omit_defaults=True):
    """A fusion for each set of stages that can have scored a pair."""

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
        rows = np.random.default_rng(seed).permutation(len(labels))[:MAX_FITTED_ROWS]
        probabilities, labels, groups = probabilities[:, rows], labels[rows], groups[rows]
        truth = np.eye(probabilities.shape[2])[labels]
        queries = effective_groups(groups)
        by_stage = [_stage_features(stage) for stage in probabilities]

        fusions, fused = [], {}
        for path in sets:
            own, features = probabilities[list(path)], np.hstack([by_stage[stage] for stage in path])
            weights, bias = _fit_pool(log(own), truth, BIAS_L2 / queries)
            pooled = _pool(log(own), weights, bias)
            correction = fit_network(features, pooled, truth, softmax, NETWORK_L2 / queries**1.5, seed)
            fused[path] = softmax(pooled + correction(features))
            calibrated = deepcopy(calibrator).fit(fused[path], labels)
            onward = [later[len(path) :] for later in sets if later[: len(path)] == path and later != path]
            fusions.append(Fusion(path, weights, bias, correction, calibrated, onward, None, np.zeros(0)))

        for fusion in (fusion for fusion in fusions if fusion.onward):
            now, later = fused[fusion.stages], [fused[fusion.stages + more] for more in fusion.onward]
            features = _gain_features(np.hstack([by_stage[stage] for stage in fusion.stages]), now)
            fusion.gain_offsets, fusion.gain = fit_gains(features, now, later, seed)
        return cls(fusions)

    def keeping(self, own: OwnGrades) -> "Fused":
        """A copy in which these fusions give a stage's own grade."""
        return Fused([msgspec.structs.replace(fusion, own=own.get(fusion.stages)) for fusion in self.fusions])

    def _fusion(self, path: StagePath) -> Fusion:
        stages = tuple(stage for stage in path if stage != VOTE)
        return next(fusion for fusion in self.fusions if fusion.stages == stages)

    def distribution(self, path: StagePath, probabilities: Sequence[np.ndarray]) -> np.ndarray:
        return self._fusion(path).distribution(probabilities, np.hstack(list(map(_stage_features, probabilities))))

    def predict(self, path: StagePath, probabilities: Sequence[np.ndarray]) -> Prediction:
        fusion, features = self._fusion(path), np.hstack(list(map(_stage_features, probabilities)))
        distribution = fusion.distribution(probabilities, features)
        if fusion.own is None:
            prediction = Prediction(distribution.argmax(1), fusion.calibrator.confidence(distribution))
        else:
            prediction = _answer(probabilities[path.index(fusion.own)].argmax(1), distribution)
        if fusion.gain is not None:
            gains = sigmoid(fusion.gain_offsets + fusion.gain(_gain_features(features, distribution)))
            prediction.gains = dict(zip(fusion.onward, gains.T, strict=True))
        return prediction


Combiner = Separate | Remapped | Fused


def _answer(grades: np.ndarray, distribution: np.ndarray) -> Prediction:
    return Prediction(grades, distribution[np.arange(len(grades)), grades])


def _vote(grades: Sequence[np.ndarray], size: int) -> np.ndarray:
    """The commonest of the stages' grades for each pair. A tie goes to the higher grade."""
    votes = np.sum([stage[:, None] == np.arange(size) for stage in grades], axis=0)
    return size - 1 - votes[:, ::-1].argmax(1)


def stage_sets(stages: int) -> list[StagePath]:
    """The sets of stages to fuse: all of them, or for a long line-up, those of one or two and consecutive ones."""
    subsets = [path for size in range(1, stages + 1) for path in combinations(range(stages), size)]
    if stages <= ALL_SUBSETS_UP_TO:
        return subsets
    return [path for path in subsets if len(path) <= 2 or path[-1] - path[0] < len(path)]


def _stage_features(probabilities: np.ndarray) -> np.ndarray:
    """A stage's inputs to the networks. Dividing the logs by their range sets their shape apart from their scale."""
    logs = log(probabilities)
    logs -= logs.max(1, keepdims=True)
    spread = 0.1 - logs.min(1, keepdims=True)
    return np.hstack([logs / spread, probabilities, np.log(spread)])


def _gain_features(features: np.ndarray, distribution: np.ndarray) -> np.ndarray:
    second, first = np.sort(distribution, axis=1)[:, -2:].T
    return np.column_stack([features, first, second, np.log(first - second + 0.05), np.log(second + 1e-3)])


def _pool(logs: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return np.tensordot(weights, logs, 1) + bias


def _fit_pool(logs: np.ndarray, truth: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """A weight for each stage and a bias for each grade, with an L2 penalty towards the plain mean of the logs."""
    from scipy.optimize import minimize

    logs, truth = logs[:, :MAX_POOLED_ROWS], truth[:MAX_POOLED_ROWS]
    stages, rows, grades = logs.shape
    start = np.r_[np.full(stages, 1 / stages), np.zeros(grades)]

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        distribution, shift = softmax(_pool(logs, parameters[:stages], parameters[stages:])), parameters - start
        error = (distribution - truth) / rows
        value = -(truth * log(distribution)).sum() / rows + penalty * shift @ shift / 2
        return value, np.r_[np.tensordot(logs, error, 2), error.sum(0)] + penalty * shift

    fitted = minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-6}).x
    return fitted[:stages], fitted[stages:]
