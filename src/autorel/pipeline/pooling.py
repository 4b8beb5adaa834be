"""When labels are too few for one-off splits, and which of them then calibrate."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autorel.console import say
from autorel.data.labels import Labelled
from autorel.data.splits import MIN_QUERIES, SPLITS, is_few
from autorel.queues.grade_store import reviewed_queues, stored, with_reviewed
from autorel.queues.queues import UNJUDGED, Queue
from autorel.store.stages import Stage
from autorel.store.workdir import Workdir
from autorel.tables.text import pair_key, query_hashes
from autorel.training.upkeep import trained_queries

RANDOM_PICKS = ("random", "queries", UNJUDGED)


def should_pool(own: Labelled, workdir: Workdir, trained: Sequence[Stage], trains: bool) -> bool:
    """``trained`` are the stored stages that learnt from these labels, and ``trains`` is true if another is to."""
    if not len(own.table):
        return True
    if own.fixed_splits:
        return False
    if not all(stage.fold_scores.exists() for stage in trained) and _can_split(own):
        return False  # A stage that was trained on one-off splits stays up to date.
    queries = [query for queue, query, _ in _reviewed(workdir, own) if _is_fair(queue, start=False)]
    distinct = set(query_hashes([*own.table["query"].unique().to_pylist(), *queries]).tolist())
    return is_few(len(distinct), len(own.table) + len(queries), trains or bool(trained))


def _can_split(labelled: Labelled) -> bool:
    return all(len(labelled.rows(split)["query"].unique()) >= MIN_QUERIES for split in SPLITS)


def pooled(own: Labelled, workdir: Workdir) -> Labelled:
    """The data's labels and the reviewed ones, as calibration rows.

    Pairs that were picked for being hard only train, since they would bias the estimate.
    """
    everything = with_reviewed(replace(own, pooled=True), workdir)
    table, start = everything.table, not len(own.table)
    fair = {pair_key(query, title) for queue, query, title in _reviewed(workdir, own) if _is_fair(queue, start)}
    queries, titles = table["query"].to_pylist(), table["title"].to_pylist()
    fair |= set(map(pair_key, own.table["query"].to_pylist(), own.table["title"].to_pylist()))
    calibrates = np.array([key in fair for key in map(pair_key, queries, titles)], bool)
    if hard := int((~calibrates).sum()):
        say(f"{hard:,} pairs that were picked for being hard can train a stage, but not measure one.")
    return replace(everything.holding_out(calibrates), pooled=True)


def unseen_by(borrowed: Sequence[Stage], labelled: Labelled) -> Labelled:
    """Leave out the queries that the ``borrowed`` stages saw when they were trained, on another scale."""
    if not borrowed:
        return labelled
    say(f"{', '.join(stage.info.name for stage in borrowed)} will be calibrated from {borrowed[0].scale} onto yours.")
    seen = np.isin(query_hashes(labelled.table["query"].to_pylist()), trained_queries(borrowed))
    if seen.any():
        say(f"Left out {seen.sum():,} pairs, whose queries a stage was trained on.")
    return replace(labelled, table=labelled.table.filter(~seen))


def _is_fair(queue: Queue, start: bool) -> bool:
    """Whether a queue's pairs can measure a stage. At the ``start``, with no other labels, an audit's have to."""
    return queue.info.pick in RANDOM_PICKS or (start and queue.info.pick == "decisive")


def _reviewed(workdir: Workdir, own: Labelled) -> list[tuple[Queue, str, str]]:
    """The queue, query and title of each pair that came back with a grade on this scale."""
    return [
        (queue, queue.rows["query"][row].as_py(), queue.rows["title"][row].as_py())
        for queue in reviewed_queues(workdir)
        if queue.scale.same_as(own.scale)
        for row in stored(workdir, queue).ratings
    ]
