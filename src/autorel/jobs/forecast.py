"""``dry_run=true``: a job's time, cost and shares, from a random sample of its rows."""

import time

import numpy as np
import pyarrow as pa

from autorel.console import duration, format_table, progress, say
from autorel.data.pairs import Pairs, with_fields
from autorel.inference.answers import UniquePairs
from autorel.inference.labeller import Labeller, Scored
from autorel.jobs.bulk import JobSpec
from autorel.routing.router import STOP


def forecast(job: JobSpec, labeller: Labeller) -> tuple[dict[str, float], str]:
    """The predicted figures, and their summary."""
    cascade = labeller.cascade
    known, size = job.known.read(cascade.scale), min(kind.forecast_rows for kind in labeller.kinds.values())
    began = time.perf_counter()
    rows, sample = _sample(job, known.fields(labeller.fields), size)
    reading = time.perf_counter() - began
    pairs = UniquePairs(sample, known).pairs
    seconds = dict.fromkeys(labeller.path, 0.0)

    def timed(stage: int, waiting: np.ndarray, pairs: Pairs) -> Scored:
        if len(waiting):
            labeller.scorer(stage)  # Loading is paid once, however long the job.
        began = time.perf_counter()
        yield from labeller.score(stage, waiting, pairs)
        seconds[stage] = time.perf_counter() - began

    routing = labeller.route(pairs, timed, known=known).routing
    state, wanted = routing.state, routing.wanted[routing.wanted != STOP]
    answered = cascade.answered_by(state)[state.grade >= 0]
    growth = rows / max(len(sample), 1)  # From the sample to the whole input.
    lines = []
    for stage in range(len(cascade.stages)) if cascade.early_exits else labeller.path:
        name, scored = cascade.names[stage], state.reached(stage).sum() * growth
        share = (answered == name).sum() / max(len(sample), 1)
        lines.append([name, f"{scored:,.0f}", duration(seconds.get(stage, 0) * growth), f"{share:.1%}"])
    for stage, count in zip(*np.unique(wanted, return_counts=True), strict=True):
        judge = cascade.names[stage]
        say(f"About {count * growth:,.0f} pairs would need a grade from {judge}. The cost includes them.")
    if ungraded := len(pairs) - len(answered):
        say(f"About {ungraded * growth:,.0f} pairs would stay ungraded, as no stage can read or score them.")

    # An unchecked cascade stores no price, since its one stage had scored no pairs when it was made.
    costs = cascade.costs if cascade.checked else np.array([labeller.scorer(0).dollars_per_million() or 0.0])
    cost = (state.cost(costs).sum() + costs[wanted].sum()) * growth / (1e6 if cascade.dollars else 1)
    price = f"${cost:.3g}" if cascade.dollars else f"{cost:,.0f}"
    total = sum(seconds.values()) * growth + 2 * reading  # Writing takes about as long as reading.
    summary = (
        f"{format_table(['stage', 'pairs scored', 'time', 'share answered'], lines)}\n"
        f"From a sample of {len(sample):,}: {rows:,} rows would take about {duration(total)} and cost {price}; "
        "less if pairs repeat. Nothing was written."
    )
    return {"rows": rows, "seconds": total, "cost": float(cost)}, summary


def _sample(job: JobSpec, fields: list[str], size: int) -> tuple[int, Pairs]:
    """The number of rows, and a sample of them in one pass: each draws a random number, and the smallest stay."""
    rng, rows = np.random.default_rng(0), 0
    kept = pa.table({"draw": pa.array([], pa.float64())})
    with progress("Reading", None) as update:
        for batch in job.batches():
            draws = rng.random(len(batch))
            taken = np.flatnonzero(draws < (kept["draw"][-1].as_py() if len(kept) == size else 1))
            pairs = Pairs.read(job.joined(batch.take(taken)), job.columns, fields)
            drawn = pa.table({"query": pairs.queries, "title": pairs.titles, "draw": draws[taken]})
            drawn = with_fields(drawn, pairs.fields)
            kept = pa.concat_tables([kept, drawn], promote_options="default").sort_by("draw").slice(0, size)
            update(rows := rows + len(batch), "rows")
    return rows, Pairs.stored(kept, fields)
