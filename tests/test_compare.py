"""``autorel compare`` on files alone: verdicts, the correction, causes, bad input and the page."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from coverage_of_intervals import CANDIDATES, coverage, figures, ndcg, simulate
from scipy import stats

from autorel.comparison.facets import Facet
from autorel.comparison.intervals import prediction_powered
from autorel.comparison.slices import find_slices
from autorel.tables.writing import write_table

NAMES = np.array(["Irrelevant", "Complement", "Substitute", "Exact"])
BOTH = ("compare", "runs=[old.run,new.run]", "output=out")


def pairs(queries):
    query, product = np.divmod(np.arange(queries * CANDIDATES), CANDIDATES)
    return {
        "query_id": [f"{each:03}" for each in query],
        "query": [f"query{each}" + " word" * (each % 3) for each in query],
        "product_id": [f"{each:03}" for each in product],
        "title": [f"Product {each}" for each in product],
    }


def save(name, queries, without=(), **columns):
    """A table of the first queries' pairs. A column has a value for each pair, or for each query."""
    own = {key: np.ravel(v) if np.ndim(v) == 2 else np.repeat(v, CANDIDATES) for key, v in columns.items()}
    write_table(pa.table(pairs(queries) | own).drop_columns(list(without)), name)


def save_runs(**runs):
    for name, scores in runs.items():
        lines = (f"{q:03} Q0 {p:03} 0 {score} {name}\n" for (q, p), score in np.ndenumerate(scores))
        Path(f"{name}.run").write_text("".join(lines))


def metrics():
    return json.loads(Path("out/metrics.json").read_text())


@pytest.fixture
def world():
    """200 queries on which the labeller prefers the new ranker, and people find the two alike."""
    human, model, scores = simulate(np.random.default_rng(0), 200)
    save_runs(**scores)
    save("graded.parquet", 200, grade=NAMES[model], confidence=np.full(200, 0.9))
    save("human.csv", 60, label=NAMES[human[:60]])
    return human, model, scores


def test_the_verdict_rests_on_a_paired_interval(world, autorel):
    _, model, scores = world
    assert "new is better than old" in autorel(*BOTH, "labels=graded.parquet")
    test = stats.ttest_rel(ndcg(model, scores["new"]), ndcg(model, scores["old"]))
    lead = metrics()["differences"]["new"]["ndcg"]
    assert [lead["low"], lead["high"]] == pytest.approx(list(test.confidence_interval(0.9)))

    Path("twin.run").write_text(Path("new.run").read_text())
    autorel("compare", "runs=[new.run,old.run,twin.run]", "labels=graded.parquet", "output=out")
    differences = metrics()["differences"]
    assert [each["outcome"] for each in differences.values()] == ["worse", "same"]
    assert -differences["old"]["ndcg"]["low"] == pytest.approx(test.confidence_interval(0.95).high)


@pytest.mark.parametrize(("gaps", "withheld"), [(100, False), (101, True)])
def test_no_verdict_past_five_percent_unjudged(world, autorel, gaps, withheld):
    _, model, scores = world
    missing = np.zeros(model.shape, bool)
    missing[np.arange(gaps), scores["new"][:gaps].argmax(1)] = True
    write_table(pa.table(pairs(200) | {"grade": pa.array(model.ravel(), mask=missing.ravel())}), "gaps.jsonl")
    autorel(*BOTH, "labels=gaps.jsonl")
    assert (metrics()["differences"]["new"]["outcome"] == "withheld") == withheld
    assert len(pq.read_table("out/unjudged.parquet")) == gaps
    assert ("query length" in Path("out/causes.csv").read_text()) != withheld
    autorel(*BOTH, "labels=graded.parquet")
    assert not Path("out/unjudged.parquet").exists()


def save_mixed(human, model, by_people):
    """People's grades for some pairs in people.csv, and the model's for the rest in model.csv."""
    save("people.csv", len(human), label=np.where(by_people, NAMES[human], ""))
    save("model.csv", len(human), grade=np.where(by_people, "", NAMES[model]), stage=["minilm"] * len(human))
    return "labels=[people.csv,model.csv]"


def top_ten(scores):
    return (-scores).argsort(1).argsort(1) < 10


