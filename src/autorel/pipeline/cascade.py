"""``cascade``: calibrate the stages and choose the routing."""

import numpy as np

from autorel.console import say
from autorel.data.scores import Scores
from autorel.data.splits import CALIBRATION, is_few, require_enough
from autorel.errors import AutorelError
from autorel.pipeline import lineup
from autorel.pipeline.command import Result, command
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.early_exit import tune_exits
from autorel.pipeline.lineup import TunedLineUp
from autorel.pipeline.project import ROUTING_FIELDS, Project
from autorel.pipeline.routing_spec import RoutingSpec
from autorel.pipeline.tracking import Tracker, tracking
from autorel.pipeline.unchecked import unchecked_cascade
from autorel.routing.calibrators import PerClassIsotonic
from autorel.routing.combiners import Remapped, Separate
from autorel.routing.known_fit import fit_known_models
from autorel.routing.nested import tune_folds
from autorel.routing.search import Optuna
from autorel.routing.skill import majority_accuracy
from autorel.settings.project import CascadeSettings, RoutingSettings
from autorel.stages.kind import kind_of
from autorel.store.cascades import Cascade, sample_of
from autorel.store.workdir import Workdir


@command(CascadeSettings)
def cascade(settings: CascadeSettings) -> Result:
    """Calibrate the trained stages, or those of a score table, and choose the routing.

    Returns
    -------
    Result
        The cross-validated ``accuracy`` and ``cost`` on the calibration rows, and the ``commonest_grade``'s accuracy.

    Examples
    --------
    >>> autorel.cascade(target={"accuracy": 0.89})
    >>> autorel.cascade(scores=frame, costs=[1, 10, 40])
    """
    if settings.restore:
        settings.refuse(settings.given.keys() - {"restore", "workdir"}, "with restore=true")
        return _restore(Project(settings))
    project = Project(settings)
    routing = RoutingSpec(project)
    if not project.state.scores and not project.stage_names():
        raise AutorelError(f"{project.home.root} has no trained stage. Run autorel train or fit, or give scores=FILE.")
    with tracking(settings, project.home) as tracker:
        return build_cascade(project, routing, None if project.state.scores else Dataset(project), tracker)


def build_cascade(
    project: Project[RoutingSettings], routing: RoutingSpec, dataset: Dataset | None, tracker: Tracker
) -> Result:
    """Tune a cascade on the dataset's stages, or else on the score table, and put it in use."""
    notes = []
    with project.out.lock("cascade", "tuning the cascade"):
        if dataset and not len(dataset.labelled.table):
            cascade = unchecked_cascade(project, dataset.labelled, routing.router)
        else:
            chosen = _tune(project, routing, dataset)
            cascade, skill = _cascade_of(chosen, project, routing, dataset), chosen.tuned.skill
            notes = ["" if skill.is_clear else f"It shows no skill: {skill}.", chosen.tuned.note]
        project.out.install_cascade(cascade)
    if dataset:
        dataset.keep()
    project.remember(ROUTING_FIELDS)
    if cascade.checked:
        tracker.cascade(cascade, routing.search.history_ if isinstance(routing.search, Optuna) else [])
    return _result(project.out, cascade, *notes, _remap_note(cascade), *_rare_grade_notes(cascade))


def _tune(project: Project[RoutingSettings], routing: RoutingSpec, dataset: Dataset | None) -> TunedLineUp:
    """Score the line-up's held-out rows, and choose the policy that meets the target."""
    stages = lineup.from_stages(project, dataset.labelled) if dataset else lineup.from_table(project)
    if routing.orders_stages:
        stages = stages.cheapest_first()
    rows = stages.scores.of_split("calibration")
    require_enough(rows.table["query"].to_pylist(), np.full(len(rows), CALIBRATION), [CALIBRATION])
    say(f"Tuning on {len(rows):,} calibration rows" + (f", for {routing.target}." if routing.target else "."))
    chosen = None
    if dataset and routing.suits_exits:
        chosen = tune_exits(project, dataset.labelled, stages, routing.calibrator)
    chosen = chosen or TunedLineUp(stages, routing.tuner(sample_of(rows, stages.members)).tune(project.state.target))
    if not project.settings.force:
        chosen.tuned.skill.require()
    return chosen


