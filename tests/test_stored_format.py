"""`stored/format1` was written by format 1. It must keep opening and answering alike, so never remake it."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

ANNOTATE = ("annotate", "workdir=work", "input=pairs.csv", "device=cpu")


@pytest.fixture(autouse=True)
def stored(in_a_scratch_folder):
    shutil.copytree(Path(__file__).parent / "stored/format1", ".", dirs_exist_ok=True)


def assert_same_answers(made, expected):
    """Another CPU rounds differently, which can move a pair that lies on a threshold."""
    made, expected = pd.read_csv(made), pd.read_csv(expected)
    assert made[["query", "title"]].equals(expected[["query", "title"]])
    assert (made[["grade", "stage"]] == expected[["grade", "stage"]]).all(axis=1).mean() > 0.97
    assert (made["confidence"] - expected["confidence"]).abs().median() < 2e-3


def test_the_unfinished_job_finishes(autorel):
    assert "Carrying on" in autorel(*ANNOTATE, "output=graded.csv")
    assert_same_answers("graded.csv", "expected.csv")


def test_both_cascades_answer_and_the_project_goes_on(autorel):
    autorel(*ANNOTATE, "output=now.csv")
    assert_same_answers("now.csv", "expected.csv")
    autorel("cascade", "workdir=work", "restore=true")
    autorel(*ANNOTATE, "output=before.csv")
    assert_same_answers("before.csv", "expected_before.csv")
    assert "generated pairs" in autorel("cascade", "workdir=work", "device=cpu")
    assert "The report is in" in autorel("evaluate", "workdir=work")


@pytest.mark.parametrize(
    "name", ["work/cascade.json", "work/project.json", "work/stages/minilm/stage.json", ".graded.csv.job/job.json"]
)
def test_a_newer_format_is_refused(refusal, name):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | {"format": 2}))
    assert "Upgrade autorel" in refusal(*ANNOTATE, "output=graded.csv")


@pytest.mark.parametrize(
    "pattern",
    [
        "work/cascade.json",
        "work/stages/minilm2/engines/onnx/weights.bin",
        "work/stages/minilm2/model/tokenizer.json",
        ".graded.csv.job/rows-000002.arrow",
        ".graded.csv.job/scores-*/0-*.npz",
    ],
)
def test_a_damaged_file_is_refused(refusal, pattern):
    path = next(Path().glob(pattern))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "damaged" in refusal(*ANNOTATE, "output=graded.csv")
    assert not Path("graded.csv").exists()
