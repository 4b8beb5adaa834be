"""``fit``: train what is out of date, tune the cascade and evaluate it."""

from typing import Any

from autorel.console import say
from autorel.errors import AutorelError, suggest
from autorel.pipeline import lineup
from autorel.pipeline.cascade import RoutingSpec
from autorel.pipeline.command import Result, command
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.distillation import complete_students
from autorel.pipeline.evaluate import report_on
from autorel.pipeline.judges import judge_keys, require_prices, with_judges
from autorel.pipeline.presets import options, preset
from autorel.pipeline.project import Project
from autorel.pipeline.stage_spec import StageSpec
from autorel.pipeline.students import DEFAULT_STUDENT, Teaching, payback
from autorel.pipeline.tracking import tracking
from autorel.routing.exit_margin import can_certify
from autorel.routing.search import Fixed
from autorel.settings.base import flatten, within
from autorel.settings.project import FitSettings
from autorel.settings.values import as_typed
from autorel.stages.early_exit import layers_of
from autorel.stages.kind import fields_read
from autorel.tables.text import query_groups
from autorel.training.upkeep import ORIGIN_KEYS, stored_keys, teachers_first

DEFAULT_STAGES = ["minilm_early", "minilm"]
SEPARATE_STAGES = ["minilm2", "minilm"]
"""The default for the paper's router, fixed thresholds, given costs or a cost target, which tune no early exits."""
MIN_LAYERS_FOR_EXITS = 4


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
    routing = RoutingSpec(project)
    default = _default_stages(project, routing)
    specs = {spec.name: spec for spec in _stage_specs(project, default)}
    teaching, kinds = Teaching(project, specs), [spec.kind for spec in specs.values()]
    if project.state.stages or settings.given.get("stage") or (settings.sets("judges", "unlabelled") and not default):
        project.state.stages = list(specs)
    if project.state.stages or not project.stage_names():  # Fail before training, not after.
        if lineup.user_costs(project, list(specs)) is None:
            require_prices(kinds)
        if isinstance(routing.search, Fixed):
            routing.search.rule(tuple(range(len(specs))))

    dataset = Dataset(project, fields_read(kinds), trains=any(kind.trains for kind in kinds))
    complete_students(project.home)
    with tracking(settings, project.home) as tracker:
        bases = {name: spec.kind.built_on for name, spec in specs.items()}
        infos = {name: project.stage(name).info for name in project.stage_names()}
        unused = " unlabelled= was not used: here it serves only early exits." * (settings.unlabelled is not None)
        for name in teaching.in_order(teachers_first(list(specs), infos, bases)):
            spec, base = specs.pop(name), bases[name]
            if default and base and name not in infos and (why := _why_no_exits(project, dataset, base)):
                say(f"{base} gets no early exits: {why}.{unused}")
            elif base and dataset.labelled.pooled and not project.state.stages:  # They are left from other labels.
                say(f"{name} is left out of the line-up: there are too few labels to certify early exits.{unused}")
                project.state.stages = [other for other in project.stage_names() if other != name]
            else:
                teaching.applied(spec, dataset).update(project, dataset, tracker, waiting=specs)
        tuned = routing.build(project, dataset, tracker)
        if settings.trial:  # A trial is ranked without the test rows.
            return tuned
        say(tuned.summary)
        if note := payback(project, project.out.cascade()):
            say(note)
        return report_on(project.out, tracker)


def _default_stages(project: Project[FitSettings], routing: RoutingSpec) -> list[str]:
    """The line-up if the user has chosen none, and no earlier command has made another."""
    settings, names = project.settings, project.stage_names()
    default = DEFAULT_STAGES if routing.suits_exits(project) and not settings.costs else SEPARATE_STAGES
    if settings.given.get("stage") or project.state.stages or settings.judges:
        return []
    unfinished = default == DEFAULT_STAGES and {*names} <= {*default} and not project.home.has_cascade()
    return default if unfinished or not names else []


def _why_no_exits(project: Project[FitSettings], dataset: Dataset, name: str) -> str | None:
    """Why teaching exits to a stage would be a waste of time."""
    groups = query_groups(dataset.labelled.rows("calibration")["query"].to_pylist())
    if layers_of(project.stage(name)) < MIN_LAYERS_FOR_EXITS:
        return f"they pay only in a BERT or RoBERTa of {MIN_LAYERS_FOR_EXITS} layers or more, without LoRA"
    if dataset.labelled.pooled or not can_certify(groups, project.state.target):
        return "there are too few labels to certify them"
    if project.runtime.on_gpu():
        return f"they are meant for CPUs. To add them: stages={as_typed(DEFAULT_STAGES)}"
    return None


def _stage_specs(project: Project[FitSettings], default: list[str]) -> list[StageSpec]:
    """A stage that exists keeps the settings that it was trained with, unless this command replaces them."""
    given = project.settings.given
    if given.get("stage") and given.get("stages"):
        raise AutorelError("Give either stage= or stages=[…], not both.")
    names = [given["stage"]] if given.get("stage") else project.state.stages or default or project.stage_names()
    names = with_judges(project, names)
    judges, retaught = judge_keys(project, names), project.settings.sets("unlabelled")
    if "stage.name" in given and len(names) > 1:
        raise AutorelError("stage.name would give every stage one name. Use it with autorel train.")
    shared = {key: value for key, value in given.items() if within(key, (*ORIGIN_KEYS, "trainer")) and key != "stage"}
    shared.pop("unlabelled", None)
    possible, unused = set[str](), {key for key in shared if key.startswith("stage.")}

    def spec_of(name: str, offered: dict[str, Any]) -> StageSpec:
        if name in judges:
            own = judges[name]
        elif name in project.stage_names():
            own = stored_keys(project.stage(name))
            own = {key: value for key, value in own.items() if not (retaught and key in ("teacher", "unlabelled"))}
            if "unlabelled" in own:
                own["unlabelled"] = project.home.relocated(own["unlabelled"])
            if kept := [f"{key}={as_typed(own[key])}" for key in own if key not in {"stage", "stage.name", *shared}]:
                say(f"{name} keeps {' '.join(kept)} from its last training.")
        elif name in options("stage"):
            own = {"stage": name}
        else:
            known = [*options("stage"), *project.stage_names()]
            raise AutorelError(f"There is no stage {name}.{suggest(name, known)} The choices are {', '.join(known)}.")
        fitting = {key for key, _ in flatten(preset("stage", own.get("stage"), "minilm"), "stage.")}
        unused.difference_update(fitting)
        possible.update(fitting)
        taken = {key: offered[key] for key in offered if key in fitting or not key.startswith("stage.")}
        return StageSpec.from_keys(own | taken, project.stage(name) if name in project.stage_names() else None, taken)

    specs = [spec_of(name, shared) for name in lineup.checked_names(names)]
    if given.get("unlabelled") is not None and not given.get("stages") and not any(spec.kind.trains for spec in specs):
        # The student takes only the stage.* keys that its teachers do not have.
        specs.insert(0, spec_of(DEFAULT_STUDENT, {key: shared[key] for key in shared.keys() - possible}))
    for key in unused:
        raise AutorelError(f"No stage in the line-up has the key {key}.{suggest(key, possible)}")
    return specs
