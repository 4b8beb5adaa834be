import functools
import hashlib
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from autorel import AutorelError
from autorel.data import public
from autorel.data.grades import Scale, infer_scale
from autorel.data.labels import read_ratings, to_labelled
from autorel.data.splits import assign_splits
from autorel.tables.columns import Columns
from autorel.tables.text import query_hashes

QUERIES = [f"query {number}" for number in range(2000)]


def test_splits_follow_the_query_alone():
    splits = assign_splits(QUERIES, None)
    np.testing.assert_allclose(np.bincount(splits) / 2000, [0.7, 0.15, 0.15], atol=0.03)
    assert assign_splits([f" {query.upper()}" for query in QUERIES[::-7]], None).tolist() == splits[::-7].tolist()
    expected = int.from_bytes(hashlib.blake2b(b"red sofa", digest_size=8).digest(), "little")
    assert query_hashes(["Red  SOFA"]).tolist() == [expected]


def labelled(**columns):
    table = pa.table({"query": ["oak", "oak", "elm", "elm"], "title": list("abcd"), "label": [0, 1, 1, 0]} | columns)
    return to_labelled(table, Columns(), None, [], "f").table


def test_titles_in_lists_are_not_taken_for_one_title():
    assert labelled(title=[["a", "b"], ["c"], ["d"], ["e"]])["title"].to_pylist() == ["a b", "c", "d", "e"]
    with pytest.raises(AutorelError, match="'a b' in every row"):
        labelled(title=[["a", "b"]] * 4)


def test_a_column_of_raw_bytes_is_not_kept():
    assert "column:key" not in labelled(key=pa.array([b"\xff\xfe"] * 4, pa.binary(2))).column_names


def test_an_average_needs_no_leading_zero():
    assert labelled(label=[".25", "1", "0", ",75"])["label"].to_pylist() == [0, 1, 0, 1]


def test_a_stated_split_is_honoured_and_must_keep_queries_whole():
    assert assign_splits(["a", "b", "c", "A"], ["Test", "train", "calibration", ""]).tolist() == [2, 0, 1, 2]
    with pytest.raises(AutorelError, match="both the train and the test"):
        assign_splits(["a", "A"], ["train", "test"])


@pytest.mark.parametrize(
    ("labels", "names", "indices"),
    [
        (["3", "3.0", "3,0", " 10", "-1"], ("-1", "3", "10"), [1, 1, 1, 2, 0]),
        (["exact ", "Substitute"], ("Irrelevant", "Complement", "Substitute", "Exact"), [3, 2]),
        (["Partial", "IRRELEVANT", ""], ("Irrelevant", "Partial", "Exact"), [1, 0, -1]),
    ],
)
def test_scales_are_inferred(labels, names, indices):
    scale = infer_scale(labels, "f")
    assert (scale.names, scale.encode(labels, "f").tolist()) == (names, indices)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1", "2.33", "3", "99"], "are 99"),
        (["Good", "Bad"], "grades="),
        (["1"], "only the grade '1'"),
        (["0", "1"] * 99 + ["11"], "11"),
        (["0", "1", "2", "99"] * 20, "20 of the labels are 99"),
    ],
)
def test_a_doubtful_scale_is_not_guessed(labels, message):
    with pytest.raises(AutorelError, match=message):
        infer_scale(labels, "f")


def test_ratings_merge_to_their_lower_median(capsys):
    rows = [("q", "p1", "x", "Bad", "Good"), ("q", "p2", "x", "Good", "Unsure"), ("q", "p2", "X", "Bad", "good")]
    rows += [("q", "p3", "z", "unsure", ""), ("", "p4", "z", "Bad", "Bad")]
    table = pa.table(list(zip(*rows, strict=True)), ["query", "product_id", "title", "r1", "r2"])
    merged = to_labelled(table, Columns(label=["r1", "r2"]), Scale(("Bad", "Fair", "Good")), ["Unsure"], "f").table
    assert merged.select(["label", "rater_pairs", "agreeing_pairs"]).to_pydict() == {
        "label": [0, 2],
        "rater_pairs": [1, 3],
        "agreeing_pairs": [0, 1],
    }
    said = capsys.readouterr().out
    assert all(part in said for part in ("'Unsure'", "no query or title", "no grade"))


def annotated(stages):
    """People grade every query's first product 2. A model grades it 0 twice, and a second product 1."""
    rows = [(query, "first", 2, stages[0]) for query in QUERIES[:100]]
    rows += [(query, *row, stages[1]) for query in QUERIES[:100] for row in (("first", 0), ("first", 0), ("second", 1))]
    return pa.table(list(zip(*rows, strict=True)), ["query", "title", "grade", "stage"])


