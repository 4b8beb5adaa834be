"""Shared locks that keep files from being cleared away while a process needs them. They end with the process."""

import sys
from contextlib import ExitStack, suppress
from pathlib import Path


def pin(lock: Path, held: ExitStack) -> None:
    """Hold ``lock`` until ``held`` closes. Any number of processes can hold it at once."""
    with suppress(OSError):  # A read-only folder may still have the file.
        lock.parent.mkdir(exist_ok=True)
        lock.touch()
    with suppress(OSError):
        stream = held.enter_context(lock.open("rb"))
        if sys.platform != "win32":  # On Windows, an open file cannot be removed, which is lock enough.
            import fcntl

            fcntl.flock(stream, fcntl.LOCK_SH)


def remove_if_free(lock: Path) -> bool:
    """Remove ``lock`` unless a process holds it. Returns whether it is gone."""
    try:
        with lock.open("r+b") as stream:
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lock.unlink()
    except OSError:
        return not lock.exists()
    return True
