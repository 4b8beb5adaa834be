"""Averaged ratings and several raters' grades."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from autorel import AutorelError
from autorel.data.grades import Scale, infer_scale
from autorel.data.kept_columns import kept_column
from autorel.data.labels import Labelled, read_ratings, to_labelled
from autorel.tables.columns import Columns
from autorel.training.rows import split_validation


def labelled(grades=None, queries=1, **ratings):
    rows = len(next(iter(ratings.values())))
    table = {"query": np.repeat([f"query {number}" for number in range(queries)], rows)}
    table["title"] = [f"title {row}" for row in range(rows)] * queries
    table |= {name: values * queries for name, values in ratings.items()}
    return to_labelled(pa.table(table), Columns(label=list(ratings)), grades and Scale(grades), [], "f")


@pytest.mark.parametrize(
    ("labels", "span"),
    [
        (["1.33", "2,67"], (1, 3)),
        (["0", "0.5", "3.5"], (0, 4)),
        (["-0.5", "1"], (-1, 1)),
        (["1", "2.5", "3.0000001"], (1, 3)),
        ([*map(str, np.arange(0.5, 90, 1)), "100"], (0, 100)),
    ],
)
def test_averages_are_spanned_by_whole_numbers(labels, span):
    assert infer_scale(labels, "f").values == list(range(span[0], span[1] + 1))


@pytest.mark.parametrize(("stray", "count"), [("99", 1), ("99", 60), ("9", 30), ("23.3", 1), ("-9", 20), ("34.33", 1)])
def test_a_stray_code_among_averages_is_an_error(stray, count):
    with pytest.raises(AutorelError, match=rf"ignore=\[{stray}\]"):
        infer_scale(["1", "1.67", "2", "2.33", "3"] * 100 + [stray] * count, "f")


@pytest.mark.parametrize(("first", "label"), [("0.5", "3.5"), ("0.5", "-0.5"), ("1", "2"), ("0.5", "99")])
def test_a_label_outside_the_listed_grades_is_an_error(first, label):
    with pytest.raises(AutorelError, match=f"row 2: '{label}' is not one of the grades"):
        labelled(("0", "1", "3"), label=[first, label])


@pytest.mark.parametrize("grades", [None, ("1", "2", "4", "8"), ("8", "4", "2", "1")])
def test_a_target_has_the_mean_of_its_average(grades):
    averages = np.random.default_rng(0).uniform(1, 8, 200).round(2)
    made = labelled(grades, label=averages.tolist())
    numbers, targets = np.array(made.scale.numbers), made.targets(np.arange(200))
    np.testing.assert_allclose(targets.sum(1), 1, atol=1e-6)
    np.testing.assert_allclose(targets @ numbers, averages, atol=1e-5)
    distances = np.abs(averages[:, None] - numbers)
    np.testing.assert_array_equal(made.table["label"], distances.argmin(1))


def test_raters_train_by_their_shares_and_are_tested_by_their_median():
    made = labelled(queries=100, r1=[0, 2, 1], r2=[0, 2, 2], r3=[2, 2, None])
    pq.write_table(made.table, "labels.parquet")
    train, validation = split_validation(Labelled(pq.read_table("labels.parquet"), made.scale))
    np.testing.assert_allclose(train.targets[:3], [[2 / 3, 0, 1 / 3], [0, 0, 1], [0, 0.5, 0.5]])
    assert validation.targets[:3].tolist() == [[1, 0, 0], [0, 0, 1], [0, 1, 0]]
    assert made.rows("test")["label"].to_pylist()[:3] == [0, 2, 1]


def test_known_averages_take_the_nearest_grade():
    table = pa.table({"label": ["2.33", "2.5", "2,67", ""]})
    assert read_ratings(table, Columns(), Scale(("1", "2", "3")), [], "f").ravel().tolist() == [1, 1, 2, -1]


def test_held_out_rows_keep_the_other_columns():
    numbers = range(200)
    table = {"query": [f"query {n}" for n in numbers], "title": [f"title {n}" for n in numbers]}
    table |= {"label": [n % 2 for n in numbers], "Category ": [n or None for n in numbers]}
    rows = to_labelled(pa.table(table), Columns(), None, [], "f").rows("calibration", "test")
    assert kept_column(rows, "category") == [query[6:].lstrip("0") for query in rows["query"].to_pylist()]
    with pytest.raises(AutorelError, match="Category"):
        kept_column(rows, "Categry")
