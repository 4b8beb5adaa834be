"""``fit``: train what is out of date, tune the cascade and evaluate it."""

from autorel.console import say
from autorel.errors import AutorelError, suggest
from autorel.pipeline import lineup
from autorel.pipeline.cascade import RoutingSpec
from autorel.pipeline.command import Result, command
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.distillation import complete_students
from autorel.pipeline.evaluate import report_on
from autorel.pipeline.presets import options, preset
from autorel.pipeline.project import Project
from autorel.pipeline.stage_spec import StageSpec
from autorel.pipeline.tracking import tracking
from autorel.routing.search import Fixed
from autorel.settings.base import flatten, within
from autorel.settings.project import FitSettings
from autorel.settings.values import as_typed
from autorel.stages.kind import fields_read
from autorel.training.upkeep import ORIGIN_KEYS, stored_keys, teachers_first

DEFAULT_STAGES = ["minilm2", "minilm"]


@command(FitSettings)
def fit(settings: FitSettings) -> Result:
    """Train the stages that are out of date, tune the cascade and evaluate it.

    Returns
    -------
    Result
        The contents of ``metrics.json``, and the table ``predictions``.

    Examples
    --------
    >>> autorel.fit(frame, "runs/main", grades=["Bad", "Fair", "Good"], target={"accuracy": 0.85})
    """
    settings.refuse(["trainer.num_nodes"], "in fit; it belongs to train")
    project = Project(settings)
    project.leave_scores()
    routing, specs = RoutingSpec(project), {spec.name: spec for spec in _stage_specs(project)}
    if project.state.stages or settings.given.get("stage"):
        project.state.stages = list(specs)
    if project.state.stages or not project.stage_names():  # Fail before training, not after.
        lineup.given_costs(project, list(specs))
        if isinstance(routing.search, Fixed):
            routing.search.rule(tuple(range(len(specs))))

    kinds = [spec.kind for spec in specs.values()]
    dataset = Dataset(project, fields_read(kinds), trains=any(kind.trains for kind in kinds))
    complete_students(project.home)
    with tracking(settings, project.home) as tracker:
        for name in teachers_first(list(specs), {name: project.stage(name).info for name in project.stage_names()}):
            specs.pop(name).update(project, dataset, tracker, waiting=specs)
        tuned = routing.build(project, dataset, tracker)
        if settings.trial:  # A trial is ranked without the test rows.
            return tuned
        say(tuned.summary)
        return report_on(project.out, tracker)


def _stage_specs(project: Project[FitSettings]) -> list[StageSpec]:
    """A stage that exists keeps the settings that it was trained with, unless this command replaces them."""
    given = project.settings.given
    if given.get("stage") and given.get("stages"):
        raise AutorelError("Give either stage= or stages=[…], not both.")
    names = [given["stage"]] if given.get("stage") else project.state.stages or project.stage_names() or DEFAULT_STAGES
    if "stage.name" in given and len(names) > 1:
        raise AutorelError("stage.name would give every stage one name. Use it with autorel train.")
    shared = {key: value for key, value in given.items() if within(key, (*ORIGIN_KEYS, "trainer")) and key != "stage"}
    specs, unused = [], {key for key in shared if key.startswith("stage.")}
    for name in lineup.checked_names(names):
        if name in project.stage_names():
            own = stored_keys(project.stage(name))
            if kept := [f"{key}={as_typed(own[key])}" for key in own if key not in {"stage", "stage.name", *shared}]:
                say(f"{name} keeps {' '.join(kept)} from its last training.")
        elif name in options("stage"):
            own = {"stage": name}
        else:
            known = [*options("stage"), *project.stage_names()]
            raise AutorelError(f"There is no stage {name}.{suggest(name, known)} The choices are {', '.join(known)}.")
        fitting = {key for key, _ in flatten(preset("stage", own.get("stage"), "minilm"), "stage.")}
        unused -= fitting
        taken = {key: value for key, value in shared.items() if key in fitting or not key.startswith("stage.")}
        specs.append(StageSpec.from_keys(own | taken))
    for key in unused:
        raise AutorelError(f"No stage in the line-up has the key {key}.{suggest(key, fitting)}")
    return specs
