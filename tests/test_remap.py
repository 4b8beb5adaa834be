import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score

from autorel.evaluation.metrics import calibration_error, quality
from autorel.routing.calibrators import Platt
from autorel.routing.crossfit import Sample
from autorel.routing.remap import remap_helps
from autorel.routing.search import Fixed, Sweep
from autorel.routing.target import Target
from autorel.routing.tuning import Tuner
from autorel.store.workdir import Workdir

NAMES = ["Bad", "Fair", "Good", "Great"]
CASCADE = ("cascade", "scores=s.csv", "costs=[1]")


@pytest.fixture
def table():
    """People's labels, a judge that is one grade too generous, a weak one with no bias, and a raw score."""
    rng, rows = np.random.default_rng(0), 2400
    label = rng.choice(4, rows, p=[0.35, 0.3, 0.25, 0.1])
    judged = {
        "generous.grade": np.minimum(np.where(rng.random(rows) < 0.9, label, rng.integers(4, size=rows)) + 1, 3),
        "weak.grade": np.where(rng.random(rows) < 0.4, label, rng.integers(4, size=rows)),
        "ranker.score": (label + rng.normal(size=rows)).round(2) * 4 - 20,
    }
    queries = np.arange(rows) // 20
    split = np.where(queries % 2, "test", "calibration")
    return pd.DataFrame({"query": [f"q{query}" for query in queries], "label": label, "split": split, **judged})


def tuned_and_measured(autorel, table, *keys):
    table.to_csv("s.csv", index=False)
    printed = autorel(*CASCADE, *keys) + autorel("evaluate")
    metrics = json.loads(Path("runs/main/report/metrics.json").read_text())
    return printed, metrics, pd.read_parquet("runs/main/report/predictions.parquet")


def test_a_biased_judge_is_remapped_as_by_scikit_learn_and_becomes_the_best_stage(autorel, table):
    printed, metrics, answers = tuned_and_measured(autorel, table, "stages=[weak,generous]", "costs=[1,2]")
    onehot, test = np.eye(4)[table["generous.grade"]], table["split"] == "test"
    expected = LogisticRegression().fit(onehot[~test], table["label"][~test]).predict(onehot[test])
    assert answers["grade"].tolist() == expected.tolist()
    generous, weak = metrics["stages"]["generous"], metrics["stages"]["weak"]
    assert generous["raw_accuracy"] < weak["raw_accuracy"] < generous["accuracy"] == metrics["cascade"]["accuracy"]
    assert (metrics["best_stage"], generous["remapped"]) == ("generous", True)
    assert metrics["cascade"]["ece"] < 0.05 < generous["raw_ece"]
    assert metrics["never_given"] == {"3": pytest.approx((table["label"][test] == 3).mean())}
    assert "generous are remapped" in printed
    assert "never gives the grade 3" in printed


def test_a_guarantee_is_about_the_remapped_grades(autorel, refusal, table):
    table.to_csv("s.csv", index=False)
    autorel(*CASCADE, "stages=[generous]", "target.accuracy=0.75")
    assert "out of reach" in refusal(*CASCADE, "stages=[generous]", "router=paper", "target.confidence=null")


@pytest.mark.parametrize("keys", ["router=paper", "calibrator=platt"])
def test_the_papers_router_and_a_named_calibrator_keep_a_stages_grades(autorel, table, keys):
    answers = tuned_and_measured(autorel, table, "stages=[generous]", "force=true", keys)[2]
    own = table["generous.grade"][table["split"] == "test"]
    assert answers["grade"].tolist() == own.tolist()


@pytest.mark.parametrize("search", [Sweep(), Fixed([-1.0])], ids=["alone", "fused"])
def test_a_rare_grade_is_not_erased_for_accuracy(search):
    rng, groups = np.random.default_rng(0), np.arange(6000) // 10
    flagged = rng.random(6000) < 0.2
    labels = (rng.random(6000) < np.where(flagged, 0.42, 0.05)).astype(int)
    probabilities = np.where(flagged[:, None], [0.1, 0.9], [0.9, 0.1])[None]
    policy = Tuner(Sample(probabilities, labels, groups, np.ones(1)), "fused", None, search).tune(Target()).policy
    state = policy.route(probabilities)
    assert state.grade.tolist() == flagged.tolist()
    assert state.confidence[flagged] == pytest.approx(0.42, abs=0.04)
    assert calibration_error(state.confidence, state.grade == labels) < 0.02


