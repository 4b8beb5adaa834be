"""The command line, ``autorel COMMAND key=value …``. It only parses, calls and prints."""

import errno
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from autorel.cli.commands import COMMANDS, help_text, overview, run_command
from autorel.errors import AutorelError, suggest
from autorel.settings.values import parse_arguments
from autorel.signals import Stopped, stopping_on_signals

SWEEP_FLAGS = ("-m", "--multirun")


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):  # Messages quote users' text, which a terminal may not be able to show.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # By default torch's threads spin for so long that another busy process slows training twentyfold.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    try:
        with stopping_on_signals():
            _dispatch(words)
    except AutorelError as error:
        _fail(str(error))
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        _fail(f"{error}." + (" Free some space, and run the same command again." if full else ""))
    except KeyboardInterrupt as stop:
        cause = signal.Signals(stop.number) if isinstance(stop, Stopped) else signal.SIGINT
        _fail(f"Stopped by {cause.name}. The same command carries on from here.", 128 + cause)


def _dispatch(words: list[str]) -> None:
    sweep = any(flag in words for flag in SWEEP_FLAGS)
    command, *rest = [word for word in words if word not in SWEEP_FLAGS] or ["--help"]
    if command in ("-h", "--help", "help"):
        print(overview())
    elif command == "--version":
        from importlib.metadata import version

        print(f"autorel {version('autorel')}")
    elif command not in COMMANDS:
        raise AutorelError(f"There is no command {command}.{suggest(command, COMMANDS)} See autorel --help.")
    elif "-h" in rest or "--help" in rest:
        print(help_text(command))
    elif sweep:
        from autorel.cli.multirun import multirun

        multirun(command, parse_arguments(rest))
    elif status := run_command(command, parse_arguments(rest)).exit_status:
        raise SystemExit(status)


def _fail(message: str, status: int = 1) -> None:
    with suppress(OSError):  # After SIGHUP the terminal is gone.
        print(f"autorel: {message}", file=sys.stderr)
    raise SystemExit(status)
