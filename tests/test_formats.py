"""Other tools' files. Each holds the same five judgements, or the same ranking, in its tool's own shape."""

import csv
import gzip
import json
import random
from pathlib import Path

import ir_measures
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import autorel as library
from autorel import AutorelError
from autorel.data.labels import to_labelled
from autorel.tables.columns import Columns
from autorel.tables.files import find_files
from autorel.tables.reading import read_table

QUERIES = {"1": "red sofa", "2": '27" monitor'}
TITLES = {"a": "Crimson couch", "b": "Blue couch", "c": "Kettle", "d": "Monitor arm", "e": 'Monitor, 27"'}
GRADES = {"1": {"a": 3, "b": 1, "c": 0}, "2": {"d": 1, "e": 2}}
SCORES = {"1": {"b": 3.5, "c": 2.0, "a": 1.0}, "2": {"d": 2.0, "e": 1.0}}
JUDGED = [(q, p, grade) for q in GRADES for p, grade in GRADES[q].items()]
RANKED = [(q, p, rank) for q in SCORES for rank, p in enumerate(SCORES[q], 1)]
PAIRS = [(QUERIES[q], TITLES[p], grade) for q, p, grade in JUDGED]
FOR_FIT = Columns().needs("query", "title", "label")


def write(name, content):
    """Text as it is, a list of tuples as CSV or TSV, and anything else as JSON or JSON Lines."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with Path(name).open("w", encoding="utf-8", newline="") as stream:
        if isinstance(content, str):
            stream.write(content)
        elif name.endswith((".csv", ".tsv")):
            csv.writer(stream, delimiter="," if name.endswith(".csv") else "\t").writerows(content)
        elif name.endswith(".jsonl"):
            stream.writelines(json.dumps(record) + "\n" for record in content)
        else:
            json.dump(content, stream, indent=1)
    return name


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def ndcg(run, labels, **keys):
    result = library.compare(runs=[run], labels=labels, **keys)
    return next(iter(result["runs"].values()))["ndcg"]


def expected_ndcg(grades=GRADES, scores=SCORES):
    return pytest.approx((ir_measures.nDCG @ 10).calc_aggregate(grades, scores))


def exported(labels, **keys):
    library.export(labels, format="pairs", output="pairs.parquet", **keys)
    return [(row["query"], row["title"], round(3 * row["label"])) for row in pq.read_table("pairs.parquet").to_pylist()]


def trained_on(name):
    labelled = to_labelled(read_table(find_files(name, "data"), FOR_FIT), Columns(), None, [], name)
    return [(row["query"], row["title"], labelled.scale.values[row["label"]]) for row in labelled.table.to_pylist()]


def annotation(kind, value, rater=7, **more):
    return {"completed_by": rater, "result": [{"from_name": "q", "type": kind, "value": {kind: value}}], **more}


def studio_task(query, title, grade):
    hint = {"query": query, "title": title, "grade": 0, "confidence": 0.5}
    cancelled = annotation("rating", 0, 8, was_cancelled=True)
    return {"data": hint, "annotations": [cancelled, annotation("rating", grade)], "predictions": [cancelled]}


def book_pair(q, p, grade):
    judgements = [{"rating": 0.0, "unrateable": True}, {"rating": float(grade), "user_email": "ann@example.org"}]
    fields = json.dumps({"title": TITLES[p], "grade": "A+"})
    return {"query_text": QUERIES[q], "doc_id": p, "document_fields": fields, "judgements": judgements}


def argilla_flat(query, title, grade):
    states = {"ok.responses.users": ["u0", "u1", "u2"], "ok.responses.status": ["draft", "discarded", "submitted"]}
    return {"query": query, "title": title, "ok.responses": [0, 0, grade], "ok.suggestion": 0, **states}


def opensearch_list():
    rated = {q: [{"docId": p, "rating": f"{grade}.000"} for p, grade in GRADES[q].items()] for q in GRADES}
    return {"name": "n", "judgmentRatings": [{"query": QUERIES[q], "ratings": rated[q]} for q in GRADES]}


def rre_group(q):
    rated = {p: {"gain": grade} for p, grade in GRADES[q].items()}
    return {"queries": [{"placeholders": {"$query": QUERIES[q]}}], "relevant_documents": rated}


def rre_query(q):
    return {"placeholders": {"$query": QUERIES[q]}, "relevant_documents": {g: [p] for p, g in GRADES[q].items()}}


def quepid_field(text):
    """As Quepid's browser code writes it: quotes are doubled, but only a comma puts a field in quotes."""
    text = text.replace('"', '""')
    return f'"{text}"' if "," in text else text


