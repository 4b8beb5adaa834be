"""A queue as the file that people fill in."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from autorel.errors import AutorelError
from autorel.queues import label_studio as studio
from autorel.queues.queues import LABEL, WITH_SUGGESTIONS, Queue
from autorel.store.workdir import refuse_workdir_file
from autorel.tables.files import File
from autorel.tables.writing import check_writable, creating, output_format, write_table


def config_of(output: str) -> str | None:
    """Where Label Studio's labelling config goes, if the queue is its tasks."""
    if output_format(output) != "json":
        return None
    options = File.at(output).options
    return re.sub(r"(?i)\.json(\.gz)?$", ".labelling.xml", output.removesuffix(options)) + options


def require_new(output: str) -> None:
    output_format(output)
    refuse_workdir_file(output)
    file = File.at(output)
    if file.system.exists(file.path):
        raise AutorelError(f"{output} exists, and people may have filled it in. Choose another output=, or remove it.")
    check_writable(output)


def blank_table(queue: Queue) -> pa.Table:
    """The queue's ids and text, with an empty column for people's grades."""
    return queue.texts.append_column(LABEL, pa.nulls(len(queue.rows), pa.string()))


def write_queue(queue: Queue, output: str, guard: bool) -> None:
    """With ``guard``, text in a CSV or TSV file cannot run as a formula in a spreadsheet."""
    require_new(output)
    if config := config_of(output):
        labelling, file = studio.labelling_config(queue), File.at(config)
        if file.system.exists(file.path) and file.system.cat_file(file.path) != labelling:
            raise AutorelError(f"{config} exists, and is another labelling config. Choose another output=, or move it.")
        for name, content in ((output, studio.tasks(queue)), (config, labelling)):
            with creating(name) as stream:
                stream.write(content)
        return
    table = blank_table(queue)
    if queue.info.pick in WITH_SUGGESTIONS:
        table = table.append_column("grade", queue.scale.decode(queue.rows["grade"].to_numpy()))
        table = table.append_column("confidence", pc.round(queue.rows["confidence"], 3))
    write_table(table, output, guard=guard, bom=True)
