import gzip
import json
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autorel import AutorelError
from autorel.data.columns import Columns
from autorel.data.reading import read_table
from autorel.data.writing import check_fits, write_table

NEEDS = Columns().needs("query", "title")
PAIRS = (["null", "NA"], ['27" monitor', "lamp, tall"])
TEXT = st.text(st.characters(codec="utf-8") | st.sampled_from(list("\",;\t\r\n'\\= |#")), max_size=12)


def read(content, name="pairs.csv", encoding="utf-8"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(name, NEEDS, encoding)


@pytest.mark.parametrize(
    "content",
    [
        'query,title\nnull,27" monitor\nNA,"lamp, tall"',
        '\ufeff Query ;TITLE\r\nnull;"27"" monitor"\r\n\r\n;\r\nNA;lamp, tall\n',
        'query\ttitle\rnull\t27" monitor\r   \rNA\tlamp, tall\r',
        'My export,\n,\nquery,title\nnull,27" monitor\nNA,"lamp, tall"\n',
        'Exported 3 May, by the team\n\nquery\ttitle\nnull\t27" monitor\nNA\tlamp, tall\n',
        'sep=;\nquery;title\nnull;27" monitor\nNA;lamp, tall\n',
        'query, title\nnull, "27"" monitor"\nNA, "lamp, tall"\n',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(content):
    assert Columns().pairs(read(content)) == PAIRS


def test_only_a_well_formed_quoted_field_loses_its_quotes():
    titles = ['"Best" lamp', '"open', '"fawkes 36"" blue vanity"', 'a "b" c']
    table = read("query\ttitle\tid\n" + "".join(f"q\t{title}\t007\n" for title in titles), "pairs.tsv")
    assert table["title"].to_pylist() == ['"Best" lamp', '"open', 'fawkes 36" blue vanity', 'a "b" c']
    assert set(table["id"].to_pylist()) == {"007"}


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ('query\ttitle\nq\t"big\nq\tscreen 27"\n', "a.tsv", "lines 2 to 3"),
        ("query,title\na,b\na,b,c\n", "a.csv", "line 3: 3 fields"),
        ("query,title\na,b\nc,caf\xe9\n".encode("cp1252"), "a.csv", "line 3.*encoding="),
        ('{"query": "a", "title": "b"}\n{"query": ', "a.jsonl", "line 2"),
        ("search,title\na,b\n", "a.csv", "no column 'query'.*columns.query"),
        ("search,name\na,b\n", "a.csv", "'query', no column 'title'.*columns.query=NAME columns.title=NAME"),
        ("", "a.csv", "empty"),
        ("query,title\n", "a.parquet", "damaged"),
        ("query,title\n", "a.xlsx", "damaged"),
        (gzip.compress(b"query,title\na,b\n" * 99)[:-20], "a.csv.gz", "damaged"),
        ("query,title\na," + "b" * 1_000_001, "a.csv", "row 1.*1,000,000"),
        ("query,title\na," + "b" * 5_000_000, "a.csv", "line 2.*4,000,000"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_its_place(content, name, message):
    with pytest.raises(AutorelError, match=message):
        read(content, name)


def test_another_encoding_is_read_when_named():
    assert read("query\ttitle\ncafé\t椅子\n".encode("utf-16"), encoding="utf-16")["title"].to_pylist() == ["椅子"]


@pytest.mark.parametrize("as_array", [True, False])
def test_json_values_come_back_unchanged(as_array):
    rows = [
        {"query": "a", "title": "2020-01-01", "id": "007", "big": 2**70, "tags": ["x", {"y": 1}], "price": 1.5},
        {"query": "b", "title": "c", "id": 7, "big": 1, "tags": None, "price": 0.1},
    ]
    write_table(read(json.dumps(rows) if as_array else "\n".join(map(json.dumps, rows)), "in.json"), "out.jsonl")
    assert [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()] == rows


@pytest.mark.parametrize("extension", ["csv", "tsv", "jsonl", "json", "parquet", "xlsx", "csv.gz"])
@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(rows=st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5))
def test_any_text_survives_a_round_trip(extension, rows):
    table = pa.table([*zip(*rows, strict=True), ["007"] * len(rows)], ["query", "title", "id"])
    write_table(table, f"t.{extension}")
    back = read_table(f"t.{extension}", NEEDS).to_pylist()
    assert [{key: value or "" for key, value in row.items()} for row in back] == table.to_pylist()


def test_a_sheet_holds_text_and_never_formulas():
    titles = ["=1+1", "<r>x</r>", "http://example.com", "007"]
    write_table(pa.table({"query": ["q"] * 4, "title": titles, "id": [2**60] * 4}), "t.xlsx")
    cells = [(row[1].value, row[1].data_type, row[2].value) for row in openpyxl.load_workbook("t.xlsx").active.rows]
    assert cells[1:] == [(title, "s", str(2**60)) for title in titles]
    with pytest.raises(AutorelError, match="1,048,575 rows"):
        check_fits(pa.table({"a": [1, 2]}), 1_048_574, "t.xlsx")


def test_a_folder_joins_files_whose_columns_differ():
    Path("in").mkdir()
    read("Query,title,id\na,b,007\n", "in/1.csv")
    read('{"title": "d", "query": "c", "id": 8, "extra": true}', "in/2.jsonl")
    Path("in/.hidden.csv").write_text("junk")
    rows = [list(row.values()) for row in read_table("in", NEEDS).to_pylist()]
    assert rows == [["a", "b", "007", None], ["c", "d", "8", True]]
