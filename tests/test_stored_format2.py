"""`stored/format2` was written by format 2. It must keep opening and answering alike, so never remake it.

It has two column judges that were fitted on generated grades, their known-grades model, and one graded audit.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from test_stored_format import assert_same_answers

import autorel as api


@pytest.fixture(autouse=True)
def stored(in_a_scratch_folder):
    shutil.copytree(Path(__file__).parent / "stored/format2", ".", dirs_exist_ok=True)


@pytest.mark.parametrize(("keys", "expected"), [([], "expected.csv"), (["known=known.csv"], "expected_known.csv")])
def test_the_cascade_answers_alike(autorel, keys, expected):
    autorel("annotate", "workdir=work", "input=pairs.csv", "output=now.csv", *keys)
    assert_same_answers("now.csv", expected)


def test_the_audit_corrects_its_comparison_alike():
    pairs = pd.read_csv("pairs.csv", dtype={"title": str})
    runs = {"old": pairs.assign(score=range(len(pairs))), "new": pairs.assign(score=pairs["ranker"])}
    made = api.compare(runs=runs, human=next(Path("work/reviewed").glob("*.parquet")), workdir="work")
    made, expected = made["differences"]["new"], json.loads(Path("expected_comparison.json").read_text())["new"]
    assert made["outcome"] == expected["outcome"]
    assert made["corrected"] == pytest.approx(expected["corrected"], abs=2e-3)


def test_the_project_goes_on_with_its_reviewed_grades(autorel):
    printed = autorel("fit", "workdir=work")
    assert "pairs from review" in printed and "The report is in" in printed
