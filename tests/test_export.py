"""``autorel export``: each format as its reader sees it."""

import csv
import json
import os
import urllib.request
import uuid
from pathlib import Path

import ir_measures
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from autorel.tables.writing import write_table

COLUMNS = ("query_id", "query", "product_id", "title", "grade", "confidence", "bm25")
ROWS = [
    ("01", "red sofa, large", "007", "Large red sofa", "Exact", 0.9, 3.5),
    ("1", '27" écran', "7", "Monitor", "Exact", 0.95, 2.0),
    ("01", "red sofa, large", "a", "Garden hose", "Irrelevant", 0.8, None),
    ("01", "red sofa, large", "b", "Red sofa sticker", "Irrelevant", 0.6, 1.5),
    ("1", '27" écran', "a", "Garden hose", "Irrelevant", 0.7, 0.0),
    ("01", "red sofa, large", "c", "Blue sofa", "Partial", 0.5, 1.0),
    ("1", '27" écran', "d", "", None, None, 0.5),
]


def save(rows=ROWS, name="graded.parquet"):
    write_table(pa.table(list(zip(*rows, strict=True)), names=COLUMNS), name)


@pytest.fixture(autouse=True)
def export(autorel):
    save()
    return lambda format, output, *keys: autorel(
        "export", "input=graded.parquet", f"format={format}", f"output={output}", *keys
    )


def qrels(name):
    return {(each.query_id, each.doc_id): each.relevance for each in ir_measures.read_trec_qrels(name)}


def rows(name):
    return [tuple(row.values()) for row in pq.read_table(name).to_pylist()]


def test_qrels_load_in_ir_measures(export):
    assert "Left out 1 of 7 rows" in export("qrels", "x.qrels")
    expected = {("01", "007"): 2, ("01", "a"): 0, ("01", "b"): 0, ("01", "c"): 1, ("1", "7"): 2, ("1", "a"): 0}
    assert qrels("x.qrels") == expected
    export("qrels", "x.qrels.gz", "min_confidence=0.8", "gains=[0,10,100]")
    assert qrels("x.qrels.gz") == {("01", "007"): 100, ("01", "a"): 0, ("1", "7"): 100}


def test_numbered_grades_keep_their_numbers(export):
    Path("l.csv").write_text("query_id,product_id,label\n1,a,5\n1,b,1\n1,b,3\n1,b,4\n")
    export("qrels", "x.qrels", "input=l.csv")
    assert qrels("x.qrels") == {("1", "a"): 5, ("1", "b"): 3}


def test_quepid_merges_ids_that_share_a_query(export):
    save([*ROWS, ("2", '27" écran', "7", "Monitor", "Exact", 0.9, 0.0)])
    export("quepid", "x.csv", "min_confidence=0.9")
    lines = Path("x.csv").read_text("utf-8").splitlines()
    assert lines[0] == "query,docid,rating"
    assert list(csv.reader(lines[1:])) == [["red sofa, large", "007", "2"], ['27" écran', "7", "2"]]


def test_search_engines_get_their_request_bodies(export):
    export("opensearch", "shop.json", "min_confidence=0.8", "gains=[0,0.1,1]")
    sofa = [{"docId": "007", "rating": "1.0"}, {"docId": "a", "rating": "0.0"}]
    assert json.loads(Path("shop.json").read_bytes()) == {
        "name": "shop",
        "type": "IMPORT_JUDGMENT",
        "judgmentRatings": [
            {"query": "red sofa, large", "ratings": sofa},
            {"query": '27" écran', "ratings": [{"docId": "7", "rating": "1.0"}]},
        ],
    }
    export("elasticsearch", "x.json", "min_confidence=0.95", "index=2024", "field=name", "k=5", "check_index=false")
    request = {"query": {"match": {"name": '27" écran'}}}
    assert json.loads(Path("x.json").read_bytes()) == {
        "requests": [{"id": "1", "request": request, "ratings": [{"_index": "2024", "_id": "7", "rating": 2}]}],
        "metric": {"dcg": {"k": 5, "normalize": True}},
    }


