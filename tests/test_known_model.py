"""The model by which known grades inform their query, and its place in the router."""

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from sklearn.kernel_ridge import KernelRidge

from autorel.data.grades import Scale
from autorel.data.pairs import AFTER_NAME, BOUNDARY, TITLE_FIELDS, Pairs
from autorel.data.scores import Scores, with_stage
from autorel.evaluation.metrics import calibration_error
from autorel.inference.known import Known
from autorel.routing.balance import Balance
from autorel.routing.calibrators import Uncalibrated
from autorel.routing.combiners import Fused, stage_sets
from autorel.routing.episodes import labelled_queries
from autorel.routing.evidence import KnownQuery
from autorel.routing.known import KnownModel
from autorel.routing.known_curve import accuracy_by_known, route_draws
from autorel.routing.known_fit import fit_known_model
from autorel.routing.logistic import softmax
from autorel.routing.policy import Policy
from autorel.routing.router import Prices, Thresholds
from autorel.routing.similarity import Products, _stems
from autorel.store import documents
from autorel.tables.text import query_hashes

KINDS = np.array(["sofa", "lamp", "rug"])
UNTRAINED = np.zeros(0, np.uint64)


def score_table(queries, size, seed, related=True):
    """Each query gives each kind of product a grade of its own, which a weak and a strong stage guess at."""
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(queries), size)
    kinds = rng.integers(3, size=len(groups))
    labels = rng.integers(3, size=(queries, 3))[groups, kinds] if related else rng.integers(3, size=len(groups))
    titles = [f"{row} {kind}" for row, kind in enumerate(KINDS[kinds])]
    table = pa.table({"query": [f"query {group}" for group in groups], "title": titles, "label": labels})
    for name, skill in (("weak", 0.7), ("strong", 2.0)):
        table = with_stage(
            table, name, softmax(skill * (skill * np.eye(3)[labels] + rng.normal(size=(len(labels), 3))))
        )
    return Scores(table, ["weak", "strong"], 3)


def policy_for(scores):
    fused = Fused.fit(scores.probabilities, scores.labels, scores.groups, Uncalibrated(), stage_sets(2), 0)
    policy = Policy(fused, Prices((0, 1), (0.0, 0.1)), {1: (0.5, 0.0)})
    policy.known = fit_known_model(policy, scores)
    return policy


@pytest.fixture(scope="module")
def policy():
    return policy_for(score_table(30, 16, 0))


def routed(policy, pairs, known, trained=UNTRAINED):
    return policy.routed(np.full((2, len(pairs), 3), 1 / 3), known.evidence(pairs, policy.known, trained))


SEATS = Known.of(Pairs(["Seat"] * 4, ["red sofa", "big sofa", "red lamp", "big lamp"]), np.array([2, 2, 0, 0]), 3)


def test_similar_products_take_the_known_grade_and_other_queries_are_untouched(policy):
    pairs = Pairs(["seat", "SEAT", "other"], ["oak sofas", "oak lamp", "oak sofa"])
    informed, plain = routed(policy, pairs, SEATS), routed(policy, pairs, Known())
    assert informed.state.grade[:2].tolist() == [2, 0]
    assert informed.state.confidence[:2].tolist() == informed.distributions(3)[:2].max(1).tolist()
    assert informed.distributions(3)[2].tolist() == plain.distributions(3)[2].tolist()


def test_similarity_reads_the_title_without_its_other_fields(policy):
    fields = {TITLE_FIELDS: [f"title{AFTER_NAME}oak sofa{BOUNDARY}about{AFTER_NAME}fits a big lamp"]}
    long, short = Pairs(["seat"], ["oak sofa fits a big lamp"], fields), Pairs(["seat"], ["oak sofa"])
    assert (routed(policy, long, SEATS).distributions(3) == routed(policy, short, SEATS).distributions(3)).all()


def test_training_queries_get_half_the_update(policy):
    pairs, alone = Pairs(["seat"], ["oak sofa"]), msgspec.structs.replace(policy, rule=Thresholds.alone(0))
    whole, half = (routed(alone, pairs, SEATS, each).distributions(3) for each in (UNTRAINED, query_hashes(["Seat"])))
    np.testing.assert_allclose(half, softmax(np.log(whole) / 2), atol=1e-4)


def test_informed_pairs_are_calibrated_and_go_on_only_where_that_pays(policy):
    test = score_table(150, 16, 1)
    draws = [(query, np.arange(5), np.arange(5, 16)) for query in labelled_queries(test, None)]
    rows, routing = route_draws(policy, policy.known, test, draws)
    state, plain, labels = routing.state, policy.route(test.probabilities[:, rows]), test.labels[rows]
    assert (state.grade == labels).mean() > (plain.grade == labels).mean() + 0.03
    assert calibration_error(state.confidence, state.grade == labels) < 0.06
    assert 0 < state.reached(1).mean() < plain.reached(1).mean() / 2
    first, both = (
        route_draws(msgspec.structs.replace(policy, rule=rule), policy.known, test, draws)[1].state.grade == labels
        for rule in (Thresholds.alone(0), Thresholds((0, 1), (2.0, -1.0)))
    )
    gains, went_on = 1.0 * both - first, state.reached(1) == 1
    assert gains[went_on].mean() > 0.1 > gains[~went_on].mean()


