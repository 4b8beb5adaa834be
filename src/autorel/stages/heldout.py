"""Scoring the calibration and test rows with the engine that will serve, and timing it."""

import msgspec
import numpy as np
import pyarrow as pa

from autorel.console import progress
from autorel.data.labels import Labelled
from autorel.data.scores import stage_probabilities, with_stage
from autorel.errors import AutorelError
from autorel.scoring.scorer import UNREADABLE, Scorer
from autorel.stages.precision import serving_here
from autorel.stages.runtime import Runtime
from autorel.store import documents
from autorel.store.stages import Serving, Stage
from autorel.tables.text import query_hashes
from autorel.tables.writing import write_table

WARM_UP = 256
MAX_FAILED = 0.1
MAX_UNREADABLE = 0.5


def score_held_out(stage: Stage, labelled: Labelled, runtime: Runtime) -> tuple[np.ndarray, Serving]:
    """The stage's probabilities for all held-out rows. Only those that ``scores.parquet`` lacks are scored."""
    name, rows = stage.info.name, labelled.rows("calibration", "test")
    if not stage.scale.same_as(labelled.scale):
        raise AutorelError(
            f"{name} was trained on the grades {stage.scale}, and the data has {labelled.scale}. Run autorel fit."
        )
    pairs = list(zip(rows["query"].to_pylist(), rows["title"].to_pylist(), strict=True))
    if (leaked := np.isin(query_hashes(query for query, _ in pairs), stage.trained_queries())).any():
        raise AutorelError(
            f"{name} was trained on the queries of {leaked.sum():,} calibration or test rows, such as "
            f"{pairs[leaked.argmax()][0]!r}, so they would flatter it. Retrain it: autorel fit"
        )

    serving = serving_here(stage, runtime)
    probabilities = _stored(stage, serving, pairs)
    missing = np.flatnonzero(np.isnan(probabilities).any(1))
    if len(missing):
        scorer = runtime.open(stage)
        queries, titles = ([pairs[row][part] for row in missing] for part in (0, 1))
        if serving.engine != "prompted":
            scorer.score(queries[:WARM_UP], titles[:WARM_UP])
        began = scorer.clock()
        probabilities[missing] = score_with_progress(scorer, queries, titles, f"Scoring held-out rows with {name}")
        seconds = max(scorer.clock() - began, 1e-6)
        unreadable = _check_failures(name, scorer, pairs, probabilities)
        if serving.pairs_per_second is None:
            serving = msgspec.structs.replace(
                serving,
                pairs_per_second=(len(missing) - scorer.remembered - unreadable) / seconds,
                workers=scorer.workers,
                dollars_per_million=scorer.dollars_per_million(),
            )
            stage.save_serving(serving)
    table = with_stage(rows.select(["query", "title", "label", "split"]), name, probabilities)
    table = table.replace_schema_metadata(_made_by(serving))
    if len(missing) or not documents.load_table(stage.scores).equals(table):
        write_table(table, stage.scores)
    return probabilities, serving


def _check_failures(name: str, scorer: Scorer, pairs: list[tuple[str, str]], probabilities: np.ndarray) -> int:
    """Refuse a stage that scored too few of the rows. Returns how many it could not read."""
    reasons = [scorer.failure(*pairs[row]) for row in np.flatnonzero(np.isnan(probabilities).any(1))]
    failures, unreadable = [reason for reason in reasons if reason != UNREADABLE], reasons.count(UNREADABLE)
    if unreadable > MAX_UNREADABLE * len(pairs):
        raise AutorelError(
            f"{name} cannot read {unreadable:,} of {len(pairs):,} held-out rows: {UNREADABLE}. "
            "For text in other scripts, use stage=multilingual."
        )
    if len(failures) > MAX_FAILED * len(pairs):
        raise AutorelError(f"{name} failed on {len(failures):,} of {len(pairs):,} held-out rows: {failures[0]}")
    return unreadable


def score_with_progress(scorer: Scorer, queries: list[str], titles: list[str], title: str) -> np.ndarray:
    pieces = []
    with progress(title, len(queries)) as update:
        for piece, probabilities in scorer.score_in_steps(queries, titles):
            pieces.append(probabilities)
            update(piece.stop, "")
    return np.concatenate(pieces)


def _made_by(serving: Serving) -> dict[bytes, bytes]:
    return {b"engine": serving.engine.encode(), b"precision": serving.precision.encode()}


def _stored(stage: Stage, serving: Serving, pairs: list[tuple[str, str]]) -> np.ndarray:
    """Stored probabilities from this very engine, and NaN for the other rows."""
    unknown = np.full((1, len(stage.scale)), np.nan)
    stored: pa.Table | None = documents.load_table(stage.scores) if stage.scores.exists() else None
    if stored is None or stored.schema.metadata != _made_by(serving) or serving.pairs_per_second is None:
        return unknown.repeat(len(pairs), 0)
    places = {
        pair: row for row, pair in enumerate(zip(stored["query"].to_pylist(), stored["title"].to_pylist(), strict=True))
    }
    known = np.vstack([stage_probabilities(stored, stage.info.name, len(stage.scale)), unknown])
    return known[[places.get(pair, -1) for pair in pairs]]