def test_no_verdict_or_cause_while_a_model_graded_more_of_one_run(world, autorel):
    human, _, scores = world
    # The model finds everything exact, so it favours the run whose results it graded.
    labels = save_mixed(human, np.full_like(human, 3), top_ten(scores["old"]))
    printed = autorel(*BOTH, labels)
    share = (top_ten(scores["new"]) & ~top_ten(scores["old"])).sum() / 2000
    assert [run["model_share"] for run in metrics()["runs"].values()] == pytest.approx([0, share])
    lead, page = metrics()["differences"]["new"], Path("out/report.html").read_text()
    assert lead["ndcg"]["low"] > 0
    assert lead["outcome"] == "withheld"
    assert all(f"{share:.1%}" in text and "is better" not in text for text in (printed, page))
    assert "query length" not in printed + page + Path("out/causes.csv").read_text()

    autorel(*BOTH, labels, "human=human.csv")
    assert metrics()["differences"]["new"]["outcome"] == "unclear"
    assert "query length" not in Path("out/causes.csv").read_text()


@pytest.mark.parametrize(("pairs_by_model", "withheld"), [(100, False), (101, True)])
def test_model_shares_may_differ_by_five_points(world, autorel, pairs_by_model, withheld):
    human, model, scores = world
    by_people = np.ones(human.size, bool)
    by_people[np.flatnonzero(top_ten(scores["new"]) & ~top_ten(scores["old"]))[:pairs_by_model]] = False
    autorel(*BOTH, save_mixed(human, model, by_people.reshape(human.shape)))
    assert (metrics()["differences"]["new"]["outcome"] == "withheld") == withheld


def test_an_audit_need_not_repeat_peoples_grades_in_the_labels(world, autorel, refusal):
    human, model, scores = world
    known = top_ten(scores["old"])
    labels = save_mixed(human, model, known)
    autorel(*BOTH, labels, "human=human.csv")
    whole = metrics()["differences"]["new"]["corrected"]
    save("holes.csv", 60, label=np.where(known, "", NAMES[human])[:60])
    autorel(*BOTH, labels, "human=holes.csv")
    assert metrics()["differences"]["new"]["corrected"] == pytest.approx(whole)
    save("unmarked.csv", 200, label=NAMES[model])  # Nothing says that people gave these.
    assert "results unjudged" in refusal(*BOTH, "labels=unmarked.csv", "human=holes.csv")


def test_an_audit_of_the_top_k_alone_does_not_shrink_the_ideal_ranking(world, autorel):
    human, _, scores = world
    save("perfect.csv", 200, grade=NAMES[human], stage=["minilm"] * 200)
    save("top.csv", 60, label=np.where(top_ten(scores["new"]), NAMES[human], "")[:60])
    autorel("compare", "runs=new.run", "labels=perfect.csv", "human=top.csv", "output=out")
    assert metrics()["runs"]["new"]["corrected"] == pytest.approx(ndcg(human, scores["new"]).mean(), abs=0.005)


def test_an_audit_among_the_labels_does_not_hide_the_models_bias(world, autorel):
    autorel(*BOTH, "labels=graded.parquet", "human=human.csv")
    expected = metrics()["differences"]["new"]["corrected"]
    autorel(*BOTH, "labels=[graded.parquet,human.csv]", "human=human.csv")
    assert metrics()["differences"]["new"]["corrected"] == pytest.approx(expected)


def test_an_audit_of_queries_with_holes_does_not_stand_for_those_without(world, autorel):
    human, model, scores = world
    human = np.where(np.arange(200)[:, None] < 60, human, 3)
    autorel(*BOTH, save_mixed(human, model, np.arange(200)[:, None] >= np.full(CANDIDATES, 60)), "human=human.csv")
    assert metrics()["runs"]["new"]["corrected"] == pytest.approx(ndcg(human, scores["new"]).mean())


@pytest.mark.parametrize(("queries", "outcome"), [(2, "unclear"), (5, "unclear"), (50, "better")])
def test_a_few_queries_that_differ_alike_settle_nothing(autorel, queries, outcome):
    scores = np.tile(-np.arange(CANDIDATES), (queries, 1))
    save_runs(old=scores, new=scores[:, [1, 0, *range(2, CANDIDATES)]])
    save("labels.csv", queries, label=np.tile([1, 2] + [1] * 8 + [0] * 10, (queries, 1)))
    autorel(*BOTH, "labels=labels.csv")
    assert metrics()["differences"]["new"]["outcome"] == outcome
    if queries >= 5:
        autorel(*BOTH, "labels=labels.csv", "human=labels.csv")
        assert metrics()["differences"]["new"]["outcome"] == outcome


