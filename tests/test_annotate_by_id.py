"""``annotate`` on pairs that have only ids."""

import json

import pandas as pd
import pytest

import autorel as api
from autorel.data.demo import generate

ANSWERS = ["grade", "confidence", "stage"]


@pytest.fixture
def pairs(workdir):
    pairs = generate(5).to_pandas().drop(columns="label")
    pairs["product_id"] = [f"{code:03}" for code in pairs["title"].factorize()[0]]
    pairs[["query_id", "query"]].drop_duplicates().to_csv("queries.csv", index=False)
    pairs[["product_id", "title"]].drop_duplicates()[::-1].assign(shelf="top").to_csv("products.csv", index=False)
    return pairs


def test_a_job_joins_each_chunk_and_gives_reasons(autorel, pairs):
    ids = pd.concat([pairs[["query_id", "product_id"]], pairs[["query_id"]][:1].assign(product_id="7")])
    ids.to_csv("ids.csv", index=False)
    keys = ("workdir=work", "input=ids.csv", "queries=queries.csv", "products=products.csv")
    assert "product_id '7'" in autorel("annotate", *keys, "output=out.parquet", "chunk_rows=16")
    made, expected = pd.read_parquet("out.parquet"), api.annotate(pairs, workdir="work")
    columns = ["query", "title", *ANSWERS]
    pd.testing.assert_frame_equal(made[columns][:-1], expected[columns], check_dtype=False)
    assert (made["shelf"][0], made["reason"].iloc[-1]) == ("top", "no title")
    assert "Nothing was written" in autorel("annotate", *keys, "dry_run=true")


def test_a_frame_and_known_grades_use_the_remembered_tables(pairs, workdir):
    path = workdir / "project.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"queries": "queries.csv", "products": "products.csv"}))
    ids = pairs[["query_id", "product_id"]]
    assert api.annotate(ids, workdir="work")[ANSWERS].equals(api.annotate(pairs, workdir="work")[ANSWERS])
    made = api.annotate(ids, workdir="work", known=ids[:2].assign(label=["Exact", "Close"]))
    assert made[["grade", "stage"]][:2].to_numpy().tolist() == [["Exact", "human"], ["Close", "human"]]


def test_a_lookup_is_never_overwritten(refusal, pairs):
    pairs.to_csv("pairs.csv", index=False)
    assert "products.csv" in refusal(
        "annotate", "workdir=work", "input=pairs.csv", "products=products.csv", "output=products.csv"
    )
