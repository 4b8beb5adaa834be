"""How ``compare`` and ``export`` read labels and runs: whose grade counts, the scale, the joins and the order."""

import csv
import gzip
import json
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from autorel import AutorelError
from autorel.store.workdir import Workdir
from autorel.tables.files import File
from autorel.tables.formats.trec import RUN

QRELS = "1 0 101 3\n1 0 102 0\n1 0 103 2\n"
TREC_RUN = "1 Q0 101 1 3 a\n1 Q0 103 2 2 a\n1 Q0 102 3 1 a\n"


def write(name, text):
    """A file whose lines are separated by `` | ``."""
    Path(name).write_text(text.replace(" | ", "\n") + "\n", "utf-8")
    return name


@pytest.fixture
def measured(autorel):
    def figures(run, labels, *keys):
        autorel("compare", f"runs={run}", f"labels={labels}", "output=out", *keys)
        return next(iter(json.loads(Path("out/metrics.json").read_text())["runs"].values()))

    return figures


@pytest.fixture
def exported(autorel):
    def pairs(labels, *keys):
        autorel("export", f"input={labels}", "format=pairs", "output=pairs.parquet", *keys)
        return [(row["title"], pytest.approx(row["label"])) for row in pq.read_table("pairs.parquet").to_pylist()]

    return pairs


@pytest.fixture
def refused(refusal):
    return lambda run, labels, *keys: refusal("compare", f"runs={run}", f"labels={labels}", "output=out", *keys)


@pytest.mark.parametrize("files", ["[people.csv,model.csv]", "[model.csv,people.csv,model.csv]"])
def test_people_outrank_a_model(measured, exported, files):
    write("people.csv", "query,title,label | sofa,Couch,2 | sofa,Hose,0")
    write("model.csv", "query,title,grade,confidence,stage | sofa,Couch,0,0.9,m | sofa,Hose,2,0.9,m | sofa,Rug,1,0.5,m")
    write("a.csv", "query,title,rank | sofa,Couch,1 | sofa,Rug,2 | sofa,Hose,3")
    assert measured("a.csv", files)["ndcg"] == pytest.approx(1)
    assert dict(exported(files)) == {"Couch": 1, "Hose": 0, "Rug": 0.5}
    assert dict(exported(files, "min_confidence=0.95")) == {"Couch": 1, "Hose": 0}


def test_a_row_marked_human_outranks_the_rest(exported):
    write("model.csv", "query,title,grade,stage | sofa,Couch,0,m | sofa,Couch,1,human | sofa,Hose,0,m")
    assert dict(exported("model.csv")) == {"Couch": 1, "Hose": 0}


def test_a_work_directory_lends_its_scale_only_to_its_own_labels(fitted, exported, refused):
    cascade, home = Workdir.at(fitted).cascade(), f"workdir={fitted}"
    write("binary.csv", "query,title,label | sofa,Couch,1 | sofa,Hose,0")
    assert exported("binary.csv", home) == [("Couch", 1), ("Hose", 0)]
    write("a.csv", "query,title,score | sofa,Couch,3 | sofa,Velvet sofa,2 | sofa,Hose,1")
    assert "The labels are on the scale [0,1]" in refused("a.csv", "binary.csv", home)

    second, grades = 1 / (len(cascade.scale) - 1), f"grades={cascade.scale}"
    assert exported("binary.csv", home, grades) == [("Couch", second), ("Hose", 0)]
    write("own.csv", f"query,title,grade,stage | sofa,Couch,{cascade.scale.names[1]},{cascade.stages[0].name}")
    assert exported("own.csv", home) == [("Couch", second)]


def test_numbers_stand_for_names_only_when_the_user_says_so(measured, refused):
    write("names.csv", "query_id,product_id,label | 1,101,Exact | 1,102,Irrelevant")
    write("l.qrels", "1 0 103 1")
    files = write("a.run", TREC_RUN), "[names.csv,l.qrels]"
    assert "say so with grades=" in refused(*files)
    assert measured(*files, "grades=[Irrelevant,Partial,Exact]")["ndcg"] == pytest.approx(1)


def test_binary_labels_are_not_merged_with_graded_ones(refused):
    write("binary.qrels", " | ".join(f"1 0 {product} {product % 2}" for product in range(20)))
    assert "two scales" in refused(write("a.run", TREC_RUN), f"[binary.qrels,{write('l.qrels', QRELS)}]")


