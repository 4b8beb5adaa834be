"""The line-up's held-out scores and costs, from trained stages or from a score table."""

from dataclasses import dataclass, replace

from autorel.data.grades import Scale
from autorel.data.labels import Labelled
from autorel.data.scores import Scores, read_score_table, with_stage
from autorel.errors import AutorelError
from autorel.pipeline.judges import require_prices
from autorel.pipeline.project import Project
from autorel.routing.router import MAX_STAGES
from autorel.routing.tuning import Tuned
from autorel.settings.project import RoutingSettings
from autorel.stages.heldout import score_held_out
from autorel.stages.kind import kind_of
from autorel.store.cascades import EarlyExits, StageRef
from autorel.store.stages import Serving, Stage
from autorel.store.workdir import check_stage_name

CORE_HOUR, GPU_HOUR = 0.05, 2.50
"""The dollars an hour that are assumed without ``price.hour``."""


@dataclass(frozen=True)
class LineUp:
    """``dollars`` is true if the costs are in dollars a million pairs, and ``generated`` for the demo's data."""

    members: list[StageRef]
    scores: Scores
    scale: Scale
    dollars: bool = False
    generated: bool = False

    def cheapest_first(self) -> "LineUp":
        members = sorted(self.members, key=lambda ref: ref.cost)
        scores = Scores(self.scores.table, [ref.name for ref in members], self.scores.grades)
        return replace(self, members=members, scores=scores)


@dataclass(frozen=True)
class TunedLineUp:
    """With ``exits``, ``stages`` has the early-exit stage's scores and cost at the chosen margin."""

    stages: LineUp
    tuned: Tuned
    exits: EarlyExits | None = None


def from_table(project: Project[RoutingSettings]) -> LineUp:
    state = project.state
    assert state.scores
    project.settings.refuse(
        ["data", "queries", "products", "columns", "ignore", "price", "device"], "with a score table"
    )
    table = read_score_table(state.scores, state.encoding, project.scale, state.stages)
    names = checked_names(state.stages or table.scores.stages)
    costs = user_costs(project, names)
    if costs is None:
        raise AutorelError(f"A score table needs each stage's cost: costs=[…] for {', '.join(names)}, in that order.")
    members = [
        StageRef(name, cost, conversion=table.conversions.get(name)) for name, cost in zip(names, costs, strict=True)
    ]
    return LineUp(members, table.scores, table.scale)


def from_stages(project: Project[RoutingSettings], labelled: Labelled) -> LineUp:
    state = project.state
    stages = scored(project, labelled, list(map(project.stage, checked_names(state.stages or project.stage_names()))))
    if not state.stages:
        stages = stages.cheapest_first()
    names = stages.scores.stages
    if (costs := user_costs(project, names)) is None:
        require_prices([kind_of(project.stage(name)) for name in names])
        return stages
    for ref, cost in zip(stages.members, costs, strict=True):
        ref.cost = cost
    return replace(stages, dollars=False)


def scored(project: Project, labelled: Labelled, stages: list[Stage]) -> LineUp:
    """These stages with their measured costs, and their scores for the held-out rows that all of them could score."""
    table, members = labelled.rows("calibration", "test"), []
    for stage in stages:
        probabilities, serving = score_held_out(stage, labelled, project.runtime)
        table = with_stage(table, stage.info.name, probabilities)
        served = (serving.engine, serving.precision, serving.pairs_per_second, serving.gpu)
        cost, score_only = dollars_per_million(serving, project.state.price_hour), kind_of(stage).score_only
        members.append(StageRef(stage.info.name, cost, stage.info.fingerprint, *served, score_only=score_only))
    scores = Scores(table, [ref.name for ref in members], len(labelled.scale)).complete()
    return LineUp(members, scores, labelled.scale, dollars=True, generated=labelled.generated)


def checked_names(names: list[str]) -> list[str]:
    if len(set(names)) < len(names) or len(names) > MAX_STAGES:
        raise AutorelError(f"A line-up has up to {MAX_STAGES} different stages. Choose them with stages=[…].")
    for name in names:
        check_stage_name(name)
    return names


def dollars_per_million(serving: Serving, price_hour: float | None) -> float:
    """A paid stage's own price, or else that of the machine's time."""
    if serving.dollars_per_million is not None:
        return serving.dollars_per_million
    assert serving.pairs_per_second
    usual = serving.workers * (GPU_HOUR if serving.gpu else CORE_HOUR)
    return (usual if price_hour is None else price_hour) / 3600 / serving.pairs_per_second * 1e6


def user_costs(project: Project[RoutingSettings], names: list[str]) -> list[float] | None:
    """The costs that the user gave, now or before. They are remembered by name, so they outlast a change of order."""
    settings = project.settings
    if (costs := settings.costs) is not None:
        settings.refuse(["price"], "beside costs")
        if len(costs) != len(names):
            raise AutorelError(f"costs has {len(costs)} values for the {len(names)} stages {', '.join(names)}.")
    if settings.sets("costs"):
        project.state.costs = dict(zip(names, costs or [], strict=False))
    known = project.state.costs
    if missing := [name for name in names if name not in known]:
        if len(missing) < len(names):
            raise AutorelError(
                f"{missing[0]} has no cost in the units given before. Give costs=[…] for {', '.join(names)}, "
                "or costs=null to use measured ones."
            )
        return None
    return [known[name] for name in names]