def test_the_correction_agrees_with_ppi_python_and_overturns_a_biased_verdict(world, autorel):
    from ppi_py import ppi_mean_ci, ppi_mean_pointestimate

    human, model, scores = world
    printed = autorel(*BOTH, "labels=graded.parquet", "human=human.csv")
    old, new = (np.stack([ndcg(human, each), ndcg(model, each)]) for each in scores.values())
    run, lead = metrics()["runs"]["new"], metrics()["differences"]["new"]
    for ours, (people, labeller) in (
        ([run["corrected"], *run["interval"]], new),
        (lead["corrected"].values(), new - old),
    ):
        value, low, high = ours
        arrays = people[:60], labeller[:60], labeller[60:]
        assert value == pytest.approx(ppi_mean_pointestimate(*arrays).item(), abs=1e-9)
        assert 1 < (high - low) / np.ptp(ppi_mean_ci(*arrays, alpha=0.1)) < 1.08
    assert lead["ndcg"]["low"] > 0
    assert lead["outcome"] == "unclear"
    narrowing = (lead["human_alone"]["high"] - lead["human_alone"]["low"]) / (high - low)
    assert lead["labels_saved"] == pytest.approx((narrowing**2 - 1) * 60 * CANDIDATES, abs=1)
    assert f"saved about {lead['labels_saved']:,}" in printed

    people, labeller = figures(np.random.default_rng(1), 10_000)["NDCG"]
    arrays = people[:2000], labeller[:2000], labeller[2000:]
    estimate = prediction_powered(*arrays, 0.9).estimate
    expected = np.ravel(ppi_mean_ci(*arrays, alpha=0.1))
    assert [estimate.low, estimate.high] == pytest.approx(expected, abs=1e-5)


def test_the_corrected_interval_covers_and_the_plain_one_does_not():
    for result in coverage(500, 1000, 100, figures(np.random.default_rng(0), 20_000)).values():
        assert result["corrected"] >= 0.87
        assert result["uncorrected"] < 0.1
        assert result["width ratio"] < 0.8


def test_with_every_query_judged_by_people_theirs_is_the_figure(world, autorel):
    human, model, scores = world
    save("both.csv", 200, vote=human, grade=model, stage=["minilm"] * 200)
    autorel(*BOTH, "labels=both.csv", "columns.label=vote")
    assert metrics()["runs"]["new"]["ndcg"] == pytest.approx(ndcg(human, scores["new"]).mean())
    autorel(*BOTH, "labels=both.csv", "human=both.csv", "columns.label=vote")
    run = metrics()["runs"]["new"]
    assert [run["corrected"], run["ndcg"]] == pytest.approx(
        [ndcg(each, scores["new"]).mean() for each in (human, model)]
    )


def test_the_correction_refuses_what_would_bias_it(world, refusal):
    human, model, scores = world
    labels = NAMES[human[:60]]
    labels[7, scores["new"][7].argmax()] = ""
    save("gap.csv", 60, label=labels)
    assert "'007'" in refusal(*BOTH, "labels=graded.parquet", "human=gap.csv")
    assert "a model's grades" in refusal(*BOTH, "labels=graded.parquet", "human=graded.parquet")
    assert "a model's grades" in refusal(*BOTH, "labels=graded.parquet", "human=graded.parquet", "columns.label=Grade")
    save("known.csv", 200, grade=NAMES[model], stage=["human"] * 60 + ["minilm"] * 140)
    assert "stage=human" in refusal(*BOTH, "labels=known.csv", "human=human.csv")
    save("few.csv", 3, label=NAMES[human[:3]])
    assert "has 3 of the compared queries" in refusal(*BOTH, "labels=graded.parquet", "human=few.csv")
    assert "no grades for 57 queries" in refusal(*BOTH, "labels=few.csv", "human=human.csv")


