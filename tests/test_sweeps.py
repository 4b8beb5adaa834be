import json
import shlex
from pathlib import Path

import pandas as pd
import pytest
import yaml

from autorel.pipeline.tracking import tracking
from autorel.settings.project import CascadeSettings
from autorel.store.workdir import Workdir

SWEEPS = Path(__file__).parent.parent / "sweeps"


def logged(workdir):
    """The config, history and files of the one run that the real client wrote offline."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = workdir.glob("wandb/offline-run-*/*.wandb")
    content, at, record, config, history = path.read_bytes(), 7, b"", {}, []
    while at + 7 <= len(content):  # LevelDB's log format: blocks of 32 KiB, and records in pieces of kind 1 to 4.
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            parsed, record = Record.FromString(record), b""
            config |= {item.key: json.loads(item.value_json) for item in parsed.run.config.update}
            history.append(
                {item.key or item.nested_key[0]: json.loads(item.value_json) for item in parsed.history.item}
            )
    everything = b"".join(file.read_bytes() for file in path.parent.rglob("*") if file.is_file())
    return config, history, everything


@pytest.mark.parametrize("name", ["stage", "routing"])
def test_a_sweep_files_command_logs_its_metric(autorel, workdir, tiny, name):
    sweep = yaml.safe_load((SWEEPS / f"{name}.yaml").read_text())
    values = {
        key: choice["values"][0] if "values" in choice else choice["max"] for key, choice in sweep["parameters"].items()
    }
    assert (sweep["command"][:2], sweep["command"][-1]) == (["${env}", "autorel"], "${args_no_hyphens}")
    words = [*sweep["command"][2:-1], *(f"{key}={value}" for key, value in values.items()), f"workdir={workdir}"]
    in_use = (workdir / "cascade.json").read_bytes(), Workdir(workdir).stage("minilm").info
    autorel(
        *words, *([f"stage.model={tiny['bert']}"] if name == "stage" else ["thresholds=optuna", "thresholds.trials=9"])
    )

    config, history, _ = logged(workdir)
    (trial,) = map(Workdir, workdir.glob("sweeps/*"))
    figure = trial.stage("minilm").info.validation["accuracy"] if name == "stage" else trial.cascade().cost
    assert [step[sweep["metric"]["name"]] for step in history if sweep["metric"]["name"] in step] == [figure]
    assert any(("train/loss" if name == "stage" else "optuna/trials") in step for step in history)
    assert values.items() <= config.items()
    assert in_use == ((workdir / "cascade.json").read_bytes(), Workdir(workdir).stage("minilm").info)


@pytest.mark.parametrize("text", [False, True])
def test_users_text_goes_to_wandb_only_if_asked(autorel, workdir, text):
    autorel("evaluate", f"workdir={workdir}", "logger=wandb", f"logger.text={text}")
    _, history, everything = logged(workdir)
    assert {"plots/reliability", "plots/cost", "share/minilm", "test/accuracy"} <= {
        key for step in history for key in step
    }
    assert any(brand in everything for brand in (b"Alder ", b"Brio ", b"Corvo ", b"Ember ", b"Fjord ")) == text


def test_multirun_ranks_trials_and_its_command_adopts_the_best(autorel, workdir, tiny):
    keys = [f"workdir={workdir}", "stage=minilm2", f"stage.model={tiny['bert']}", "stage.epochs=2"]
    before = Workdir(workdir).stage("minilm2").info
    command = autorel("train", "--multirun", "stage.lr=1e-9,3e-3", *keys).split("To adopt the first: ")[1]
    assert Workdir(workdir).stage("minilm2").info == before
    trials = [Workdir(folder).stage("minilm2").info.validation["accuracy"] for folder in workdir.glob("sweeps/*")]
    autorel(*shlex.split(command)[1:])
    assert Workdir(workdir).stage("minilm2").info.validation["accuracy"] == max(trials) > min(trials)


def test_guaranteed_trials_share_their_risk(autorel, workdir):
    printed = autorel("cascade", "-m", f"workdir={workdir}", "thresholds=sweep", "router=paper,fused", "force=true")
    assert {Workdir(folder).cascade().target.confidence for folder in workdir.glob("sweeps/*")} == {0.95}
    assert "target.confidence=0.95" in printed.split("To adopt the first: ")[1]


@pytest.mark.parametrize(
    ("remembered", "swept", "ranking"),
    [
        (["thresholds=sweep", "target.cost=3"], ["router=paper,fused"], "accuracy"),
        (["thresholds=sweep", "target.cost=3"], ["router=paper,fused", "target.max_drop=0.1"], "cost"),
        ([], ["thresholds.tau=[0.5,0],[0.9,0]"], "accuracy"),
    ],
)
def test_trials_are_ranked_for_the_target_that_the_work_directory_remembers(
    autorel, workdir, remembered, swept, ranking
):
    autorel("cascade", f"workdir={workdir}", "force=true", *remembered)
    printed = autorel("cascade", "-m", f"workdir={workdir}", "force=true", *swept)
    assert f"Ranked by {ranking}" in printed and "Failed" not in printed
    assert ("target.confidence=0.95" in printed) == (ranking == "cost")


def test_no_data_frame_goes_to_wandb_in_a_list(workdir):
    table = pd.DataFrame({"product_id": [1], "title": ["private title"]})
    settings = CascadeSettings.from_keys({"logger": "wandb", "products": [table, table], "scores": {"a": table}})
    with tracking(settings, Workdir(workdir)):
        pass
    assert b"private title" not in logged(workdir)[2]
