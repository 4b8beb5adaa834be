"""``cascade``: calibrate the stages and choose the routing."""

from typing import Literal

import numpy as np

from autorel.bounds import Count, Share
from autorel.console import say
from autorel.data.scores import Scores
from autorel.data.splits import CALIBRATION, is_few, require_enough
from autorel.errors import AutorelError
from autorel.pipeline import lineup
from autorel.pipeline.command import Result, command
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.early_exit import tune_exits
from autorel.pipeline.presets import preset
from autorel.pipeline.project import ROUTING_FIELDS, Project
from autorel.pipeline.tracking import Tracker, tracking
from autorel.pipeline.unchecked import unchecked_cascade
from autorel.routing.calibrators import Calibrator, PerClassIsotonic
from autorel.routing.combiners import Remapped, Separate
from autorel.routing.crossfit import Sample
from autorel.routing.early_exit import WHOLE
from autorel.routing.known_fit import fit_known_models
from autorel.routing.nested import tune_folds
from autorel.routing.search import Fixed, Optuna, Search, Sweep
from autorel.routing.skill import majority_accuracy
from autorel.routing.tuning import Tuner
from autorel.settings.project import CascadeSettings, RoutingSettings
from autorel.settings.values import as_numbers, checked
from autorel.stages.kind import kind_of
from autorel.store.cascades import Cascade, sample_of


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
        return routing.build(project, None if project.state.scores else Dataset(project), tracker)


