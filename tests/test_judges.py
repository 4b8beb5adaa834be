"""Columns of another model's grades as stages, and small stages that learn from a judge."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import run_cli
from serving import serve  # noqa: F401
from test_prompted_remote import completion, mock, title_of  # noqa: F401

import autorel as api
from autorel.data.demo import GRADES, generate
from autorel.routing.crossfit import Sample
from autorel.routing.search import Sweep
from autorel.routing.target import Target
from autorel.routing.tuning import Tuner
from autorel.store.workdir import Workdir

NAMES = ["Bad", "Fair", "Good"]
JUDGES = ("judges=[ranker,llm]", "price.judges=[1,1000]", "target.cost=400")


def judged(seed, queries=60):
    """A score that is off by a constant in each query, and an accurate judge that swaps two grades' names."""
    rng, query = np.random.default_rng(seed), np.arange(queries * 20) // 20
    label = rng.integers(3, size=len(query))
    score = label + rng.normal(0, 0.6, queries)[query] + rng.normal(0, 0.3, len(query))
    llm = np.where(rng.random(len(query)) < 0.95, label, rng.integers(3, size=len(query)))
    return pd.DataFrame(
        {
            "query": [f"q{seed} {each}" for each in query],
            "title": [f"{each:05d}" for each in rng.permutation(len(query))],
            "label": np.array(NAMES)[label],
            "split": np.array(["train", "calibration", "calibration", "calibration", "test"])[query % 5],
            "ranker": score.round(3),
            "llm": np.array(NAMES)[llm],
        }
    )


@pytest.fixture(scope="module")
def ladder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ladder")
    judged(0).to_csv(folder / "labels.csv", index=False)
    run_cli("fit", f"data.path={folder}/labels.csv", f"workdir={folder}/work", "grades=[Bad,Fair,Good]", *JUDGES)
    return folder / "work"


def test_labelling_gives_the_answers_that_were_measured(ladder):
    cascade, table = Workdir.at(ladder).cascade(), judged(0).query("split == 'test'")
    assert (cascade.routing.rule.path, cascade.costs.tolist(), cascade.dollars) == ((0, 1), [1, 1000], True)
    answers, measured = api.annotate(table, workdir=ladder), pd.read_parquet(ladder / "report/predictions.parquet")
    assert answers["grade"].tolist() == measured["grade"].tolist()
    np.testing.assert_allclose(answers["confidence"], measured["confidence"], atol=1e-6)
    assert answers["needs_judge"].isna().all()


def test_buying_only_the_marked_grades_gives_the_answers_of_a_full_column(ladder, autorel):
    new = judged(1).drop(columns=["label", "split"])
    whole = api.annotate(new, workdir=ladder)
    new.drop(columns="llm").to_csv("new.csv", index=False)
    printed = autorel("annotate", "input=new.csv", "output=out.csv", f"workdir={ladder}", "probabilities=true")
    first = pd.read_csv("out.csv")
    marked = first["needs_judge"] == "llm"
    assert marked.tolist() == (whole["stage"] == "llm").tolist() and 0.2 < marked.mean() < 0.6
    assert set(first["stage"]) == {"ranker"} and first["grade"].notna().all()
    np.testing.assert_allclose(first[[f"p.{name}" for name in NAMES]].sum(axis=1), 1, atol=1e-5)
    assert f"{marked.sum():,} rows need a grade from llm" in printed and f"${marked.sum() / 1000:.3g}" in printed
    forecast = api.annotate("new.csv", workdir=ladder, dry_run=True)
    assert forecast["cost"] == pytest.approx((len(new) + 1000 * marked.sum()) / 1e6)
    new.assign(llm=new["llm"].where(marked)).to_csv("new.csv", index=False)
    autorel("annotate", "input=new.csv", "output=out.csv", f"workdir={ladder}")
    second = pd.read_csv("out.csv")
    assert second["grade"].tolist() == whole["grade"].tolist() and second["needs_judge"].isna().all()


def test_a_pair_without_the_first_judge_takes_a_later_ones_grade_or_none(ladder, autorel, refusal):
    new = judged(1, 1).assign(ranker=np.nan)
    new.loc[10:, "llm"] = None
    new.to_parquet("new.parquet")
    command = ("annotate", "input=new.parquet", "output=out.parquet", f"workdir={ladder}")
    autorel(*command)
    answers = pd.read_parquet("out.parquet")
    assert answers["grade"][:10].tolist() == new["llm"][:10].tolist() and answers["grade"][10:].isna().all()
    assert set(answers["needs_judge"]) == {"ranker"}
    assert set(answers["reason"][10:]) == {"the column of ranker is empty or missing"}
    new.assign(llm="no idea").to_parquet("new.parquet")
    assert re.search("The column llm: 'no idea'", refusal(*command))
    assert not list(Path().glob(".*.job"))


