"""A teacher's calibrated probabilities on unlabelled pairs, for ``train teacher=…``."""

import numpy as np
import pyarrow as pa

from autorel.commands.project import Project
from autorel.commands.settings import Settings
from autorel.console import progress, say
from autorel.data.labels import Labelled
from autorel.data.reading import read_table
from autorel.errors import AutorelError
from autorel.jobs.labeller import Labeller
from autorel.routing.calibrators import Temperature
from autorel.scoring.heldout import score_held_out, score_with_progress
from autorel.scoring.serving import Machine
from autorel.training.lessons import Lesson, teachable

CHUNK = 8192


def teach(settings: Settings, project: Project, labelled: Labelled, machine: Machine) -> Lesson:
    memory, teacher = project.memory, settings["teacher"]
    table = read_table(settings["unlabelled"], memory.columns.needs("query", "title"), memory.encoding)
    queries, titles = teachable(*memory.columns.pairs(table), labelled)
    say(f"{len(queries):,} of the {len(table):,} unlabelled pairs can teach; the rest repeat or have held-out queries.")
    if not queries:
        raise AutorelError("No unlabelled pair is left to learn from. Give pairs that are not among the labelled ones.")
    if teacher == "cascade":
        labeller = Labeller.load(project.home, machine)
        if not labeller.cascade.scale.same_as(labelled.scale):
            raise AutorelError(f"The cascade grades {labeller.cascade.scale}, and the data has {labelled.scale}.")
        pieces = []
        with progress("Asking the cascade", len(queries)) as update:
            for start in range(0, len(queries), CHUNK):
                routing = labeller.route(queries[start : start + CHUNK], titles[start : start + CHUNK])
                pieces.append(routing.distributions(len(labelled.scale)))
                update(start + CHUNK, "")
        targets = np.vstack(pieces)
    else:
        stage, rows = project.stage(teacher), labelled.rows("calibration", "test")
        held_out, _ = score_held_out(stage, labelled, machine)
        usable = (rows["split"].to_numpy() == "calibration") & ~np.isnan(held_out).any(1)
        calibrator = Temperature().fit(held_out[usable], rows["label"].to_numpy()[usable])
        targets = calibrator.distribution(
            score_with_progress(machine.open(stage), queries, titles, f"Asking {teacher}")
        )
    kept = np.flatnonzero(~np.isnan(targets).any(1))
    return Lesson(pa.table({"query": queries, "title": titles}), kept, targets[kept].astype(np.float32))
