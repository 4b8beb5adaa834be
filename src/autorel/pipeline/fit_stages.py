"""Which stages ``fit`` asks for, and with which keys."""

from typing import Any

from autorel.console import say
from autorel.errors import AutorelError, suggest
from autorel.pipeline.early_exit import EXIT_STAGES
from autorel.pipeline.judges import judge_keys, with_judges
from autorel.pipeline.lineup import checked_names
from autorel.pipeline.presets import options, preset
from autorel.pipeline.project import Project
from autorel.pipeline.routing_spec import RoutingSpec
from autorel.pipeline.stage_spec import StageSpec
from autorel.pipeline.students import DEFAULT_STUDENT
from autorel.settings.base import flatten, within
from autorel.settings.project import FitSettings
from autorel.settings.values import as_typed
from autorel.training.upkeep import stored_keys

SEPARATE_STAGES = ["minilm2", "minilm"]
"""The default for the paper's router, fixed thresholds, given costs or a cost target, which tune no early exits."""

SHARED_SECTIONS = ("experiment", "seed", "trainer")
"""The keys of ``fit``, besides ``stage.*``, that it passes on to every stage."""

Keys = dict[str, Any]


def default_stages(project: Project[FitSettings], routing: RoutingSpec) -> list[str]:
    """The default line-up. It is empty if the user has chosen one, or an earlier command has made other stages."""
    settings, stored = project.settings, set(project.stage_names())
    if settings.given.get("stage") or project.state.stages or settings.judges:
        return []
    if settings.costs or not routing.suits_exits:
        return [] if stored else SEPARATE_STAGES
    unfinished = stored <= set(EXIT_STAGES) and not project.home.has_cascade()
    return EXIT_STAGES if unfinished or not stored else []


def stage_specs(project: Project[FitSettings], default: list[str]) -> list[StageSpec]:
    """The line-up. Each stage has its own keys, under those of this command that apply to it."""
    given, names = project.settings.given, _names(project, default)
    shared = {key: given[key] for key in given if key.startswith("stage.") or within(key, SHARED_SECTIONS)}
    judges = judge_keys(project, names)
    own = {name: judges.get(name) or _own_keys(project, name, shared) for name in names}
    specs = [_spec(project, name, own[name], shared) for name in names]
    known = {key for keys in own.values() for key in _preset_keys(keys)}
    if given.get("unlabelled") is not None and not given.get("stages") and not any(spec.kind.trains for spec in specs):
        # Judges alone need a student. It takes only the stage.* keys that they do not have.
        student = _own_keys(project, DEFAULT_STUDENT, shared)
        specs.insert(0, _spec(project, DEFAULT_STUDENT, student, {key: shared[key] for key in shared.keys() - known}))
        known |= _preset_keys(student)
    for key in shared:
        if key.startswith("stage.") and key not in known:
            raise AutorelError(f"No stage in the line-up has the key {key}.{suggest(key, known)}")
    return specs


def _names(project: Project[FitSettings], default: list[str]) -> list[str]:
    given = project.settings.given
    if given.get("stage") and given.get("stages"):
        raise AutorelError("Give either stage= or stages=[…], not both.")
    names = [given["stage"]] if given.get("stage") else project.state.stages or default or project.stage_names()
    names = checked_names(with_judges(project, names))
    if "stage.name" in given and len(names) > 1:
        raise AutorelError("stage.name would give every stage one name. Use it with autorel train.")
    return names


def _own_keys(project: Project[FitSettings], name: str, shared: Keys) -> Keys:
    """The keys that a stored stage was trained with, or for a new stage, the name of its preset."""
    if name not in project.stage_names():
        if name not in options("stage"):
            known = [*options("stage"), *project.stage_names()]
            raise AutorelError(f"There is no stage {name}.{suggest(name, known)} The choices are {', '.join(known)}.")
        return {"stage": name}
    own = stored_keys(project.stage(name))
    if project.settings.sets("unlabelled"):  # This command chooses its teacher anew.
        own = {key: value for key, value in own.items() if key not in ("teacher", "unlabelled")}
    elif "unlabelled" in own:
        own["unlabelled"] = project.home.relocated(own["unlabelled"])
    if kept := [f"{key}={as_typed(own[key])}" for key in own if key not in {"stage", "stage.name", *shared}]:
        say(f"{name} keeps {' '.join(kept)} from its last training.")
    return own


def _preset_keys(own: Keys) -> set[str]:
    """The ``stage.*`` keys that this stage's preset has."""
    return {key for key, _ in flatten(preset("stage", own.get("stage"), "minilm"), "stage.")}


def _spec(project: Project, name: str, own: Keys, shared: Keys) -> StageSpec:
    known = _preset_keys(own)
    given = {key: value for key, value in shared.items() if key in known or not key.startswith("stage.")}
    return StageSpec.from_keys(own | given, project.stage(name) if name in project.stage_names() else None, given)
