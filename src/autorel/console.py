"""Messages, tables and progress bars in the terminal."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

LOG_EVERY_SECONDS = 20
RANK_VARIABLE = "AUTOREL_RANK"
"""Set in the processes of a distributed run, of which only the first prints. Clusters set LOCAL_RANK for any job."""


def _console(stderr: bool) -> Console:
    # Markup is off because messages hold users' text, where "[red]" is just a word in brackets.
    follower = os.environ.get(RANK_VARIABLE, "0") != "0"
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=follower)


def say(message: str) -> None:
    _console(stderr=False).print(message)


def show_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row))
    console = _console(stderr=False)
    console.width = max(console.width, 200)
    console.print(table)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int, str], None]]:
    """Yield ``update(done, note)``, which moves a bar in a terminal and writes an occasional line in a log."""
    console = _console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    live = console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=not live, speed_estimate_period=300) as bar:
        task = bar.add_task(title, total=total, note="")
        logged = time.monotonic()

        def update(done: int, note: str) -> None:
            nonlocal logged
            bar.update(task, completed=done, note=note)
            if not live and time.monotonic() - logged > LOG_EVERY_SECONDS:
                logged, left = time.monotonic(), bar.tasks[0].time_remaining
                count = f"{done:,}" + (f" of {total:,}" if total else "")
                console.print(f"{title}: {count}" + (f", {duration(left)} left" if left else "") + f"  {note}")

        yield update
