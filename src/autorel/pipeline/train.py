"""``train``: make one stage, score the held-out rows and measure its speed."""

from autorel.pipeline.command import Result, command
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.distillation import complete_students
from autorel.pipeline.project import Project
from autorel.pipeline.stage_spec import StageSpec
from autorel.pipeline.tracking import tracking
from autorel.settings.project import TrainSettings
from autorel.settings.values import as_typed


@command(TrainSettings)
def train(settings: TrainSettings) -> Result:
    """Make one stage, score the held-out rows with it and measure its speed.

    Returns
    -------
    Result
        The stage's figures on its validation rows, if it was fine-tuned.

    Examples
    --------
    >>> autorel.train(frame, stage={"preset": "minilm", "epochs": 2})
    """
    project = Project(settings)
    project.leave_scores()
    spec = StageSpec(settings, project.stored_paths(settings.unlabelled, "unlabelled"))
    spec.refuse_untrained("trainer", "seed")
    dataset = Dataset(project, spec.kind.reads, spec.kind.trains)
    complete_students(project.home)
    with tracking(settings, project.home) as tracker:
        stage = spec.make(project, dataset, tracker)
    if stage is None:
        return Result({}, f"This node has done its part of {spec.name}.")
    stages = project.state.stages
    added = f" stages={as_typed([*stages, spec.name])}" if stages and spec.name not in stages else ""
    return Result(stage.info.validation, f"To put {spec.name} in use: autorel cascade{added}")