@pytest.mark.parametrize("people", ["human", None])
def test_a_models_grades_neither_outvote_people_nor_test_a_stage(people):
    labelled = to_labelled(annotated([people, "minilm"]), Columns(label="grade"), None, [], "f")
    rows = labelled.table.to_pylist()
    assert [(row["label"], row["rater_pairs"]) for row in rows if row["title"] == "first"] == [(2, 0)] * 100
    assert {row["split"] for row in rows if row["title"] == "second"} == {"train"}


def test_a_later_grade_from_people_displaces_only_a_models():
    labelled = to_labelled(annotated(["human", "minilm"]), Columns(label="grade"), None, [], "f")
    left = labelled.overruled_on(QUERIES[:100] * 2, ["first"] * 100 + ["second"] * 100).table
    assert left["title"].to_pylist() == ["first"] * 100


def test_known_grades_are_never_a_models():
    columns, scale = Columns(label="grade"), Scale(("0", "1", "2"))
    ratings = read_ratings(annotated(["human", "minilm"]), columns, scale, [], "f")
    assert ratings.ravel().tolist() == [2] * 100 + [-1] * 300
    with pytest.raises(AutorelError, match="only a model's grades"):
        read_ratings(annotated(["minilm", "minilm"]), columns, scale, [], "f")


def test_a_grade_stays_with_the_title_that_its_rater_saw():
    table = pa.table({"query": ["desk"] * 2, "product_id": ["a"] * 2, "title": ["Mesa", "Desk"], "label": [0, 1]})
    labelled = to_labelled(table, Columns(), None, [], "f").table
    assert labelled.select(["title", "label"]).to_pydict() == {"title": ["Mesa", "Desk"], "label": [0, 1]}


def test_one_title_for_all_rows_is_not_trained_on():
    table = pa.table({"query": QUERIES[:4], "Title": ["Grade a result"] * 4, "label": [0, 1, 0, 1]})
    with pytest.raises(AutorelError, match="'Grade a result' in every row"):
        to_labelled(table, Columns(), None, [], "f")


def test_esci_joins_on_locale_and_keeps_its_test_set():
    count = 300
    examples = {
        "query": [*QUERIES[:count], "consulta", QUERIES[0].upper()],
        "query_id": range(count + 2),
        "product_id": ["B1"] * (count + 2),
        "product_locale": ["us"] * count + ["es", "us"],
        "esci_label": ["E", "S", "C", "I"] * (count // 4) + ["E", "E"],
        "split": ["test"] * 100 + ["train"] * (count - 98),
    }
    products = {"product_id": ["B1", "B1"], "product_locale": ["es", "us"], "product_title": ["silla", "chair"]}
    products |= {"product_brand": ["x", None], "product_color": [None, "red"]}
    for name, table in zip(public.ESCI_SHA256, (examples, products), strict=True):
        pq.write_table(pa.table(table), name)
    labelled = to_labelled(public.read_esci(".", "us"), Columns(), None, [], "esci")
    assert set(labelled.table["title"].to_pylist()) == {"chair"}
    assert labelled.table["label"].to_pylist() == [3, 2, 1, 0] * 75
    assert labelled.rows("test")["query"].to_pylist() == QUERIES[:100]
    assert 15 < len(labelled.rows("calibration")) < 50
    assert public.read_esci(".", "es")["title"].to_pylist() == ["silla"]


def test_wands_is_downloaded_with_a_checksum(monkeypatch, tmp_path):
    files = {
        "label.csv": "id\tquery_id\tproduct_id\tlabel\n0\t0\t7\tPartial\n",
        "query.csv": 'query_id\tquery\tquery_class\n0\t"fawkes 36"" blue vanity"\tVanities\n',
        "product.csv": "product_id\tproduct_name\tproduct_class\n7\tblue, wide vanity\tVanities\n",
    }
    for name, content in files.items():
        Path(name).write_text(content)
    expected = [('fawkes 36" blue vanity', "blue, wide vanity", "Partial")]
    with HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setattr(public, "WANDS_URL", f"http://127.0.0.1:{server.server_port}/")
        with pytest.raises(AutorelError, match="SHA256"):
            public.read_wands(None)
        sums = {name: hashlib.sha256(content.encode()).hexdigest() for name, content in files.items()}
        monkeypatch.setattr(public, "WANDS_SHA256", sums)
        for folder in (None, "."):
            assert [(r["query"], r["title"], r["label"]) for r in public.read_wands(folder).to_pylist()] == expected
        server.shutdown()