def _cascade_of(chosen: TunedLineUp, project: Project, routing: RoutingSpec, dataset: Dataset | None) -> Cascade:
    """The record to store, with a model for known grades and, if there are no test rows, the folds that measure it."""
    stages, tuned, policy = chosen.stages, chosen.tuned, chosen.tuned.policy
    rows = stages.scores.of_split("calibration")
    if routing.router != "paper":
        first_is_column = dataset is None or kind_of(project.stage(stages.members[policy.rule.path[0]].name)).given
        policy.known = fit_known_models(policy, rows, routing.seed, first_is_column)
    sample, state = sample_of(rows, stages.members), policy.route(rows.probabilities)
    pooled = dataset.labelled.pooled if dataset else _is_pooled(stages.scores)
    return Cascade(
        grades=list(stages.scale.names),
        stages=stages.members,
        router=routing.router,
        kind=tuned.kind,
        target=routing.target,
        accuracy=tuned.accuracy,
        cost=tuned.cost,
        dollars=stages.dollars,
        generated=stages.generated,
        rows=project.out.keep_held_out(stages.scores),
        routing=policy,
        frontier=tuned.frontier,
        reach=[float(state.reached(stage).mean()) for stage in sample.stages],
        presets=project.state.presets,
        alone=tuned.alone,
        best_stage=stages.members[tuned.best_stage].name,
        early_exits=chosen.exits,
        folds=tune_folds(sample, routing.tuner, project.state.target) if pooled else [],
    )


def _is_pooled(scores: Scores) -> bool:
    """Whether a score table has no test rows, and is small enough to be measured by cross-validation."""
    return not len(scores.of_split("test")) and is_few(scores.groups.max() + 1, len(scores), trains=False)


def _result(workdir: Workdir, cascade: Cascade, *notes: str) -> Result:
    if not cascade.checked:
        summary = f"The cascade is {cascade.description}, unchecked."
        return Result({"checked": False}, "\n".join(filter(None, [summary, *notes])))
    majority = majority_accuracy(workdir.held_out(cascade).of_split("calibration").labels)
    summary = (
        f"The cascade is {cascade.description}. On the calibration rows, cross-validated: "
        f"accuracy {cascade.accuracy:.3f} at a cost of {cascade.price(cascade.cost)}. "
        f"Always giving the commonest grade has accuracy {majority:.3f}."
    )
    figures = {"accuracy": cascade.accuracy, "cost": cascade.cost, "commonest_grade": majority}
    return Result(figures, "\n".join(filter(None, [summary, *notes])))


def _remap_note(cascade: Cascade) -> str:
    combiner, path = cascade.routing.combiner, cascade.routing.rule.path
    names = [cascade.names[stage] for stage in path if isinstance(combiner, Remapped) and stage in combiner.regraded]
    return f"The grades of {', '.join(names)} are remapped onto people's." if names else ""


def _rare_grade_notes(cascade: Cascade) -> list[str]:
    combiner, notes = cascade.routing.combiner, []
    calibrators = combiner.calibrators if isinstance(combiner, Separate) else []
    for name, calibrator in zip(cascade.names, calibrators, strict=False):
        if isinstance(calibrator, PerClassIsotonic):
            counts = zip(cascade.grades, calibrator.counts_, strict=True)
            if rare := [f"{grade} ({count})" for grade, count in counts if count < calibrator.min_rows]:
                notes.append(f"{name} rarely predicts {', '.join(rare)}, so those grades are calibrated on all rows.")
    return notes


def _restore(project: Project[CascadeSettings]) -> Result:
    with project.home.lock("cascade", "tuning the cascade"):
        previous = project.home.previous_cascade()
        if previous is None:
            raise AutorelError(f"{project.home.root} has no earlier cascade to restore.")
        project.home.install_cascade(previous)
    # Without this, the next fit would tune with the settings that were just given up.
    state = project.state
    state.target, state.presets = previous.target or state.target, previous.presets
    if all(stage.fingerprint for stage in previous.stages):
        project.leave_scores()
        state.stages = previous.names
        state.costs = {} if previous.dollars else {stage.name: stage.cost for stage in previous.stages}
    project.remember(ROUTING_FIELDS)
    return _result(project.home, previous, "Restored the previous cascade; the same command swaps back.")
