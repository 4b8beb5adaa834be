import csv
import shutil
import subprocess
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from autorel.tables.columns import Columns
from autorel.tables.reading import read_table
from autorel.tables.writing import write_table

NEEDS = Columns().needs("query", "title")
FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(1)", " =1+1", "a;=1+1;", "a\n=1+1;", 'a;"=1+1";']
TEXT = st.text(st.sampled_from(list("\",;\t\r\n''=-+ 3a")), max_size=6)


def table_of(titles, name="extra"):
    return pa.table({"query": ["q"] * len(titles), "title": titles, name: ["1"] * len(titles)})


def test_formulas_are_guarded_and_counted_and_numbers_are_not(capsys):
    titles = ["=1+1", "-3", "+1.5e3", "-0,5", "-3 lamps", "'=x", "'tis", "a;=b", "a-b"]
    write_table(table_of(titles, "@id"), "out.csv", guard=True)
    assert "Guarded 5 cells of out.csv" in capsys.readouterr().out
    with Path("out.csv").open(newline="") as stream:
        header, *rows = csv.reader(stream)
    assert header == ["query", "title", "'@id"]
    assert [row[1] for row in rows] == ["'=1+1", "-3", "+1.5e3", "-0,5", "'-3 lamps", "''=x", "'tis", "a;'=b", "a-b"]


def test_a_file_with_nothing_to_guard_is_the_same_either_way(capsys):
    table = table_of(["lamp, tall", "-3"]).append_column("score", [[-1.5, float("nan")]])
    write_table(table, "guarded.csv", guard=True)
    write_table(table, "exact.csv")
    assert not capsys.readouterr().out
    assert Path("guarded.csv").read_bytes() == Path("exact.csv").read_bytes()


@pytest.mark.parametrize("name", ["t.csv", "t.tsv"])
@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(titles=st.lists(TEXT, min_size=1, max_size=12), header=st.sampled_from(["x", "=x", "'=x"]), guard=st.booleans())
def test_a_file_reads_back_as_it_was_written(name, titles, header, guard):
    write_table(table := table_of(titles, header), name, guard=guard)
    assert read_table(name, NEEDS) == table


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
def test_a_users_own_apostrophe_stays(quoting):
    with Path("own.csv").open("w", newline="") as stream:
        csv.writer(stream, quoting=quoting).writerows([["query", "title"], ["q", "'=x"], ["a, b", "'=x, y"]])
    assert read_table("own.csv", NEEDS)["title"].to_pylist() == ["'=x", "'=x, y"]


@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
@pytest.mark.parametrize("separators", ["59", "9/44/59"], ids=["semicolons", "tabs, commas and semicolons"])
def test_libreoffice_runs_no_guarded_cell(separators):
    table = table_of([*FORMULAS, "a,=1+1,", "a\t=1+1\t"])
    names = {"exact.csv": False, "commas.csv": True, "tabs.tsv": True}
    for name, guard in names.items():
        write_table(table, name, guard=guard)
    profile = f"-env:UserInstallation={Path('profile').absolute().as_uri()}"
    options = ["--headless", f"--infilter=CSV:{separators},34,76", "--convert-to", "xlsx"]
    subprocess.run(["soffice", profile, *options, *names], check=True, capture_output=True)
    for name, guard in names.items():
        sheet = openpyxl.load_workbook(Path(name).with_suffix(".xlsx")).active
        assert any(cell.data_type == "f" for row in sheet.rows for cell in row) != guard
