"""A queue as the file that people fill in."""

import csv
import io
import re

import pyarrow as pa
import pyarrow.compute as pc

from autorel.data.files import File
from autorel.data.text import as_text
from autorel.data.writing import creating, output_format, write_table
from autorel.errors import AutorelError
from autorel.review import studio
from autorel.review.queues import LABEL, Queue

FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def config_of(output: str) -> str | None:
    """Where Label Studio's labelling config goes, if the queue is its tasks."""
    return re.sub(r"(?i)\.json(\.gz)?$", ".labelling.xml", output) if output_format(output) == "json" else None


def require_new(output: str) -> None:
    output_format(output)
    file = File.at(output)
    if file.system.exists(file.path):
        raise AutorelError(f"{output} exists, and people may have filled it in. Choose another output=, or remove it.")


def write_queue(queue: Queue, output: str) -> None:
    require_new(output)
    if config := config_of(output):
        for name, content in ((output, studio.tasks(queue)), (config, studio.labelling_config(queue))):
            with creating(name) as stream:
                stream.write(content)
        return
    table = queue.texts.append_column(LABEL, pa.nulls(len(queue.rows), pa.string()))
    if queue.about.pick == "uncertain":
        table = table.append_column("grade", queue.scale.decode(queue.rows["grade"].to_numpy()))
        table = table.append_column("confidence", pc.round(queue.rows["confidence"], 3))
    if (format := output_format(output)) in ("csv", "tsv"):
        _write_guarded(table, output, "," if format == "csv" else "\t")
    else:
        write_table(table, output)


def guarded(value: object) -> str:
    """A cell that no spreadsheet will run."""
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else as_text(value)


def _write_guarded(table: pa.Table, output: str, separator: str) -> None:
    text = io.StringIO()
    # All in quotes, or a spreadsheet that also splits at semicolons would find a formula in "a;=b".
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL)
    writer.writerow(table.column_names)
    writer.writerows(map(guarded, row.values()) for row in table.to_pylist())
    with creating(output) as stream:
        stream.write(text.getvalue().encode("utf-8-sig"))  # Excel reads UTF-8 only after a byte order mark.
