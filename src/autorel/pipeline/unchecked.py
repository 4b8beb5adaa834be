"""The first cascade of a project with no labels: one stage, whose grades are passed on as they are."""

import numpy as np

from autorel.data.labels import Labelled
from autorel.data.scores import Scores, with_stage
from autorel.errors import AutorelError
from autorel.pipeline.project import Project
from autorel.routing.calibrators import Uncalibrated
from autorel.routing.combiners import Separate
from autorel.routing.known import KnownModel
from autorel.routing.policy import Policy
from autorel.routing.router import Thresholds
from autorel.stages.heldout import score_held_out
from autorel.store.cascades import Cascade, StageRef


def unchecked_cascade(project: Project, labelled: Labelled, router: str) -> Cascade:
    """``labelled`` has no rows. Nothing shows which stage is best, so the last of ``stages=`` answers."""
    names = project.state.stages or project.stage_names()
    if not project.state.stages and len(names) > 1:
        raise AutorelError(f"With no labels, nothing can choose among {', '.join(names)}. Name one with stages=[…].")
    stage = project.stage(name := names[-1])
    probabilities, serving = score_held_out(stage, labelled, project.runtime)
    rows = Scores(with_stage(labelled.table, name, probabilities), [name], len(labelled.scale))
    return Cascade(
        grades=list(labelled.scale.names),
        stages=[StageRef(name, 0.0, stage.info.fingerprint, serving.engine, serving.precision, gpu=serving.gpu)],
        router=router,
        kind="single",
        target=None,
        accuracy=0.0,
        cost=0.0,
        dollars=True,
        generated=False,
        rows=project.out.keep_held_out(rows),
        routing=Policy(Separate([Uncalibrated()]), Thresholds.alone(0), {}, KnownModel(np.zeros(0), [])),
        frontier=[],
        reach=[1.0],
        presets=project.state.presets,
        checked=False,
    )
