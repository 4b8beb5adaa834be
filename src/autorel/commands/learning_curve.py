"""The learning curve: one stage retrained on shares of its training queries."""

import shutil
from typing import Any

import numpy as np

from autorel.commands.labelled import Source
from autorel.commands.project import Project
from autorel.commands.settings import load_settings
from autorel.commands.train import Order, stored_arguments
from autorel.data.labels import Labelled
from autorel.data.splits import sample_queries
from autorel.data.text import query_groups
from autorel.errors import AutorelError, require
from autorel.scoring.heldout import score_held_out
from autorel.stats import resampled_mean
from autorel.store.workdir import Workdir


def learning_curve(workdir: Workdir, shares: list[float]) -> dict[str, Any]:
    """Accuracy on the calibration rows against the number of training pairs, for the cheapest trained stage."""
    require("lightning", "train", "learning_curve")
    from autorel.training.stage import Request, train_stage

    members = sorted(workdir.cascade().stages, key=lambda member: member.cost)
    stage = next((s for member in members if (s := workdir.stage_of(member)).info.kind == "trained"), None)
    if stage is None:
        raise AutorelError("learning_curve needs a fine-tuned stage in the cascade.")
    given = {key: value for key, value in stored_arguments(stage).items() if key not in ("teacher", "unlabelled")}
    settings = load_settings("train", given | {"workdir": str(workdir.root)})
    project, order = Project(settings), Order(settings)
    source = Source(project)
    whole, rows = source.labelled, source.labelled.rows("calibration", "test")
    judged = rows["split"].to_numpy() == "calibration"
    groups, points, outcomes = query_groups(rows["query"].to_pylist())[judged], [], []
    digests = order.digests(source, stage)
    for share in [*sorted(shares), 1.0]:
        kept = sample_queries(whole.table["query"].to_pylist(), share) | (whole.table["split"].to_numpy() != "train")
        part, folder = Labelled(whole.table.filter(kept), whole.scale), workdir.training(f"{order.name}-curve")
        if len(set(part.rows("train")["query"].to_pylist())) < 2:
            raise AutorelError(f"learning_curve: a share of {share:g} leaves too few training queries.")
        made = stage if share == 1 and stage.info.inputs in digests else None
        made = made or train_stage(
            folder, part, Request(order.recipe, order.hardware, order.seed, [f"{digest}-{share}" for digest in digests])
        )
        assert made
        probabilities, _ = score_held_out(made, part, project.machine)
        shutil.rmtree(folder, ignore_errors=True)
        outcomes.append((probabilities.argmax(1) == rows["label"].to_numpy())[judged].astype(np.float64))
        points.append({"pairs": len(part.rows("train")), **resampled_mean(outcomes[-1].astype(bool), groups)._asdict()})
    return {
        "stage": order.name,
        "points": points,
        "last_gain": resampled_mean(outcomes[-1] - outcomes[-2], groups)._asdict(),
    }
