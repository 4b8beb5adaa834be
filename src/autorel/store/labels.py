"""``labels.parquet``: a work directory's copy of the labelled pairs."""

from pathlib import Path

import msgspec

from autorel.data.grades import Scale
from autorel.data.labels import Labelled
from autorel.store import documents
from autorel.tables.writing import write_table


class _Metadata(msgspec.Struct):
    grades: tuple[str, ...]
    generated: bool = False
    fixed_splits: bool = True


def save_labels(labelled: Labelled, path: Path) -> None:
    about = _Metadata(labelled.scale.names, labelled.generated, labelled.fixed_splits)
    write_table(labelled.table.replace_schema_metadata({"autorel": msgspec.json.encode(about)}), path)


def load_labels(path: Path) -> Labelled:
    table = documents.load_table(path)
    about = documents.table_metadata(_Metadata, table, path)
    return Labelled(table, Scale(about.grades), about.generated, about.fixed_splits)