def test_one_wrong_grade_does_not_flip_a_query(policy):
    titles = [f"{number} sofa" for number in range(6)]
    known = Known.of(Pairs(["seat"] * 5, titles[:5]), np.array([2, 2, 0, 2, 2]), 3)
    assert routed(policy, Pairs(["seat"], titles[5:]), known).state.grade.tolist() == [2]


@pytest.mark.parametrize(("queries", "size", "related"), [(200, 1, True), (5, 30, True), (40, 8, False)])
def test_there_is_no_update_unless_it_helps(queries, size, related):
    scores = score_table(queries, size, 2, related)
    policy = policy_for(scores)
    assert policy.known.updates == []
    assert SEATS.evidence(Pairs(["seat"], ["oak sofa"]), policy.known, UNTRAINED) is None
    assert accuracy_by_known(policy, scores) == []


def test_accuracy_rises_with_known_grades_even_without_titles():
    def untitled(scores):
        table = scores.table.filter(np.char.endswith(scores.table["title"].to_pylist(), "sofa"))
        return Scores(table.drop_columns("title"), scores.stages, 3)

    calibration, test = untitled(score_table(20, 24, 3)), untitled(score_table(40, 24, 4))
    policy = msgspec.structs.replace(policy_for(calibration), rule=Thresholds.alone(0))
    policy.known = fit_known_model(policy, calibration, reference=True)
    points = accuracy_by_known(policy, test)
    assert [point.known for point in points] == [0, 1, 2, 5]
    assert points[0].high < 0.7 < 0.95 < points[-1].accuracy


def test_the_posterior_mean_is_kernel_ridge_regression(policy):
    kernel, (pairs, grades, _) = policy.known.kernel, labelled_queries(score_table(1, 16, 5), None)[0]
    covariance = np.tensordot(kernel, Products(pairs).kernels(Products(pairs)), 1)
    ridge = KernelRidge(kernel="precomputed").fit(covariance[:9, :9], grades[:9] - 1 / 3)
    evidence = KnownQuery(kernel, pairs.take(np.arange(9)), grades[:9]).evidence(pairs.take(np.arange(9, 16)))
    np.testing.assert_allclose(evidence[..., 0], ridge.predict(covariance[9:, :9]) + 1 / 3, atol=1e-8)


def test_an_answer_ignores_its_neighbours_and_the_order_of_known_grades(policy):
    rng = np.random.default_rng(2)
    titles = [f"{number} {rng.choice(KINDS)}" for number in range(450)] + ["!!", "赤いソファ", "x " * 9999]
    pairs, grades, order = Pairs(["sofa"] * 453, titles), rng.integers(3, size=300), rng.permutation(300)
    known, shuffled = Known.of(pairs.take(slice(300)), grades, 3), Known.of(pairs.take(order), grades[order], 3)
    together = routed(policy, pairs.take(slice(300, None)), known).distributions(3)
    alone = [routed(policy, pairs.take([row]), shuffled).distributions(3)[0] for row in range(300, 453)]
    assert (together == alone).all()


def test_the_model_survives_json(policy):
    stored = msgspec.json.decode(documents.encode(policy.known), type=KnownModel, dec_hook=documents._from_json)
    pairs, reloaded = Pairs(["seat"] * 2, ["oak sofa", "rug"]), msgspec.structs.replace(policy, known=stored)
    assert (routed(reloaded, pairs, SEATS).distributions(3) == routed(policy, pairs, SEATS).distributions(3)).all()


def test_stems():
    assert _stems("Outdoor Chairs, rugs 赤い4K") == ("outdo", "chair", "rug", "赤", "い", "4k")


@pytest.mark.parametrize("names", [("a", "b", "c", "d"), ("0", "1", "3", "7"), ("4", "3", "2", "1")])
def test_balanced_grades_have_peoples_shares(names):
    rng = np.random.default_rng(0)
    labels = rng.choice(4, 500, p=[0.1, 0, 0.7, 0.2])
    chances = softmax(np.eye(4)[labels] + rng.normal(size=(500, 4)))
    grades = Balance.fit(chances, labels, Scale(names)).grades(chances)
    assert np.bincount(grades).tolist() == np.bincount(labels).tolist()
    assert np.corrcoef(grades, labels)[0, 1] > 0.2


def test_balanced_grades_of_informed_pairs_have_peoples_shares(policy):
    scores, policy = score_table(90, 16, 6), msgspec.structs.replace(policy, rule=Thresholds.alone(0))
    scores = Scores(scores.table.filter((scores.labels < 2) | (scores.groups % 3 == 0)), scores.stages, 3)
    draws = [(query, np.arange(5), np.arange(5, len(query.rows))) for query in labelled_queries(scores, None, 6)]
    rows, routing = route_draws(policy, policy.known, scores, draws)
    grades = Balance.of(policy, scores, Scale(("a", "b", "c")), policy.known).grades(routing.distributions(3))
    np.testing.assert_allclose(np.bincount(grades), np.bincount(scores.labels[rows]), atol=0.05 * len(rows))
