"""The learning curve: one stage retrained on shares of its training queries."""

import shutil

from autorel.data.labels import Labelled
from autorel.data.splits import sample_queries
from autorel.errors import AutorelError
from autorel.evaluation.results import Interval, LearningCurve, LearningPoint
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.project import Project
from autorel.pipeline.stage_spec import StageSpec
from autorel.stages.heldout import score_held_out
from autorel.stages.kind import kind_of
from autorel.stats import clustered_interval
from autorel.store.workdir import Workdir
from autorel.tables.text import query_groups
from autorel.training.upkeep import stored_keys

POOLED_TRAIN_SHARE = 0.7


def learning_curve(workdir: Workdir, shares: list[float]) -> LearningCurve:
    """Accuracy on the calibration rows against the number of training pairs, for the cheapest trained stage."""
    stages = map(workdir.stage_of, sorted(workdir.cascade().stages, key=lambda ref: ref.cost))
    stage = next((stage for stage in stages if kind_of(stage).trains and not kind_of(stage).built_on), None)
    if stage is None:
        raise AutorelError("learning_curve needs a fine-tuned stage in the cascade.")
    given = {key: value for key, value in stored_keys(stage).items() if key not in ("teacher", "unlabelled")}
    spec = StageSpec.from_keys(given | {"workdir": workdir.root}, stage)
    project = Project(spec.settings)
    dataset = Dataset(project)
    whole = dataset.labelled
    if whole.pooled:  # The served stage has seen every query, so hold some out for these runs.
        whole = whole.holding_out(~sample_queries(whole.table["query"].to_pylist(), POOLED_TRAIN_SHARE, word=3))
    rows = whole.rows("calibration", "test")
    calibration = rows["split"].to_numpy() == "calibration"
    groups, points, right = query_groups(rows["query"].to_pylist())[calibration], [], []
    digests = spec.kind.digests(spec.request(project, whole), stage)
    for share in [*sorted(shares), 1.0]:
        kept = sample_queries(whole.table["query"].to_pylist(), share) | (whole.table["split"].to_numpy() != "train")
        part, folder = Labelled(whole.table.filter(kept), whole.scale), workdir.training(f"{spec.name}-curve")
        if len(set(part.rows("train")["query"].to_pylist())) < 2:
            raise AutorelError(f"learning_curve: a share of {share:g} leaves too few training queries.")
        is_current = share == 1 and stage.info.inputs in digests
        made = stage if is_current else spec.kind.make(folder, spec.request(project, part))
        assert made
        probabilities, _ = score_held_out(made, part, project.runtime)
        shutil.rmtree(folder, ignore_errors=True)
        right.append((probabilities.argmax(1) == rows["label"].to_numpy())[calibration])
        points.append(LearningPoint(*clustered_interval(right[-1], groups), pairs=len(part.rows("train"))))
    return LearningCurve(spec.name, points, Interval(*clustered_interval(right[-1].astype(float) - right[-2], groups)))
