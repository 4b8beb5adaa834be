"""`stored/format1` was written by format 1. It must keep opening and answering alike, so never remake it."""

import json
import shutil
from dataclasses import make_dataclass
from pathlib import Path

import msgspec
import pandas as pd
import pytest

from autorel.routing.policy import Policy
from autorel.stages.finetuned import FineTunedStage
from autorel.store import documents
from autorel.store.cascades import Cascade
from autorel.store.stages import digest_folder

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


def test_an_older_document_is_upgraded_step_by_step_and_keeps_its_fingerprint(monkeypatch):
    newer_policy = msgspec.defstruct("NewerPolicy", [("remap", bool, False)], bases=(Policy,))
    newer = msgspec.defstruct("Newer", [("routing", newer_policy), ("steps", list, [])], bases=(Cascade,))
    path, now = Path("work/cascade.json"), documents.FORMAT
    before = path.read_bytes()
    monkeypatch.setattr(documents, "FORMAT", now + 3)  # The middle step has nothing to change in this file.
    monkeypatch.setitem(documents.MIGRATIONS, (now, path.name), lambda old: old | {"steps": [1]})
    monkeypatch.setitem(documents.MIGRATIONS, (now + 1, "project.json"), lambda old: {})
    monkeypatch.setitem(documents.MIGRATIONS, (now + 2, path.name), lambda old: old | {"steps": [*old["steps"], 3]})
    cascade = documents.load(newer, path)
    assert (cascade.format, cascade.steps, path.read_bytes()) == (now + 3, [1, 3], before)
    held_by_job = json.loads(Path(".graded.csv.job/job.json").read_text())["identity"]["cascade"]
    assert cascade.fingerprint == held_by_job
    cascade.routing.remap = True
    assert cascade.fingerprint != held_by_job


def test_both_cascades_answer_and_the_project_goes_on(autorel):
    autorel(*ANNOTATE, "output=now.csv")
    assert_same_answers("now.csv", "expected.csv")
    autorel("cascade", "workdir=work", "restore=true")
    autorel(*ANNOTATE, "output=before.csv")
    assert_same_answers("before.csv", "expected_before.csv")
    assert "generated pairs" in autorel("cascade", "workdir=work", "device=cpu")
    assert "The report is in" in autorel("evaluate", "workdir=work")


@pytest.fixture
def released_digests(stored):
    """The digests that the last release of format 1 gives these stages. The stored ones are older than that."""
    for name, inputs in {"minilm2": "75a8e0e6099c330e", "minilm": "57835b9747b95e49"}.items():
        path = Path("work/stages", name, "stage.json")
        digests = {"inputs": inputs, "fingerprint": digest_folder(path.parent / "model", inputs)}
        path.write_text(json.dumps(json.loads(path.read_text()) | digests))


def test_stored_stages_are_up_to_date_even_with_a_new_recipe_field(autorel, monkeypatch, released_digests):
    newer = make_dataclass("Newer", [("smoothing", float, 0.0)], bases=(FineTunedStage,), frozen=True)
    monkeypatch.setattr("autorel.stages.finetuned.FineTunedStage", newer)
    assert autorel("fit", "workdir=work", "device=cpu", "force=true").count("is up to date") == 2


def test_a_stored_stage_is_exported_again_without_its_base_model(autorel, released_digests):
    printed = autorel("fit", "workdir=work", "device=cpu", "force=true", "stage.serve=float32")
    assert printed.count("keeps its weights") == printed.count("in float32") == 2


@pytest.mark.parametrize("checked_before", [False, True])
def test_half_zeroed_weights_are_refused(autorel, refusal, checked_before):
    if checked_before:
        autorel(*ANNOTATE, "output=whole.csv")
    path = Path("work/stages/minilm2/engines/onnx/weights.bin")
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert "damaged" in refusal(*ANNOTATE, "output=now.csv")
    assert "damaged" in refusal("cascade", "workdir=work", "device=cpu", "force=true")
    shutil.rmtree(path.parent)
    autorel(*ANNOTATE, "output=now.csv")
    assert_same_answers("now.csv", "expected.csv")


@pytest.mark.parametrize(
    "name", ["work/cascade.json", "work/project.json", "work/stages/minilm/stage.json", ".graded.csv.job/job.json"]
)
def test_a_newer_format_is_refused(refusal, name):
    Path(name).write_text(json.dumps(json.loads(Path(name).read_text()) | {"format": documents.FORMAT + 1}))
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
