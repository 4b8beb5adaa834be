"""Features that each have their own tests, used together."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from test_day_one import judge, truth  # noqa: F401
from test_early_exit import DEMO, default_fit, work  # noqa: F401
from test_judges import NAMES, judged
from test_prompted_remote import mock  # noqa: F401
from test_remap import table  # noqa: F401

import autorel as api
from autorel.data.demo import GRADES
from autorel.data.pairs import TITLE_FIELDS, Pairs
from autorel.data.splits import TRAIN, assign_splits
from autorel.errors import AutorelError
from autorel.queues.audit import queue_info
from autorel.queues.grade_store import reviewed_queues
from autorel.service.details import Details
from autorel.store.workdir import Workdir
from autorel.tables.columns import Columns

THREE = {"Irrelevant": "Bad", "Related": "Bad", "Substitute": "Fair", "Close": "Good", "Exact": "Good"}


def own_labels(queries):
    """Labels on three grades, for queries that no stage of the default cascade has seen."""
    rows = DEMO.select(["query", "title", "label"]).to_pandas()
    rows = rows[rows["query"].isin(rows["query"].unique()[:queries])]
    return rows.assign(query="the " + rows["query"], label=rows["label"].map(THREE))


@pytest.mark.parametrize("queries", [40, 600])
def test_the_default_cascade_is_calibrated_onto_another_scale(work, queries):  # noqa: F811
    labels = own_labels(queries)
    api.cascade(data=labels, workdir=work, grades=["Bad", "Fair", "Good"], device="cpu", force=True)
    predictions = api.evaluate(workdir=work).tables["predictions"].to_pandas()
    graded = api.annotate(predictions[["query", "title"]], workdir=work, device="cpu")
    assert Workdir(work).cascade().grades == ["Bad", "Fair", "Good"]
    assert (graded["grade"] == predictions["grade"]).mean() > 0.8


def test_few_labels_are_fitted_in_a_work_directory_that_has_early_exits(work):  # noqa: F811
    api.fit(own_labels(30), work, grades=["Bad", "Fair", "Good"], stage={"epochs": 0.1}, device="cpu", force=True)
    cascade = Workdir(work).cascade()
    assert cascade.names == ["minilm"]
    assert cascade.folds


def test_an_audits_goal_is_measured_from_the_remapped_judge(table):  # noqa: F811
    tuned = api.cascade(scores=table, stages=["generous"], costs=[1], target={"max_drop": 0.01})
    assert queue_info(Workdir.at("runs/main"), "random").goal == pytest.approx(tuned["accuracy"] - 0.01, abs=0.005)


def test_a_dry_run_prices_an_unchecked_paid_stage(truth, judge):  # noqa: F811
    api.fit("none", grades=list(GRADES), stage=judge)
    pairs = pd.read_csv("labels.csv")[["query", "title"]].drop_duplicates()
    forecast = api.annotate(pairs[:20], dry_run=True)
    with api.Annotator.load() as annotator:
        annotator.annotate(pairs[20:40])
        spent = annotator.current().labeller.runtimes[0].spent
    assert spent > 0
    assert forecast["cost"] == pytest.approx(spent, rel=0.2)


def test_no_output_replaces_the_copy_of_a_data_frame(table):  # noqa: F811
    api.cascade(scores=table, stages=["generous"], costs=[1])
    copy = Workdir.at("runs/main").state().scores
    with pytest.raises(AutorelError, match="keeps inputs for itself"):
        api.annotate(table.assign(title="sofa"), output=copy)


def fit_judges(labels, **keys):
    api.fit(labels, grades=NAMES, judges=["ranker", "llm"], costs=[1, 1000], target={"cost": 400}, **keys)
    return Workdir.at("runs/main")


def review_all(pairs, pick):
    """Have people grade a queue of all these pairs, and return the queue's file."""
    graded = api.annotate(pairs.drop(columns=["label", "split"], errors="ignore"))
    api.review(graded, pick=pick, size=len(pairs), output="queue.csv")
    queue, labels = pd.read_csv("queue.csv", dtype=str), dict(zip(pairs["title"], pairs["label"], strict=True))
    queue.assign(label=[labels[title.split()[0]] for title in queue["title"]]).to_csv("queue.csv", index=False)
    api.review(filled="queue.csv")
    return queue


