"""NDCG and its companions against trec_eval, through ir-measures."""

import gzip
import random
import shutil
from pathlib import Path

import ir_measures
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ir_measures import AP, ERR, RR, P, R, nDCG

from autorel.cli.commands import run_command
from autorel.settings.values import parse_arguments


def generate(seed, grades=(0, 1, 2, 3)):
    """Shuffled lines with ties, near ties, unjudged documents, and queries that either file lacks."""
    rng = random.Random(seed)
    documents = ["007", "7", "é", "Z", "a", "null", '"q', *(f"d{number}" for number in range(25))]
    scores = [-2.5, -1, -0.0, 0, 0.5, 1, 1 + 1e-9, 3e8]
    qrels, run = [], []
    for query in ["01", "1", *(f"q{number}" for number in range(60))]:
        if rng.random() < 0.9:
            choices = grades if rng.random() < 0.9 else [0]
            qrels += [(query, each, rng.choice(choices)) for each in rng.sample(documents, rng.randint(1, 25))]
        if rng.random() < 0.9:
            for each in rng.sample(documents, rng.randint(1, 30)):
                run.append((query, each, rng.choice(scores) if rng.random() < 0.7 else rng.gauss(0, 1)))
    rng.shuffle(qrels)
    rng.shuffle(run)
    Path("labels.qrels").write_text("".join(f"{q} 0 {d} {grade}\n" for q, d, grade in qrels), "utf-8")
    Path("a.run").write_text("".join(f"{q} Q0 {d} 1 {score!r} a\n" for q, d, score in run), "utf-8")
    return [ir_measures.Qrel(*row) for row in qrels], [ir_measures.ScoredDoc(q, d, float(s)) for q, d, s in run]


def figures(*keys, run="a.run", labels="labels.qrels"):
    return run_command("compare", parse_arguments([f"runs={run}", f"labels={labels}", "output=out", *keys]))["runs"][
        "a"
    ]


@pytest.mark.parametrize(("seed", "k"), [(0, 1), (1, 3), (2, 10), (3, 10), (4, 50)])
def test_every_query_equals_ir_measures(seed, k):
    qrels, run = generate(seed)
    ours = figures(f"k={k}")
    theirs = ir_measures.calc_aggregate([nDCG @ k, P @ k], qrels, run)
    assert ours["ndcg"] == pytest.approx(theirs[nDCG @ k], abs=1e-9)
    assert ours["precision"] == pytest.approx(theirs[P @ k], abs=1e-9)

    rows = {row["query_id"]: row for row in pq.read_table("out/queries.parquet").to_pylist()}
    each = {metric.query_id: metric.value for metric in ir_measures.iter_calc([nDCG @ k], qrels, run)}
    assert {query: row["ndcg"] for query, row in rows.items()} == pytest.approx(each, abs=1e-9)
    # RR@k in ir-measures comes from a script with another rule for ties, so trec_eval's RR is cut off here.
    each = {m.query_id: m.value * (m.value >= 1 / k) for m in ir_measures.iter_calc([RR], qrels, run)}
    assert {query: row["mrr"] for query, row in rows.items()} == pytest.approx(each, abs=1e-9)


@pytest.mark.parametrize("gains", [(0, 1, 3, 7), (0, 10, 1, 100)])
def test_gains_and_the_relevant_grade(gains):
    qrels, run = generate(5)
    ndcg = nDCG(gains=dict(enumerate(gains))) @ 10
    ours = figures(f"gains={[gain / 100 for gain in gains]}", "relevant=2")
    assert ours["ndcg"] == pytest.approx(ndcg.calc_aggregate(qrels, run), abs=1e-9)
    assert ours["precision"] == pytest.approx((P(rel=2) @ 10).calc_aggregate(qrels, run), abs=1e-9)


