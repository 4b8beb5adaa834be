import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import autorel as package
from autorel.data.demo import GRADES, generate
from autorel.data.splits import TRAIN, assign_splits
from autorel.pipeline.presets import GROUPS, _compose, options, preset
from autorel.pipeline.stage_spec import StageSpec
from autorel.store.workdir import Workdir
from autorel.tables.text import query_hashes


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "locks" not in path.parts}


def answers(workdir):
    demo = generate(30)
    return package.Annotator.load(workdir, device="cpu").annotate(demo["query"], demo["title"])


@pytest.fixture
def quick(tiny):
    return [f"stage.model={tiny['bert']}", "stage.epochs=1", "stage.lr=1e-3"]


def test_every_shipped_config_composes():
    for group in GROUPS:
        for name in set(options(group)) - {"encoder", "decoder"}:
            if group in ("stage", "trainer", "experiment"):
                assert StageSpec.from_keys({group: name}).name
            else:
                assert preset(group, name, name)


def test_a_preset_that_is_read_without_hydra_has_the_values_that_hydra_gives():
    for group in set(GROUPS) - {"experiment"}:
        for name in set(options(group)) - {"encoder", "decoder"}:
            assert preset(group, name, name) == _compose({group: name})[0][group]


def test_a_spreadsheet_with_its_own_names_is_remembered(autorel, quick):
    frame = generate(120).to_pandas().rename(columns={"query": "Search term ", "title": "Név", "label": "Verdict"})
    frame["Verdict"] = frame["Verdict"].map(
        dict(zip(GRADES, ["No", "No", "so, so", "Très bon", "très BON"], strict=True))
    )
    frame.to_excel(name := "labels [v2] (é=1, ~&${x}).xlsx", index=False)
    keys = [
        "columns.query=search term",
        "columns.title=[név]",
        "columns.label=verdict",
        'grades=[No,"so, so",Très bon]',
    ]
    autorel("fit", f"data.path={name}", *keys, *quick, "stages=[minilm2]", "workdir=w, é", "force=true")
    shutil.move("w, é", "moved")
    Path(name).rename("new.xlsx")
    assert "minilm2 is up to date" in autorel("fit", "workdir=moved", "force=true")
    autorel("annotate", "workdir=moved", "input=new.xlsx", "output=out.csv")
    assert set(pd.read_csv("out.csv")["grade"]) <= {"No", "so, so", "Très bon"}


