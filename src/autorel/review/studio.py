"""Label Studio's tasks, labelling config and JSON export."""

from collections.abc import Iterator
from typing import Any
from xml.sax.saxutils import quoteattr

import msgspec

from autorel.data.text import as_text
from autorel.errors import AutorelError
from autorel.review.queues import ID, LABEL, Queue

MOST_TASKS, MOST_BYTES = 250_000, 50_000_000


def tasks(queue: Queue) -> bytes:
    made: list[dict[str, Any]] = [{"data": data} for data in queue.texts.to_pylist()]
    for task, row in zip(made, queue.rows.to_pylist(), strict=True):
        if queue.about.pick == "uncertain" and row["grade"] >= 0:
            value = {"choices": [queue.about.grades[row["grade"]]]}
            result = [{"from_name": LABEL, "to_name": "title", "type": "choices", "value": value}]
            task["predictions"] = [{"model_version": queue.about.cascade, "score": row["confidence"], "result": result}]
    content = msgspec.json.encode(made)
    if len(made) > MOST_TASKS or len(content) > MOST_BYTES:
        raise AutorelError(f"Label Studio imports {MOST_TASKS:,} tasks or 50 MB at most. Lower size=.")
    return content


def labelling_config(queue: Queue) -> bytes:
    lines = [
        "<View>",
        '  <Header value="Query"/><Text name="query" value="$query"/>',
        '  <Header value="Result"/><Text name="title" value="$title"/>',
        f'  <Choices name="{LABEL}" toName="title" choice="single" required="true">',
        *(f"    <Choice value={quoteattr(name)}/>" for name in queue.about.grades),
        "  </Choices>",
        "</View>\n",
    ]
    return "\n".join(lines).encode()


class Result(msgspec.Struct):
    from_name: str = ""
    type: str = ""
    value: dict[str, Any] = {}


class Annotation(msgspec.Struct):
    result: list[Result] = []
    was_cancelled: bool = False


class Task(msgspec.Struct):
    """``predictions`` is left out on purpose: those are the model's grades."""

    data: dict[str, Any]
    annotations: list[Annotation] = []


def exported_labels(records: list[dict[str, Any]], source: str) -> Iterator[tuple[str, str]]:
    """An id and a label for each annotation that someone finished."""
    try:
        exported = msgspec.convert(records, list[Task])
    except msgspec.ValidationError as error:
        raise AutorelError(f"{source} is not a Label Studio export ({error}). Export the project as JSON.") from error
    for task in exported:
        id = as_text(task.data.get(ID))
        for annotation in task.annotations:
            results = [result for result in annotation.result if result.type == "choices"]
            results = [result for result in results if result.from_name == LABEL] or results
            choices = [choice for result in results for choice in result.value.get("choices") or []]
            if annotation.was_cancelled or not choices:
                continue
            if len(choices) > 1:
                raise AutorelError(f"{source}: an annotation of {id} has {len(choices)} choices. Leave it one grade.")
            yield id, as_text(choices[0])
