"""Data frames as people really have them give the same result as the same table in a file."""

from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import autorel as package

TEXTS = ["query", "title"]
CLEAN = pd.DataFrame(
    {
        "query": [f"oak desk {row // 4}" for row in range(24)],
        "query_id": [row // 4 for row in range(24)],
        "product_id": range(100, 124),
        "title": [f"Desk {row}" for row in range(24)],
        "label": [row * 7 % 3 for row in range(24)],
        "score": [row * 5 % 11 / 2 for row in range(24)],
    }
)


def in_polars(frame):
    return pl.from_pandas(frame).with_columns(
        pl.col("query").cast(pl.Enum(frame["query"].unique().tolist())),
        pl.col("title").cast(pl.Categorical),
        tags=pl.lit(["a", "b"]),
    )


FORMS = {
    "categorical": lambda frame: frame.astype("category"),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow-backed": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "mixed": lambda frame: frame.assign(product_id=[str(n) if n % 2 else n for n in frame["product_id"]]),
    "float ids": lambda frame: frame.astype({"product_id": float}).assign(parent_id=float("nan")),
    "named index": lambda frame: frame.set_index(["query", "product_id"]),
    "index and column": lambda frame: frame.set_index("query", drop=False),
    "repeated index": lambda frame: frame.set_axis(["x"] * len(frame)),
    "odd columns": lambda frame: frame.join(pd.DataFrame({0: 1j, (1, 2): pd.arrays.SparseArray([0] * len(frame))})),
    "polars": in_polars,
    "string views": lambda frame: pa.table(in_polars(frame)),
    "record batch": pa.RecordBatch.from_pandas,
}


@pytest.mark.parametrize("form", FORMS)
def test_compare_and_export_read_a_frame_like_a_file(form):
    CLEAN.to_csv("clean.csv", index=False)
    frame = FORMS[form](CLEAN)
    assert package.compare({"run": frame}, frame, k=3) == package.compare({"run": "clean.csv"}, "clean.csv", k=3)
    package.export(frame, format="qrels", output="frame.qrels")
    package.export("clean.csv", format="qrels", output="file.qrels")
    assert Path("frame.qrels").read_text() == Path("file.qrels").read_text()


def test_annotate_and_review_read_a_frame_like_a_file(workdir):
    pairs = CLEAN.drop(columns=["label", "score"])
    pairs.to_csv("pairs.csv", index=False)
    package.annotate("pairs.csv", workdir=workdir, output="file.parquet")
    graded = pd.read_parquet("file.parquet").astype({"product_id": int})
    annotator = package.Annotator.load(workdir)

    def queue(table):
        picked = package.review(table, workdir=workdir, output="queue.csv", size=5).tables["queue"]
        Path("queue.csv").unlink()
        return picked.select(TEXTS).to_pylist()

    expected = queue("file.parquet")
    for number, (name, form) in enumerate(FORMS.items()):
        package.annotate(form(pairs), workdir=workdir, output=f"{number}.parquet")
        for table in (pq.read_table(f"{number}.parquet"), annotator.annotate(form(pairs))):
            assert pa.array(table["grade"]).to_pylist() == list(graded["grade"]), name
        assert queue(form(graded)) == expected, name


def test_an_id_that_is_nan_is_missing():
    frame = CLEAN.astype({"product_id": float})
    frame.loc[0, "product_id"] = float("nan")
    frame.astype({"product_id": "Int64"}).to_csv("file.csv", index=False)
    for table in ("file.csv", frame, pl.from_pandas(frame, nan_to_null=False)):
        with pytest.raises(package.AutorelError, match="row 1 has no product_id"):
            package.compare({"run": table}, CLEAN)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pl.from_pandas(CLEAN).lazy(), r"collect\(\)"),
        (pa.table(CLEAN).to_reader(), r"read_all\(\)"),
        (CLEAN["query"], "must be a pandas, Polars or Arrow table"),
        (pd.concat([CLEAN, CLEAN["query"]], axis=1), "2 columns are called 'query'"),
        (CLEAN.set_axis(range(6), axis=1), "it has '0', '1'"),
    ],
    ids=["lazy", "stream", "series", "repeated name", "numbered columns"],
)
def test_a_frame_that_cannot_be_read_is_refused(table, message):
    with pytest.raises(package.AutorelError, match=message):
        package.compare({"run": table}, CLEAN)
