"""Labelling from Python."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from autorel.errors import AutorelError
from autorel.inference.answers import UniquePairs, output_columns
from autorel.inference.labeller import Labeller
from autorel.stages.runtime import Runtime
from autorel.store.workdir import Workdir
from autorel.tables.columns import Columns
from autorel.tables.frames import as_arrow, as_texts, with_columns


class Annotator:
    """A work directory's cascade. Use one from one thread at a time; it spreads over the cores by itself.

    Examples
    --------
    >>> annotator = Annotator.load("runs/main")
    >>> annotator.annotate(["red sofa"], ["Crimson three-seat couch"])["grade"]
    """

    def __init__(self, labeller: Labeller, columns: Columns, known: Mapping[bytes, int] | None = None) -> None:
        self._labeller, self._columns, self._known = labeller, columns, known or {}

    @classmethod
    def load(
        cls,
        workdir: str | Path = "runs/main",
        *,
        device: str = "auto",
        workers: int | None = None,
        max_dollars: float | None = None,
    ) -> "Annotator":
        """Open a work directory. The options are those of ``autorel annotate``."""
        folder = Workdir.at(workdir)
        return cls(Labeller.load(folder, Runtime(device, folder.cache, workers, max_dollars)), folder.state().columns)

    @property
    def grades(self) -> list[Any]:
        """The grades from worst to best, in the user's own terms."""
        return self._labeller.cascade.scale.values

    def annotate(
        self, queries: Any, titles: Iterable[str | None] | None = None, *, min_confidence: float | None = None
    ) -> Any:
        """Grade pairs.

        Parameters
        ----------
        queries : sequence of str, one str for all titles, or a pandas, Polars or Arrow table
            A table needs the query and title columns that the work directory was fitted with.
        titles : sequence of str, optional
            As many as there are queries. Left out with a table.
        min_confidence : float, optional
            Adds ``needs_review``, which is true below this confidence.

        Returns
        -------
        table
            ``grade``, ``confidence`` and ``stage`` for each pair in order, and ``reason`` if any is ungraded.
            For sequences it is an Arrow table; for a table, one of the same kind with its columns too.
        """
        if titles is None:
            table = as_arrow(queries, [name for role in ("query", "title") for name in self._columns.names(role)])
            pairs = self._columns.pairs(table)
        else:
            products = as_texts([titles] if isinstance(titles, str) else titles)
            pairs = as_texts([queries] * len(products) if isinstance(queries, str) else queries), products
            if len(pairs[0]) != len(products):
                raise AutorelError(
                    f"There are {len(pairs[0]):,} queries and {len(products):,} titles; each pair needs both."
                )
        questions = UniquePairs(*pairs, known=self._known)
        answers = questions.answers(self._labeller.route(questions.queries, questions.titles).walk, self._labeller)
        ungraded = answers["reason"].null_count < len(answers)
        columns = output_columns(answers, self._labeller.cascade.scale, min_confidence, ungraded)
        return pa.table(columns) if titles is not None else with_columns(queries, columns)
