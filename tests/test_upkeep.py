"""What `fit` trains again, and what it leaves."""

import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import autorel as package
from autorel.data.demo import GRADES, generate
from autorel.data.splits import SPLITS, assign_splits
from autorel.store.stages import StageInfo
from autorel.store.workdir import Workdir
from autorel.training import upkeep

FIT = ("fit", "workdir=work", "device=cpu", "force=true")
TAUGHT = ("teacher=cascade", "unlabelled=pairs.parquet")


def trained(printed):
    return re.findall(r"Trained (\w+) in", printed)


@pytest.fixture
def train(autorel, tiny):
    pq.write_table(generate(450).select(["query", "title"]), "pairs.parquet")
    quick = ("workdir=work", "device=cpu", f"stage.model={tiny['bert']}", "stage.epochs=0.1", "stage.serve=float32")
    return lambda *keys: autorel("train", *quick, *keys)


def test_a_cascade_that_knows_held_out_queries_cannot_teach(refusal, workdir, train, tiny):
    frame = generate(400).to_pandas()
    frame["split"] = [SPLITS[(split + 1) % 3] for split in assign_splits(frame["query"].tolist(), None)]
    frame.to_parquet("moved.parquet")
    generate(450).to_pandas().assign(title="other").to_parquet("pairs.parquet")
    data = ("data.path=moved.parquet", f"grades=[{','.join(GRADES)}]")
    assert "pass them on" in refusal("train", "workdir=work", *data, f"stage.model={tiny['bert']}", *TAUGHT)


def test_a_student_inherits_its_teachers_queries(workdir, train):
    pq.write_table(generate(450).select(["query", "title"])[-30:], "pairs.parquet")
    train("data=demo", "data.queries=100", "stage.name=student", "teacher=minilm", "unlabelled=pairs.parquet")
    teacher, student = (set(Workdir(workdir).stage(name).trained_queries()) for name in ("minilm", "student"))
    assert teacher < student


@pytest.mark.parametrize(("teacher", "recorded"), [("minilm", False), ("cascade", True)])
def test_fit_trains_a_student_after_its_teacher_and_then_rests(autorel, workdir, train, teacher, recorded):
    train("stage=minilm2", f"teacher={teacher}", "unlabelled=pairs.parquet")
    if not recorded:
        path = workdir / "stages/minilm2/stage.json"
        path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "teachers"}))
    train("stage=minilm")
    assert trained(autorel(*FIT)) == ["minilm2"]
    assert trained(autorel(*FIT, "seed=1")) == ["minilm", "minilm2"]
    stages = Workdir(workdir)
    assert stages.stage("minilm2").info.teachers == {"minilm": stages.stage("minilm").info.fingerprint}
    assert trained(autorel(*FIT)) == []


def test_several_retrained_stages_teach_as_a_cascade(autorel, workdir, train):
    train("stage.name=student", *TAUGHT)
    lineup = ("stages=[student,minilm2,minilm]", "costs=null", "thresholds=sweep")
    assert trained(autorel(*FIT, *lineup, "stage.epochs=0.05"))[-1] == "student"
    stages = Workdir(workdir)
    assert stages.stage("student").info.teachers == {n: stages.stage(n).info.version for n in ("minilm2", "minilm")}


def test_stages_that_taught_each_other_are_not_stale_for_ever():
    taught = {"a": {"a": "old", "b": "old"}, "b": {"a": "old", "c": "old"}, "c": {}, "d": {"b": "new"}}
    infos = {name: StageInfo(name, "trained", "new", [], {}, teachers=each) for name, each in taught.items()}
    assert [upkeep.retrained_teachers(name, infos) for name in "abcd"] == [[], ["c"], [], []]
    assert upkeep.teachers_first(list("dabc"), infos) == list("cabd")


def test_a_change_of_serving_trains_nothing_and_spares_the_cascade_in_use(autorel, workdir, monkeypatch):
    def answers():
        demo = generate(20)
        return package.Annotator.load(workdir, device="cpu").annotate(demo["query"], demo["title"])

    before = answers()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("autorel.store.workdir.Workdir.install_cascade", lambda *_: 1 / 0)
        patch.setattr("autorel.training.stage.train_stage", None)
        autorel(*FIT, "stage.serve=float32")
    assert answers().equals(before)
    assert autorel(*FIT, "stage.gradient_checkpointing=true").count("is up to date") == 2
    assert {member.precision for member in Workdir(workdir).cascade().stages} == {"float32"}


def test_a_model_folder_counts_by_its_weights_and_not_by_its_spelling(autorel, tiny):
    shutil.copytree(tiny["bert"], "base")
    first = ("data=demo", "data.queries=100", "stage=minilm", "stage.epochs=0.3", "stage.serve=float32")
    assert trained(autorel(*FIT, *first, "stage.model=./base")) == ["minilm"]
    assert trained(autorel(*FIT)) == trained(autorel(*FIT, "stage.model=base/")) == []
    for path, reason in (("base", "folder have changed"), ("work/stages/minilm/model", "damaged")):
        weights = Path(path, "model.safetensors")
        weights.write_bytes(weights.read_bytes()[:-400] + bytes(400))
        printed = autorel(*FIT)
        assert trained(printed) == ["minilm"]
        assert reason in printed


def test_an_unfinished_run_resumes_from_a_folder_that_records_no_sources(autorel, tiny, monkeypatch):
    command = ("train", "data=demo", "data.queries=100", f"stage.model={tiny['bert']}", "stage.epochs=0.5")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("autorel.training.plan.Outcome.of", lambda _: 1 / 0)
        autorel(*command, "trainer.checkpoint_seconds=0")
    (folder,) = Path("runs/main/training/minilm").glob("run-*")
    folder.rename(folder.with_name(folder.name.rpartition("-")[0]))
    assert "Resuming" in autorel(*command, "stage.serve=float32")
