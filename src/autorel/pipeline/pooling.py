"""Pooling: labels that are too few for train, calibration and test splits are cross-validated instead."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autorel.console import say
from autorel.data.labels import Labelled
from autorel.data.splits import MIN_QUERIES, SPLITS, is_few
from autorel.queues.grade_store import graded_queues, with_reviewed
from autorel.queues.queues import UNJUDGED, pair_keys
from autorel.store.stages import Stage
from autorel.store.workdir import Workdir
from autorel.tables.text import pair_key, query_hashes
from autorel.training.upkeep import trained_queries

RANDOM_PICKS = ("random", "queries", UNJUDGED)


def should_pool(own: Labelled, workdir: Workdir, trained: Sequence[Stage], trains: bool) -> bool:
    """Whether the labels are too few to split.

    ``trained`` are the stored stages that learnt from these labels. ``trains`` is true if another is to be trained.
    """
    if not len(own.table):
        return True
    if own.fixed_splits:
        return False
    if not all(stage.fold_scores.exists() for stage in trained) and _can_split(own):
        return False  # Pooling would outdate a stage that was trained on the splits.
    queries = [query for query, _ in _fair_pairs(workdir, own)]
    distinct = set(query_hashes([*own.table["query"].unique().to_pylist(), *queries]).tolist())
    return is_few(len(distinct), len(own.table) + len(queries), trains or bool(trained))


def _can_split(labelled: Labelled) -> bool:
    return all(len(labelled.rows(split)["query"].unique()) >= MIN_QUERIES for split in SPLITS)


def pooled(own: Labelled, workdir: Workdir) -> Labelled:
    """The data's labels and the reviewed ones, as calibration rows.

    Pairs that were picked for being hard only train, since they would bias the estimate.
    """
    everything = with_reviewed(replace(own, pooled=True), workdir)
    fair = {*pair_keys(own.table), *(pair_key(*pair) for pair in _fair_pairs(workdir, own))}
    calibrates = np.array([key in fair for key in pair_keys(everything.table)], bool)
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


def _fair_pairs(workdir: Workdir, own: Labelled) -> list[tuple[str, str]]:
    """The query and title of each reviewed pair that can measure a stage, because it was not picked for being hard.

    With no other labels, those of an audit of decisive pairs have to serve too.
    """
    picks = RANDOM_PICKS if len(own.table) else (*RANDOM_PICKS, "decisive")
    return [
        (graded.queue.cell(row, "query"), graded.queue.cell(row, "title"))
        for graded in graded_queues(workdir, own.scale)
        if graded.queue.info.pick in picks
        for row in graded.ratings
    ]