def test_known_grades_help_more_when_their_file_has_the_judges_column(ladder):
    new = judged(2, 100).drop(columns="split").assign(llm=None)
    shown = np.arange(len(new)) % 20 < 3
    rest, known = new[~shown], new[shown]

    def answers(known):
        return api.annotate(rest.drop(columns="label"), workdir=ladder, known=known)

    plain, better = answers(known.drop(columns="ranker")), answers(known)
    assert (better["grade"] == rest["label"]).mean() > (plain["grade"] == rest["label"]).mean() + 0.03
    # Each query is answered by what its own known grades hold.
    first = known["query"] == known["query"].iloc[0]
    mixed, own = answers(known.assign(ranker=known["ranker"].mask(first))), rest["query"] == rest["query"].iloc[0]
    np.testing.assert_allclose(mixed["confidence"], plain["confidence"].where(own, better["confidence"]), atol=1e-6)


def test_the_service_takes_pairs_with_and_without_a_cell(ladder, serve):  # noqa: F811
    new, client = judged(1, 1).drop(columns=["label", "split"]), serve(ladder)
    new.loc[::2, "llm"] = None
    pairs = [row.dropna().to_dict() for _, row in new.iterrows()]
    results = pd.DataFrame(client.post("/v1/grade", json={"pairs": pairs}).json()["results"])
    expected = api.annotate(new, workdir=ladder)
    for column in ("grade", "needs_judge"):
        assert results[column].fillna("").tolist() == expected[column].fillna("").tolist()
    assert client.post("/v1/grade", json={"pairs": [pairs[0] | {"llm": "no idea"}]}).status_code == 422


def test_compare_reads_the_columns_from_the_runs(ladder):
    new = judged(3, 10).drop(columns=["label", "split"])
    runs = {name: new.assign(score=sign * new["ranker"]) for name, sign in (("old", -1), ("new", 1))}
    labels = api.annotate(new, workdir=ladder)[["query", "title", "grade"]].rename(columns={"grade": "label"})
    expected = api.compare(runs=runs, labels=labels, grades=NAMES, workdir="none", k=20)
    found = api.compare(runs=runs, workdir=ladder, k=20)
    assert [run["ndcg"] for run in found["runs"].values()] == [run["ndcg"] for run in expected["runs"].values()]


