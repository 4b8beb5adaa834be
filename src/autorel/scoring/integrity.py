"""Checking that a stage's export for the CPU is still the one that was calibrated."""

from contextlib import suppress

import msgspec
import numpy as np

from autorel.data.pairs import TITLE_FIELDS, Pairs
from autorel.data.scores import stage_probabilities
from autorel.errors import AutorelError
from autorel.models.encoding import PairEncoder
from autorel.store import documents
from autorel.store.stages import Serving, Stage

CHECK_ROWS = 512
SAME_BACKEND_SHIFTS = (0.01, 0.15)
"""The probability that may move between grades, on average and for any pair. Other CPUs round differently."""
OTHER_BACKEND_SHIFTS = (0.05, 1.0)


def check_export(stage: Stage, serving: Serving) -> Serving:
    """An export without a checksum must reproduce the stage's stored scores, and then gets one."""
    checksum = stage.export_checksum()
    if serving.checksum == checksum:
        return serving
    if any(stage.model.glob("*.safetensors")):  # The tokenizer may be at fault. Labelling needs no other file there.
        stage.check_model()
    if serving.checksum or not _reproduces_scores(stage, serving):
        raise AutorelError(
            f"{stage.engine_folder('onnx')} is damaged: it is not the export that was calibrated. "
            "Restore it from a copy, or remove that folder, and autorel exports the stage again."
        )
    serving = msgspec.structs.replace(serving, checksum=checksum)
    with suppress(OSError):  # A read-only work directory is checked by its scores each time.
        stage.save_serving(serving)
    return serving


def _reproduces_scores(stage: Stage, serving: Serving) -> bool:
    from autorel.scoring.cpu import OnnxBackend

    table, grades = documents.load_table(stage.scores), len(stage.scale)
    stored = stage_probabilities(table, stage.info.name, grades)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(stored).any(1)))[:CHECK_ROWS]
    encoder = PairEncoder.load(stage.model, stage.info.recipe["max_length"])
    backend = OnnxBackend(stage.engine_folder("onnx"), encoder, grades)
    shifts = np.abs(backend.score(Pairs.stored(table.take(rows), [TITLE_FIELDS])) - stored[rows]).sum(1) / 2
    # A few pairs may be ones that the stage now declines as unreadable. Damaged weights can leave no answer at all.
    if np.isnan(shifts).mean() > 0.5:
        return False
    same_backend = (table.schema.metadata or {}).get(b"precision") == serving.precision.encode()
    mean, largest = SAME_BACKEND_SHIFTS if same_backend else OTHER_BACKEND_SHIFTS
    return bool(np.nanmean(shifts) <= mean and np.nanmax(shifts) <= largest)
