"""The cascade that a server answers with, which follows the work directory."""

import gc
import threading
from pathlib import Path
from typing import Any, NamedTuple

from autorel.console import LOGGER, say
from autorel.data.pairs import TITLE_FIELDS, Pairs
from autorel.errors import AutorelError
from autorel.inference.annotator import Annotator
from autorel.inference.answers import answer_pairs
from autorel.inference.known import Known
from autorel.inference.labeller import Labeller
from autorel.inference.outputs import Output
from autorel.models.memory import release_freed_memory
from autorel.service.batcher import Batcher
from autorel.service.metrics import Metrics
from autorel.service.spending import ServiceRuntime
from autorel.tables.columns import Columns

POLL_SECONDS = 1.0
RETRY_POLLS = 30


def file_version(path: Path) -> tuple[int, ...] | None:
    """A value that changes when a file is replaced; None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


class Served(NamedTuple):
    """One cascade with its ``fingerprint``. A request keeps the one that it began with."""

    fingerprint: str
    labeller: Labeller
    columns: Columns
    known: Known

    @property
    def columns_read(self) -> list[str]:
        """The columns that stages read beside the query and the title."""
        return [name for name in self.labeller.fields if name != TITLE_FIELDS]

    @property
    def fields(self) -> list[str]:
        """The fields that pairs must come with, for the stages and for known grades."""
        return [*self.columns_read, TITLE_FIELDS]


class ServedModel:
    """Loads each new cascade beside the old one, and then switches. ``served`` is None until there is a cascade.

    ``fault`` says why the work directory's cascade is not the one in use, if it is not.
    """

    def __init__(self, runtime: ServiceRuntime, known: Any, max_waiting: int) -> None:
        self.runtime, self.workdir, self.metrics = runtime, runtime.workdir, Metrics()
        self.served: Served | None = None
        self.fault: str | None = None
        self._known, self._closed = known, threading.Event()
        self._annotator: Annotator | None = None
        self._path = self.workdir.root / "cascade.json"
        self._version = file_version(self._path)
        if self._version:
            self._load()
        self.metrics.dollars.set_function(lambda: runtime.spent)
        _collect_garbage()
        self.batcher = Batcher(max_waiting, self.metrics)
        threading.Thread(target=self._watch, name="autorel-reload", daemon=True).start()

    def require(self) -> Served:
        if self.served is None:
            raise AutorelError("The work directory has no cascade yet. Make one with autorel fit.")
        return self.served

    def close(self) -> None:
        self._closed.set()
        self.batcher.close()
        gc.unfreeze()

    def _load(self) -> None:
        if self._annotator is None:
            self._annotator = Annotator(self.workdir, self.runtime, self._known).preload()
        else:
            self._annotator.reload()
        labeller, state, known = self._annotator.current()
        Output().rows(answer_pairs(labeller, Pairs([], []), known), labeller)  # No request then waits for an import.
        self.served = Served(labeller.cascade.fingerprint, labeller, state.columns, known)
        self.metrics.cascade.info({"fingerprint": self.served.fingerprint})
        say(f"Serving the cascade {self.served.fingerprint}: {labeller.cascade.description}.")
        if labeller.cascade.generated:
            say("It learnt from the generated demo catalogue, so its grades mean nothing for real products.")

    def _watch(self) -> None:
        polls = 0
        while not self._closed.wait(POLL_SECONDS):
            version, polls = file_version(self._path), polls + 1
            if version == self._version and not (self.fault and polls >= RETRY_POLLS):
                continue
            self._version, polls = version, 0
            try:
                self._load()
                self.fault = None
            except Exception as error:  # Whatever is wrong with the new cascade, the old one goes on answering.
                if str(error) != self.fault:
                    LOGGER.warning(f"The new cascade is not in use: {error}")
                self.fault = str(error)
            self.metrics.reloads.labels("failed" if self.fault else "loaded").inc()
            _collect_garbage()


def _collect_garbage() -> None:
    """Free replaced models, which may be part of a reference cycle, and keep what is left out of later collections.

    Going through the loaded libraries' objects would stall all requests for some 70 ms, every few seconds.
    """
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    release_freed_memory()
