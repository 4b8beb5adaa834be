"""Fitting the known-grades model on a cascade's calibration rows."""

import numpy as np

from autorel.data.scores import Scores
from autorel.routing.episodes import Episodes, fit_kernel, labelled_queries, sample_episodes
from autorel.routing.known import Gains, KnownModel, KnownUpdate, gain_features, regression_inputs
from autorel.routing.logistic import log
from autorel.routing.network import fit_gains
from autorel.routing.policy import Policy
from autorel.routing.regression import GradeRegression
from autorel.routing.router import Prices, StagePath, Thresholds
from autorel.stats import clustered_mean

MIN_QUERIES = 8
"""With fewer queries of two or more pairs, cross-validation cannot tell whether the update helps."""
FOLDS = 3
MAX_EPISODE_CELLS = 200_000
"""The most rows times grades that an update is fitted on."""


def fit_known_model(policy: Policy, scores: Scores, seed: int = 0, reference: bool = False) -> KnownModel:
    """Fit on calibration ``scores``. The model has no updates unless cross-validation shows that they help.

    With ``reference``, the evidence also uses the first stage's probabilities for the known pairs. That suits a stage
    that costs nothing to ask and was not trained on them, such as a column of a score table.
    """
    stage, rng = policy.rule.path[0] if reference else None, np.random.default_rng(seed)
    queries = labelled_queries(scores, stage)
    if len(queries) < MIN_QUERIES:
        return KnownModel(np.zeros(0), [])
    kernel = fit_kernel(queries, rng)
    episodes = sample_episodes(kernel, queries, rng)
    episodes = episodes.take(rng.permutation(len(episodes.rows))[: MAX_EPISODE_CELLS // scores.grades])
    probabilities = scores.probabilities[:, episodes.rows]
    onward = _onward(policy, probabilities[:, :1])
    if not _helps(policy, max(onward, key=len), probabilities, episodes):
        return KnownModel(np.zeros(0), [])
    updates = {path: _fit_update(path, probabilities, episodes) for path in onward}
    updated = {path: updates[path].distribution(_scores_of(path, probabilities), episodes.evidence) for path in onward}
    for path, update in updates.items():
        if isinstance(policy.rule, Prices) and onward[path]:
            features = gain_features(_scores_of(path, probabilities), episodes.evidence, updated[path])
            later = [updated[path + more] for more in onward[path]]
            update.gains = Gains(onward[path], *fit_gains(features, updated[path], later, seed))
    return KnownModel(kernel, list(updates.values()), stage)


def fit_known_models(policy: Policy, scores: Scores, seed: int, first_is_column: bool) -> KnownModel:
    """The model to store. If the first stage is a column, it holds a second one for known files with that column."""
    model = fit_known_model(policy, scores, seed)
    if first_is_column and model.updates and (better := fit_known_model(policy, scores, seed, reference=True)).updates:
        model.with_reference = better
    return model


def _scores_of(path: StagePath, probabilities: np.ndarray) -> list[np.ndarray]:
    return [probabilities[stage] for stage in path]


def _onward(policy: Policy, probabilities: np.ndarray) -> dict[StagePath, list[StagePath]]:
    """Each set of stages that can have scored a pair, with the sequences of further stages that it could go on to."""
    rule = policy.rule
    if isinstance(rule, Thresholds):
        return {rule.path[:count]: [] for count in range(1, len(rule.path) + 1)}
    onward, paths = {}, [rule.path[:1]]
    while paths:
        path = paths.pop()
        gains = policy.combiner.predict(path, _scores_of(path, probabilities)).gains
        onward[path] = [more for more in gains if set(more) <= set(rule.path)]
        paths += [path + more for more in onward[path] if path + more not in (*onward, *paths)]
    return onward


def _fit_update(path: StagePath, probabilities: np.ndarray, episodes: Episodes) -> KnownUpdate:
    features, context = regression_inputs(_scores_of(path, probabilities), episodes.evidence)
    start = GradeRegression.averaging(len(path), features, context)
    return KnownUpdate(path, start.refitted(features, context, episodes.grades, episodes.groups))


def _helps(policy: Policy, path: StagePath, probabilities: np.ndarray, episodes: Episodes) -> bool:
    """Whether the cross-validated update clearly lowers these stages' log loss, and loses no accuracy."""
    never_stop_early = Thresholds(path, (*[2.0] * (len(path) - 1), -1.0))
    every_stage = Policy(policy.combiner, never_stop_early, {}).routed(probabilities)
    plain, updated = every_stage.distributions(episodes.grades.shape[1]), np.zeros_like(episodes.grades)
    for fold in range(FOLDS):
        held = episodes.groups % FOLDS == fold
        update = _fit_update(path, probabilities[:, ~held], episodes.take(~held))
        updated[held] = update.distribution(_scores_of(path, probabilities[:, held]), episodes.evidence[held])
    gain, error = clustered_mean((episodes.grades * (log(updated) - log(plain))).sum(1), episodes.groups)
    labels = episodes.grades.argmax(1)
    return gain > error and (updated.argmax(1) == labels).sum() >= (every_stage.state.grade == labels).sum()
