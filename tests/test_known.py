"""``known=``, ``probabilities=`` and ``decide=``, as users meet them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from test_jobs import interrupt

import autorel as api
from autorel import Annotator, AutorelError
from autorel.comparison.cascade_labels import CascadeLabels
from autorel.data.demo import GRADES, generate
from autorel.data.pairs import Pairs
from autorel.inference.outputs import distributions
from autorel.stages.runtime import Runtime
from autorel.store import documents
from autorel.store.workdir import Workdir
from autorel.tables.writing import write_table

CHANCES = [f"p.{grade}" for grade in GRADES]


@pytest.fixture(scope="module")
def informed(once, fitted):
    """The tiny stages, tuned on labels where each query has one grade throughout, which only known grades reveal."""

    def tune(folder):
        shutil.copytree(fitted, folder)
        labels = pd.read_parquet(folder / "labels.parquet")[["query", "title", "split"]]
        labels["label"] = np.array(GRADES)[pd.factorize(labels["query"])[0] % len(GRADES)]
        api.cascade(workdir=folder, data=labels, grades=list(GRADES), device="cpu", force=True)

    return once("informed", tune)


@pytest.fixture
def pairs():
    """``in.csv`` has 1,500 rows, and ``known.csv`` calls three of each of its first 50 queries' pairs the worst."""
    rows = generate(250).select(["query", "title"]).to_pandas()
    rows["query"] += " now"
    rows.to_csv("in.csv", index=False)
    known = rows[rows["query"].isin(rows["query"].unique()[:50])].groupby("query").head(3)
    known.assign(query=known["query"].str.upper(), label=GRADES[0]).to_csv("known.csv", index=False)
    return rows.assign(known=rows.index.isin(known.index), near=rows["query"].isin(known["query"]))


@pytest.fixture
def job(informed):
    return ["annotate", f"workdir={informed}", "input=in.csv", "device=cpu", "chunk_rows=400"]


def test_known_grades_inform_their_query_and_no_other(autorel, job, pairs, informed):
    autorel(*job, "output=plain.parquet", "probabilities=true")
    said = autorel(*job, "output=out.parquet", "known=known.csv", "probabilities=true")
    plain, out = pd.read_parquet("plain.parquet"), pd.read_parquet("out.parquet")
    assert out[~pairs.near].equals(plain[~pairs.near])
    assert (out.stage[pairs.known] == "human").all()
    assert (out[CHANCES[0]][pairs.known] == 1).all()
    others = pairs.near & (out.stage != "human")
    assert (out.grade[others] == GRADES[0]).all()
    assert (plain.grade[others] == GRADES[0]).mean() < 0.5
    assert f"informed {others.sum()} rows" in said

    frame, known = pairs[["query", "title"]], pd.read_csv("known.csv")
    assert api.annotate(frame, workdir=informed, known=known, probabilities=True, device="cpu").equals(out)
    annotator = Annotator.load(informed, device="cpu", known=known[::2])
    assert annotator.annotate(frame, known=known[1::2], probabilities=True).equals(out)
    assert (annotator.annotate(frame).stage == "human").sum() < pairs.known.sum()

    model = CascadeLabels(Workdir(informed), Runtime("cpu", informed / "cache"))
    asked, graded = (Pairs(list(each["query"]), list(each.title)) for each in (frame, known))
    chances = distributions(model.grade(asked, graded, np.zeros(len(known), int)))
    assert (chances.round(7) == out[CHANCES].to_numpy()).all()


def test_a_settled_pair_goes_no_further(informed, pairs):
    rows, keys = pairs[pairs.near & ~pairs.known], {"workdir": informed, "dry_run": True, "device": "cpu"}
    assert api.annotate(rows, known="known.csv", **keys)["cost"] < api.annotate(rows, **keys)["cost"] / 2


def test_a_stopped_job_ends_the_same(autorel, job, pairs, monkeypatch):
    keys = [*job, "known=known.csv", "probabilities=true", "decide=balanced"]
    pairs[::-1].to_csv("in.csv", index=False)
    autorel(*keys, "output=calm.csv", "chunk_rows=7000")
    interrupt(autorel, monkeypatch, *job, "known=known.csv", "output=out.csv")
    assert "Carrying on" in autorel(*keys, "output=out.csv")
    assert Path("out.csv").read_bytes() == Path("calm.csv").read_bytes()


def test_a_job_that_format_1_began_is_not_informed(autorel, refusal, job, pairs, monkeypatch):
    known = pd.read_csv("known.csv")
    pd.concat([known, pairs.tail(1).assign(label=GRADES[1])]).to_csv("known.csv", index=False)
    autorel(*job, "output=plain.csv")
    save = documents.save
    monkeypatch.setattr(
        documents, "save", lambda manifest, path: setattr(manifest, "informs", False) or save(manifest, path)
    )
    interrupt(autorel, monkeypatch, *job, "known=known.csv", "output=out.csv")
    assert "restart=true" in refusal(*job, "known=known.csv", "output=out.csv", "probabilities=true")
    autorel(*job, "known=known.csv", "output=out.csv")
    out = pd.read_csv("out.csv")
    assert out[:-1].equals(pd.read_csv("plain.csv")[:-1])
    assert out.stage.iloc[-1] == "human"


