"""Features that each have their own tests, used together."""

import pytest
from test_early_exit import DEMO, default_fit, work  # noqa: F401

import autorel as api
from autorel.store.workdir import Workdir

THREE = {"Irrelevant": "Bad", "Related": "Bad", "Substitute": "Fair", "Close": "Good", "Exact": "Good"}


def own_labels(queries):
    """Labels on three grades, for queries that no stage of the default cascade has seen."""
    table = DEMO.select(["query", "title", "label"]).to_pandas()
    table = table[table["query"].isin(table["query"].unique()[:queries])]
    return table.assign(query="the " + table["query"], label=table["label"].map(THREE))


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