class RoutingSpec:
    """The router, calibrator and search that the settings ask for, or that the work directory remembers."""

    def __init__(self, project: Project[RoutingSettings]) -> None:
        settings, presets = project.settings, project.state.presets
        router = preset("router", presets.get("router"), "fused")["name"]
        self.router: str = checked("router", router, Literal["paper", "fused"])
        self.seed = settings.seed % 2**32
        self.calibrator = _calibrator(preset("calibrator", presets.get("calibrator"), "auto"))
        self.search: Search | Fixed = Sweep()
        search = preset("thresholds", presets.get("thresholds"), "sweep")
        if search["name"] == "optuna":
            self.search = Optuna(checked("thresholds.trials", search["trials"], Count), self.seed)
        elif search["name"] == "fixed":
            settings.refuse(["target"], "with thresholds=fixed, which leaves nothing to choose")
            self.search = Fixed(checked("thresholds.tau", search["tau"] or [], list[Share]))
        if settings.target.get("cost") is not None:
            settings.refuse(["target.confidence"], "with target.cost, which is always a point estimate")

    def suits_exits(self, project: Project[RoutingSettings]) -> bool:
        """Whether these settings leave the margin of early exits to be tuned."""
        state, free = project.state, self.router == "fused" and not isinstance(self.search, Fixed)
        return free and state.target.cost is None and not state.costs

    def build(self, project: Project[RoutingSettings], dataset: Dataset | None, tracker: Tracker) -> Result:
        """Tune a cascade on the dataset's stages, or else on the score table, and put it in use."""
        if dataset and not len(dataset.labelled.table):
            return self._build_unchecked(project, dataset)
        fixed, target = isinstance(self.search, Fixed), project.state.target
        with project.out.lock("cascade", "tuning the cascade"):
            stages = lineup.from_stages(project, dataset, project.runtime) if dataset else lineup.from_table(project)
            if self.router == "fused" and not fixed:
                stages = stages.cheapest_first()
            rows = stages.scores.of_split("calibration")
            require_enough(rows.table["query"].to_pylist(), np.full(len(rows), CALIBRATION), [CALIBRATION])
            sample = sample_of(rows, stages.members)
            say(f"Tuning on {len(rows):,} calibration rows" + ("." if fixed else f", for {target}."))
            if (
                dataset
                and self.suits_exits(project)
                and (early := tune_exits(project, dataset.labelled, stages, self.calibrator))
            ):
                stages, tuned, exits, best = early.stages, early.tuned, early.exits, WHOLE
                rows, alone = stages.scores.of_split("calibration"), tuned.policy.combiner
                sample = sample_of(rows, stages.members)
            else:
                tuner, exits = self._tuner(sample), None
                tuned, alone, best = tuner.tune(target), tuner.fits["single"].combiner, tuner.best_stage
            if not project.settings.force:
                tuned.skill.require()
            if self.router != "paper":
                first = stages.members[tuned.policy.rule.path[0]].name
                is_column = dataset is None or kind_of(project.stage(first)).given
                tuned.policy.known = fit_known_models(tuned.policy, rows, self.seed, is_column)
            state = tuned.policy.route(sample.probabilities)
            pooled = dataset.labelled.pooled if dataset else _is_pooled(stages.scores)
            cascade = Cascade(
                grades=list(stages.scale.names),
                stages=stages.members,
                router=self.router,
                kind=tuned.kind,
                target=None if fixed else target,
                accuracy=tuned.accuracy,
                cost=tuned.cost,
                dollars=stages.dollars,
                generated=stages.generated,
                rows=project.out.keep_held_out(stages.scores),
                routing=tuned.policy,
                frontier=tuned.frontier,
                reach=[float(state.reached(stage).mean()) for stage in sample.stages],
                presets=project.state.presets,
                alone=alone if isinstance(alone, Remapped) else None,
                best_stage=stages.members[best].name,
                early_exits=exits,
                folds=tune_folds(sample, self._tuner, target) if pooled else [],
            )
            project.out.install_cascade(cascade)
        if dataset:
            dataset.keep()
        project.remember(ROUTING_FIELDS)
        tracker.cascade(cascade, self.search.history_ if isinstance(self.search, Optuna) else [])
        forced = "" if tuned.skill.is_clear else f"It shows no skill: {tuned.skill}."
        return _result(cascade, sample.labels, forced, tuned.note, _remap_note(cascade), *_rare_grade_notes(cascade))

    def _tuner(self, sample: Sample) -> Tuner:
        return Tuner(sample, self.router, self.calibrator, self.search, self.seed)

    def _build_unchecked(self, project: Project[RoutingSettings], dataset: Dataset) -> Result:
        with project.out.lock("cascade", "tuning the cascade"):
            cascade = unchecked_cascade(project, dataset.labelled, self.router)
            project.out.install_cascade(cascade)
        dataset.keep()
        project.remember(ROUTING_FIELDS)
        return _result(cascade, np.zeros(0, np.int64))


def _is_pooled(scores: Scores) -> bool:
    """Whether a score table has no test rows, and is small enough to be measured by cross-validation."""
    return not len(scores.of_split("test")) and is_few(scores.groups.max() + 1, len(scores), trains=False)


def _calibrator(config: dict[str, object]) -> Calibrator | None:
    from hydra.utils import get_object

    target = config.pop("_target_")
    try:
        calibrator = get_object(str(target))(**as_numbers(config)) if target else None
    except (ImportError, TypeError, ValueError) as error:
        raise AutorelError(f"Cannot make the calibrator: {error}") from error
    if not isinstance(calibrator, Calibrator | None):
        raise AutorelError("A calibrator must be a subclass of autorel.routing.calibrators.Calibrator.")
    return calibrator


def _result(cascade: Cascade, calibration_labels: np.ndarray, *notes: str) -> Result:
    if not cascade.checked:
        return Result({"checked": False}, "\n".join([f"The cascade is {cascade.description}, unchecked.", *notes]))
    majority = majority_accuracy(calibration_labels)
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
    for name, calibrator in zip(
        cascade.names, combiner.calibrators if isinstance(combiner, Separate) else [], strict=False
    ):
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
    labels = project.home.held_out(previous).of_split("calibration").labels
    return _result(previous, labels, "Restored the previous cascade; the same command swaps back.")
