"""Scoring the calibration and test rows with the back end that will serve, and timing it."""

from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa

from autorel.console import progress
from autorel.data.labels import Labelled
from autorel.data.pairs import Pairs, with_fields
from autorel.data.scores import stage_probabilities, with_stage
from autorel.errors import AutorelError
from autorel.scoring.scorer import NOT_GIVEN, UNREADABLE, Scorer
from autorel.stages.kind import kind_of
from autorel.stages.runtime import Runtime
from autorel.store import documents
from autorel.store.stages import Serving, Stage
from autorel.tables.writing import write_table
from autorel.training.upkeep import leaked_query

MAX_FAILED = 0.1
MAX_UNREADABLE = 0.5
OUT_OF_FOLD, SERVED = "out_of_fold", "served"
"""The two sets of probabilities in `Stage.fold_scores`."""


def score_held_out(stage: Stage, labelled: Labelled, runtime: Runtime) -> tuple[np.ndarray, Serving]:
    """The stage's probabilities for all held-out rows. Only those that ``scores.parquet`` lacks are scored.

    They are on the labels' scale, even if the stage has another. A cross-fitted stage gives its out-of-fold ones.
    """
    name, rows = stage.info.name, labelled.rows("calibration", "test")
    if not (stage.scale.same_as(labelled.scale) or stage.scale.is_rescaled(labelled.scale)):
        raise AutorelError(
            f"{name} was trained on the grades {stage.scale}, and the data has {labelled.scale}. Run autorel fit."
        )
    kind = kind_of(stage)
    pairs = Pairs.stored(rows, kind.reads)
    cross_fitted, out_of_fold = fold_scores(stage, pairs, OUT_OF_FOLD)
    if (query := leaked_query([stage], replace(labelled, table=rows.filter(~cross_fitted)))) is not None:
        raise AutorelError(
            f"{name} was trained on the queries of calibration or test rows, such as {query!r}, "
            "so they would overstate its accuracy. Retrain it: autorel fit"
        )

    serving = kind.prepare(stage, runtime)
    if not len(rows):
        return np.zeros((0, len(labelled.scale))), serving
    probabilities = _stored(stage, serving, pairs)
    missing = np.flatnonzero(np.isnan(probabilities).any(1))
    if len(missing):
        scorer = kind.open(stage, runtime)
        if kind.warm_up_rows:
            scorer.score(pairs.take(missing[: kind.warm_up_rows]))
        began = scorer.clock()
        probabilities[missing] = score_with_progress(scorer, pairs.take(missing), f"Scoring held-out rows with {name}")
        seconds = max(scorer.clock() - began, 1e-6)
        unreadable = _check_failures(name, scorer, pairs, probabilities)
        if serving.pairs_per_second is None:  # Speed and price are measured only once.
            serving = msgspec.structs.replace(
                serving,
                pairs_per_second=(len(missing) - scorer.remembered - unreadable) / seconds,
                workers=scorer.workers,
                dollars_per_million=scorer.dollars_per_million(),
            )
            stage.save_serving(serving)
    probabilities[cross_fitted] = out_of_fold
    table = with_fields(rows.select(["query", "title", "label", "split"]), pairs.fields)
    table = with_stage(table, name, probabilities).replace_schema_metadata(_made_by(serving))
    if len(missing) or not documents.load_table(stage.scores).equals(table):
        write_table(table, stage.scores)
    return labelled.scale.stretched(probabilities), serving


def fold_scores(stage: Stage, pairs: Pairs, which: str) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the pairs that a stage was cross-fitted on, and their ``OUT_OF_FOLD`` or ``SERVED`` probabilities."""
    if not stage.fold_scores.exists():
        return np.zeros(len(pairs), bool), np.zeros((0, len(stage.scale)))
    stored = documents.load_table(stage.fold_scores)
    rows = _rows_in(stored, pairs)
    return rows >= 0, stage_probabilities(stored, which, len(stage.scale))[rows[rows >= 0]]


def _rows_in(table: pa.Table, pairs: Pairs) -> np.ndarray:
    """Each pair's row in a stored table, or -1."""
    rows = {pair: row for row, pair in enumerate(Pairs.stored(table, list(pairs.fields)))}
    return np.array([rows.get(pair, -1) for pair in pairs], np.int64)


def _check_failures(name: str, scorer: Scorer, pairs: Pairs, probabilities: np.ndarray) -> int:
    """Refuse a stage that scored too few of the rows. Returns how many it could not read."""
    reasons = [scorer.failure(pairs.take([row])) for row in np.flatnonzero(np.isnan(probabilities).any(1)).tolist()]
    failures = [reason for reason in reasons if reason not in (UNREADABLE, NOT_GIVEN)]
    unreadable = reasons.count(UNREADABLE)
    if unreadable > MAX_UNREADABLE * len(pairs):
        raise AutorelError(
            f"{name} cannot read {unreadable:,} of {len(pairs):,} held-out rows: {UNREADABLE}. "
            "For text in other scripts, use stage=multilingual."
        )
    if len(failures) > MAX_FAILED * len(pairs):
        raise AutorelError(f"{name} failed on {len(failures):,} of {len(pairs):,} held-out rows: {failures[0]}")
    return unreadable


def score_with_progress(scorer: Scorer, pairs: Pairs, title: str) -> np.ndarray:
    pieces = []
    with progress(title, len(pairs)) as update:
        for piece, probabilities in scorer.score_in_steps(pairs):
            pieces.append(probabilities)
            update(piece.stop, "")
    return np.concatenate(pieces)


def _made_by(serving: Serving) -> dict[bytes, bytes]:
    return {b"engine": serving.engine.encode(), b"precision": serving.precision.encode()}


def _stored(stage: Stage, serving: Serving, pairs: Pairs) -> np.ndarray:
    """Stored probabilities from this back end and precision, and NaN for the other rows."""
    unknown = np.full((1, len(stage.scale)), np.nan)
    stored: pa.Table | None = documents.load_table(stage.scores) if stage.scores.exists() else None
    if stored is None or stored.schema.metadata != _made_by(serving) or serving.pairs_per_second is None:
        return unknown.repeat(len(pairs), 0)
    known = np.vstack([stage_probabilities(stored, stage.info.name, len(stage.scale)), unknown])
    return known[_rows_in(stored, pairs)]
