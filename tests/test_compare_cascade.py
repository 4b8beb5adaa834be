"""``autorel compare`` with a cascade that labels on the spot."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from autorel.data import demo
from autorel.store.workdir import Workdir
from autorel.tables.text import query_hashes
from autorel.tables.writing import write_table


@pytest.fixture
def compare(workdir, autorel):
    """Compare a run of 40 queries that the stages never saw. ``pairs.csv`` has their text and people's labels."""
    table = demo.generate(40)
    table = table.set_column(1, "query", pc.binary_join_element_wise(table["query"], "cheap", " "))
    save(table)

    def compare(*keys):
        autorel("compare", f"workdir={workdir}", "runs=a.run", "output=out", *keys)
        return json.loads(Path("out/metrics.json").read_text())

    compare.table = table
    return compare


def save(table):
    write_table(table, "pairs.csv")
    write_table(table.slice(0, 120), "human.csv")
    scores = np.random.default_rng(0).random(len(table))
    rows = zip(table["query_id"].to_pylist(), table["product_id"].to_pylist(), scores, strict=True)
    Path("a.run").write_text("".join(f"{query} Q0 {product} 0 {score} a\n" for query, product, score in rows))


TEXT = ("queries=pairs.csv", "products=pairs.csv")


def test_labels_made_on_the_spot_are_those_of_annotate(compare, workdir, autorel):
    autorel("annotate", f"workdir={workdir}", "input=pairs.csv", "output=graded.parquet")
    expected, graded = compare("labels=graded.parquet")["runs"], pq.read_table("graded.parquet")
    assert not Path("out/labelled.parquet").exists()
    assert compare(*TEXT)["runs"] == expected
    columns = ["query_id", "product_id", "grade", "confidence", "stage"]
    made = pq.read_table("out/labelled.parquet", columns=columns)
    assert made.sort_by("product_id").to_pylist() == graded.select(columns).sort_by("product_id").to_pylist()

    write_table(graded.take(np.arange(0, len(graded), 2)), "half.parquet")
    assert compare("labels=half.parquet", *TEXT)["runs"] == expected
    assert len(pq.read_table("out/labelled.parquet")) == len(graded) / 2
    assert compare("labels=half.parquet", *TEXT, "annotate=false")["runs"]["a"]["judged"] == 0.5
    without_text = compare("labels=half.parquet")
    assert without_text["runs"]["a"]["judged"] == 0.5
    assert "120 pairs stay unjudged because their text is missing" in without_text["notes"][0]

    for keys, count in ((["k=2"], 80), (["k=2", "depth=5"], 200)):
        compare(*TEXT, *keys)
        assert len(pq.read_table("out/labelled.parquet")) == count


def test_the_correction_uses_the_models_own_grades(compare, workdir, autorel):
    autorel("annotate", f"workdir={workdir}", "input=pairs.csv", "known=human.csv", "output=known.parquet")
    own, mixed = (compare("human=human.csv", *keys)["runs"]["a"] for keys in (TEXT, ["labels=known.parquet"]))
    assert mixed["ndcg"] != own["ndcg"]
    assert [mixed["corrected"], *mixed["interval"]] == pytest.approx([own["corrected"], *own["interval"]])


def test_queries_that_a_stage_trained_on_are_refused(compare, workdir, refusal):
    home = Workdir.at(workdir)
    queries = sorted(set(pq.read_table(home.labels)["query"].to_pylist()))
    hashes = home.stage(home.stage_names()[0]).trained_queries()
    trained = queries[np.isin(query_hashes(queries), hashes).argmax()].upper()

    def rename(query_id):
        table = compare.table
        save(table.set_column(1, "query", pc.if_else(pc.equal(table["query_id"], query_id), trained, table["query"])))

    rename("q0")
    message = refusal("compare", f"workdir={workdir}", "runs=a.run", "output=out", "human=human.csv", *TEXT)
    assert f"trained on 1 queries of human=, such as {trained!r}" in message
    rename("q39")
    assert any("leave out 1 queries" in note for note in compare("human=human.csv", *TEXT)["notes"])