def test_a_table_without_grade_0_equals_its_qrels(measured, exported):
    write("a.run", "q1 Q0 c 1 3 x | q1 Q0 b 2 2 x | q1 Q0 a 3 1 x | q2 Q0 d 1 2 x | q2 Q0 e 2 1 x")
    write("l.csv", "query_id,product_id,label | q1,a,2 | q1,b,1 | q2,d,1 | q2,e,2")
    write("l.qrels", "q1 0 a 2 | q1 0 b 1 | q2 0 d 1 | q2 0 e 2")
    figures = measured("a.run", "l.csv")
    assert figures == measured("a.run", "l.qrels")
    assert [figures["precision"], figures["mrr"]] == pytest.approx([0.2, 0.75])  # As ir-measures has them.
    write("t.csv", "query_id,query,product_id,title | q1,x,a,A | q1,x,b,B | q2,y,d,D | q2,y,e,E")
    for labels in ("l.csv", "l.qrels"):
        assert exported(labels, "queries=t.csv", "products=t.csv") == [("A", 1), ("B", 0.5), ("D", 0.5), ("E", 1)]


@pytest.mark.parametrize(
    "run",
    [
        "query_id,product_id,score | 1 ,101\u00a0,3 | 1, 103,2 | 1,102,1",
        "query_id,product_id,score | 1.0,101.0,3 | 1.0,103.0,2 | 1.0,102.0,1",
        'query_id,product_id,rank | 1,101,2 | 1,103,30 | 1,102,"1,000"',
        "query_id,product_id,rank | 1,101,100000001 | 1,103,100000002 | 1,102,100000003",
        "query_id,product_id,rank,score | 1,101,1,0.1 | 1,103,2,0.2 | 1,102,3,0.9",
        "query_id,product_id,rank,score | 1,101,1,5 | 1,103,2,5 | 1,102,3,1",
        "query_id,product_id,rank,score | 1,101,1,0 | 1,103,2,0 | 1,102,3,0",
        "query_id,product_id,rank,score | 1,101,gold,3 | 1,103,gold,2 | 1,102,tin,1",
    ],
    ids=["padded", "floats", "thousands", "large ranks", "distance", "a tie", "all tie", "other ranks"],
)
def test_an_ideal_run_scores_1_however_it_is_written(measured, run):
    assert measured(write("a.csv", run), write("l.qrels", QRELS))["ndcg"] == pytest.approx(1)


def test_a_score_and_a_rank_that_disagree_need_a_choice(measured, refused):
    write("a.csv", "query_id,product_id,rank,score | 1,101,1,0.5 | 1,103,2,0.9 | 1,102,3,0.1")
    assert "row 2 has a higher score" in refused("a.csv", write("l.qrels", QRELS))
    assert measured("a.csv", "l.qrels", "rank=rank")["ndcg"] == pytest.approx(1)
    assert measured("a.csv", "l.qrels", "score=score")["ndcg"] < 0.95


@pytest.mark.parametrize(
    ("name", "run", "labels", "words"),
    [
        ("a.run", "1 Q0 101 1 0 a | 1 Q0 103 2 0 a | 2 Q0 101 1 7 a", QRELS, "the same score"),
        ("a.csv", "query_id,product_id,score | 1,101,1 | 1,103,1", QRELS, "the same score"),
        ("a.csv", "query_id,product_id,score | 1,101,2 | 1,1.23457E+12,1", QRELS, "has lost digits"),
        ("a.run", TREC_RUN, QRELS + "1 0 104 99 | 1 0 105 1", "ignore=[99]"),
    ],
)
def test_what_has_no_clear_meaning_is_refused(refused, name, run, labels, words):
    assert words in refused(write(name, run), write("l.qrels", labels))


@pytest.mark.parametrize("grades", [(0, 1, 10, 100), (0, 1, 3, 7, 15), (-2, 0, 1, 4), (0, 100)])
def test_grades_may_be_far_apart(measured, grades):
    write("l.qrels", " | ".join(f"1 0 {grade} {grade}" for grade in grades))
    write("a.run", " | ".join(f"1 Q0 {grade} 0 {grade} a" for grade in grades))
    assert measured("a.run", "l.qrels")["ndcg"] == pytest.approx(1)


def test_ids_from_a_column_of_floats_are_exported_whole(autorel, refusal):
    write("l.csv", "query_id,product_id,label | 1.0,101.0,1 | 1.0,102.0,0")
    write("versions.csv", "query_id,product_id,label | 1,1.0,1 | 1,1.1,0")
    for name, expected in (("l.csv", "1 0 101 1\n1 0 102 0\n"), ("versions.csv", "1 0 1.0 1\n1 0 1.1 0\n")):
        autorel("export", f"input={name}", "format=qrels", "output=x.qrels")
        assert Path("x.qrels").read_text() == expected
    pq.write_table(pa.table({"query_id": ["1"], "product_id": [2.0**60], "label": [1]}), "l.parquet")
    assert "has lost digits" in refusal("export", "input=l.parquet", "format=qrels", "output=x.qrels")


