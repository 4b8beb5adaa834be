"""Messages and progress bars. Both follow the logger ``autorel``, and stop when its level is above INFO."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest

LOG_EVERY_SECONDS = 20
RANK_VARIABLE = "AUTOREL_RANK"
"""Set in the processes of a distributed run, of which only the first prints. Clusters set LOCAL_RANK for any job."""
LOGGER = logging.getLogger("autorel")


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), flush=True)  # To the standard output of the moment, which a notebook replaces.


if not LOGGER.level:
    LOGGER.setLevel(logging.INFO if os.environ.get(RANK_VARIABLE, "0") == "0" else logging.WARNING)
if not LOGGER.handlers:
    LOGGER.addHandler(_Printer())
    LOGGER.propagate = False


def say(message: str) -> None:
    LOGGER.info(message)


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip_longest(*lines, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Yield ``update(done, note)``, which moves a bar in a terminal and writes an occasional line in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    # Markup is off because a note can hold users' text, where "[red]" is just a word in brackets.
    console = Console(stderr=True, markup=False, emoji=False, soft_wrap=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    live = console.is_terminal and LOGGER.isEnabledFor(logging.INFO)
    with Progress(*columns, console=console, transient=True, disable=not live, speed_estimate_period=300) as bar:
        task = bar.add_task(title, total=total, note="")
        logged = time.monotonic()

        def update(done: int, note: str) -> None:
            nonlocal logged
            bar.update(task, completed=done, note=note)
            if not live and time.monotonic() - logged > LOG_EVERY_SECONDS:
                logged, left = time.monotonic(), bar.tasks[0].time_remaining
                count = f"{done:,}" + (f" of {total:,}" if total else "")
                say(f"{title}: {count}" + (f", {duration(left)} left" if left else "") + f"  {note}")

        yield update