MTURK_HEADER = ("HITId", "Title", "WorkerId", "AssignmentStatus", "Input.query", "Input.title", "Answer.grade")
WITH_TITLES = {
    "studio.json": ([studio_task(*pair) for pair in PAIRS], "label-studio-7"),
    "choices.json": (
        [{"data": {"query": q, "title": t}, "annotations": [annotation("choices", [str(g)])]} for q, t, g in PAIRS],
        "label-studio-7",
    ),
    "studio.csv": (
        [("annotator", "query", "title", "rating"), *(("7", q, t, json.dumps([{"rating": g}])) for q, t, g in PAIRS)],
        "7",
    ),
    "argilla.json": (
        [
            {
                "fields": {"query": q, "title": t},
                "responses": {"ok": [{"value": g, "user_id": "u2"}]},
                "suggestions": {},
            }
            for q, t, g in PAIRS
        ],
        "u2",
    ),
    "studio_min.json": (
        [{"annotator": "7", "query": q, "title": t, "rating": [{"rating": g}]} for q, t, g in PAIRS],
        "7",
    ),
    "argilla.jsonl": ([argilla_flat(*pair) for pair in PAIRS], "u2"),
    "book.json": ({"name": "n", "query_doc_pairs": [book_pair(*each) for each in JUDGED]}, "ann@example.org"),
    "mturk.csv": (
        [
            (*MTURK_HEADER, "Approve", "Reject"),
            *(("H", "Rate a result", "W1", "Rejected", q, t, 0) for q, t, _ in PAIRS),
            *(("H", "Rate a result", "W2", "Approved", *pair) for pair in PAIRS),
        ],
        "W2",
    ),
    "detailed.csv": (
        "Team Name,Case Name,Case ID,Query Text,Doc ID,Title,Rating\nT,C,4,zzz\n"
        + lines(f"T,C,4,{quepid_field(QUERIES[q])},{p},{quepid_field(TITLES[p])},{g}" for q, p, g in JUDGED),
        None,
    ),
    "solr.jsonl": ([{"query": q, "title": t.split(" "), "label": [0, g, 3]} for q, t, g in PAIRS], None),
    "pandas.csv": ([("query", "title", "label"), *((q, str(t.split(" ")), str([g])) for q, t, g in PAIRS)], None),
}
WITH_IDS = {
    "comments.qrels": "# round two\n" + lines(f"{q} 0 {p} {g}" for q, p, g in JUDGED) + "#3 0 z 2\n",
    "qrels.tsv": [(q, 0, p, g) for q, p, g in JUDGED],
    "beir.tsv": [("query-id", "corpus-id", "score"), *JUDGED],
    "aliases.csv": [("qid", "doc_id", "rating"), *JUDGED],
    "ranx.json": GRADES,
    "quepid.csv": [("query", "docid", "rating"), ("zzz",), *((QUERIES[q], p, g) for q, p, g in JUDGED)],
    "ratings.json": {"queries": [{"query": QUERIES[q], "ratings": GRADES[q]} for q in GRADES]},
    "case.json": {
        "queries": [
            {"query_text": QUERIES[q], "ratings": [{"doc_id": p, "rating": g} for p, g in GRADES[q].items()]}
            for q in GRADES
        ]
    },
    "opensearch.json": opensearch_list(),
    "keyed.json": {
        "judgmentRatings": {each["query"]: each["ratings"] for each in opensearch_list()["judgmentRatings"]}
    },
    "reply.json": {"hits": {"hits": [{"_source": opensearch_list()}]}},
    "rre.json": {"index": "i", "topics": [{"query_groups": [rre_group(q) for q in GRADES]}]},
    "quepid_rre.json": {"id_field": "id", "queries": [rre_query(q) for q in GRADES]},
    "ranklib.txt": lines(f"# qid:{q}: {text}*1" for q, text in QUERIES.items())
    + lines(f"{g}\tqid:{q}\t1:0.5 # {p}\t{TITLES[p]}" for q, p, g in JUDGED),
    "quepid_ltr.txt": lines(f"{g} qid:{q} # {p} {QUERIES[q]}" for q, p, g in JUDGED),
    "letor.txt": lines(f"{g} qid:{q} 1:0.1 #docid = {p} inc = 1" for q, p, g in JUDGED),
}
RUNS = {
    "more_fields.run": "  # a comment\n" + lines(f"{q} Q0 {p} 0 {-r} my run" for q, p, r in RANKED),
    "msmarco.tsv": RANKED,
    "ranx.json": SCORES,
    "hits.jsonl": [{"qid": q, "_id": [p], "position": r} for q, p, r in RANKED],
    "snapshot.csv": "Snapshot Name,Snapshot Time,Case ID,Query Text,Doc ID,Doc Position\n"
    + lines(f"v1,today,4,{quepid_field(QUERIES[q])},{p},{r}" for q, p, r in RANKED),
}