@pytest.mark.parametrize("elsewhere", [0, 0.6])
def test_a_planted_fault_comes_first_even_if_the_rest_improves(autorel, elsewhere):
    rng = np.random.default_rng(2)
    grades = rng.integers(4, size=(400, CANDIDATES))
    category = rng.choice(["shoes", "lamps", "rugs", "toys", "tools", "books"], 400)
    locale = np.where((category == "shoes") | (rng.random(400) < 0.6), "us", "jp")  # It holds the whole fault too.
    skill = np.where(category == "shoes", 0, 0.7 + elsewhere)[:, None]
    save_runs(old=0.7 * grades + rng.normal(size=grades.shape), new=skill * grades + rng.normal(size=grades.shape))
    save("labels.csv", 400, label=grades, Category=category)
    write_table(pa.table({"query_id": [f"{each:03}" for each in range(400)], "locale": locale}), "queries.csv")
    keys = ("labels=labels.csv", "queries=queries.csv", "by=[locale,category]")
    assert "category = shoes" in autorel(*BOTH, *keys)
    rows = list(csv.DictReader(Path("out/causes.csv").read_text().splitlines()))
    assert [row["value"] for row in rows if row["cause"] == "True"] == [rows[0]["value"]] == ["shoes"]
    assert int(rows[0]["queries"]) == (category == "shoes").sum()
    for column in ("locale", "category", "query length"):
        assert sum(float(row["share"]) for row in rows if row["column"] == column) == pytest.approx(1)

    autorel("compare", "runs=new.run", "output=out", *keys)
    assert metrics()["causes"]["new"][0]["value"] == "shoes"
    autorel("compare", "runs=[new.run,new.run]", "output=out", *keys)
    assert metrics()["causes"] == {"new #2": []}


@pytest.mark.parametrize("shift", [0, -0.1])
def test_many_slices_of_a_uniform_change_seldom_yield_a_cause(shift):
    rng, alarms = np.random.default_rng(3), 0
    for _ in range(200):
        facets = [Facet(str(size), list(map(str, range(size))), rng.integers(size, size=600)) for size in (2, 10, 60)]
        changes = shift + rng.normal(0, 0.2, 600) * (rng.random(600) < 0.4)
        alarms += any(each.cause for each in find_slices(changes, facets, 0.9))
    assert alarms <= 20


def test_a_query_takes_the_commonest_value_of_its_products(autorel):
    Path("labels.qrels").write_text("1 0 a 1\n1 0 b 0\n1 0 c 0\n2 0 a 1\n3 0 x 1\n")
    Path("a.run").write_text("1 Q0 a 1 1 a\n")
    Path("products.csv").write_text("product_id,brand\nz,Zed\na,Acme\nb,Brio\nc,Brio\n")
    autorel("compare", "runs=a.run", "labels=labels.qrels", "products=products.csv", "by=brand", "output=out")
    rows = csv.DictReader(Path("out/causes.csv").read_text().splitlines())
    assert {row["value"]: float(row["change"]) for row in rows} == {"Brio": 0, "Acme": -1, "(empty)": -1}


def test_bad_queries_are_diagnosed_and_irrelevant_products_listed(autorel):
    cases = {
        "fine": ("g b", {"g": 2, "b": 0}, None),
        "low": ("b c g", {"g": 2, "b": 0, "c": 0}, "ranked too low"),
        "missed": ("b", {"g": 2, "b": 0}, "no good candidate"),
        "weak": ("w", {"w": 1, "g": 2, "h": 2}, "better products not retrieved"),
        "hopeless": ("c", {"c": 0}, "no good product known"),
        "unknown": ("b x", {"b": 0}, "unjudged candidates"),
        "absent": ("", {"g": 2}, "no results"),
    }
    results = [(query, each, -rank) for query, case in cases.items() for rank, each in enumerate(case[0].split())]
    Path("a.run").write_text("".join(f"{query} Q0 {each} 0 {score} a\n" for query, each, score in results))
    Path("l.qrels").write_text("".join(f"{q} 0 {p} {g}\n" for q, case in cases.items() for p, g in case[1].items()))
    autorel("compare", "runs=a.run", "labels=l.qrels", "output=out", "k=2")
    rows = pq.read_table("out/queries.parquet").to_pylist()
    assert {row["query_id"]: row["diagnosis"] for row in rows} == {query: case[2] for query, case in cases.items()}
    assert pq.read_table("out/irrelevant.parquet")["product_id"].to_pylist() == [*"bbbbcc"]