def test_a_named_calibrator_gives_the_confidence_of_a_stage_alone():
    rng = np.random.default_rng(0)
    probabilities, labels = rng.dirichlet(np.ones(3), (1, 600)), rng.integers(3, size=600)
    tuner = Tuner(Sample(probabilities, labels, np.arange(600) // 10, np.ones(1)), "fused", Platt(), Sweep())
    expected = Platt().fit(probabilities[0], labels).confidence(probabilities[0])
    np.testing.assert_allclose(tuner.tune(Target()).policy.route(probabilities).confidence, expected)


def test_remapping_needs_more_accuracy_and_no_clear_loss_of_kappa():
    rng, groups = np.random.default_rng(0), np.arange(30_000) // 10
    labels = rng.choice(3, 30_000, p=[0.7, 0.2, 0.1])
    weak, good = (np.where(rng.random(30_000) < share, labels, rng.integers(3, size=30_000)) for share in (0.3, 0.6))
    assert remap_helps(labels, weak, good, groups)
    assert not remap_helps(labels, good, weak, groups)
    assert not remap_helps(labels, weak, np.zeros_like(weak), groups)


def test_names_numbers_and_empty_cells_in_a_column_of_grades(autorel, refusal, table):
    table = table[["query", "label", "split", "generous.grade"]].astype({"generous.grade": "Int64"})
    table.loc[::50, "generous.grade"] = None
    plain = tuned_and_measured(autorel, table)[2]
    assert len(plain) == 1200 - table[table["split"] == "test"]["generous.grade"].isna().sum()
    for columns in (["generous.grade"], ["label"], ["generous.grade", "label"]):
        named = table.assign(**{column: table[column].map(dict(enumerate(NAMES))).str.lower() for column in columns})
        answers = tuned_and_measured(autorel, named, f"grades=[{','.join(NAMES)}]")[2]
        assert answers["grade"].tolist() == [NAMES[grade] for grade in plain["grade"]]
    named.loc[7, "generous.grade"] = "unsure"
    named.to_csv("s.csv", index=False)
    assert "column generous.grade, row 8: 'unsure'" in refusal(*CASCADE)
    named.assign(**{"generous.grade": ""}).to_csv("s.csv", index=False)
    assert "No calibration row has an answer from every stage" in refusal(*CASCADE)
    named.assign(**{"generous.score": 1}).to_csv("s.csv", index=False)
    assert "has both" in refusal(*CASCADE)


def test_the_stored_conversion_answers_a_new_table_alike_and_ignores_the_test_rows(autorel, table):
    table.loc[::50, "ranker.score"] = None
    _, metrics, answers = tuned_and_measured(autorel, table, "stages=[ranker]")
    assert metrics["cascade"]["accuracy"] > metrics["majority_accuracy"] + 0.1
    cascade, test = Workdir.at("runs/main").cascade(), table["split"] == "test"
    cells = pa.array(table["ranker.score"][test].dropna()[:100])
    state = cascade.routing.route(cascade.stages[0].conversion.probabilities(cells, "new")[None])
    assert state.grade.tolist() == answers["grade"][:100].tolist()
    np.testing.assert_allclose(state.confidence, answers["confidence"][:100], atol=1e-6)
    table.loc[test, "ranker.score"] += 100
    table.to_csv("s.csv", index=False)
    autorel(*CASCADE, "stages=[ranker]")
    assert Workdir.at("runs/main").cascade().fingerprint == cascade.fingerprint


def test_quadratic_kappa_keeps_the_distance_across_a_grade_that_does_not_occur():
    labels, grades = np.random.default_rng(0).choice([0, 1, 4], (2, 200))
    expected = cohen_kappa_score(labels, grades, labels=range(5), weights="quadratic")
    assert quality(labels, grades, np.ones(200), 1).quadratic_kappa == pytest.approx(expected)


def test_the_report_opens_with_new_and_known_queries_beside_the_commonest_grade(autorel, table):
    table["label"] = np.where(table.index % 3, table.index // 40 % 4, table["label"])  # Most of a query's labels agree.
    table["ranker.score"] = table["label"] + np.random.default_rng(0).normal(scale=2, size=len(table))
    printed, metrics, _ = tuned_and_measured(autorel, table, "stages=[ranker]")
    none, *_, most = metrics["known"]
    assert (none["known"], most["known"], most["low"] > none["high"]) == (0, 10, True)
    opening = Path("runs/main/report/report.html").read_text().split("</table>")[0].split('id="trust"')[1]
    for accuracy in (metrics["cascade"]["accuracy"], most["accuracy"], metrics["majority_accuracy"]):
        assert f"{accuracy:.1%}" in opening
    assert f"to {most['accuracy']:.1%}" in printed


def test_accuracy_by_a_column_equals_pandas(autorel, refusal, table):
    table["Category"] = np.random.default_rng(0).choice(["<b>sofas</b>", "lamps", ""], len(table))
    answers = tuned_and_measured(autorel, table, "stages=[weak]")[2]
    assert "lamps" in autorel("evaluate", "by=[category,label]")
    by = json.loads(Path("runs/main/report/metrics.json").read_text())["by"]
    right = (answers["label"] == answers["grade"]).groupby(table["Category"][table["split"] == "test"].to_numpy())
    assert {row["value"]: row["accuracy"] for row in by["category"]} == pytest.approx(right.mean().to_dict())
    assert {row["value"]: row["pairs"] for row in by["category"]} == right.size().to_dict()
    assert len(by["label"]) == 4
    assert "&lt;b&gt;sofas" in Path("runs/main/report/report.html").read_text()
    assert "no such column" in refusal("evaluate", "by=[brand]")
    table.assign(brand=table["Category"]).to_csv("s.csv", index=False)
    autorel("evaluate", "by=[brand]")
    assert json.loads(Path("runs/main/report/metrics.json").read_text())["by"] == {"brand": by["category"]}
    Path("s.csv").unlink()
    assert "lamps" in autorel("evaluate", "by=[category]")
