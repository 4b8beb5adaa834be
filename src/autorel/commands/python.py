"""Fitting from Python."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autorel.commands import fit as command
from autorel.commands.arguments import as_typed
from autorel.data.frames import as_arrow
from autorel.data.writing import write_table


def fit(data: Any = None, workdir: str | Path = "runs/main", **keys: Any) -> dict[str, Any]:
    """Train, tune and evaluate, as ``autorel fit`` does.

    Parameters
    ----------
    data : path, list of paths, or a pandas, Polars or Arrow table
        The labelled pairs. By default, those that the work directory remembers.
    workdir : path
    **keys
        Any key of ``autorel fit``. A dict gives dotted keys: ``target={"accuracy": 0.85}``.

    Returns
    -------
    dict
        The contents of ``metrics.json``.
    """
    with tempfile.TemporaryDirectory() as scratch:
        if data is not None and not isinstance(data, str | Path | list | tuple):
            write_table(as_arrow(data), data := Path(scratch, "table.parquet"))
        named = {"workdir": workdir, **({} if data is None else {"data.path": data}), **keys}
        return command.run(dict(_typed(named)))


def _typed(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in keys.items():
        if isinstance(value, Mapping):
            yield from _typed(value, f"{prefix}{key}.")
        else:
            yield prefix + key, as_typed(value)