def test_a_long_opensearch_list_is_split_between_queries(export):
    many = [(f"{q}", f"query {q}", f"{p}", f"title {p}", "Exact", 0.9, 0.0) for q in range(1000) for p in range(10)]
    save(many)
    Path("shop.json").write_text("an earlier export")
    assert "shop.1-of-2.json and shop.2-of-2.json" in export("opensearch", "shop.json")
    assert not Path("shop.json").exists()
    lists = [json.loads(Path(f"shop.{part}-of-2.json").read_bytes()) for part in (1, 2)]
    assert [each["name"] for each in lists] == ["shop 1 of 2", "shop 2 of 2"]
    assert all(sum(1 + len(query["ratings"]) for query in each["judgmentRatings"]) < 10_000 for each in lists)
    export("opensearch", "shop.json", "nested_limit=20000")
    whole = json.loads(Path("shop.json").read_bytes())["judgmentRatings"]
    assert lists[0]["judgmentRatings"] + lists[1]["judgmentRatings"] == whole
    assert len(whole) == 1000


def test_each_rank_eval_request_checks_its_index(export):
    export("elasticsearch", "x.json", "index=shop")
    requests = json.loads(Path("x.json").read_bytes())["requests"]
    assert [each["request"]["post_filter"]["script"]["script"]["params"] for each in requests] == [
        {"index": "shop"}
    ] * 2


@pytest.mark.skipif(not os.environ.get("AUTOREL_TEST_OPENSEARCH"), reason="needs a test server's URL")
@pytest.mark.parametrize("shards", [1, 3])
def test_a_real_server_scores_an_index_and_refuses_an_alias(export, shards):
    def call(method, path, body=None):
        url, data = f"{os.environ['AUTOREL_TEST_OPENSEARCH']}/{path}", body and json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
        with urllib.request.urlopen(request, timeout=60) as reply:
            return json.load(reply)

    def evaluated(name, *keys):
        export("elasticsearch", "x.json", f"index={name}", *keys)
        return call("POST", f"{name}/_rank_eval", json.loads(Path("x.json").read_bytes()))

    index, alias = (f"autorel-test-{uuid.uuid4().hex}" for _ in range(2))
    call("PUT", index, {"settings": {"number_of_shards": shards, "number_of_replicas": 0}, "aliases": {alias: {}}})
    try:
        # A request fails only if all shards do, so each needs a match.
        others = {f"other{number}": "A cushion that suits any chair, bench or sofa" for number in range(12)}
        for id, title in (others | {row[2]: row[3] for row in ROWS}).items():
            call("PUT", f"{index}/_doc/{id}?refresh=true", {"title": title})
        assert evaluated(index)["metric_score"] == evaluated(index, "check_index=false")["metric_score"] > 0.4
        assert evaluated(alias, "check_index=false")["metric_score"] == 0
        assert f"export them again with index={index}" in json.dumps(evaluated(alias)["failures"])
    finally:
        call("DELETE", index)


def test_a_work_directorys_own_files_are_not_overwritten(workdir, refusal):
    before = (workdir / "labels.parquet").read_bytes()
    assert "work directory" in refusal(
        "export", "input=graded.parquet", "format=pairs", f"output={workdir}/labels.parquet"
    )
    assert (workdir / "labels.parquet").read_bytes() == before


def test_cells_that_look_like_formulas_stay_exact(export):
    save([("1", "=1+1", "a", "@home", "Exact", 0.9, 0.0), ("1", "=1+1", "b", "-x", "Irrelevant", 0.9, 0.0)])
    export("pairs", "x.csv")
    assert [row[:2] for row in csv.reader(Path("x.csv").read_text("utf-8-sig").splitlines())][1:] == [
        ["=1+1", "@home"],
        ["=1+1", "-x"],
    ]


