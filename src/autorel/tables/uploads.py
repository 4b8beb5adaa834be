"""Sending a local file to a remote store, so that a half-written file never has the final name."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from autorel.tables.files import ARROW_SCHEMES, File

BLOCK = 100 << 20


def upload(source: Path, target: File) -> None:
    # These stores show an object only once it is whole. Renaming there is a copy, which S3 limits to 5 GB.
    if target.system.protocol in ("s3", "gcs"):
        _send(source, target)
        return
    # Some Azure accounts cannot rename, but all can copy on the server.
    publish = target.system.fs.copy_file if target.name.startswith("abfs") else target.system.mv
    partial = target.beside()
    try:
        _send(source, partial)
        publish(partial.path, target.path)
    finally:
        with suppress(OSError):
            target.system.rm_file(partial.path)


def _send(source: Path, target: File) -> None:
    if not target.name.startswith(ARROW_SCHEMES):
        target.system.put_file(str(source), target.path)
        return
    # PyArrow publishes a stream that is dropped half-written, so it runs in a thread, where Ctrl-C cannot stop it.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_send_with_arrow, source, target.system.fs, target.path).result()


def _send_with_arrow(source: Path, system: Any, path: str) -> None:
    """PyArrow's own ``copy_files`` is not used, because it reports success when S3 refuses a part."""
    with pa.memory_map(str(source)) as content, system.open_output_stream(path, compression=None) as stream:
        while block := content.read_buffer(BLOCK):
            stream.write(block)
            stream.flush()  # Otherwise the whole file is queued in memory.
