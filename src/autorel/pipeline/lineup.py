"""The line-up's held-out scores and costs, from trained stages or from a score table."""

from dataclasses import dataclass

from autorel.data.grades import Scale
from autorel.data.scores import Scores, read_score_table, with_stage
from autorel.errors import AutorelError
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.judges import require_prices
from autorel.pipeline.project import Project
from autorel.routing.router import MAX_STAGES
from autorel.settings.project import RoutingSettings
from autorel.stages.heldout import score_held_out
from autorel.stages.kind import kind_of
from autorel.stages.runtime import Runtime
from autorel.store.cascades import StageRef
from autorel.store.stages import Serving
from autorel.store.workdir import check_stage_name

CORE_HOUR, GPU_HOUR = 0.05, 2.50


@dataclass(frozen=True)
class LineUp:
    members: list[StageRef]
    scores: Scores
    scale: Scale
    dollars: bool = False
    generated: bool = False

    def cheapest_first(self) -> "LineUp":
        members = sorted(self.members, key=lambda ref: ref.cost)
        scores = Scores(self.scores.table, [ref.name for ref in members], self.scores.grades)
        return LineUp(members, scores, self.scale, self.dollars, self.generated)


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


def from_stages(project: Project[RoutingSettings], dataset: Dataset, runtime: Runtime) -> LineUp:
    state, labelled = project.state, dataset.labelled
    names = checked_names(state.stages or project.stage_names())
    table, members = labelled.rows("calibration", "test"), []
    for stage in [project.stage(name) for name in names]:
        probabilities, serving = score_held_out(stage, labelled, runtime)
        table = with_stage(table, stage.info.name, probabilities)
        served = (serving.engine, serving.precision, serving.pairs_per_second, serving.gpu)
        cost, score_only = dollars_per_million(serving, state.price_hour), kind_of(stage).score_only
        members.append(StageRef(stage.info.name, cost, stage.info.fingerprint, *served, score_only=score_only))
    if not state.stages:
        members.sort(key=lambda ref: ref.cost)
    names = [ref.name for ref in members]
    costs = user_costs(project, names)
    if costs is None:
        require_prices([kind_of(project.stage(name)) for name in names])
    for ref, cost in zip(members, costs or [], strict=False):
        ref.cost = cost
    scores = Scores(table, names, len(labelled.scale)).complete()
    return LineUp(members, scores, labelled.scale, costs is None, labelled.generated)


def checked_names(names: list[str]) -> list[str]:
    if len(set(names)) < len(names) or len(names) > MAX_STAGES:
        raise AutorelError(f"A line-up has up to {MAX_STAGES} different stages. Choose them with stages=[…].")
    for name in names:
        check_stage_name(name)
    return names


def dollars_per_million(serving: Serving, price_hour: float | None) -> float:
    """Dollars for a million pairs."""
    if serving.dollars_per_million is not None:
        return serving.dollars_per_million
    assert serving.pairs_per_second
    usual = serving.workers * (GPU_HOUR if serving.gpu else CORE_HOUR)
    return (usual if price_hour is None else price_hour) / 3600 / serving.pairs_per_second * 1e6


def _given_costs(project: Project[RoutingSettings], names: list[str]) -> None:
    """Tie ``costs=`` to the stages' names, so that they outlast a change of order."""
    settings = project.settings
    if settings.sets("costs"):
        costs = settings.costs
        if costs is not None:
            settings.refuse(["price"], "beside costs")
            if len(costs) != len(names):
                raise AutorelError(f"costs has {len(costs)} values for the {len(names)} stages {', '.join(names)}.")
        project.state.costs = dict(zip(names, costs or [], strict=False))


def user_costs(project: Project[RoutingSettings], names: list[str]) -> list[float] | None:
    _given_costs(project, names)
    known = project.state.costs
    if missing := [name for name in names if name not in known]:
        if len(missing) < len(names):
            raise AutorelError(
                f"{missing[0]} has no cost in the units given before. Give costs=[…] for {', '.join(names)}, "
                "or costs=null to use measured ones."
            )
        return None
    return [known[name] for name in names]
