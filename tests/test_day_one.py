"""From no labels to a checked cascade, against a server on loopback."""

import json
import runpy
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from test_docs import DOCS, commands
from test_prompted_remote import completion, mock  # noqa: F401

import autorel as api
from autorel.data.demo import GRADES
from autorel.data.splits import SPLITS
from autorel.errors import AutorelError
from autorel.store.workdir import Workdir

NOTICE = "Nobody has checked"


@pytest.fixture
def truth(mock):  # noqa: F811
    """People's grade for each pair. The server is mostly one grade too generous."""
    script = runpy.run_path(str(DOCS / "tutorial_files.py"))
    script["write_files"]()
    grades = {(row["query"], row["title"]): row["label"] for row in script["PAIRS"].to_pylist()}

    def respond(body):
        message = body["messages"][-1]["content"]
        query, title = map(json.loads, message.rpartition("\nQuery: ")[2].split("\nTitle: "))
        return completion(str(min(GRADES.index(grades[query, title]) + bool(zlib.crc32(message.encode()) % 8), 4)))

    mock.respond = respond
    return grades


@pytest.fixture
def judge(mock):  # noqa: F811
    return {"preset": "prompted", "url": mock.url, "model": "m", "price_input": 1, "price_output": 1}


def fill(path, truth):
    queue = pd.read_csv(path)
    queue.assign(label=[truth[pair] for pair in zip(queue["query"], queue["title"], strict=True)]).to_csv(
        path, index=False
    )
    return queue


def test_the_day_one_page_runs_and_pays_for_no_answer_twice(autorel, mock, truth):  # noqa: F811
    steps = [
        [word.replace("http://127.0.0.1:8080/v1", mock.url) for word in command[1:]]
        for command in commands(DOCS / "day-one.md")
    ]
    start, first_look, draw, correct, take_back, refit = steps
    assert NOTICE in autorel(*start) and not mock.seen
    assert NOTICE in autorel(*first_look)
    assert NOTICE in Path("first_look/report.html").read_text()
    first = json.loads(Path("first_look/metrics.json").read_text())
    assert first["differences"]["new"]["decision"].startswith("Unconfirmed")
    runs = pd.concat(map(pd.read_csv, ["old.csv", "new.csv"]))
    paid = len(runs.drop_duplicates(["query", "title"]))
    assert len(mock.seen) == paid

    autorel(*draw)
    assert len(fill("queue.csv", truth)) == 300
    autorel(*correct)
    corrected = json.loads(Path("corrected/metrics.json").read_text())["differences"]["new"]["corrected"]
    people = runs.assign(label=[truth[pair] for pair in zip(runs["query"], runs["title"], strict=True)])
    labels = people.drop(columns="score").drop_duplicates()
    true = api.compare(runs=["old.csv", "new.csv"], labels=labels, grades=list(GRADES), workdir="empty")
    assert corrected["low"] < true["differences"]["new"]["ndcg"]["value"] < corrected["high"]

    autorel(*take_back)
    assert NOTICE not in autorel(*refit)
    metrics = json.loads(Path("runs/main/report/metrics.json").read_text())
    assert metrics["cross_validated"] and metrics["rows"] > 290
    assert metrics["cascade"]["accuracy"] > metrics["stages"]["prompted"]["raw_accuracy"] + 0.2
    graded = api.annotate(people.drop(columns="label"))
    assert graded["confidence"].notna().all() and "checked" not in graded
    low, high = metrics["cascade"]["interval"]
    assert low < np.mean(graded["grade"].to_numpy() == people["label"].to_numpy()) < high
    assert len(mock.seen) == paid


def test_an_unchecked_cascade_says_so_and_gives_no_confidence(autorel, mock, truth, judge, caplog):  # noqa: F811
    assert api.fit("none", grades=list(GRADES), stage=judge) == {"checked": False} == api.evaluate()
    pairs = pd.read_csv("labels.csv")[:12]
    pairs.drop(columns="label").to_csv("pairs.csv", index=False)
    for costly in ({"probabilities": True}, {"decide": "balanced"}):
        with pytest.raises(AutorelError, match=NOTICE):
            api.annotate("pairs.csv", output="graded.csv", **costly)
    assert not mock.seen

    caplog.clear()
    autorel("annotate", "input=pairs.csv", "output=graded.csv", "min_confidence=0.5")
    assert NOTICE in caplog.text
    graded = pd.read_csv("graded.csv")
    assert graded["grade"].isin(GRADES).all() and graded["confidence"].isna().all()
    assert graded["needs_review"].all() and not graded["checked"].any()
    table = api.Annotator.load().annotate(pairs["query"], pairs["title"], known=pairs[:1])
    assert table["checked"].to_pylist() == [True] + [False] * 11
    assert table["confidence"].to_pylist() == [1.0] + [None] * 11


def test_grades_of_too_few_queries_leave_the_cascade_unchecked(truth, judge):
    api.review(pd.read_csv("new.csv")[:8], output="few.csv", grades=list(GRADES))
    fill("few.csv", truth)
    api.review(filled="few.csv")
    assert api.fit(stage=judge) == {"checked": False}
    api.fit(pd.read_csv("labels.csv")[:120])
    assert api.evaluate()["grades"] == list(GRADES)


def test_no_labels_need_grades_and_a_stage_that_does_not_train(judge):
    with pytest.raises(AutorelError, match="grades="):
        api.fit("none", stage=judge)
    with pytest.raises(AutorelError, match="stage=prompted"):
        api.fit("none", grades=[0, 1])


def test_a_student_needs_labels_too(truth, judge):
    api.train("none", stage=judge, grades=GRADES)
    with pytest.raises(AutorelError, match="needs people's grades"):
        api.fit(stages=["minilm", "prompted"], unlabelled="new.csv")


def test_unchecked_trials_are_listed(autorel, judge):
    api.train("none", stage=judge, grades=GRADES)
    assert "To adopt the first" in autorel("cascade", "-m", "router=paper,fused")


def test_a_prompted_stage_on_another_scale_can_teach(truth, judge, tiny):
    api.train("none", stage=judge, grades=GRADES)
    labels = pd.read_csv("labels.csv")
    labels["label"] = labels["label"].map(dict(zip(GRADES, ["Bad", "Bad", "Fair", "Good", "Good"], strict=True)))
    labels = labels.groupby("query").head(1).assign(split=lambda rows: np.resize(SPLITS, len(rows)))
    keys = {"teacher": "prompted", "unlabelled": pd.read_csv("new.csv")[:60], "trainer": {"max_steps": 1}}
    api.train(labels, grades=["Bad", "Fair", "Good"], stage={"model": str(tiny["bert"])}, **keys)
    assert Workdir.at("runs/main").stage("minilm").info.taught_rows > 0
