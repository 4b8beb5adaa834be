"""Labels that are too few for one-off splits, and stages from another scale."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import autorel as api
from autorel.data.demo import GRADES, generate
from autorel.data.grades import Scale
from autorel.data.pairs import Pairs
from autorel.data.splits import SPLITS, assign_splits
from autorel.errors import AutorelError
from autorel.inference.labeller import Labeller
from autorel.routing.crossfit import Sample
from autorel.routing.nested import outer_folds
from autorel.routing.search import Sweep
from autorel.routing.target import Target
from autorel.routing.tuning import Tuner
from autorel.stages import folds
from autorel.stages.heldout import SERVED, fold_scores
from autorel.stages.runtime import Runtime
from autorel.store.workdir import Workdir
from autorel.tables.text import query_groups, query_hashes
from autorel.training.rows import TrainingRows


def judged(queries=15, seed=0, noise=0.6):
    """Seven pairs a query, with a judge that is a grade too generous."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=7 * queries)
    grades = np.clip(np.round(labels + 1 + rng.normal(0, noise, len(labels))), 0, 3).astype(int)
    names = np.repeat([f"q{number}" for number in range(queries)], 7)
    return pd.DataFrame({"query": names, "label": labels, "judge.grade": grades})


def predictions(table):
    api.cascade(scores=table, costs=[1], force=True)
    return api.evaluate().tables["predictions"].to_pandas()[["grade", "confidence"]]


def test_a_querys_own_labels_never_shape_the_answers_that_measure_it():
    table = judged()
    own = outer_folds(query_groups(table["query"].tolist())) == 0
    before, after = predictions(table), predictions(table.assign(label=np.where(own, 0, table["label"])))
    assert len(before) == len(table)
    assert before[own].equals(after[own]) and not before[~own].equals(after[~own])
    assert api.evaluate()["previous"]["rows"] == (~own | (table["label"] == 0)).sum()


@pytest.fixture
def recipe(tiny):
    stage = {"preset": "minilm", "model": str(tiny["bert"]), "epochs": 1, "precision": "float32", "serve": "float32"}
    return {"stage": stage, "device": "cpu", "trainer": "cpu", "grades": list(GRADES), "force": True}


def test_a_trained_stage_is_cross_fitted_on_few_queries(recipe, monkeypatch, capsys):
    calls, score = [], folds._score

    def spy(stage, rows, runtime):
        calls.append(
            (np.isin(query_hashes(rows["query"].to_pylist()), stage.trained_queries()), score(stage, rows, runtime))
        )
        return calls[-1][1]

    monkeypatch.setattr(folds, "_score", spy)
    labels = generate(30).to_pandas()
    labels[:120].to_csv("labels.csv", index=False)
    metrics = api.fit("labels.csv", **recipe)
    assert metrics["cross_validated"] and metrics["rows"] == 120
    *copies, (served_saw, _) = calls
    assert served_saw.all() and not any(saw.any() for saw, _ in copies)
    workdir = Workdir.at("runs/main")
    calibrated_on = workdir.held_out(workdir.cascade()).probabilities[0]
    assert np.allclose(np.sort(calibrated_on, 0), np.sort(np.vstack([scores for _, scores in copies]), 0))

    # Another back end is checked against the served stage's own scores, which differ from the copies'.
    cascade = workdir.cascade()
    cascade.stages[0].precision = "int8"
    served = fold_scores(workdir.stage("minilm"), Pairs.stored(workdir.held_out(cascade).table, []), SERVED)[1]
    assert np.array_equal(served, calls[-1][1]) and not np.allclose(served, calibrated_on)
    Labeller(workdir, Runtime("cpu", workdir.cache), cascade).rechecked()

    calls.clear()
    api.fit(force=True)
    assert not calls
    assert len(api.evaluate(by=["query_id"])["by"]["query_id"]) == 20

    labels.to_csv("labels.csv", index=False)  # The stage has not seen the new queries, so they can calibrate it.
    api.cascade(force=True)
    assert api.evaluate()["rows"] == 180
    pd.concat([labels, labels[:1].assign(title="another product")]).to_csv("labels.csv", index=False)
    with pytest.raises(AutorelError, match="would overstate"):
        api.cascade(force=True)