def test_qrels_with_their_text_give_the_same_pairs(export):
    export("pairs", "direct.parquet")
    assert [row[1:] for row in rows("direct.parquet")][:4] == [
        ("Large red sofa", 1),
        ("Garden hose", 0),
        ("Red sofa sticker", 0),
        ("Blue sofa", 0.5),
    ]
    export("qrels", "x.qrels")
    export("pairs", "again.parquet", "input=x.qrels", "queries=graded.parquet", "products=graded.parquet")
    assert rows("again.parquet") == rows("direct.parquet")


def test_triplets_take_the_hardest_negatives(export):
    save([*ROWS, ("01", "red sofa, large", "twin", "Large red sofa", "Irrelevant", 0.9, 0.0)])

    def negatives(*keys):
        export("triplets", "x.parquet", *keys)
        assert {row[1] for row in rows("x.parquet")} == {"Large red sofa", "Monitor"}
        return [row[2] for row in rows("x.parquet") if row[1] == "Large red sofa"]

    assert negatives() == ["Red sofa sticker"]
    assert negatives("negatives=5") == ["Red sofa sticker", "Garden hose"]
    assert negatives("negatives=5", "relevant=Exact") == ["Red sofa sticker", "Blue sofa", "Garden hose"]
    Path("a.run").write_text("01 Q0 b 2 1 a\n01 Q0 a 1 2 a\n")
    assert negatives("runs=a.run") == ["Garden hose"]


def test_groups_train_lightgbm(export):
    import lightgbm

    export("lightgbm", "x.train", "features=[bm25,confidence]")
    options = {"objective": "lambdarank", "min_data_in_leaf": 1, "min_data_in_bin": 1, "verbose": -1, "num_threads": 1}
    data = lightgbm.Dataset("x.train", params=options).construct()
    assert data.get_group().tolist() == [4, 2]
    assert data.get_label().tolist() == [2, 0, 0, 1, 2, 0]
    model = lightgbm.train(options, data, 20)
    features = np.array([[3.5, 0.9], [np.nan, 0.8], [1.5, 0.6], [1.0, 0.5], [2.0, 0.95], [0.0, 0.7]])
    assert model.predict("x.train") == pytest.approx(model.predict(features))
    assert model.predict(features)[:4].argmax() == 0

    export("lightgbm", "x.parquet")
    table = pq.read_table("x.parquet").to_pydict()
    assert (table["qid"], table["relevance"]) == ([0, 0, 0, 0, 1, 1], [2, 0, 0, 1, 2, 0])
    assert table["product_id"] == ["007", "a", "b", "c", "7", "a"]
    assert table["likeness"][0] > table["likeness"][2] > table["likeness"][1]


def test_xgboost_lines_carry_their_group(export):
    from sklearn.datasets import load_svmlight_file

    export("xgboost", "x.txt", "features=[bm25,confidence]")
    features, labels, groups = load_svmlight_file("x.txt", query_id=True)
    assert (labels.tolist(), groups.tolist()) == ([2, 0, 0, 1, 2, 0], [0, 0, 0, 0, 1, 1])
    assert features.getnnz(1).tolist() == [2, 1, 2, 2, 2, 2]


def test_pairs_and_triplets_train_sentence_transformers(export):
    import datasets
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer import losses, modules
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = sorted({word for row in ROWS for word in f"{row[1]} {row[3]}".split()})
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for format, loss in (("pairs", losses.CosineSimilarityLoss), ("triplets", losses.TripletLoss)):
        export(format, f"{format}.jsonl")
        data = datasets.Dataset.from_json(f"{format}.jsonl", cache_dir="cache")
        weights = np.random.default_rng(0).normal(size=(len(words), 8)).astype(np.float32)
        model = SentenceTransformer(modules=[modules.StaticEmbedding(tokenizer, weights)], device="cpu")
        options = {"max_steps": 20, "learning_rate": 0.2, "report_to": "none", "save_strategy": "no", "use_cpu": True}
        SentenceTransformerTrainer(model, Arguments("trained", **options), data, loss=loss(model)).train()
        query, good, bad = model.encode(["red sofa, large", "Large red sofa", "Red sofa sticker"])
        assert model.similarity(query, good) > model.similarity(query, bad) + 0.3