def test_labels_that_the_cascade_made_are_never_lost(compare, workdir, refusal):
    compare(*TEXT)
    first = pq.read_table("out/labelled.parquet")
    compare(*TEXT)
    compare("labels=pairs.csv")
    assert [pq.read_table(path) for path in Path("out").glob("labelled*")] == [first]
    compare(*TEXT, "k=2")
    assert pq.read_table("out/labelled-1.parquet") == first
    compare(*TEXT, "labels=out/labelled.parquet")
    assert [len(pq.read_table(f"out/labelled{end}.parquet")) for end in ("", "-2")] == [80, 160]

    write_table(compare.table.slice(0, 6), "one.csv")
    refusal("compare", f"workdir={workdir}", "runs=a.run", "output=refused", "human=one.csv", *TEXT)
    assert pq.read_table("refused/labelled.parquet") == first


def test_a_work_directorys_report_is_not_overwritten(compare, workdir, refusal):
    keys = ("compare", "runs=a.run", "labels=pairs.csv", f"output={workdir}/report")
    assert "keeps report for itself" in refusal(*keys)


def test_review_takes_what_compare_wrote_whatever_the_projects_columns(compare, workdir, autorel):
    project = json.loads((workdir / "project.json").read_text())
    project["columns"] |= {"query": "search_term", "title": "product_name", "product_id": "sku"}
    (workdir / "project.json").write_text(json.dumps(project))
    write_table(compare.table.slice(0, 120), "half.parquet")
    compare("labels=half.parquet", *TEXT)
    compare("labels=half.parquet", *TEXT, "annotate=false")
    review = ("review", f"workdir={workdir}")
    for pick in ("uncertain", "random", "queries"):
        autorel(*review, "input=out/labelled.parquet", f"output={pick}.parquet", f"pick={pick}")
        assert "product_id" in pq.read_schema(f"{pick}.parquet").names

    autorel(*review, "input=out/unjudged.parquet", "output=holes.parquet")
    holes = pq.read_table("holes.parquet").drop_columns("label")
    truth = compare.table.select(["query_id", "product_id", "label"])
    write_table(holes.join(truth, ["query_id", "product_id"]), "filled.parquet")
    autorel(*review, "filled=filled.parquet")
    filled = compare(f"labels=[half.parquet,{workdir}/reviewed]", "annotate=false")
    assert filled["runs"] == compare("labels=pairs.csv")["runs"]


def test_labels_on_another_scale_are_not_mixed_with_the_cascades(compare, workdir, refusal):
    write_table(pa.table({"query_id": ["q0", "q0"], "product_id": ["p0", "p1"], "label": [0, 10]}), "other.csv")
    keys = ("labels=other.csv", *TEXT)
    assert "annotate=false" in refusal("compare", f"workdir={workdir}", "runs=a.run", "output=out", *keys)
    assert compare(*keys, "annotate=false")["gains"] == [0, 10]


def test_an_audit_of_pairs_takes_the_demos_own_queries_and_outlasts_its_cascade(compare, workdir, autorel):
    save(table := demo.generate(40))
    ranks = np.arange(len(table)) % 6
    write_table(table.drop_columns("label").append_column("rank", pa.array(ranks + 1)), "b.csv")
    keys = ("runs=[a.run,b.csv]", "k=3", *TEXT)
    alone = compare(*keys)
    assert f"agreed with people on {alone['model_accuracy']:.1%} of test pairs" in alone["basis"]
    assert "by a model's grades alone" in alone["verdicts"][0]

    autorel("review", "pick=decisive", f"workdir={workdir}", *keys, "size=60", "output=q.parquet")
    truth = table.select(["query_id", "product_id", "label"])
    write_table(pq.read_table("q.parquet").drop_columns("label").join(truth, ["query_id", "product_id"]), "filled.csv")
    expected = compare(*keys, "human=filled.csv")["differences"]["b"]["corrected"]
    (workdir / "cascade.json").unlink()
    assert compare(*keys, "human=filled.csv")["differences"]["b"]["corrected"] == pytest.approx(expected)