@pytest.fixture
def run():
    return write(
        "run.csv", [("query_id", "query", "product_id", "rank"), *((q, QUERIES[q], p, r) for q, p, r in RANKED)]
    )


@pytest.fixture
def labels():
    rows = [(q, QUERIES[q], p, TITLES[p], g) for q, p, g in JUDGED]
    return write("labels.csv", [("query_id", "query", "product_id", "title", "label"), *rows])


@pytest.mark.parametrize("name", WITH_TITLES)
def test_labels_with_text_export_and_train_with_no_keys_and_keep_their_raters(name):
    content, rater = WITH_TITLES[name]
    assert exported(write(name, content)) == PAIRS == trained_on(name)
    rows = read_table(name, FOR_FIT).to_pylist()
    assert {row.get("rater") for row in rows if row["label"] not in (None, "")} == {rater}


@pytest.mark.parametrize("name", WITH_IDS)
def test_labels_with_ids_give_the_ndcg_of_ir_measures(run, name):
    assert ndcg(run, write(name, WITH_IDS[name])) == expected_ndcg()


@pytest.mark.parametrize("name", RUNS)
def test_runs_give_the_ndcg_of_ir_measures(labels, name):
    assert ndcg(write(name, RUNS[name]), labels) == expected_ndcg()


@pytest.mark.parametrize("name", ["ranklib.txt", "quepid_ltr.txt"])
def test_a_ranklib_list_gives_the_text_of_its_queries(name):
    collection = write("collection.tsv", lines(f"p{p}1\t{title}" for p, title in TITLES.items()))
    content = WITH_IDS[name]
    for p in TITLES:
        content = content.replace(f"# {p}", f"# p{p}1")
    assert exported(write(name, content), products=collection) == PAIRS


def test_queries_may_have_no_header(labels):
    topics, qrels = (
        write("topics.tsv", lines(map("\t".join, QUERIES.items()))),
        write("l.qrels", WITH_IDS["comments.qrels"]),
    )
    assert exported(qrels, queries=topics, products=labels) == PAIRS
    assert exported(qrels, queries=write("quoted.tsv", list(QUERIES.items())), products=labels) == PAIRS
    plain = write("queries.txt", "[new] sofa, red\n\ntext\n")
    assert read_table(plain, [Columns().either("query_id", "query")])["query"].to_pylist() == [
        "[new] sofa, red",
        "text",
    ]


def test_a_beir_folder_joins_its_texts_and_keeps_its_splits(run):
    write("beir/queries.jsonl", [{"_id": q, "text": text} for q, text in QUERIES.items()])
    corpus = [{"_id": p, "title": title, "text": "A good buy."} for p, title in TITLES.items()]
    write("beir/corpus.jsonl", [*corpus[:4], {"_id": "e", "title": "", "text": TITLES["e"]}])
    for split, rows in (("test", JUDGED[:3]), ("train", JUDGED[3:])):
        write(f"beir/qrels/{split}.tsv", [("query-id", "corpus-id", "score"), *rows])
    assert trained_on("beir") == PAIRS
    assert read_table(find_files("beir", "data"), FOR_FIT)["split"].to_pylist() == ["test"] * 3 + ["train"] * 2
    assert ndcg(run, "beir") == expected_ndcg({"1": GRADES["1"]}, {"1": SCORES["1"]})
    assert exported(write("l.qrels", "1 0 a 3\n1 0 c 0\n"), queries="beir", products="beir") == [PAIRS[0], PAIRS[2]]