def test_new_held_out_labels_are_scored_without_retraining(autorel, quick, scored):
    frame = generate(220).to_pandas()
    later = (assign_splits(list(frame["query"]), None) != TRAIN) & (frame.index >= 1170)
    frame[~later].to_csv("labels.csv", index=False)
    autorel("fit", "data.path=labels.csv", f"grades=[{','.join(GRADES)}]", "stages=[minilm2]", *quick, "force=true")
    frame.to_csv("labels.csv", index=False)
    scored.clear()
    assert "up to date" in autorel("fit", "force=true")
    assert sum(scored) == 2 * later.sum()  # Once to warm up, and once to keep.
    generate(270).to_pandas().to_csv("labels.csv", index=False)
    assert "Trained minilm2" in autorel("fit", "force=true")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "target.acuracy=0.9"], "Did you mean target.accuracy"),
        (["fit", "stage.epoch=2"], "Did you mean stage.epochs"),
        (["fit", "stages=[minilm3]"], "no stage minilm3"),
        (["train", "stage.lr=fast"], "stage.lr=fast"),
        (["train", "router=paper"], "no key router"),
        (["cascade", "thresholds=sweep", "thresholds.tau=[0.5,0.5]"], "thresholds=fixed"),
        (["cascade", "thresholds=fixed", "thresholds.tau=[0.5]"], "for each stage"),
        (["cascade", "target.accuracy=89"], "fraction"),
        (["cascade", "target.accuracy=0.99"], "The highest that can"),
        (["cascade", "target.accuracy=0.5", "target.cost=2"], "only one"),
        (["cascade", "costs=[1]"], "2 stages"),
        (["cascade", "grades=[" + ",".join(GRADES[::-1]) + "]"], "trained on the grades"),
        (["cascade", "data.path=leaky.csv", "grades=[" + ",".join(GRADES) + "]"], "overstate its accuracy"),
        (["fit", "data.path=few.csv"], "Too few queries"),
        (["fit", "data.path=two.csv", "grades=[0,2]"], "'1' is not one of the grades"),
        (["fit", "data.path=none.csv"], "no file"),
        (["fit", "stage=[minilm2,minilm]"], "is not valid"),
        (["cascade", "thresholds.name=optuna"], "thresholds=optuna"),
        (["cascade", "logger.name=wandb"], "logger=wandb"),
        (["cascade", "calibrator=per_class_isotonic", "calibrator.min_rows=many"], "many"),
        (["cascade", "thresholds.tau=0.5"], "for each stage"),
        (["cascade", "columns.title=[]"], "columns.title"),
        (["cascade", "data.path=~draft.csv"], "no file"),
        (["train", "stage=prompted", "stage.rubric=~draft.txt"], "Cannot read the rubric"),
        (["train", "stage=prompted", "stage.url=http://local\x01host"], "must look like"),
        (["train", "stage=prompted", "stage.url=http://localhost:99999"], "must look like"),
        (["cascade", "-m", "seed=range(0)"], "no values"),
        (["cascade", "force=perhaps"], "force=perhaps is not valid"),
        (["evaluate", "seed=1"], "no key seed"),
        (["annotate", "input=two.csv", "output=./two.csv"], "overwrite"),
        (["annotate", "input=two.csv", "output=out.txt"], "must end in"),
    ],
)
def test_bad_input_names_its_cause_and_damages_nothing(refusal, workdir, arguments, message):
    frame = generate(400).to_pandas()
    frame.assign(label=frame.index % 2).to_csv("two.csv", index=False)
    frame.assign(label=frame.index % 2).head(30).to_csv("few.csv", index=False)
    frame.assign(split=np.array(["train", "calibration", "test"])[frame.index // 6 % 3]).to_csv(
        "leaky.csv", index=False
    )
    before = contents(workdir)
    assert message in refusal(*arguments, f"workdir={workdir}")
    assert contents(workdir) == before


def test_fit_refuses_a_cascade_trained_on_shuffled_labels(quick):
    frame = generate(100).to_pandas()
    frame.assign(label=np.random.default_rng(0).permutation(frame["label"].map(GRADES.index))).to_csv("labels.csv")
    with pytest.raises(package.AutorelError, match="shows no skill"):
        package.fit("labels.csv", stages=["minilm2"], **dict(key.split("=") for key in quick))
    assert not Path("runs/main/cascade.json").exists()


def test_a_cascade_outlives_retraining_and_can_be_restored(autorel, workdir, quick, page_of):
    before, here = answers(workdir), f"workdir={workdir}"
    autorel("train", here, "stage=minilm", *quick)
    assert answers(workdir) == before
    autorel("cascade", here, "thresholds=fixed", "thresholds.tau=[0.5,0.0]", "force=true")
    assert answers(workdir) != before
    autorel("evaluate", here)
    assert "Before" in page_of(workdir / "report/report.html").inner_text("#previous")
    autorel("cascade", here, "restore=true")
    assert answers(workdir) == before


def test_a_restored_cascade_brings_back_its_target_line_up_and_costs(autorel, workdir):
    here = f"workdir={workdir}"
    autorel("cascade", here, "stages=[minilm2,minilm]", "costs=[1,3]", "target.max_drop=0.1", "target.confidence=null")
    before = (workdir / "cascade.json").read_text()
    autorel("cascade", here, "stages=[minilm]", "costs=[7]", "target.cost=9")
    autorel("cascade", here, "restore=true")
    autorel("cascade", here)
    assert (workdir / "cascade.json").read_text() == before


def test_annotating_the_test_rows_gives_the_reported_answers(autorel, workdir):
    reported = pq.read_table(workdir / "report/predictions.parquet")
    pq.write_table(reported.select(["query", "title"]), "in.parquet")
    autorel("annotate", f"workdir={workdir}", "input=in.parquet", "output=out.parquet", "device=cpu")
    columns = ["grade", "confidence", "stage"]
    assert pq.read_table("out.parquet").select(columns).to_pydict() == reported.select(columns).to_pydict()
    assert set(reported["stage"].to_pylist()) == {"minilm2", "minilm"}


def test_a_teacher_never_brings_in_held_out_queries(autorel, workdir, quick):
    pq.write_table(generate(700).select(["query", "title"]), "pairs.parquet")
    autorel("train", f"workdir={workdir}", "stage.name=plain", *quick)
    for teacher in ("cascade", "minilm"):
        autorel(
            "train", f"workdir={workdir}", "stage.name=taught", *quick, f"teacher={teacher}", "unlabelled=pairs.parquet"
        )
        taught, plain = (set(Workdir(workdir).stage(name).trained_queries()) for name in ("taught", "plain"))
        queries = generate(700)["query"].to_pylist()
        assert plain < taught == set(query_hashes(queries)[assign_splits(queries, None) == TRAIN])


def test_the_learning_curve_trains_on_nested_shares(autorel, workdir):
    autorel("evaluate", f"workdir={workdir}", "learning_curve=[0.3]")
    small, whole = json.loads((workdir / "report/metrics.json").read_text())["learning_curve"]["points"]
    assert small["pairs"] / whole["pairs"] == pytest.approx(0.3, abs=0.1)
    assert "Would more labels pay" in (workdir / "report/report.html").read_text()


def test_fitting_from_python_takes_a_table(tiny):
    stage = {"model": tiny["bert"], "epochs": 1}
    frame = generate(100).to_pandas()
    rated = pd.concat([frame, frame.assign(label=np.where(frame.index % 4, frame["label"], "Exact"))])
    metrics = package.fit(rated, "w", stages=["minilm2"], grades=list(GRADES), stage=stage, force=True)
    assert metrics == json.loads(Path("w/report/metrics.json").read_text())
    assert 0.7 < metrics["rater_agreement"]["share"] < 0.95


def test_a_backbone_takes_one_file_and_a_calibrator_a_class_and_a_file(autorel, tiny, monkeypatch):
    for folder in ("stage", "calibrator", "experiment"):
        Path("conf", folder).mkdir(parents=True)
    Path("conf/stage/own.yaml").write_text(f"defaults: [encoder, _self_]\nname: own\nmodel: {tiny['xlm']}\nepochs: 1\n")
    Path("conf/experiment/own.yaml").write_text("# @package _global_\nstages: [own]\n")
    Path("conf/calibrator/flat.yaml").write_text("_target_: flat.Flat\n")
    Path("flat.py").write_text(
        "from autorel.routing.calibrators import Calibrator\n"
        "class Flat(Calibrator):\n"
        "    def fit(self, probabilities, labels):\n"
        "        self.rate_ = float((probabilities.argmax(1) == labels).mean())\n"
        "        return self\n"
        "    def confidence(self, probabilities):\n"
        "        return 0 * probabilities[:, 0] + self.rate_\n"
    )
    monkeypatch.syspath_prepend(".")
    autorel("fit", "data=demo", "data.queries=100", "experiment=own", "calibrator=flat", "router=paper", "force=true")
    labelled = answers("runs/main")
    assert len(set(labelled["confidence"].to_pylist())) == 1
