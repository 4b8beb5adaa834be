"""Labelling from Python."""

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from autorel.data.pairs import Pairs
from autorel.errors import AutorelError
from autorel.inference.answers import annotate_table, answer_pairs, output_columns
from autorel.inference.labeller import Labeller
from autorel.stages.runtime import Runtime
from autorel.store.workdir import Workdir
from autorel.tables.columns import Columns
from autorel.tables.frames import as_texts


class Annotator:
    """A work directory's cascade, loaded once for many calls. Get one from `load`.

    Threads may share it. They take turns on the stages, each of which uses all the cores.

    Examples
    --------
    >>> with Annotator.load("runs/main") as annotator:
    ...     annotator.annotate(["red sofa"], ["Crimson three-seat couch"])["grade"]
    """

    def __init__(self, workdir: Workdir, runtime: Runtime) -> None:
        self._workdir, self._runtime, self._changing = workdir, runtime, threading.Lock()
        # Replaced whole. A call holds on to the one that it began with, which is freed when its last call ends.
        self._loaded: tuple[Labeller, Columns] | None = Labeller.load(workdir, runtime), workdir.state().columns

    @classmethod
    def load(
        cls,
        workdir: str | Path = "runs/main",
        *,
        device: str = "auto",
        workers: int | None = None,
        max_dollars: float | None = None,
    ) -> Self:
        """Open a work directory. Each stage's model is loaded when a pair first needs it.

        Parameters
        ----------
        workdir : str or Path
            The folder that `fit` wrote.
        device : {"auto", "cpu", "gpu"}
            Where the stages run.
        workers : int, optional
            How many cores or GPUs to use. By default, all.
        max_dollars : float, optional
            One spending cap for all paid stages, over this object's life. By default, each stage has its own.
        """
        folder = Workdir.at(workdir)
        return cls(folder, Runtime(device, folder.cache, workers, max_dollars))

    def _current(self) -> tuple[Labeller, Columns]:
        if (loaded := self._loaded) is None:
            raise AutorelError("This Annotator is closed. Get another from Annotator.load.")
        return loaded

    @property
    def grades(self) -> list[Any]:
        """The grades from worst to best, in the user's own terms."""
        return self._current()[0].cascade.scale.values

    def annotate(
        self, queries: Any, titles: Iterable[str | None] | None = None, *, min_confidence: float | None = None
    ) -> Any:
        """Grade pairs.

        Parameters
        ----------
        queries : sequence of str, one str for all titles, or a pandas, Polars or Arrow table
            A table needs the query and title columns that were fitted, and any others that a stage reads.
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
        labeller, columns = self._current()
        if titles is None:
            return annotate_table(labeller, queries, columns, {}, min_confidence)
        titles = as_texts([titles] if isinstance(titles, str) else titles)
        queries = as_texts([queries] * len(titles) if isinstance(queries, str) else queries)
        if len(queries) != len(titles):
            raise AutorelError(f"There are {len(queries):,} queries and {len(titles):,} titles; each pair needs both.")
        answers = answer_pairs(labeller, Pairs(queries, titles), {})
        return pa.table(output_columns(answers, labeller.cascade.scale, min_confidence))

    def preload(self) -> Self:
        """Load every stage now, so that no call waits for one. Returns this annotator."""
        _preload(self._current()[0])
        return self

    def reload(self) -> bool:
        """Switch to the work directory's present cascade, and return whether that is a new one.

        The new cascade is preloaded first. Calls in flight finish on the old one, which stays in use if loading fails.
        """
        with self._changing:
            changed = self._current()[0].cascade.fingerprint != self._workdir.cascade().fingerprint
            if changed:
                self._loaded = _preload(Labeller.load(self._workdir, self._runtime)), self._workdir.state().columns
            return changed

    def close(self) -> None:
        """Free the models and their files once the calls in flight have finished. Later calls are refused."""
        with self._changing:
            self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _preload(labeller: Labeller) -> Labeller:
    for stage in labeller.path:
        labeller.scorer(stage)
    return labeller