def test_aliases_may_differ_between_the_files_that_train():
    write("parts/1.csv", [("Query Text", "Doc ID", "product_title", "rating"), ("sofa", "a", "Couch", 0)])
    write("parts/2.jsonl", [{"query": "sofa", "docid": "a", "title": "Couch", "label": 0}])
    pq.write_table(
        pa.table({"query": ["sofa"], "_id": ["b"], "title": ["Couch"], "relevance": [[1]]}), "parts/3.parquet"
    )
    assert trained_on("parts") == [("sofa", "Couch", 0), ("sofa", "Couch", 1)]


def test_own_names_and_keys_win_and_two_aliases_are_refused(run):
    rows = [(q, p, "x", g, 5) for q, p, g in JUDGED]
    for own in ("label", "grade"):
        assert ndcg(run, write("l.csv", [("qid", "product_id", "_id", own, "rating"), *rows])) == expected_ndcg()
    write("l.csv", [("qid", "docid", "_id", "verdict", "rating"), *rows])
    with pytest.raises(AutorelError, match=r"both 'docid' and '_id' could be the product_id.*columns\.product_id=NAME"):
        ndcg(run, "l.csv")
    assert ndcg(run, "l.csv", columns={"product_id": "docid", "label": "verdict"}) == expected_ndcg()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("l.json", {"judgements": [{"q": "sofa"}]}, "OpenSearch judgement list, a _rank_eval body"),
        ("l.json", [["sofa", "a", 1]], "OpenSearch judgement list, a _rank_eval body"),
        ("l.json", {"judgmentRatings": [{"query": "sofa"}]}, "judgement list, but lacks the key 'ratings'"),
        ("l.json", '{\n"query_doc_pairs": [\n', "not valid JSON"),
        ("l.json", [{"data": {"qid": 1, "docid": "a"}, "annotations": [annotation("choices", ["1", "2"])]}], r"1 \+ 2"),
        ("l.csv", [("query_id", "product_id", "label"), ("1", "a", 1), ("1",)], "line 3: 1 fields"),
        ("l.csv", [("query", "docid", "rating"), ("red sofa", "a")], "line 2: 2 fields"),
        ("l.txt", "1 qid:1 1:0.5\n", "line 1: a line of a RankLib list"),
        ("l.qrels", "1 0 a 1 extra\n", "line 1: 5 fields"),
    ],
)
def test_a_file_of_no_known_shape_gets_a_message(run, name, content, words):
    with pytest.raises(AutorelError, match=words):
        ndcg(run, write(name, content))


def test_fractional_labels_are_their_own_gains():
    rng = random.Random(0)
    grades = {f"q{q}": {f"p{p}": rng.randrange(2000) for p in range(15)} for q in range(20)}
    scores = {q: {p: rng.random() for p in products} for q, products in grades.items()}
    fractions = {q: {p: grade / 1000 for p, grade in products.items()} for q, products in grades.items()}
    result = library.compare(runs=[write("run.json", scores)], labels=write("l.json", fractions), relevant="0.5")
    assert result["runs"]["run"]["ndcg"] == expected_ndcg(grades, scores)
    precision = (ir_measures.P(rel=500) @ 10).calc_aggregate(grades, scores)
    assert result["runs"]["run"]["precision"] == pytest.approx(precision)
    for keys in ({"gains": [0, 1, 3]}, {"grades": ["0", "1", "2"]}):  # Neither may round them.
        with pytest.raises(AutorelError, match="grades="):
            ndcg("run.json", "l.json", **keys)
    with pytest.raises(AutorelError, match="Round the labels"):
        library.export("l.json", format="qrels", output="l.qrels")


