"""Label Studio's tasks, labelling config and JSON export."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any
from xml.sax.saxutils import quoteattr

import msgspec

from autorel.errors import AutorelError
from autorel.queues.queues import ID, LABEL, WITH_SUGGESTIONS, Queue, hotkeys
from autorel.tables.formats.labelling import label_studio_responses
from autorel.tables.text import as_text

MAX_TASKS, MAX_BYTES = 250_000, 50_000_000
LETTERS = "qwetasdfgzxcvbyiopjklnm"
"""The letters that Label Studio itself gives to choices. It keeps some other letters for its own commands."""


def tasks(queue: Queue) -> bytes:
    made: list[dict[str, Any]] = [{"data": data} for data in queue.texts.to_pylist()]
    for task, row in zip(made, queue.rows.to_pylist(), strict=True):
        if queue.info.pick in WITH_SUGGESTIONS and row["grade"] >= 0:
            value = {"choices": [queue.info.grades[row["grade"]]]}
            result = [{"from_name": LABEL, "to_name": "title", "type": "choices", "value": value}]
            task["predictions"] = [{"model_version": queue.info.cascade, "score": row["confidence"], "result": result}]
    content = msgspec.json.encode(made)
    if len(made) > MAX_TASKS or len(content) > MAX_BYTES:
        raise AutorelError(f"Label Studio imports {MAX_TASKS:,} tasks or 50 MB at most. Lower size=.")
    return content


def labelling_config(queue: Queue) -> bytes:
    """Label Studio counts its keys from 1, which would mislead on a scale from 0. So numbers get their own keys."""
    choices = [
        f"    <Choice value={quoteattr(name)}" + (f' hotkey="{key}"/>' if key else "/>")
        for name, key in zip_longest(queue.info.grades, hotkeys(queue.scale.numbers or [], LETTERS))
    ]
    lines = [
        "<View>",
        '  <Header value="Query"/><Text name="query" value="$query"/>',
        '  <Header value="Result"/><Text name="title" value="$title"/>',
        f'  <Choices name="{LABEL}" toName="title" choice="single" required="true">',
        *choices,
        "  </Choices>",
        "</View>\n",
    ]
    return "\n".join(lines).encode()


def exported_labels(records: list[dict[str, Any]], source: str) -> Iterator[tuple[str, str, str]]:
    """An id, a label and the rater (if named) for each annotation that someone finished."""
    try:
        for task in records:
            for rater, answers in label_studio_responses(task):
                label = answers.get(LABEL) or " + ".join(map(as_text, answers.values()))
                yield as_text(task["data"].get(ID)), as_text(label), rater
    except (AttributeError, KeyError, TypeError) as error:
        raise AutorelError(f"{source} is not a Label Studio export. Export the project as JSON.") from error
