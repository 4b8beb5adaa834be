"""The plan of an audit of decisive pairs: every pair in the order of the draw. Each round's queue is a part of it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from autorel.queues.queues import FIELDS, TEXTS, Queue, QueueInfo
from autorel.store import documents
from autorel.store.workdir import Workdir
from autorel.tables.writing import write_table

PLAN_ROW = "plan_row"


def plan_path(workdir: Workdir, name: str) -> Path:
    return workdir.queues / "plans" / f"{name}.parquet"


def has_plan(workdir: Workdir, fingerprint: str) -> bool:
    pattern = plan_path(workdir, f"{fingerprint}-*")
    return any(pattern.parent.glob(pattern.name))


def save_plan(workdir: Workdir, plan: pa.Table, fingerprint: str) -> str:
    """Store a plan and return its name, which starts with the ``fingerprint`` of the rankings that it is for."""
    name = f"{fingerprint}-{_digest(plan)}"
    write_table(plan, plan_path(workdir, name))
    return name


def load_plan(workdir: Workdir, name: str) -> pa.Table:
    plan = documents.load_table(path := plan_path(workdir, name))
    if not name.endswith(_digest(plan)):
        raise documents.damaged(path, "its rows have changed")
    return plan


def _digest(plan: pa.Table) -> str:
    return hashlib.sha256(msgspec.json.encode(plan.to_pydict())).hexdigest()[:10]


def plan_rows(origins: Iterable[tuple[Queue, int]]) -> dict[str, list[int]]:
    """Trace some rows of queues back to their plans: the plan's rows, by its name."""
    found: dict[str, list[int]] = {}
    for queue, row in origins:
        if queue.info.plan:
            found.setdefault(queue.info.plan, []).append(queue.rows[PLAN_ROW][row].as_py())
    return found


def queue_of(plan: pa.Table, info: QueueInfo, rows: np.ndarray, chances: np.ndarray) -> Queue:
    """A queue of some ``rows`` of a plan. ``chances`` has each one's chance of being drawn in any round so far."""
    table, count = plan.select([name for name in (*TEXTS, FIELDS) if name in plan.column_names]).take(rows), len(rows)
    columns = {"grade": [-1] * count, "by_model": [False] * count, "weight": [1] * count}
    for name, values in (columns | {PLAN_ROW: rows, "chance": chances}).items():
        table = table.append_column(name, pa.array(values))
    return Queue(info, table)
