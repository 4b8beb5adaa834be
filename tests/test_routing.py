import json
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from routing import measure, simulation
from simulate_scores import simulate
from sklearn import metrics
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

from autorel import AutorelError
from autorel.evaluation.metrics import calibration_error, quality
from autorel.routing import calibrators
from autorel.routing.combiners import Separate
from autorel.routing.crossfit import Predictions, Sample
from autorel.routing.logistic import logit
from autorel.routing.router import Thresholds
from autorel.routing.search import Optuna, Problem, Sweep
from autorel.routing.target import Target
from autorel.routing.tuning import Tuner

TABLE = ("scores=s.parquet", "costs=[5,50,200]")
STAGES = ["small", "medium", "large"]


@pytest.fixture
def table():
    pq.write_table(simulated := simulate(9000, 5000, 0.5, 0), "s.parquet")
    return simulated.to_pandas()


@pytest.fixture(scope="module")
def world():
    return simulation(10_000, 60_000, 0.5, 1)


def test_fixed_thresholds_equal_a_direct_scikit_learn_version(autorel, table):
    tau = [0.9, 0.85, 0.8]
    autorel("cascade", *TABLE, "router=paper", "thresholds=fixed", f"thresholds.tau={tau}")
    autorel("evaluate")
    fitting, test = (table[table["split"] == split] for split in ("calibration", "test"))
    grades, confidences = [], []
    for stage in STAGES:
        known, new = (rows.filter(like=f"{stage}.p").to_numpy() for rows in (fitting, test))
        confidence = np.zeros(len(new))
        for grade in range(5):
            own, asked = known.argmax(1) == grade, new.argmax(1) == grade
            model = IsotonicRegression(out_of_bounds="clip").fit(known[own, grade], fitting["label"][own] == grade)
            confidence[asked] = model.predict(new[asked, grade])
        grades.append(new.argmax(1))
        confidences.append(confidence)
    expected = []
    for votes, sure in zip(np.transpose(grades).tolist(), np.transpose(confidences), strict=True):
        stage = next((stage for stage in range(3) if sure[stage] > tau[stage]), None)
        voted = max(votes, key=lambda grade: (votes.count(grade), grade))
        expected.append((voted, "vote", 255) if stage is None else (votes[stage], STAGES[stage], [5, 55, 255][stage]))
    answers = pq.read_table("runs/main/report/predictions.parquet").to_pandas()
    assert list(answers[["grade", "stage", "cost"]].itertuples(index=False, name=None)) == expected
    assert set(answers["stage"]) == {*STAGES, "vote"}

    reported, both = (
        json.loads(Path("runs/main/report/metrics.json").read_text())["cascade"],
        (test["label"], answers["grade"]),
    )
    assert reported["accuracy"] == pytest.approx(metrics.accuracy_score(*both))
    assert reported["macro_f1"] == pytest.approx(metrics.f1_score(*both, average="macro"))
    assert reported["kappa"] == pytest.approx(metrics.cohen_kappa_score(*both))


def test_calibration_error_equals_torchmetrics():
    import torch
    from torchmetrics.functional.classification import multiclass_calibration_error

    rng = np.random.default_rng(0)
    probabilities, labels = rng.dirichlet([0.5] * 4, 3000), rng.integers(4, size=3000)
    expected = multiclass_calibration_error(torch.tensor(probabilities), torch.tensor(labels), 4).item()
    assert calibration_error(probabilities.max(1), probabilities.argmax(1) == labels) == pytest.approx(
        expected, abs=1e-5
    )


def test_one_grade_throughout_has_a_kappa_of_zero_and_not_nan():
    figures = quality(np.ones(5, int), np.ones(5, int), np.ones(5), cost=1)
    assert (figures.macro_f1, figures.kappa) == (1, 0)


def test_platt_equals_scikit_learn_and_temperature_finds_the_truth(world):
    probabilities, labels = world[0].probabilities[0], world[0].labels
    odds = logit(probabilities.max(1))[:, None]
    expected = LogisticRegression(alpha=1e-6).fit(odds, probabilities.argmax(1) == labels).predict_proba(odds)[:, 1]
    np.testing.assert_allclose(
        calibrators.Platt().fit(probabilities, labels).confidence(probabilities), expected, atol=5e-3
    )
    drawn = (np.random.default_rng(0).random((len(labels), 1)) > probabilities.cumsum(1)[:, :-1]).sum(1)
    sharp = probabilities**2 / (probabilities**2).sum(1, keepdims=True)
    assert calibrators.Temperature().fit(sharp, drawn).temperature_ == pytest.approx(2, abs=0.1)


def test_a_grade_never_predicted_takes_the_global_curve(world):
    probabilities, labels = world[0].probabilities[0], world[0].labels
    seen = probabilities.argmax(1) != 2
    own, shared = (
        kind().fit(probabilities[seen], labels[seen]) for kind in (calibrators.PerClassIsotonic, calibrators.Isotonic)
    )
    np.testing.assert_array_equal(own.confidence(probabilities[~seen]), shared.confidence(probabilities[~seen]))