def test_a_cascade_without_the_model_fits_it_and_the_papers_router_never_does(informed, pairs):
    work, frame = shutil.copytree(informed, Path("work")), pairs[pairs.near & ~pairs.known][["query", "title"]]
    expected, cascade = Annotator.load(work, known="known.csv").annotate(frame), Workdir(work).cascade()
    assert cascade.routing.known.updates
    cascade.routing.known = None
    documents.save(cascade, work / "cascade.json")
    assert Annotator.load(work, known="known.csv").annotate(frame).equals(expected)
    cascade.router = "paper"
    documents.save(cascade, work / "cascade.json")
    plain, out = Annotator.load(work).annotate(frame), Annotator.load(work, known="known.csv").annotate(frame)
    assert out[out.stage != "human"].equals(plain[out.stage != "human"])


def test_a_work_directory_gives_its_labels_and_reviewed_grades(autorel, refusal, workdir, pairs):
    own = pd.read_parquet(workdir / "labels.parquet").head(1)
    keys = ["annotate", f"workdir={workdir}", "input=in.csv", "output=out.csv", "device=cpu"]
    assert "holds people's grades" not in autorel(*keys)
    autorel("review", f"workdir={workdir}", "input=out.csv", "output=queue.csv", "size=1")
    queue = pd.read_csv("queue.csv").assign(label=GRADES[1])
    queue.to_csv("queue.csv", index=False)
    autorel("review", f"workdir={workdir}", "filled=queue.csv")
    pd.concat([own, queue])[["query", "title"]].to_csv("in.csv", index=False)
    assert f"Add known={workdir}" in autorel(*keys)
    assert "holds people's grades" not in autorel(*keys, f"known={workdir}")
    out = pd.read_csv("out.csv")
    assert (list(out.grade), list(out.stage)) == ([GRADES[own.label[0]], GRADES[1]], ["human"] * 2)

    queue.assign(label=GRADES[2]).to_csv("newer.csv", index=False)
    autorel(*keys, f"known=[newer.csv,{workdir}]")
    assert pd.read_csv("out.csv").grade[1] == GRADES[2]

    labels = documents.load_table(workdir / "labels.parquet")
    about = json.dumps({"grades": list(GRADES)[::-1]})
    write_table(labels.replace_schema_metadata({"autorel": about}), workdir / "labels.parquet")
    assert "Give known= grades on its scale" in refusal(*keys, f"known={workdir}")


def test_probabilities_and_balanced_grades(fitted):
    rows = pd.read_parquet(fitted / "labels.parquet").query("split == 'calibration'")
    frame, annotator = pd.concat([rows[["query", "title"]], pd.DataFrame({"query": ["sofa"]})]), Annotator.load(fitted)
    plain = annotator.annotate(frame)
    likeliest, balanced = (
        annotator.annotate(frame, probabilities=True, decide=each) for each in ("likeliest", "balanced")
    )
    assert likeliest[plain.columns].equals(plain)
    for out in (likeliest, balanced):
        assert out[["grade", "confidence", "expected_grade", *CHANCES]].iloc[-1].isna().all()
        chances, grades = out[CHANCES][:-1].to_numpy(), [GRADES.index(grade) for grade in out.grade[:-1]]
        np.testing.assert_allclose(chances.sum(1), 1, atol=1e-6)
        np.testing.assert_allclose(out.expected_grade[:-1], chances @ np.arange(len(GRADES)), atol=1e-6)
        np.testing.assert_allclose(out.confidence[:-1], chances[np.arange(len(grades)), grades])
    assert np.abs(np.bincount(grades) - np.bincount(rows.label)).max() <= 2
    assert (np.diff(np.array(grades)[np.argsort(balanced.expected_grade[:-1].to_numpy())]) >= 0).all()
    assert f"input_{CHANCES[0]}" in annotator.annotate(balanced, probabilities=True)
    with pytest.raises(AutorelError, match="likeliest or balanced"):
        annotator.annotate(frame, decide="even")


def test_text_is_joined_by_id_to_the_input_and_the_known_grades(autorel, job, pairs):
    autorel(*job, "output=text.csv", "known=known.csv")
    pairs = pairs.assign(query_id=pd.factorize(pairs["query"])[0], product_id=pd.factorize(pairs.title)[0])
    pairs[["query_id", "product_id"]].to_csv("in.csv", index=False)
    pairs[pairs.known][["query_id", "product_id"]].assign(label=GRADES[0]).to_csv("known.csv", index=False)
    pairs[["query_id", "query"]].drop_duplicates().to_csv("queries.csv", index=False)
    pairs[["product_id", "title"]].drop_duplicates().to_csv("products.csv", index=False)
    keys = [*job, "known=known.csv", "queries=queries.csv", "products=products.csv"]
    assert "1,500 rows" in autorel(*keys, "dry_run=true")
    autorel(*keys, "output=ids.csv")
    text = pd.read_csv("text.csv")
    assert pd.read_csv("ids.csv")[text.columns].equals(text)
