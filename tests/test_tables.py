import csv
import gzip
import io
import json
import math
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autorel import AutorelError
from autorel.settings.values import parse_value
from autorel.tables import delimited
from autorel.tables.cells import to_numbers
from autorel.tables.columns import Columns
from autorel.tables.files import File
from autorel.tables.frames import as_texts
from autorel.tables.reading import read_batches, read_table
from autorel.tables.writing import check_fits, check_writable, write_table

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


def test_rows_read_the_same_wherever_a_block_of_text_ends(monkeypatch):
    titles = ["a", '"Best" lamp', "oak\r\ndesk", '27" tv', "x, y", '"open'] * 3
    rows = "".join(f'q,"{title}",1\r\n' if "," in title or "\n" in title else f"q,{title},1\r\n" for title in titles)
    for size in range(20, 45):
        monkeypatch.setattr(delimited, "MAX_ROW", size)
        assert read("query,title,id\r\n" + rows)["title"].to_pylist() == titles
        with pytest.raises(AutorelError, match="line 23: 1 fields"):
            read("query,title,id\r\n" + rows + "end")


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


def test_a_byte_order_mark_is_written_on_request():
    write_table(pa.table({"query": ["café"]}), "t.csv", bom=True)
    assert Path("t.csv").read_bytes() == "query\r\ncafé\r\n".encode("utf-8-sig")


def test_text_that_lacks_the_mark_of_utf_16_is_refused():
    with pytest.raises(AutorelError, match="line 1: the text is not utf-16"):
        read("query,title\na,b\n", encoding="utf-16")


@pytest.mark.parametrize("header", ['"query"\t"title"', "query;title", '"query"|"title"'])
def test_a_header_is_found_in_a_file_without_a_tables_extension(header):
    row = header.replace("query", "oak").replace("title", "desk")
    Path("queries.txt").write_text(f"{header}\n{row}\n")
    assert read_table("queries.txt", Columns().needs("query")).to_pylist() == [{"query": "oak", "title": "desk"}]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(TEXT, min_size=1, max_size=4))
def test_a_row_with_every_field_in_quotes_is_split(fields):
    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(fields)
    assert delimited.split_row(line.getvalue().removesuffix("\r\n"), ",") == fields


@pytest.mark.parametrize("extension", ["csv", "xlsx"])
def test_bytes_and_far_dates_are_written_as_text(extension):
    far = pa.array([3_000_000, 0], pa.date32())
    write_table(pa.table({"query": [b"oak", b"\xff"], "title": far}), f"t.{extension}")
    assert Columns().pairs(read_table(f"t.{extension}", NEEDS)) == (["oak", "\\xff"], ["10183-09-21", "1970-01-01"])


@pytest.mark.parametrize("column", [pa.array([[0.125] * 5000]), pa.array(["z" * 40_000]).dictionary_encode()])
def test_no_cell_of_a_sheet_is_cut(column):
    with pytest.raises(AutorelError, match="32,767 characters, and row 1"):
        write_table(pa.table({"a": column}), "t.xlsx")


def test_a_json_column_of_numbers_and_text_gives_plain_text():
    table = read('{"query": "a", "title": "b", "id": 7}\n{"query": "a", "title": "c", "id": "A7"}', "in.jsonl")
    assert as_texts(table["id"]) == ["7", "A7"]


def test_rows_can_be_taken_from_parquet_with_string_views():
    write_table(pa.table({"query": pa.array(["a", "b"], pa.string_view()), "title": ["c", "d"]}), "t.parquet")
    assert read_table("t.parquet", NEEDS).take([1]).to_pylist() == [{"query": "b", "title": "d"}]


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


@pytest.mark.parametrize(
    "rows",
    [
        'tv,"Best TV,3\ntv,Soundbar,1\ntv,Cable,0\ntv,Samsung 55",2\ntv,Remote,1\n',
        'tv,"Best TV,3\r\n\r\ntv,Samsung 55",2',
        'tv,"Best TV, 3\ntv, Samsung 55", 2\n',
        '"a, b","Best TV,3\ntv,the best",2\n',
    ],
)
def test_a_stray_quote_swallows_no_rows(rows):
    with pytest.raises(AutorelError, match="line 2 is ambiguous"):
        read("query,title,label\n" + rows)


@pytest.mark.parametrize(
    ("title", "end"), [("oak\ndesk", "\n"), ("oak\ndesk, wide", "\n"), ("oak\r\ndesk", "\r\n"), ("a\nb,27", "\r\n")]
)
def test_a_quoted_line_break_is_read(title, end):
    assert read(f'query,title{end}q,"{title}"{end}r,s{end}')["title"].to_pylist() == [title, "s"]