@pytest.mark.parametrize("grades", [(0, 1, 4), (-1, 0, 1, 2), (0, 1)])
def test_a_grade_is_its_own_gain(grades):
    qrels, run = generate(6, grades)
    theirs = ir_measures.calc_aggregate([nDCG @ 10, P @ 10], qrels, run)
    ours = figures()
    assert [ours["ndcg"], ours["precision"]] == pytest.approx([theirs[nDCG @ 10], theirs[P @ 10]], abs=1e-9)


def test_the_form_of_a_file_changes_nothing():
    _, run = generate(7)
    expected, text = figures(), Path("a.run").read_text("utf-8")
    Path("a.tsv").write_text(text.replace(" ", "\t"), "utf-8")
    Path("a.txt").write_text("\n" + text.replace(" Q0 ", " \tQ0  ").replace("\n", " \r\n"), "utf-8", newline="")
    Path("a.bom").write_text(text, "utf-8-sig")
    Path("a.run.gz").write_bytes(gzip.compress(text.encode()))
    pq.write_table(pa.table(list(zip(*run, strict=True)), names=["Query_ID", "product_id", "score"]), "a.parquet")
    for name in ("a.tsv", "a.txt", "a.bom", "a.run.gz", "a.parquet"):
        assert figures(run=name) == expected, name
    for name in ("a.run", "labels.qrels"):
        Path(name).write_text(Path(name).read_text("utf-8"), "utf-16")
    assert figures("encoding=utf-16") == expected


def test_shares_count_the_results_shown():
    Path("labels.qrels").write_text("1 0 a 0\n1 0 b 2\n2 0 a 0\n3 0 a 1\n")
    Path("a.csv").write_text("query_id,product_id,rank\n1,b,2\n1,x,1\n1,a,3\n2,a,1\n9,a,1\n")
    ours = figures("k=2", run="a.csv")
    assert [ours[name] for name in ("judged", "irrelevant", "mrr")] == pytest.approx([2 / 3, 1 / 3, 1 / 6])


@pytest.mark.parametrize("relevant", [1, 2])
def test_further_measures_equal_ir_measures(relevant):
    qrels, run = generate(8)
    theirs = {"ndcg_judged@10": nDCG(judged_only=True) @ 10}
    for k in (3, 20):
        theirs |= {f"recall@{k}": R(rel=relevant) @ k, f"map@{k}": AP(rel=relevant) @ k, f"ndcg@{k}": nDCG @ k}
        theirs |= {f"ndcg_judged@{k}": nDCG(judged_only=True) @ k, f"precision@{k}": P(rel=relevant) @ k}
    ours = figures(f"measures=[ndcg_judged,{','.join(list(theirs)[1:])}]", f"relevant={relevant}")["measures"]
    assert ours == pytest.approx({name: each.calc_aggregate(qrels, run) for name, each in theirs.items()}, abs=1e-9)


@pytest.mark.skipif(not shutil.which("perl"), reason="ir-measures computes ERR with a Perl script.")
def test_err_equals_ir_measures():
    rng = random.Random(0)
    qrels = [ir_measures.Qrel(str(q), f"d{d}", rng.randrange(5)) for q in range(1, 30) for d in range(15)]
    run = [ir_measures.ScoredDoc(str(q), f"d{d}", rng.random()) for q in range(1, 30) for d in range(5, 30)]
    Path("labels.qrels").write_text("".join(f"{each.query_id} 0 {each.doc_id} {each.relevance}\n" for each in qrels))
    Path("a.run").write_text("".join(f"{query} Q0 {document} 1 {score} a\n" for query, document, score in run))
    theirs = {f"err@{k}": (ERR @ k).calc_aggregate(qrels, run) for k in (5, 20)}
    assert figures("measures=[err@5,err@20]")["measures"] == pytest.approx(theirs, abs=1e-5)


def test_the_mean_can_be_over_the_runs_queries_only():
    qrels, run = generate(9)
    ranked = {each.query_id for each in run}
    theirs = (nDCG @ 10).calc_aggregate([each for each in qrels if each.query_id in ranked], run)
    assert figures()["ndcg"] < figures("run_queries_only=true")["ndcg"] == pytest.approx(theirs, abs=1e-9)