def test_texts_match_in_any_case_unless_a_file_tells_them_apart(measured):
    write("l.csv", "query,title,label | red sofa,Couch,3 | RED sofa,Rug,1 | lamp,Light,3")
    write("a.csv", "query,title,score | Red Sofa,COUCH,3 | Red Sofa,Rug,0 | lamp,Light,3")
    assert measured("a.csv", "l.csv")["ndcg"] == pytest.approx(1)
    write("l.csv", "query,title,label | Apple,Phone,1 | Apple,Pie,0 | apple,Phone,0 | apple,Pie,1")
    write("a.csv", "query,title,rank | Apple,Phone,1 | Apple,Pie,2 | apple,Pie,1 | apple,Phone,2")
    assert measured("a.csv", "l.csv")["ndcg"] == pytest.approx(1)


def test_a_title_that_is_the_same_in_every_row_is_refused(exported, refusal, refused):
    write("batch.csv", "Title,query,Input.title,label | Task,desk,Oak desk,1 | Task,desk,Hose,0")
    assert "columns.title=Input.title" in refusal("export", "input=batch.csv", "format=pairs", "output=x.csv")
    assert exported("batch.csv", "columns.title=Input.title") == [("Oak desk", 1), ("Hose", 0)]
    write("l.csv", "Title,query,label | Task,desk,1 | Task,desk,0 | Task,lamp,1 | Task,lamp,0")
    assert "'Task' in every row" in refused(write("a.csv", "query,title,rank | desk,Task,1"), "l.csv")
    write("one.csv", "query,title,label | desk,Oak desk,1 | lamp,Oak desk,0")
    assert exported("one.csv") == [("Oak desk", 1), ("Oak desk", 0)]


def test_a_product_with_two_titles_takes_the_pairs_own_or_its_locales(exported, refusal):
    write("products.csv", "product_id,product_locale,title | a,es,Mesa | a,us,Desk | b,us, | b,us,Hose")
    write("l.csv", "query,product_id,locale,label | desk,a,US,1 | desk,b,US,0 | mesa,a,es,1")
    assert exported("l.csv", "products=products.csv") == [("Desk", 1), ("Hose", 0), ("Mesa", 1)]
    write("l.csv", "query,product_id,title,label | desk,a,Desk,1 | mesa,a,Mesa,0")
    assert exported("l.csv") == [("Desk", 1), ("Mesa", 0)]
    write("l.csv", "query,product_id,label | desk,a,1 | desk,b,0")
    keys = ("export", "input=l.csv", "products=products.csv", "format=pairs", "output=x.csv")
    assert "has two titles, 'Mesa' and 'Desk'" in refusal(*keys)
    write("queries.csv", "query,locale | desk,us")
    assert exported("l.csv", "products=products.csv", "queries=queries.csv") == [("Desk", 1), ("Hose", 0)]


def test_a_join_by_title_refuses_an_id_with_two(refused):
    write("products.csv", "product_id,title | a,Mesa | a,Desk")
    write("a.csv", "query,product_id,rank | desk,a,1")
    write("l.csv", "query,title,label | desk,Desk,1")
    assert "is 'Mesa' in products.csv and 'Desk'" in refused("a.csv", "l.csv", "products=products.csv")


def test_quepid_keeps_the_spellings_of_a_query_apart(autorel):
    write("l.csv", "query,product_id,label | Sofa,a,1 | sofa,a,0")
    autorel("export", "input=l.csv", "format=quepid", "output=x.csv")
    assert list(csv.reader(Path("x.csv").read_text().splitlines()))[1:] == [["Sofa", "a", "1"], ["sofa", "a", "0"]]


@pytest.mark.parametrize(("name", "opener"), [("a.run", open), ("a.run.gz", gzip.open)])
def test_a_huge_trec_line_is_refused_without_being_read(name, opener):
    with opener(name, "wb") as stream:
        stream.writelines([TREC_RUN.encode(), *[b"x" * 1_000_000] * 80])
    tracemalloc.start()
    try:
        with pytest.raises(AutorelError, match="line 4: a field may hold"):
            RUN.read(File.at(name), "utf-8")
        assert tracemalloc.get_traced_memory()[1] < 70_000_000
    finally:
        tracemalloc.stop()
