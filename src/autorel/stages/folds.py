"""Cross-fitting a trained stage, so that a small set of labels can both train it and calibrate it.

The stage that is served learns from every row. Each row is also scored by a copy that never saw its query, and those
scores stand in for the served stage's wherever it is calibrated or measured. The copies are not kept.
"""

import shutil
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from autorel.console import say
from autorel.data.labels import Labelled
from autorel.data.pairs import Pairs, with_fields
from autorel.data.scores import with_stage
from autorel.errors import AutorelError
from autorel.stages.heldout import OUT_OF_FOLD, SERVED, score_with_progress
from autorel.stages.kind import StageKind, StageRequest, kind_of
from autorel.stages.runtime import Runtime
from autorel.store.stages import Stage
from autorel.tables.text import query_hashes
from autorel.tables.writing import write_table
from autorel.training.rows import TrainingRows
from autorel.training.upkeep import trained_queries

FOLDS = 4


def make_stage(kind: StageKind, folder: Path, request: StageRequest, runtime: Runtime) -> Stage | None:
    """`StageKind.make`, with cross-fitting if the stage trains on pooled labels."""
    labelled = request.labelled
    if not (kind.trains and labelled.pooled):
        return kind.make(folder, request)
    if not len(labelled.table):
        raise AutorelError(f"{kind.name} needs people's grades to train on. With none, start from stage=prompted.")
    say(f"{kind.name} is trained on all the labels, and then {FOLDS} more times to score queries that it has not seen.")
    request = replace(request, teach=request.teach and cache(request.teach))
    stage = kind.make(folder, request)
    hashes = query_hashes(labelled.table["query"].to_pylist())
    numbers = np.unique(hashes, return_inverse=True)[1] % FOLDS
    out_of_fold = np.full((len(hashes), len(labelled.scale)), np.nan)
    for number in range(FOLDS):
        held = numbers == number
        teach = request.teach and partial(_taught_without, hashes[held], *request.teach())
        part = replace(request, labelled=labelled.holding_out(held), teach=teach, watch=None)
        if copy := kind.make(folder / f"fold{number}", part):
            out_of_fold[held] = _score(copy, labelled.table.filter(held), runtime)
            shutil.rmtree(copy.folder)
    if stage:
        write_table(_fold_table(stage, labelled, out_of_fold, runtime), stage.fold_scores)
    return stage


def _taught_without(held: np.ndarray, rows: TrainingRows, teachers: list[Stage]) -> tuple[TrainingRows, list[Stage]]:
    """A teacher's rows of other queries than the ``held`` ones, or none if the teacher itself trained on those."""
    kept = ~np.isin(query_hashes(rows.table["query"].take(rows.rows).to_pylist()), held)
    if np.isin(held, trained_queries(teachers)).any():
        kept[:], teachers = False, []
    return replace(rows, rows=rows.rows[kept], targets=rows.targets[kept]), teachers


def _score(stage: Stage, rows: pa.Table, runtime: Runtime) -> np.ndarray:
    kind = kind_of(stage)
    scorer = kind.open(stage, runtime)
    return score_with_progress(scorer, Pairs.stored(rows, kind.reads), f"Scoring with {stage.info.name}")


def _fold_table(stage: Stage, labelled: Labelled, out_of_fold: np.ndarray, runtime: Runtime) -> pa.Table:
    rows = labelled.table
    table = with_fields(rows.select(["query", "title"]), Pairs.stored(rows, kind_of(stage).reads).fields)
    return with_stage(with_stage(table, OUT_OF_FOLD, out_of_fold), SERVED, _score(stage, rows, runtime))