def new_held_out(home):
    rows = home.held_out(home.cascade()).table
    return rows.filter(pa.array([query.startswith("q1 ") for query in rows["query"].to_pylist()]))


def test_reviewed_grades_measure_column_judges_and_keep_their_title_fields():
    labels, new = (judged(seed, 30).assign(brand="Acme") for seed in (0, 1))
    home = fit_judges(labels, columns={"title": ["title", "brand"]})
    assert not {"ranker", "llm"} & {*review_all(new, "random").columns}
    assert Details(Columns()).table(next(reviewed_queues(home))).column_names == ["query"]
    api.cascade()
    pairs = Pairs.stored(new_held_out(home), [TITLE_FIELDS, "judge:ranker", "judge:llm"])
    assert len(pairs) == (assign_splits(new["query"].tolist(), None, carve=False) != TRAIN).sum() > 0
    expected = new.set_index("title").loc[[fields["title"] for fields in pairs.named_fields]]
    assert pairs.fields["judge:llm"] == expected["llm"].tolist()
    assert list(map(float, pairs.fields["judge:ranker"])) == expected["ranker"].tolist()
    with pytest.raises(AutorelError, match="The column llm: 'no idea'"):
        api.review(judged(2, 1).assign(brand="Acme", llm="no idea"), output="bad.csv")


def test_a_judge_that_graded_only_the_hard_pairs_of_a_queue_is_not_measured_on_them():
    home, new = fit_judges(judged(0, 30)), judged(1, 30)
    review_all(new.assign(llm=new["llm"].where((new["ranker"] - 1).abs() < 0.6)), "random")
    api.cascade()
    assert not len(new_held_out(home))


def test_fit_says_that_unlabelled_pairs_went_unused_without_early_exits(tiny, capsys):
    stage = {"model": str(tiny["bert"]), "epochs": 0.1, "precision": "float32"}
    labels = judged(0, 30).assign(title=lambda rows: "sofa " + rows["title"])
    api.fit(labels, grades=NAMES, unlabelled=judged(1, 2), stage=stage, device="cpu", force=True)
    assert "without LoRA. unlabelled= was not used" in "".join(capsys.readouterr())


def test_a_moved_work_directory_finds_its_copies_of_data_frames(table):  # noqa: F811
    before = api.cascade(scores=table, stages=["generous"], costs=[1])
    Path("runs/main").rename("moved")
    assert api.cascade(workdir="moved")["accuracy"] == before["accuracy"]


def test_a_moved_student_finds_its_unlabelled_pairs(tiny, autorel):
    stage = {"preset": "minilm", "model": str(tiny["bert"]), "epochs": 0.1, "precision": "float32"}
    keys = {"judges": ["llm"], "costs": [1, 1000], "device": "cpu", "force": True}
    api.fit(judged(0, 30), grades=NAMES, unlabelled=judged(1, 5), stage=stage, **keys)
    Path("runs/main").rename("moved")
    assert "minilm is up to date" in autorel("fit", "workdir=moved", "device=cpu", "force=true")


def test_min_confidence_names_the_lack_of_confidences(truth, judge):  # noqa: F811
    api.fit("none", grades=list(GRADES), stage=judge)
    graded = api.annotate(pd.read_csv("labels.csv")[["query", "title"]][:5])
    with pytest.raises(AutorelError, match=r"have no confidences.*Leave out min_confidence"):
        api.export(graded, format="pairs", output="pairs.csv", min_confidence=0.5)


def test_uncertain_pairs_of_any_query_join_cross_validated_labels_and_leave_their_accuracy():
    labels, new = judged(0, 30).drop(columns="split"), judged(1, 20)
    home = fit_judges(labels)
    before = home.held_out(home.cascade()).table.select(["query", "title", "label"])
    assert home.cascade().folds
    assert len(review_all(new, "uncertain")) == len(new)
    api.fit()
    assert home.held_out(home.cascade()).table.select(before.column_names).equals(before)
