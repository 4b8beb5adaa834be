"""The exports of labelling tools: Label Studio, Argilla and Mechanical Turk. Each rating becomes a row."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import say
from autorel.tables.aliases import aliases_in
from autorel.tables.columns import Columns
from autorel.tables.files import File
from autorel.tables.formats.rows import Record
from autorel.tables.text import as_text, fold

GRADE_COLUMNS = ("label", "grade", "confidence", "stage", "rating")

Response = tuple[str, Record]
"""A rater's name, and their answer to each question."""


def label_studio_responses(task: Record) -> Iterator[Response]:
    """The annotations that someone finished. ``predictions`` are left out, since those are a model's grades."""
    for annotation in task.get("annotations") or []:
        answers = {}
        for result in annotation.get("result") or []:
            value, kind = result.get("value", {}), result.get("type")
            if kind in ("rating", "number"):
                answers[result.get("from_name", "label")] = value.get(kind)
            elif kind == "choices" and value.get("choices"):
                # Several choices are joined, so that they are reported as a label that is no grade.
                answers[result.get("from_name", "label")] = " + ".join(map(as_text, value["choices"]))
        user = annotation.get("completed_by")  # The user's id, alone or in an object.
        rater = as_text(user.get("id") if isinstance(user, dict) else user)
        if answers and not annotation.get("was_cancelled"):
            yield rater and f"label-studio-{rater}", answers


def read_label_studio(tasks: Iterable[Record]) -> Iterator[Record]:
    return _rows([(task["data"], list(label_studio_responses(task))) for task in tasks])


def read_argilla(records: Iterable[Record]) -> Iterator[Record]:
    """Nested records, as ``records.to_json`` writes them. ``suggestions`` are a model's, and are left out."""
    items = []
    for record in records:
        by_rater: dict[str, Record] = {}
        for question, responses in record["responses"].items():
            for response in responses:
                by_rater.setdefault(response["user_id"], {})[question] = response["value"]
        items.append(((record.get("metadata") or {}) | record["fields"], list(by_rater.items())))
    return _rows(items)


def _rows(items: Sequence[tuple[Record, list[Response]]]) -> Iterator[Record]:
    """A row for each response, with a column for each question. A sole question is also the ``label``."""
    questions = {question for _, responses in items for _, answers in responses for question in answers}
    for shown, responses in items:
        # The raters may have been shown a model's grades. Those are renamed, so that they are not read as labels.
        row = {f"input_{name}" if fold(name) in GRADE_COLUMNS else name: value for name, value in shown.items()}
        for rater, answers in responses or [("", {})]:
            if len(questions) == 1:  # A table with both 'grade' and 'label' would be refused.
                answers = dict.fromkeys(sorted({"label", *questions} - {"grade"}), answers.get(*questions))
            yield row | answers | {"rater": rater}


def is_mturk(header: Sequence[str]) -> bool:
    return "HITId" in header and any(name.startswith("Input.") for name in header)


def read_mturk(table: pa.Table, file: File, encoding: str) -> pa.Table:
    """Rename the task's ``Title``, which would be taken for the products', and empty the rejected answers."""
    source = file.name
    inputs = [name for name in table.column_names if name.startswith("Input.")]
    if "Title" in table.column_names and (titles := aliases_in(inputs, Columns().needs("title")).get("title")):
        table = table.rename_columns({"Title": "HITTitle"})
        say(f"{source}: 'Title' is the same in every row, as it names the task. Products' titles are in {titles[0]!r}.")
    if "AssignmentStatus" in table.column_names:
        rejected = pc.equal(table["AssignmentStatus"], "Rejected").fill_null(False)
        if count := pc.sum(rejected).as_py():
            say(f"Left out the answers of {count:,} rejected assignments in {source}.")
            for index, name in enumerate(table.column_names):
                if name.startswith("Answer."):
                    table = table.set_column(index, name, pc.if_else(rejected, None, table[index]))
    return table
