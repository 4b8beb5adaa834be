"""Several people's grades for one queue. `stored/format1-review` was written by format 1, so never remake it."""

import csv
import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from autorel.data.demo import GRADES
from autorel.queues.grade_store import stored
from autorel.queues.queues import load_queue
from autorel.store.workdir import Workdir

QUEUE, AUDIT = "r53c7f05ba9", "rabb0dadecd"
STORED = {row: [row % 5, 4][: 2 if row < 6 else 1] for row in range(10)}
"""What ann.csv and bo.csv hold, which format 1 took back in one command."""


@pytest.fixture
def review(autorel):
    shutil.copytree(Path(__file__).parent / "stored/format1-review", ".", dirs_exist_ok=True)
    return lambda *arguments: autorel("review", "workdir=work", *arguments)


def ratings(queue=QUEUE):
    home = Workdir.at("work")
    return stored(home, load_queue(home, queue)).ratings


def grade_last(path, place):
    """A file with a grade for the queue's last row, which has none yet."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"review_id,label\n{QUEUE}-12,{GRADES[place]}\n")
    return f"filled={path}"


def test_grades_of_format_1_open_whole_and_count_once(review):
    assert ratings() == STORED
    assert ratings(AUDIT) == {row: [3] for row in range(8)}
    for name in ("ann", "bo", "ann"):
        review(f"filled={name}.csv")
        assert ratings() == STORED
    assert pq.read_table(f"work/reviewed/{QUEUE}.parquet")["raters"][0].as_py() == ["ann", "bo"]


def test_a_queue_sent_by_format_1_takes_a_further_rater(review):
    with Path("queue.csv").open(encoding="utf-8-sig") as stream:
        rows = [row | {"label": GRADES[0]} for row in csv.DictReader(stream)]
    pq.write_table(pa.Table.from_pylist(rows), "dee.parquet")
    review("filled=dee.parquet")
    assert ratings() == {row: [0, *STORED.get(row, [])] for row in range(12)}


def test_each_rater_keeps_their_grades_and_replaces_only_their_own(review):
    review(grade_last("dee.csv", 1))
    review(grade_last("eve.csv", 2))
    assert ratings()[11] == [1, 2]
    review(grade_last("dee.csv", 3))
    assert ratings()[11] == [2, 3]
    review(grade_last("inbox/final.csv", 4), "rater=eve")
    assert ratings() == STORED | {11: [3, 4]}


@pytest.mark.parametrize("together", [True, False])
def test_files_of_one_name_in_two_folders_are_two_raters(review, together):
    keys = [grade_last("dee/queue.csv", 1), grade_last("eve/queue.csv", 2)]
    for key in ["filled=[dee/queue.csv,eve/queue.csv]"] if together else keys:
        review(key)
    assert ratings()[11] == [1, 2]
    review(grade_last("eve/queue.csv", 3))
    assert ratings()[11] == [1, 3]


def test_grades_replaced_by_a_file_in_the_same_place_can_be_brought_back(review):
    review(grade_last("back.csv", 1))
    printed = review(grade_last("back.csv", 2))
    assert ratings()[11] == [2]
    review(re.search(r"filled=\S+", printed)[0], "rater=dee")
    assert ratings()[11] == [1, 2]


def test_label_studios_users_are_raters_whatever_the_export_is_called(review):
    def annotation(user, place):
        return {"completed_by": user, "result": [{"type": "choices", "value": {"choices": [GRADES[place]]}}]}

    for name, annotations in (("monday", [annotation(7, 1)]), ("friday", [annotation({"id": 7}, 1), annotation(8, 2)])):
        task = {"data": {"review_id": f"{QUEUE}-12"}, "annotations": annotations}
        Path(f"{name}.json").write_text(json.dumps([task]))
        review(f"filled={name}.json")
    assert ratings()[11] == [1, 2]


def test_a_rater_is_one_person_in_any_letter_case(review):
    review(grade_last("first.csv", 0), "rater=Cy")
    review(grade_last("second.csv", 2), "rater=cy")
    assert ratings()[11] == [2]