@pytest.mark.parametrize("extension", ["csv", "tsv", "xlsx", "json", "jsonl", "parquet"])
def test_an_empty_row_can_keep_its_place(extension):
    write_table(
        pa.table({"query": [None, "a", None, None, "b"], "title": [None, "c", None, None, "d"]}), f"t.{extension}"
    )
    (table,) = read_batches(File.at(f"t.{extension}"), NEEDS, keep_empty=True)
    assert Columns().pairs(table)[0] == ["", "a", "", "", "b"]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("query,title\na,b\n\n,\nc,d\n,\n\n", "a.csv"),
        ('{"query": "a", "title": "b"}\n\n{}\n{"query": "c", "title": "d"}\n\n', "a.jsonl"),
    ],
)
def test_blank_lines_and_padding_are_no_rows(content, name):
    assert Columns().pairs(read(content, name))[0] == ["a", "c"]
    (table,) = read_batches(File.at(name), NEEDS, keep_empty=True)
    assert Columns().pairs(table)[0] == ["a", "", "c"]


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["1,000", "0,5"], [1, 0.5]),
        (["0,125", "2"], [0.125, 2]),
        (["1,000", "0.5"], [1000, 0.5]),
        (["1,000", "1,000,000"], [1000, 1e6]),
        (["1.000", "2,5", "1.234,5"], [1000, 2.5, 1234.5]),
        (["1\u202f000", "-1'000.5"], [1000, -1000.5]),
        (["1.000", "2.500"], [1, 2.5]),
        (["1.234", "2", "-1e-3", "+.5", "-inf", ""], [1.234, 2, -0.001, 0.5, -math.inf, math.nan]),
    ],
)
def test_a_column_decides_what_its_commas_and_points_mean(texts, numbers):
    assert to_numbers(pa.array(texts), "rank").tolist() == pytest.approx(numbers, nan_ok=True)


@pytest.mark.parametrize("texts", [["1,000", "30"], ["1.000", "30"], ["1,234"], ["0,5", "0.5"], ["1,00,0"], ["high"]])
def test_an_unclear_number_is_refused(texts):
    with pytest.raises(AutorelError, match=f"rank.*{texts[0]}"):
        to_numbers(pa.array(texts), "rank")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize(
    ("value", "message"),
    [("[" * 200 + "]" * 200, "100 levels"), ("[" * 100_000 + "]" * 100_000, "100 levels"), ("9" * 5000, "digits")],
    ids=["deep", "deeper", "long number"],
)
def test_json_past_a_limit_is_refused(name, value, message):
    record = f'{{"query": "a", "title": "b", "x": {value}}}'
    with pytest.raises(AutorelError, match=message):
        read(f"[{record}]" if name == "a.json" else record, name)


def test_a_table_that_is_too_wide_or_mostly_empty_is_refused():
    with pytest.raises(AutorelError, match="100,000 columns"):
        read("query,title" + ",x" * 100_000)
    with pytest.raises(AutorelError, match="5,002 keys"):
        read("\n".join(json.dumps({"query": "a", "title": "b", str(key): 1}) for key in range(5000)), "a.jsonl")
    with pytest.raises(AutorelError, match="16,384 columns"):
        check_fits(pa.table([pa.nulls(0)] * 16_385, ["x"] * 16_385), 0, "t.xlsx")


def test_the_last_cell_of_a_sheet_costs_no_memory():
    """Filling the sheet up to that cell would take 550 GB."""
    with xlsxwriter.Workbook("far.xlsx") as book:
        pairs, notes = book.add_worksheet(), book.add_worksheet()
        for row, values in {0: ["query", "title"], 1: ["a", "b"], 3: ["c", "d"]}.items():
            pairs.write_row(row, 30, values)
        pairs.write("XFD2", "note")
        notes.write("A1", "first")
        notes.write("XFD1048576", "last")
        pairs.write_blank("XFD1048576", None, book.add_format({"bold": True}))
    (table,) = read_batches(File.at("far.xlsx"), NEEDS, keep_empty=True)
    assert table.to_pydict() == {"query": ["a", None, "c"], "title": ["b", None, "d"], "": ["note", None, None]}


def test_long_and_odd_arguments_are_taken_as_typed():
    grades = [f"{name} соответствует поисковому запросу" for name in ("Не", "Слабо", "Частично", "Почти", "Точно")]  # noqa: RUF001
    assert parse_value("grades", f"[{','.join(grades)}]") == grades
    assert read("query,title\na,b\n", "~nobody's 100%.csv")["title"].to_pylist() == ["b"]


@pytest.mark.parametrize("flags", [[], ["--multirun"]])
@pytest.mark.parametrize("value", ["9" * 5000, "[" * 2000 + "]" * 2000], ids=["long number", "deep list"])
def test_a_value_that_python_cannot_parse_is_refused(refusal, flags, value):
    assert "seed=" in refusal("train", *flags, f"seed={value}")


@pytest.mark.parametrize("output", ["folder.csv", "file/out.csv", "я" * 200 + ".csv"], ids=["folder", "file", "long"])
def test_an_output_that_cannot_be_written_is_refused_early(output):
    Path("folder.csv").mkdir()
    Path("file").write_text("kept")
    with pytest.raises(AutorelError, match=output):
        check_writable(output)
    for good in ("file", "new/out.csv"):
        check_writable(good)
    assert sorted(map(str, Path().rglob("*"))) == ["file", "folder.csv"]
    assert Path("file").read_text() == "kept"
