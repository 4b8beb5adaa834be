"""Every command as a Python function, on each kind of data frame."""

import inspect
import json
import logging
import subprocess
import sys
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import autorel as package
from autorel.cli.commands import COMMANDS
from autorel.data.demo import GRADES, generate
from autorel.store.workdir import Workdir

FRAMES = {"pandas": lambda table: table.to_pandas(), "polars": pl.from_arrow, "arrow": lambda table: table}


def rankings():
    labels = generate(40)
    places = [GRADES.index(label) for label in labels["label"].to_pylist()]
    labels = labels.set_column(4, "label", pa.array(places))
    pairs = labels.drop_columns("label")
    old, new = (pairs.append_column("score", pa.array(sign * place for place in places)) for sign in (-1, 1))
    return labels, old, new


@pytest.mark.parametrize("kind", FRAMES)
def test_compare_on_frames_equals_compare_on_files_and_writes_nothing(autorel, kind):
    labels, old, new = rankings()
    frame = FRAMES[kind]
    result = package.compare(runs={"old": frame(old), "v1.2/new": frame(new)}, labels=frame(labels), k=3)
    assert not list(Path().iterdir())
    assert result["differences"]["v1.2/new"]["outcome"] == "better"
    assert result["runs"]["v1.2/new"]["ndcg"] == pytest.approx(1)
    assert len(result.tables["queries"]) == 2 * 40
    assert "is better than old" in str(result) and "is better than old" in result._repr_html_()

    for name, table in (("labels", labels), ("old", old), ("new", new)):
        table.to_pandas().to_csv(f"{name}.csv", index=False)
    autorel("compare", "runs=[old.csv,new.csv]", "labels=labels.csv", "k=3", "output=out")
    assert json.loads(Path("out/metrics.json").read_text()) == package.compare(
        {"old": frame(old), "new": Path("new.csv")}, [frame(labels)], k=3
    )


@pytest.mark.parametrize("kind", FRAMES)
def test_frames_go_through_annotate_review_and_export(workdir, kind):
    pairs = FRAMES[kind](generate(700).slice(2400).drop_columns("label"))
    graded = package.annotate(pairs, workdir=workdir)
    assert type(graded) is type(pairs)
    assert package.annotate(pairs, workdir=workdir, output="graded.parquet")["rows"] == len(pairs)
    assert list(pd.read_parquet("graded.parquet")["grade"]) == pa.table(graded)["grade"].to_pylist()

    queue = package.review(graded, workdir=workdir, output="queue.csv", size=20).tables["queue"]
    filled = queue.drop_columns("label").append_column("label", pa.array(["Exact"] * 20))
    (stored,) = package.review(filled=FRAMES[kind](filled), workdir=workdir, rater="ann")["files"]
    assert list(pd.read_parquet(stored)["label"]) == ["Exact"] * 20

    assert package.export(graded, workdir=workdir, format="qrels", output=Path("l.qrels"))["pairs"] == len(pairs)
    assert len(Path("l.qrels").read_text().splitlines()) == len(pairs)


def test_a_frame_is_never_remembered_as_a_path(tiny, capsys):
    frame = generate(100).to_pandas()
    frame["label"] = frame["label"].map(GRADES.index)
    stage = {"preset": "minilm2", "model": tiny["bert"], "epochs": 1}
    first = package.fit(frame, "w", stage=stage, grades=range(5), force=True)
    assert Workdir.at("w").state().data.path is None
    assert package.fit(workdir="w", force=True)["cascade"]["accuracy"] == first["cascade"]["accuracy"]
    assert "minilm2 is up to date" in capsys.readouterr().out


def test_a_work_directory_remembers_its_router_calibrator_and_search(workdir):
    def made(**keys):
        package.cascade(workdir=workdir, force=True, **keys)
        return Workdir(workdir).cascade()

    first = made(router="paper", calibrator="temperature", thresholds={"preset": "fixed", "tau": [0.4, 0.3]})
    assert made().fingerprint == first.fingerprint
    assert made(thresholds={"tau": [0.6, 0.3]}).routing.rule.tau == (0.6, 0.3)
    targeted = made(target={"max_drop": 0.2})
    assert (targeted.router, targeted.target.max_drop) == ("paper", 0.2)
    package.cascade(workdir=workdir, restore=True)
    assert made().routing.rule.tau == (0.6, 0.3)


def test_commands_run_inside_a_hydra_program(workdir):
    Path("program.py").write_text(
        "import hydra, autorel\n"
        "@hydra.main(version_base=None)\n"
        "def main(config):\n"
        "    autorel.cascade(workdir=config.workdir, thresholds='sweep', router='paper', force=True)\n"
        "    assert hydra.compose(overrides=['+a=1']).a == 1\n"
        "main()\n"
    )
    subprocess.run([sys.executable, "program.py", f"+workdir={workdir}"], check=True)
    assert Workdir(workdir).cascade().router == "paper"


def test_one_logger_switches_messages_off(workdir, capsys, request):
    logger = logging.getLogger("autorel")
    package.annotate(generate(2), workdir=workdir)
    assert "demo catalogue" in capsys.readouterr().out
    request.addfinalizer(lambda: logger.setLevel(logging.INFO))
    logger.setLevel(logging.WARNING)
    package.annotate(generate(2), workdir=workdir)
    assert tuple(capsys.readouterr()) == ("", "")


@pytest.mark.parametrize("name", COMMANDS)
def test_each_function_shows_its_keys(name):
    function = getattr(package, name)
    keys = COMMANDS[name].known_keys()
    assert {key.partition(".")[0] for key in keys} == set(inspect.signature(function).parameters)
    assert all(key.meaning in function.__doc__ for key in keys.values())


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"k": 0}, "k=0 is not valid"), ({"lables": "x"}, "Did you mean labels"), ({"labels": 3}, "pandas, Polars")],
)
def test_a_bad_argument_is_named(keys, message):
    with pytest.raises(package.AutorelError, match=message):
        package.compare(rankings()[1], **keys)