def test_the_sweep_finds_what_trying_every_threshold_finds(world):
    sample = world[0][np.arange(150)]
    predictions = Predictions.of(sample, Separate.fit(sample.probabilities, sample.labels, calibrators.Isotonic()))
    problem = Problem(predictions, np.eye(5)[sample.labels], priced=False, budget=40)
    grids = [[-1, *np.unique(predictions.after(sample.stages[: stage + 1]).confidence)] for stage in range(3)]
    every = [problem.measure(Thresholds(sample.stages, tau))[1:] for tau in product(*grids)]
    proposed = [problem.measure(rule)[1:] for rule in Sweep().propose(problem)]
    best = [max(accuracy for cost, accuracy in points if cost <= 40) for points in (every, proposed)]
    assert best[1] == pytest.approx(best[0])


@pytest.mark.parametrize("router", ["paper", "fused"])
def test_optuna_meets_a_target_near_the_sweeps_cost(world, router):
    target = Target(accuracy=0.88, confidence=None)
    searched, swept = (Tuner(world[0], router, None, search).tune(target) for search in (Optuna(100), Sweep()))
    assert searched.accuracy >= 0.88
    assert searched.cost < 1.4 * swept.cost


def test_fusing_beats_the_paper_at_one_budget_with_honest_confidence(world):
    tuned = [Tuner(world[0], router, None, Sweep()).tune(Target(cost=18)) for router in ("fused", "paper")]
    (right, cost, confidence), (paper_right, _, _) = (measure(each.policy, world[1]) for each in tuned)
    assert max(each.cost for each in tuned) <= 18
    assert cost.mean() < 18 * 1.1
    assert right.mean() > paper_right.mean() + 0.003
    assert calibration_error(confidence, right) < 0.015


def test_a_useless_stage_is_left_out(world):
    calibration = world[0]
    noise = np.random.default_rng(0).dirichlet(np.ones(5), len(calibration.labels))
    probabilities = np.stack([calibration.probabilities[0], noise, calibration.probabilities[2]])
    sample = Sample(probabilities, calibration.labels, calibration.groups, calibration.costs)
    assert Tuner(sample, "fused", None, Sweep()).tune(Target()).policy.rule.path == (0, 2)


@pytest.mark.parametrize("queries", [40, 200, 400])
def test_no_cascade_costs_more_than_a_stage_that_meets_the_target(world, queries):
    rows = world[0][np.arange(10 * queries)]
    noise = np.random.default_rng(0).dirichlet(np.ones(5), len(rows.labels))
    probabilities = np.stack([noise, rows.probabilities[0], rows.probabilities[2]])
    sample = Sample(probabilities, rows.labels, rows.groups, np.array([4.0, 5, 200]))
    tuner = Tuner(sample, "fused", None, Sweep())
    for target in (Target(accuracy=0.75), Target(accuracy=0.8, confidence=None), Target(max_drop=0.1)):
        assert tuner.tune(target).cost <= 5


def test_a_refusal_names_a_target_that_can_be_had(world):
    tuner = Tuner(world[0], "fused", None, Sweep())
    for confidence in (0.9, None):
        with pytest.raises(AutorelError, match=r"The (best possible|highest that can) is") as refused:
            tuner.tune(Target(accuracy=0.99, confidence=confidence))
        best = float(re.findall(r"target.accuracy=(0.\d+)", str(refused.value))[1])
        assert tuner.tune(Target(accuracy=best, confidence=confidence)).accuracy >= best > 0.88
    with pytest.raises(AutorelError, match=r"About [\d,]+ more labelled"):
        tuner.tune(Target(accuracy=best - 0.001))
    with pytest.raises(AutorelError, match="lowest possible cost is 5"):
        tuner.tune(Target(cost=4))


def test_test_rows_play_no_part_and_torch_is_never_imported(autorel, table):
    script = "import sys; from autorel.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, "cascade", *TABLE, "workdir=a"], check=True)
    table.loc[table["split"] == "test", "label"] = 0
    table.to_parquet("s.parquet")
    autorel("cascade", *TABLE, "workdir=b")
    first, second = (json.loads(Path(name, "cascade.json").read_text())["routing"] for name in "ab")
    assert first == second


def test_the_page_shows_users_text_as_text(autorel, table, page_of):
    attack = "<img src=x onerror=alert(1)>$a$"
    table.assign(query=attack + table["query"]).rename(columns=lambda name: name.replace("small", "$s&m_")).to_parquet(
        "s.parquet"
    )
    autorel("cascade", *TABLE, f"grades=[{attack},b,椅子,d,e]")
    autorel("evaluate")
    page, figures = (
        page_of(Path("runs/main/report/report.html")),
        json.loads(Path("runs/main/report/metrics.json").read_text()),
    )
    assert f"{figures['cascade']['accuracy']:.1%}" in page.inner_text("h1")
    assert "less than the best single stage" in page.inner_text("h1")
    assert f"commonest grade is right on {figures['majority_accuracy']:.1%}" in page.inner_text("h1")
    assert attack in page.inner_text("#mistakes")
    assert page.locator("svg text", has_text=attack).count() >= 3
    assert (page.locator("img").count(), page.locator("svg").count(), page.locator("#ablation tr").count()) == (0, 4, 6)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