def test_a_long_line_up_chains_its_best_buys_and_can_serve_any_stage_alone():
    rng, labels = np.random.default_rng(0), np.arange(900) % 3
    skills, costs = [0.05, 0.5, 0.1, 0.7, 0.2, 0.85, 0.95, 0.6], np.array([1, 2, 3, 10, 20, 40, 100, 200])
    grades = [np.where(rng.random(900) < skill, labels, rng.integers(3, size=900)) for skill in skills]
    tuner = Tuner(Sample(0.1 + 0.7 * np.eye(3)[grades], labels, np.arange(900) // 9, costs), "fused", None, Sweep())
    assert tuner.chain == (1, 3, 5, 6)
    assert all(set(rule.path) <= {1, 3, 5, 6} for kind in ("paper", "fused") for rule in tuner.rules(kind))
    assert tuner.tune(Target(cost=1)).policy.rule.path == (0,)


def test_empty_cells_in_the_labels_do_not_distort_a_biased_judge(autorel):
    table = judged(0)
    lenient = np.minimum(table["llm"].map(NAMES.index) + 1, 2)
    table.assign(llm=lenient.where(np.arange(len(table)) % 3 == 0)).to_parquet("labels.parquet")
    autorel("fit", "data.path=labels.parquet", "grades=[Bad,Fair,Good]", "judges=[llm]")
    new = judged(1, 1).assign(llm=1)
    answers = api.annotate(new)
    assert set(answers["grade"]) == {"Bad"} and answers["confidence"].min() > 0.8


def test_judges_are_remembered_replaced_and_need_prices_but_no_torch(autorel, refusal):
    judged(0, 30).to_csv("labels.csv", index=False)
    start = ("fit", "data.path=labels.csv", "grades=[Bad,Fair,Good]", "router=paper")
    assert "ranker has no price" in refusal(*start, "judges=[ranker,llm]")
    assert "one price for each" in refusal(*start, "judges=[ranker,llm]", "price.judges=[1]")
    assert "gpt is missing or empty" in refusal(*start, "judges=[gpt]")
    assert "needs a stage to teach" in refusal(*start, "stages=[llm]", "judges=[llm]", "unlabelled=labels.csv")
    script = "import sys; from autorel.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, *start, "judges=[ranker,llm]", "costs=[1,50]"], check=True)
    before = Workdir.at("runs/main").cascade()
    autorel("fit")
    after = Workdir.at("runs/main").cascade()
    assert (after.fingerprint, after.costs.tolist()) == (before.fingerprint, [1, 50])
    autorel("fit", "judges=[llm]", "price.judges=[7]")
    assert [(ref.name, ref.cost) for ref in Workdir.at("runs/main").cascade().stages] == [("llm", 7)]


def test_a_cascade_from_a_score_table_labels_another_table(autorel, refusal):
    table = judged(0).query("split != 'train'")
    probabilities = 0.1 + 0.7 * np.eye(3)[table["llm"].map(NAMES.index)]
    table = table.rename(columns={"ranker": "ranker.score"}).assign(label=table["label"].map(NAMES.index))
    table[["big.p0", "big.p1", "big.p2"]] = probabilities
    table.to_parquet("scores.parquet")
    autorel("cascade", "scores=scores.parquet", "costs=[1,10]", "router=paper", "target.cost=5")
    autorel("evaluate")
    test = table.query("split == 'test'").drop(columns="label")
    answers, measured = api.annotate(test), pd.read_parquet("runs/main/report/predictions.parquet")
    assert answers["grade"].tolist() == measured["grade"].tolist() and answers["stage"].nunique() > 1
    test[["query", "title"]].to_csv("bare.csv", index=False)
    with pytest.raises(api.AutorelError, match="the column of ranker is empty or missing"):
        api.annotate("bare.csv", output="out.csv")


@pytest.fixture
def shop(tiny):
    """Few labelled pairs with a judge's column, many unlabelled ones, and the keys of a tiny student."""
    table = generate(200).to_pandas()[["query", "title", "label"]].drop_duplicates(["query", "title"])
    table["llm"], number = table["label"], pd.factorize(table["query"])[0]
    table[number >= 45].drop(columns="label").to_csv("pairs.csv", index=False)
    labels = table[number < 45].assign(split=np.array(["train", "calibration", "test"])[number[number < 45] % 3])
    labels.to_csv("labels.csv", index=False)
    student = (f"stage.model={tiny['bert']}", "stage.precision=float32", "stage.serve=float32", "trainer.max_steps=4")
    return ("data.path=labels.csv", f"grades=[{','.join(GRADES)}]", "device=cpu", "force=true", *student)


def test_a_judges_column_teaches_a_small_stage_once(shop, autorel, caplog):
    autorel("fit", *shop, "judges=[llm]", "price.judges=[1000]", "unlabelled=pairs.csv", "target.cost=500")
    said, workdir = caplog.text, Workdir.at("runs/main")
    info, cascade = workdir.stage("minilm").info, workdir.cascade()
    assert info.teachers.keys() == {"llm"} and info.taught_rows > 500 and cascade.names == ["minilm", "llm"]
    labels = float(re.search(r"pays back after about ([\d,]+) labels", said)[1].replace(",", ""))
    assert labels == pytest.approx(info.taught_rows * 1000 / (1000 - cascade.cost), rel=0.06)
    autorel("fit", "trainer.max_steps=4", "force=true")
    assert "minilm is up to date" in caplog.text


def test_training_on_noisy_grades_recovers_the_true_shares():
    import torch

    from autorel.training.module import _loss

    truth, confusion = torch.tensor([0.2, 0.3, 0.5]), 0.1 + 0.7 * torch.eye(3)
    answers = torch.arange(3).repeat_interleave((100 * truth @ confusion).round().long())
    logits = torch.zeros(3, requires_grad=True)
    optimiser = torch.optim.SGD([logits], lr=3)
    for _ in range(200):
        optimiser.zero_grad()
        _loss(logits.expand(100, 3), confusion.T[answers], torch.ones(100, dtype=torch.bool)).backward()
        optimiser.step()
    np.testing.assert_allclose(logits.detach().softmax(0), truth, atol=0.005)


def test_a_student_of_few_labels_is_cross_validated(shop, autorel):
    pd.read_csv("labels.csv").drop(columns="split").to_csv("labels.csv", index=False)
    autorel("fit", *shop, "judges=[llm]", "costs=[1,100]", "unlabelled=pairs.csv")
    workdir = Workdir.at("runs/main")
    assert workdir.cascade().folds and workdir.stage("minilm").info.taught_rows == len(pd.read_csv("pairs.csv"))


def test_a_paid_stage_grades_a_sample_within_its_cap(shop, mock, autorel, caplog):  # noqa: F811
    mock.respond = lambda body: completion(str(len(title_of(body)) % len(GRADES)))
    server = (f"stage.url={mock.url}", "stage.model=m", "stage.price_input=5", "stage.price_output=0")
    held_out = (pd.read_csv("labels.csv")["split"] != "train").sum()
    cap = (held_out + 200) / 1000
    autorel("train", *shop[:2], "stage=prompted", *server, f"stage.max_dollars={cap}")
    autorel("train", "stage=minilm", *shop[4:])
    autorel("fit", "trainer.max_steps=4", "force=true", "unlabelled=pairs.csv")
    said, info = caplog.text, Workdir.at("runs/main").stage("minilm").info
    assert 100 < info.taught_rows == len(mock.seen) - held_out < 200
    assert f"will grade {info.taught_rows} of" in said and f"for about ${info.taught_rows / 1000:.3g}" in said
    assert json.loads(Path("runs/main/report/metrics.json").read_text())["stages"].keys() == {"minilm", "prompted"}