def test_tables_without_ids_match_by_text(world, autorel, refusal):
    _, model, scores = world
    expected, ids = pytest.approx(ndcg(model, scores["new"]).mean()), ("query_id", "product_id")
    save("text.csv", 200, without=ids, grade=model)
    save("new.csv", 200, without=ids, bm25=scores["new"])
    save("texts.csv", 200)
    for keys in (
        ("runs=new.csv", "score=bm25", "labels=text.csv"),
        ("runs=new.csv", "score=bm25", "labels=graded.parquet"),
        ("runs=new.run", "labels=text.csv", "queries=texts.csv", "products=texts.csv"),
    ):
        autorel("compare", *keys, "output=out")
        assert metrics()["runs"]["new"]["ndcg"] == expected
    assert "queries=" in refusal(*BOTH, "labels=text.csv")


def test_named_grades_repeats_and_ignored_labels(autorel):
    Path("l.csv").write_text("qid,product_id,vote\n1,a,Good\n1,a,bad\n1,a,Fair\n1,b,Good\n1,c,Unsure\n")
    Path("a.run").write_text("1 Q0 a 1 2 a\n1 Q0 c 2 1 a\n")
    keys = ("columns.query_id=qid", "columns.label=vote", "grades=[Bad,Fair,Good]", "ignore=[Unsure]")
    autorel("compare", "runs=a.run", "labels=l.csv", "output=out", *keys)
    run = metrics()["runs"]["a"]
    assert [run["ndcg"], run["judged"]] == pytest.approx([1 / (2 + 1 / np.log2(3)), 0.5])


@pytest.mark.parametrize(
    ("labels", "gains", "grades"),
    [((0, 3), "[0,0.01,0.1,1]", [0, 1, 2, 3]), ((1, 5), "[0,1,2,3,4]", [1, 2, 3, 4, 5]), ((2, 2), "null", [0, 2])],
)
def test_labels_may_lack_some_grades(autorel, labels, gains, grades):
    Path("l.csv").write_text("query_id,product_id,label\n1,a,{}\n1,b,{}\n".format(*labels))
    Path("a.run").write_text("1 Q0 a 1 2 a\n")
    autorel("compare", "runs=a.run", "labels=l.csv", "output=out", f"gains={gains}")
    assert metrics()["grades"] == grades


def test_scores_that_tie_only_in_32_bits_are_reported(autorel):
    Path("l.qrels").write_text("1 0 a 1\n1 0 b 0\n")
    Path("a.csv").write_text("query_id,product_id,score,rank\n1,a,1700000002,1\n1,b,1700000001,2\n")
    Path("bare.csv").write_text("query_id,product_id,score\n1,a,1700000002\n1,b,1700000001\n")
    keys = ("compare", "runs=a.csv", "labels=l.qrels", "output=out", "k=1")
    assert "32-bit" in autorel(*keys, "runs=bare.csv")
    assert metrics()["runs"]["bare"]["ndcg"] == 0
    assert "32-bit" not in autorel(*keys)
    assert metrics()["runs"]["a"]["ndcg"] == 1


def test_runs_with_one_stem_stay_apart(world, autorel):
    for name in ("old", "new"):
        Path(name).mkdir()
        Path(f"{name}.run").rename(f"{name}/results.run")
    autorel("compare", "runs=[old/results.run,new/results.run]", "labels=graded.parquet", "output=out")
    assert "new/results is better than old/results" in metrics()["verdicts"][0]


