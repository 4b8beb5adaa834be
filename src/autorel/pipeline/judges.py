"""``judges=[…]``: columns of grades or scores as stages of the line-up."""

from collections.abc import Sequence
from typing import Any

from autorel.errors import AutorelError
from autorel.pipeline.project import Project
from autorel.settings.project import FitSettings
from autorel.stages.kind import StageKind, kind_of
from autorel.training.upkeep import stored_keys


def stored_judges(project: Project) -> list[str]:
    return [name for name in project.stage_names() if project.stage(name).info.kind == "column"]


def with_judges(project: Project[FitSettings], names: list[str]) -> list[str]:
    """The line-up ``names``, followed by the judges that it lacks. A new list of judges replaces the old one."""
    settings = project.settings
    if settings.judges is None:
        return names
    named = settings.stages or [settings.given.get("stage", "")]
    dropped = set(stored_judges(project)) - {*settings.judges, *named}
    names = [name for name in names if name not in dropped]
    if not (names := names + [name for name in settings.judges if name not in names]):
        raise AutorelError("judges=[] leaves no stage. Name some with stages=[…].")
    return names


def judge_keys(project: Project[FitSettings], names: list[str]) -> dict[str, dict[str, Any]]:
    """The keys that ask for each judge of a line-up. A stored judge keeps its column and price."""
    settings, stored = project.settings, stored_judges(project)
    judges = settings.judges if settings.judges is not None else [name for name in names if name in stored]
    for name in judges:
        if name in project.stage_names() and not kind_of(project.stage(name)).given:
            raise AutorelError(f"{project.home.root} already has a model called {name}. Rename the judge's column.")
    keys: dict[str, dict[str, Any]] = {
        name: stored_keys(project.stage(name)) if name in stored else {"stage": "column", "stage.name": name}
        for name in judges
    }
    if (prices := settings.price.get("judges")) is not None:
        if len(prices) != len(judges):
            raise AutorelError(f"price.judges needs one price for each of judges=[{','.join(judges)}].")
        for name, price in zip(judges, prices, strict=True):
            keys[name]["stage.price"] = price
        project.state.costs = {}
    return keys


def require_prices(kinds: Sequence[StageKind]) -> None:
    """Without ``costs``, the router can weigh a judge against other stages only by its price."""
    if len(kinds) > 1 and (unpriced := [kind.name for kind in kinds if not kind.priced]):
        judges = ",".join(kind.name for kind in kinds if kind.given)
        raise AutorelError(
            f"{unpriced[0]} has no price. Give autorel fit judges=[{judges}] price.judges=[…] in dollars a million "
            f"pairs, or costs=[…] in any one unit for {', '.join(kind.name for kind in kinds)}."
        )