@pytest.mark.parametrize(
    ("change", "keys", "words"),
    [
        ({"product_id": "a b"}, "format=qrels", "cannot hold the product id 'a b'"),
        ({"query_id": "1\u00a02"}, "format=qrels", "cannot hold the query id"),
        ({"product_id": ""}, "format=qrels", "row 1 has no product_id"),
        ({"query": 'a, "b"', "query_id": "9"}, "format=quepid", "both a comma and a quote"),
        ({"product_id": "é" * 300}, "format=opensearch", "more than 512 bytes"),
        ({"title": ""}, "format=pairs output=x.csv", "The product '007' has no text"),
        ({}, "format=qrels gains=[0,0.1,1]", "whole numbers"),
        ({}, "format=lightgbm gains=[0,10,100]", "from 0 to 30"),
        ({}, "format=opensearch name=a<b", "name="),
        ({}, f"format=opensearch name={'n' * 51}", "up to 50 characters"),
        ({}, "format=opensearch nested_limit=5", "has 4 ratings"),
        ({}, "format=elasticsearch index=shop-*", "the name of one index"),
        ({}, "format=elasticsearch", "needs index="),
        ({}, "format=qrel", "Did you mean qrels?"),
        ({}, "format=qrels index=shop", "no effect with format=qrels"),
        ({}, "format=qrels min_confidence=0.99", "Lower min_confidence"),
        ({}, "format=qrels output=x.parquet", "End the name in .qrels"),
        ({}, "format=pairs output=graded.parquet", "overwrite an input"),
        ({}, "format=triplets output=x.csv min_confidence=0.9", "no triplet"),
        ({}, "format=xgboost features=[title]", "must hold numbers"),
        ({}, "format=xgboost features=[price]", "no column 'price'"),
        ({}, "format=qrels input=text.csv", "columns.query_id="),
        ({}, "format=qrels input=text.csv min_confidence=0.5", "no column 'confidence'"),
        ({}, "format=quepid input=ids.query", "The query '1' has no text"),
        ({}, "format=lightgbm input=ids.query output=ids", "overwrite an input"),
    ],
)
def test_what_a_format_cannot_hold_is_an_error_and_writes_nothing(refusal, change, keys, words):
    save([tuple((dict(zip(COLUMNS, ROWS[0], strict=True)) | change).values()), *ROWS[1:]])
    Path("text.csv").write_text("query,title,label\nsofa,couch,1\n")
    Path("ids.query").write_text("1 0 a 1\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert words in refusal("export", "input=graded.parquet", "output=x", *keys.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_expected_gains_weigh_a_models_probabilities_and_leave_peoples_grades(autorel, refusal):
    Path("model.csv").write_text(
        "query,product_id,title,grade,stage,p.Irrelevant,p.Partial,p.Exact\n"
        "sofa,a,Couch,Exact,m,0.1,0.3,0.6\nsofa,b,Hose,Irrelevant,m,0.5,0.5,0\nsofa,c,Rug,Exact,m,0,0.2,0.8\n"
    )
    Path("people.csv").write_text("query,product_id,title,label\nsofa,c,Rug,Partial\n")
    keys = ("export", "input=[model.csv,people.csv]", "expected=true", "gains=[0,1,4]")
    for format, column, expected in (("quepid", "rating", [2.7, 0.5, 1]), ("pairs", "label", [0.675, 0.125, 0.25])):
        autorel(*keys, f"format={format}", "output=out.csv")
        rows = csv.DictReader(Path("out.csv").read_text().splitlines())
        assert [float(row[column]) for row in rows] == pytest.approx(expected)
    assert "cannot hold expected gains" in refusal(*keys, "format=qrels", "output=out.qrels")
    Path("model.csv").write_text("query,product_id,grade,stage\nsofa,a,Exact,m\n")
    assert "probabilities=true" in refusal(*keys, "format=quepid", "output=out.csv")