FILES = {
    "a.run": "1 Q0 a 1 2 x\n1 Q0 b 2 1 x\n",
    "l.qrels": "1 0 a 1\n1 0 b 0\n",
    "twice.run": "1 Q0 a 1 2 x\n1 Q0 a 2 1 x\n",
    "short.run": "1 Q0 a 1 2 x\n\n1 Q0 b 2\n",
    "words.run": "1 Q0 a 1 high x\n",
    "nan.run": "1 Q0 a 1 nan x\n",
    "other.run": "01 Q0 a 1 2 x\n",
    "empty.run": "",
    "bare.csv": "query_id,product_id\n1,a\n",
    "blank.csv": "query_id,product_id,score\n1,a,1\n1,,2\n",
    "both.csv": "query_id,product_id,label,grade\n1,a,1,0\n",
    "named.csv": "query_id,product_id,label\n1,a,Good\n1,b,Bad\n",
    "ungraded.csv": "query_id,product_id,grade\n1,a,\n",
    "reused.csv": "query_id,query,product_id,label\n1,sofa,a,1\n1,lamp,b,0\n",
    "stray.csv": "query_id,product_id,label\n1,a,99\n" + "".join(f"1,{each},{each % 2}\n" for each in range(60)),
    "plain.run.gz": "1 Q0 a 1 2 x\n",
}


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("runs=twice.run", "lists 'a' for the query '1' twice"),
        ("runs=short.run", "line 3: 4 fields"),
        ("runs=words.run", "line 1: the score 'high'"),
        ("runs=nan.run", "row 1 has no score"),
        ("runs=other.run", "query '01', and the labels '1'"),
        ("runs=empty.run", "has no rows"),
        ("runs=bare.csv", "score= or rank="),
        ("runs=blank.csv", "row 2 has no product_id"),
        ("runs=null", "needs runs="),
        ("labels=a.run", "TREC qrels"),
        ("labels=bare.csv", "columns.label="),
        ("labels=both.csv", "both 'grade' and 'label'"),
        ("labels=named.csv", "grades=["),
        ("labels=ungraded.csv", "no graded row"),
        ("labels=reused.csv", "is 'sofa' in reused.csv and 'lamp'"),
        ("labels=stray.csv", "ignore=[99]"),
        ("runs=plain.run.gz", "is damaged"),
        ("labels=null", "needs labels="),
        ("output=a.run", "must be a folder"),
        ("gains=[1]", "a number for each"),
        ("gains=[1,0]", "worst to best"),
        ("relevant=5", "one of the grades"),
        ("measures=[f1]", "as in recall@100"),
        ("fail_on=[worse]", "with a single run"),
        ("k=0", "k=0 is not valid"),
        ("by=brand", "no input has that column"),
        ("depth=20", "no effect"),
        ("device=cpu", "no effect"),
        ("score=bm25", "no effect"),
        ("columns.query_id=qid", "no effect"),
    ],
)
def test_bad_input_gets_one_line_and_no_report(refusal, key, words):
    Path("out").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    message = refusal("compare", "runs=a.run", "labels=l.qrels", "output=out", key)
    assert words in message
    assert "\n" not in message.strip()
    assert {path.as_posix(): path.read_text() for path in Path().rglob("*.*")} == FILES


def test_files_alone_need_no_model_library_or_work_directory(world):
    script = "import sys, autorel.cli; autorel.cli.main(); assert not {'torch', 'onnxruntime'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, *BOTH, "labels=graded.parquet", "human=human.csv"], check=True)
    assert not Path("runs").exists()


def test_the_page_shows_both_rankings_and_keeps_text_as_text(world, autorel, page_of):
    human, model, scores = world
    markup = '<img src="x"><b>{{ 1 }}</b> &amp; 椅子'
    columns = pairs(200) | {"grade": NAMES[model].ravel(), "shelf": [markup] * model.size}
    for name in ("query", "title"):
        columns[name] = [f"{markup} {text}" for text in columns[name]]
    write_table(pa.table(columns), "odd.parquet")
    save("human.csv", 60, without=["query", "title"], label=NAMES[human[:60]])
    autorel(*BOTH, "labels=odd.parquet", "by=shelf", "human=human.csv")
    page = page_of(Path("out/report.html"))
    assert page.inner_text(".verdict") == metrics()["verdicts"][0]
    assert page.locator("img").count() == 0
    assert markup in page.inner_text("table.slices")

    worst = (ndcg(model, scores["new"]) - ndcg(model, scores["old"])).argmin()
    example = page.locator("details").first
    assert f"{markup} query{worst}" in example.locator("summary").inner_text()
    sides = example.locator("ol").all()
    for side, ranking in zip(sides, scores.values(), strict=True):
        order = np.argsort(-ranking[worst])[:10]
        assert side.locator("li").all_inner_texts() == [
            f"{NAMES[model[worst, each]]} {markup} Product {each} {each:03}" for each in order
        ]
    assert sides[0].bounding_box()["y"] == sides[1].bounding_box()["y"]
    second = page.locator("details").nth(1)
    assert not second.locator("li").first.is_visible()
    second.locator("summary").click()
    assert second.locator("li").first.is_visible()
    assert page.evaluate("[...document.querySelectorAll('.wide')].every(box => box.scrollWidth <= box.clientWidth)")
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
