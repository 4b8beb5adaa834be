"""The output folder of ``compare``. Only its own files are replaced, and a cascade's labels are never deleted."""

from collections.abc import Sequence
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq

from autorel.console import say
from autorel.errors import AutorelError
from autorel.settings.values import user_path
from autorel.store.workdir import refuse_workdir_file
from autorel.tables.files import File, refuse_overwrite
from autorel.tables.writing import check_writable, write_table

PAGE, METRICS, CAUSES, SUMMARY = "report.html", "metrics.json", "causes.csv", "summary.md"
SUMMARY_MARK = "<!-- autorel compare -->"
QUERIES, IRRELEVANT = "queries.parquet", "irrelevant.parquet"
UNJUDGED, LABELLED = "unjudged.parquet", "labelled.parquet"

SIGNATURES = {
    PAGE: b'<table id="diagnoses">',
    SUMMARY: SUMMARY_MARK.encode(),
    METRICS: b'"bad_queries"',
    CAUSES: b"run,column,value,cause,queries,change,low,high,contribution,share",
}
"""Text that every such file from ``compare`` holds."""
NAMING_COLUMNS = {"query_id", "query", "product_id", "title"}
OTHER_COLUMNS = {
    QUERIES: {"run", "ndcg", "precision", "mrr", "shown", "judged", "irrelevant", "change", "reachable", "diagnosis"},
    IRRELEVANT: {"run", "rank"},
    UNJUDGED: set(),
    LABELLED: {"grade", "confidence", "stage"},
}
MARK = b"autorel.compare"
"""Parquet metadata that lists the columns as written, so that a file with a column added counts as the user's."""


class OutputFolder:
    """Checks on creation that every file can be written, so that no work is done in vain."""

    def __init__(self, output: str, inputs: Sequence[File]) -> None:
        self.path, self._inputs = user_path(output), inputs
        if "://" in output or self.path.is_file():
            raise AutorelError(f"output={output} must be a folder on this machine, as in output=ndcg.")
        for name in (PAGE, METRICS, CAUSES, SUMMARY, QUERIES, IRRELEVANT, UNJUDGED):
            refuse_workdir_file(self.path / name)
            refuse_overwrite(str(self.path / name), inputs)
            if (self.path / name).exists() and not self._is_own(name):
                raise AutorelError(
                    f"{self.path / name} is not as compare wrote it, and would be lost. "
                    "Move it, or choose another output=."
                )
        check_writable(self.path / METRICS)

    def write(self, name: str, table: pa.Table | None) -> None:
        """Write a Parquet file. With no table, remove the earlier comparison's, which would be mistaken for it."""
        if table is None:
            (self.path / name).unlink(missing_ok=True)
        else:
            write_table(table.replace_schema_metadata({MARK: ",".join(table.column_names)}), self.path / name)

    def keep_labels(self, labels: pa.Table) -> None:
        """Write ``labelled.parquet``. Other labels under that name may have been paid for, so they are kept too."""
        path = self.path / LABELLED
        if path.exists():
            if not self._is_own(LABELLED) or any(File.at(str(path)).same_as(file) for file in self._inputs):
                self.write(name := self._spare_name(), labels)
                say(f"The cascade's labels are in {self.path / name}, since {LABELLED} is taken.")
                return
            if not pq.read_table(path).equals(labels):
                moved = path.rename(self.path / self._spare_name())
                say(f"An earlier comparison's labels are now in {moved}.")
        self.write(LABELLED, labels)

    def _spare_name(self) -> str:
        return next(name for number in count(1) if not (self.path / (name := f"labelled-{number}.parquet")).exists())

    def _is_own(self, name: str) -> bool:
        path = self.path / name
        if not path.is_file():
            return False
        if name in SIGNATURES:
            return SIGNATURES[name] in path.read_bytes()
        try:
            schema = pq.read_schema(path)
        except pa.ArrowException:
            return False
        if schema.metadata:
            return schema.metadata.get(MARK) == ",".join(schema.names).encode()
        # Format 1 wrote no mark. Its tables are recognised by their columns, and by metrics without model_share.
        in_format_1 = self._is_own(METRICS) and b'"model_share"' not in (self.path / METRICS).read_bytes()
        return in_format_1 and set(schema.names) - NAMING_COLUMNS == OTHER_COLUMNS[name]
