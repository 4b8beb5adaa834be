"""``dry_run=true``: a job's time, cost and shares, from a random sample of its rows."""

import time

import numpy as np
import pyarrow as pa

from autorel.console import duration, format_table, progress, say
from autorel.inference.answers import UniquePairs
from autorel.inference.labeller import Labeller, Scored
from autorel.jobs.bulk import JobSpec

SAMPLE_ROWS = 2000
PAID_SAMPLE_ROWS = 200


def forecast(task: JobSpec, labeller: Labeller) -> tuple[dict[str, float], str]:
    """The predicted figures, and their summary."""
    cascade = labeller.cascade
    prompted = any(cascade.stages[stage].engine == "prompted" for stage in labeller.path)
    began = time.perf_counter()
    rows, sample = _sample(task, PAID_SAMPLE_ROWS if prompted else SAMPLE_ROWS)
    reading = time.perf_counter() - began
    questions = UniquePairs(sample["query"].to_pylist(), sample["title"].to_pylist(), task.known_grades(cascade.scale))
    seconds = dict.fromkeys(labeller.path, 0.0)

    def timed(stage: int, waiting: np.ndarray) -> Scored:
        if len(waiting):
            labeller.scorer(stage)  # Loading is paid once, however long the job.
        began = time.perf_counter()
        yield from labeller.score(stage, waiting, questions.queries, questions.titles)
        seconds[stage] = time.perf_counter() - began

    walk = labeller.route(questions.queries, questions.titles, timed).walk
    growth, answered = rows / max(len(sample), 1), cascade.answered_by(walk)[walk.grade >= 0]
    lines = [
        [
            cascade.names[stage],
            f"{walk.reached(stage).sum() * growth:,.0f}",
            duration(seconds[stage] * growth),
            f"{(answered == cascade.names[stage]).sum() / max(len(sample), 1):.1%}",
        ]
        for stage in labeller.path
    ]
    table = format_table(["stage", "pairs scored", "time", "share answered"], lines)
    if ungraded := len(questions.queries) - len(answered):
        say(f"About {ungraded * growth:,.0f} pairs would stay ungraded, as no stage can read or score them.")
    cost = walk.cost(cascade.costs).sum() * growth
    total = sum(seconds.values()) * growth + 2 * reading
    return {"rows": rows, "seconds": total, "cost": float(cost / 1e6 if cascade.dollars else cost)}, (
        f"{table}\nFrom a sample of {len(sample):,}: {rows:,} rows would take about "
        f"{duration(total)} and cost "
        f"{f'${cost / 1e6:.3g}' if cascade.dollars else f'{cost:,.0f}'}; less if pairs repeat. Nothing was written."
    )


def _sample(task: JobSpec, size: int) -> tuple[int, pa.Table]:
    """The number of rows, and those that drew the smallest random numbers."""
    rng, rows = np.random.default_rng(0), 0
    kept = pa.schema({"query": pa.string(), "title": pa.string(), "draw": pa.float64()}).empty_table()
    with progress("Reading", None) as update:
        for batch in task.batches():
            draws = rng.random(len(batch))
            taken = np.flatnonzero(draws < (kept["draw"][-1].as_py() if len(kept) == size else 1))
            drawn = pa.table([*task.columns.pairs(batch.take(taken)), draws[taken]], schema=kept.schema)
            kept = pa.concat_tables([kept, drawn]).sort_by("draw").slice(0, size)
            update(rows := rows + len(batch), "rows")
    return rows, kept