@pytest.mark.parametrize("order", ["rank", "score"])
def test_a_query_with_no_results_scores_0(labels, order):
    rows = [(q, p, r if order == "rank" else -r) for q, p, r in RANKED[:3]]
    header, empty = ("query_id", "product_id", order), ("2", "", "")
    assert ndcg(write("a.csv", [header, empty, *rows]), labels) == expected_ndcg(scores={"1": SCORES["1"]})
    assert ndcg(write("a.csv", [header, empty, ("1", "", "")]), labels) == 0
    with pytest.raises(AutorelError, match="row 5 has no product_id"):
        ndcg(write("a.csv", [header, empty, *rows, ("1", "", 9)]), labels)


@pytest.mark.parametrize(
    ("format", "output", "keys"),
    [
        ("qrels", "out.qrels", {}),
        ("qrels", "out.tsv", {"gains": [0, 1, 3, 7]}),
        ("quepid", "out.csv", {"gains": [0, 0.01, 0.1, 1]}),
        ("quepid", "out.txt", {}),
        ("opensearch", "out.json.gz", {"gains": [0, 0.01, 0.1, 1]}),
        ("opensearch", "out.json", {"nested_limit": 5}),
        ("elasticsearch", "out.json", {"index": "shop"}),
        ("elasticsearch", "out", {"index": "shop", "field": "name"}),
    ],
)
def test_every_judgement_list_reads_back_to_the_same_grades(labels, format, output, keys):
    files = library.export(labels, format=format, output=output, **keys)["files"]
    assert len(files) == 1 + ("nested_limit" in keys)
    library.export(files, format="quepid", output="back.csv", **({"queries": labels} if format == "qrels" else {}))
    gains = keys.get("gains", range(4))
    rows = list(csv.reader(Path("back.csv").read_text().splitlines()))[1:]
    assert [(query, p, float(rating)) for query, p, rating in rows] == [(QUERIES[q], p, gains[g]) for q, p, g in JUDGED]


@pytest.mark.parametrize(
    "request_",
    [
        {"request": {"query": {"match": {"title": {"query": "red sofa", "operator": "and"}}}}},
        {"request": {"query": {"multi_match": {"query": "red sofa", "fields": ["title"]}}}},
        {"template_id": "t", "params": {"query_string": "red sofa"}},
    ],
)
def test_a_rank_eval_request_gives_its_query(labels, request_):
    body = {"requests": [{"id": "x", "ratings": [{"_index": "i", "_id": "a", "rating": 3}], **request_}]}
    assert exported(write("body.json", body), products=labels) == PAIRS[:1]


def test_a_rank_eval_body_without_query_ids_matches_runs_by_text(run):
    library.export(write("l.csv", WITH_IDS["quepid.csv"]), format="elasticsearch", index="shop", output="body.json")
    assert ndcg(run, "body.json") == expected_ndcg()


def test_a_qrels_export_never_writes_a_comment():
    with pytest.raises(AutorelError, match="starts a comment"):
        library.export(write("l.csv", [("qid", "docid", "label"), ("#1", "a", 1)]), format="qrels", output="l.qrels")


def test_a_json_object_may_be_one_long_line_and_gzipped(run):
    padded = GRADES | {"1": GRADES["1"] | {f"{number:0>500}": 0 for number in range(9000)}}
    Path("l.json.gz").write_bytes(gzip.compress(json.dumps(padded).encode()))
    assert ndcg(run, "l.json.gz") == expected_ndcg()


def test_annotate_and_review_read_aliases_and_known_grades_from_a_book(workdir):
    rows = [("Query Text", "Doc ID", "product_name"), ("red sofa", "a", TITLES["a"]), ("red sofa", "z", "Red rug")]
    pair = {"query_text": "red sofa", "doc_id": "a", "document_fields": {"title": TITLES["a"]}}
    known = write("book.json", {"query_doc_pairs": [pair | {"judgements": [{"rating": "Close"}]}]})
    library.annotate(write("pairs.csv", rows), output="graded.parquet", known=known, workdir=workdir, device="cpu")
    first, second = pq.read_table("graded.parquet").to_pylist()
    assert (first["Doc ID"], first["grade"], first["stage"]) == ("a", "Close", "human")
    assert second["stage"].startswith("minilm")
    library.review("pairs.csv", output="queue.parquet", workdir=workdir)
    assert sorted(pq.read_table("queue.parquet")["product_id"].to_pylist()) == ["a", "z"]
