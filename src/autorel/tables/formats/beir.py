"""BEIR's folder: ``corpus.jsonl``, ``queries.jsonl``, and ``qrels/`` with a file for each split."""

from dataclasses import replace
from pathlib import PurePosixPath

import pyarrow as pa

from autorel.tables.cells import texts
from autorel.tables.columns import find_column
from autorel.tables.files import File
from autorel.tables.records import json_records
from autorel.tables.text import as_text

HEADER = ["query-id", "corpus-id", "score"]
SPLITS = {"train": "train", "dev": "calibration", "test": "test"}


def with_texts(qrels: pa.Table, file: File, encoding: str) -> pa.Table:
    """Add the split, the queries and the titles, if the file is in a BEIR folder. A missing title takes the text."""
    path = PurePosixPath(file.path)
    if path.parent.name != "qrels":
        return qrels
    for column, id_column, name in (("query", "query-id", "queries.jsonl"), ("title", "corpus-id", "corpus.jsonl")):
        other = replace(file, path=str(path.parent.parent / name), name=name)
        if file.system.isfile(other.path):
            ids = texts(find_column(qrels, id_column))
            found = dict.fromkeys(ids, "")
            for record in json_records(other, encoding):
                if (id := as_text(record.get("_id"))) in found:
                    found[id] = as_text(record.get(column) or record.get("text"))
            qrels = qrels.append_column(column, pa.array([found[id] for id in ids], pa.string()))
    return qrels.append_column("split", pa.repeat(SPLITS.get(path.stem, ""), len(qrels)))
