"""Labelling from Python."""

import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa

from autorel.bounds import Amount, Count, Share
from autorel.data.pairs import Pairs
from autorel.errors import AutorelError
from autorel.inference.answers import annotate_table, answer_pairs
from autorel.inference.known import Known
from autorel.inference.known_files import KnownFiles
from autorel.inference.labeller import Labeller
from autorel.inference.outputs import Decide, Output
from autorel.settings.base import Device
from autorel.settings.values import checked
from autorel.stages.runtime import Runtime
from autorel.store.project import ProjectState
from autorel.store.workdir import Workdir
from autorel.tables.columns import Columns
from autorel.tables.frames import as_texts


class Loaded(NamedTuple):
    labeller: Labeller
    state: ProjectState
    known: Known

    @property
    def columns(self) -> Columns:
        return self.state.columns


class Annotator:
    """A work directory's cascade, loaded once for many calls. Get one from `load`.

    Threads may share it. They take turns on the stages, each of which uses all the cores.

    Examples
    --------
    >>> with Annotator.load("runs/main") as annotator:
    ...     annotator.annotate(["red sofa"], ["Crimson three-seat couch"])["grade"]
    """

    def __init__(self, workdir: Workdir, runtime: Runtime, known: Any = None) -> None:
        self._workdir, self._runtime, self._changing = workdir, runtime, threading.Lock()
        self._known_tables = known
        # Never changed in place: a call keeps the one that it began with, whatever `reload` and `close` do meanwhile.
        self._loaded: Loaded | None = self._with_known(Labeller.load(workdir, runtime), workdir.state())

    def _with_known(self, labeller: Labeller, state: ProjectState) -> Loaded:
        return Loaded(labeller, state, _read_known(self._known_tables, labeller, state))

    @classmethod
    def load(
        cls,
        workdir: str | Path = "runs/main",
        *,
        device: str = "auto",
        workers: int | None = None,
        max_dollars: float | None = None,
        known: Any = None,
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
        known : paths or data frames, optional
            People's grades, in tables or a work directory. They are kept, and inform their query's other pairs.
        """
        folder, device = Workdir.at(workdir), checked("device", device, Device)
        limits = checked("workers", workers, Count | None), checked("max_dollars", max_dollars, Amount | None)
        return cls(folder, Runtime(device, folder.cache, *limits), known)

    def current(self) -> Loaded:
        """The loaded cascade, settings and known grades. The result stays usable after `reload` and `close`."""
        if (loaded := self._loaded) is None:
            raise AutorelError("This Annotator is closed. Get another from Annotator.load.")
        return loaded

    @property
    def grades(self) -> list[Any]:
        """The grades from worst to best, in the user's own terms."""
        return self.current().labeller.cascade.scale.values

    def annotate(
        self,
        queries: Any,
        titles: Iterable[str | None] | None = None,
        *,
        min_confidence: float | None = None,
        known: Any = None,
        probabilities: bool = False,
        decide: Decide = "likeliest",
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
        known : paths or data frames, optional
            More of people's grades, for this call only. On the same pair, they outrank those given to `load`.
        probabilities : bool
            Adds ``p.<grade>`` for each grade, and ``expected_grade``.
        decide : {"likeliest", "balanced"}
            ``balanced`` cuts the expected grade where that gives people's shares of the grades on the calibration rows.

        Returns
        -------
        table
            ``grade``, ``confidence`` and ``stage`` for each pair in order, and ``reason`` if any is ungraded.
            With judges, ``needs_judge`` names the one whose grade a pair should have had.
            For sequences it is an Arrow table; for a table, one of the same kind with its columns too.
        """
        min_confidence = checked("min_confidence", min_confidence, Share | None)
        output = Output(min_confidence, probabilities, checked("decide", decide, Decide))
        labeller, state, loaded = self.current()
        graded = loaded if known is None else loaded.plus(_read_known(known, labeller, state))
        if titles is None:
            return annotate_table(labeller, queries, state.columns, graded, output)
        titles = as_texts([titles] if isinstance(titles, str) else titles)
        queries = as_texts([queries] * len(titles) if isinstance(queries, str) else queries)
        if len(queries) != len(titles):
            raise AutorelError(f"There are {len(queries):,} queries and {len(titles):,} titles; each pair needs both.")
        answers = answer_pairs(labeller, Pairs(queries, titles), graded)
        return pa.table(output.columns(answers, labeller))

    def preload(self) -> Self:
        """Load every stage now, so that no call waits for one. Returns this annotator."""
        _preload(self.current().labeller)
        return self

    def reload(self) -> bool:
        """Switch to the work directory's present cascade, and return whether that is a new one.

        The new cascade is preloaded first. Calls in flight finish on the old one, which stays in use if loading fails.
        The known grades that `load` was given are read again in either case.
        """
        with self._changing:
            labeller, state, _ = self.current()
            changed = labeller.cascade.fingerprint != self._workdir.cascade().fingerprint
            if changed:
                labeller, state = _preload(Labeller.load(self._workdir, self._runtime)), self._workdir.state()
            self._loaded = self._with_known(labeller, state)
            return changed

    def close(self) -> None:
        """Free the models and their files once the calls in flight have finished. Later calls are refused."""
        with self._changing:
            self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _read_known(tables: Any, labeller: Labeller, state: ProjectState) -> Known:
    files = KnownFiles(tables, state.columns, state.ignore or [], state.encoding)
    files.fields = labeller.fields
    known = files.read(labeller.cascade.scale)
    labeller.known_model(known)  # If it must be fitted, no later call waits for that.
    return known


def _preload(labeller: Labeller) -> Labeller:
    for stage in labeller.path:
        labeller.scorer(stage)
    return labeller
