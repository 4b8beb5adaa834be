"""The interface through which a table of ids gets its text."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from autorel.tables.columns import Columns, Needs
from autorel.tables.files import File


class Joiner:
    """Joins nothing. `autorel.qrels.lookups.Lookups` joins the tables of ``queries=`` and ``products=``."""

    files: Sequence[File] = ()
    """The files that this command named, which it must not overwrite."""

    def needs(self, columns: Columns, *roles: str) -> Needs:
        """The columns that a table must have before it is joined, in order to have these roles afterwards."""
        return columns.needs(*roles)

    def join(self, table: pa.Table, source: str) -> pa.Table:
        """The same rows with the joined columns. ``source`` names the table in messages."""
        return table

    def join_frame(self, frame: Any) -> Any:
        """`join` for a pandas, Polars or Arrow table. The result is of the same kind."""
        return frame

    def digest(self) -> str:
        """Changes with the contents of `files`, and is empty if there are none."""
        return "".join(file.digest() for file in self.files)