def test_a_copy_learns_nothing_about_its_held_queries_from_a_teacher():
    table = pa.table({"query": ["a", "b", "a", "c"]})
    rows, held = TrainingRows(table, np.arange(4), np.eye(4)), query_hashes(["a"])
    for seen, kept in (("b", [1, 3]), ("a", [])):
        teacher = SimpleNamespace(trained_queries=partial(query_hashes, [seen]))
        taught, _ = folds._taught_without(held, rows, [teacher])
        assert taught.rows.tolist() == taught.targets.argmax(1).tolist() == kept


def test_a_split_column_is_honoured_and_a_stage_trained_on_splits_keeps_them(recipe):
    labels = generate(80).to_pandas()
    split = np.array(SPLITS)[assign_splits(labels["query"].tolist(), None)]
    metrics = api.fit(labels.assign(split=split), **recipe)
    assert not metrics["cross_validated"] and metrics["rows"] == (split == "test").sum()
    weights = Workdir.at("runs/main").stage("minilm").info.fingerprint
    assert not api.fit(labels, force=True)["cross_validated"]
    assert Workdir.at("runs/main").stage("minilm").info.fingerprint == weights


def test_stretching_keeps_the_ends_and_the_mean_position():
    probabilities = np.vstack([np.eye(4)[[0, 3]], np.random.default_rng(0).dirichlet(np.ones(4), 20)])
    for size in (2, 3, 5):
        stretched = Scale(tuple(map(str, range(size)))).stretched(probabilities)
        assert np.allclose(stretched.sum(1), 1) and np.allclose(stretched[:2], np.eye(size)[[0, -1]])
        assert np.allclose(stretched @ np.linspace(0, 1, size), probabilities @ np.linspace(0, 1, 4))


def test_a_cascade_is_calibrated_onto_another_scale(workdir):
    labels, mine = generate(440).to_pandas()[-480:], ["Bad", "Fair", "Good"]
    labels["label"] = labels["label"].map(dict(zip(GRADES, ["Bad", "Fair", "Fair", "Good", "Good"], strict=True)))
    before = Workdir.at(workdir).stage("minilm")
    unseen = ~np.isin(query_hashes(labels["query"].tolist()), before.trained_queries())
    api.cascade(labels, workdir, grades=mine, thresholds="sweep", device="cpu", force=True)
    metrics = api.evaluate(workdir)
    assert metrics["grades"] == mine and metrics["rows"] == unseen.sum() < len(labels)

    rows = Workdir.at(workdir).held_out(cascade := Workdir.at(workdir).cascade())
    graded = api.annotate(rows.table.select(["query", "title"]), workdir=workdir, device="cpu")
    assert graded["grade"].to_pylist() == [mine[grade] for grade in cascade.routing.route(rows.probabilities).grade]


def tuned(table):
    grades = table["judge.grade"].to_numpy()
    sample = Sample(
        0.1 + 0.6 * np.eye(4)[None, grades], table["label"].to_numpy(), np.arange(len(table)) // 7, np.ones(1)
    )
    return Tuner(sample, "fused", None, Sweep()).tune(Target())


def test_on_few_queries_a_noisy_judge_passes_and_is_remapped_and_a_useless_one_seldom_passes():
    useful = [tuned(judged(seed=seed, noise=1.3)) for seed in range(10)]
    assert all(each.skill.is_clear for each in useful)
    assert sum(bool(each.policy.combiner.regraded) for each in useful) >= 9
    assert sum(tuned(judged(seed=seed, noise=1000)).skill.is_clear for seed in range(20)) <= 2
