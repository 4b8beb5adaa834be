"""``autorel cascade``: calibrate the stages and choose the routing."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from autorel.bounds import Count
from autorel.commands import lineup
from autorel.commands.labelled import Source
from autorel.commands.project import ROUTING, Project
from autorel.commands.settings import Settings, load_settings, refuse
from autorel.commands.tracking import Tracker, tracking
from autorel.console import say
from autorel.data.splits import CALIBRATION, require_enough
from autorel.errors import AutorelError
from autorel.routing.calibrators import Calibrator, PerClassIsotonic
from autorel.routing.crossfit import Sample
from autorel.routing.judges import Separate
from autorel.routing.search import Fixed, Optuna, Search, Sweep
from autorel.routing.skill import majority_accuracy
from autorel.routing.tuning import Tuner
from autorel.store.cascades import Cascade

TRAINING_KEYS = ("stage", "trainer", "teacher", "unlabelled")


def run(given: Mapping[str, str]) -> dict[str, float]:
    refuse(given, TRAINING_KEYS, "in cascade; it belongs to train or fit")
    settings = load_settings("cascade", given)
    project = Project(settings)
    if settings.typed("restore", bool):
        settings.refuse(given.keys() - {"restore", "workdir"}, "with restore=true")
        return _restore(project)
    method = Method(settings)
    if not project.memory.scores and not project.stage_names():
        raise AutorelError(f"{project.home.root} has no trained stage. Run autorel train or fit, or give scores=FILE.")
    with tracking(settings, "cascade", project.home) as tracker:
        return method.build(project, None if project.memory.scores else Source(project), tracker)


class Method:
    """The router, calibrator and search that the settings ask for."""

    def __init__(self, settings: Settings) -> None:
        self.router = settings.typed("router.name", Literal["paper", "fused"])
        self.force = settings.typed("force", bool)
        self.seed = settings.typed("seed", int) % 2**32
        try:
            self.calibrator = instantiate(settings["calibrator"]) if settings["calibrator._target_"] else None
        except InstantiationException as error:
            raise AutorelError(f"Cannot make the calibrator: {error.__cause__ or error}") from error
        if not isinstance(self.calibrator, Calibrator | None):
            raise AutorelError("A calibrator must be a subclass of autorel.routing.calibrators.Calibrator.")
        self.search: Search | Fixed = Sweep()
        if settings["thresholds.name"] == "optuna":
            self.search = Optuna(settings.typed("thresholds.trials", Count), self.seed)
        elif settings["thresholds.name"] == "fixed":
            settings.refuse(["target"], "with thresholds=fixed, which leaves nothing to choose")
            self.search = Fixed(settings["thresholds.tau"])
        if settings["target.cost"] is not None and settings["target.confidence"] is not None:
            settings.refuse(["target.confidence"], "with target.cost, which is always a point estimate")

    def build(self, project: Project, source: Source | None, tracker: Tracker) -> dict[str, float]:
        fixed, target = isinstance(self.search, Fixed), project.memory.target
        with project.out.lock("cascade", "tuning the cascade"):
            stages = lineup.from_stages(project, source, project.machine) if source else lineup.from_table(project)
            if self.router == "fused" and not fixed:
                stages = stages.cheapest_first()
            rows = stages.scores.of_split("calibration")
            require_enough(rows.table["query"].to_pylist(), np.full(len(rows), CALIBRATION), [CALIBRATION])
            sample = Sample(rows.probabilities, rows.labels, rows.groups, np.array([m.cost for m in stages.members]))
            say(f"Tuning on {len(rows):,} calibration rows" + ("." if fixed else f", for {target}."))
            tuned = Tuner(sample, self.router, self.calibrator, self.search, self.seed).tune(target)
            if not self.force:
                tuned.skill.require()
            walk = tuned.policy.route(sample.probabilities)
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
                reach=[float(walk.reached(stage).mean()) for stage in sample.stages],
            )
            project.out.install_cascade(cascade)
        if source:
            source.keep()
        project.remember(ROUTING)
        tracker.cascade(cascade, self.search.history_ if isinstance(self.search, Optuna) else [])
        summary = _summarise(cascade, sample.labels)
        forced = "" if tuned.skill.is_clear else f"It shows no skill: {tuned.skill}."
        for message in filter(None, [forced, tuned.note, *_thin_classes(cascade)]):
            say(message)
        return summary


def _summarise(cascade: Cascade, calibration_labels: np.ndarray) -> dict[str, float]:
    majority = majority_accuracy(calibration_labels)
    say(
        f"The cascade is {cascade.description}. On the calibration rows, cross-validated: "
        f"accuracy {cascade.accuracy:.3f} at a cost of {cascade.price(cascade.cost)}. "
        f"Always giving the commonest grade has accuracy {majority:.3f}."
    )
    return {"accuracy": cascade.accuracy, "cost": cascade.cost, "commonest_grade": majority}


def _thin_classes(cascade: Cascade) -> list[str]:
    judge, notes = cascade.routing.judge, []
    for name, calibrator in zip(cascade.names, judge.calibrators if isinstance(judge, Separate) else [], strict=False):
        if isinstance(calibrator, PerClassIsotonic):
            counts = zip(cascade.grades, calibrator.counts_, strict=True)
            if thin := [f"{grade} ({count})" for grade, count in counts if count < calibrator.min_rows]:
                notes.append(f"{name} predicts too few of {', '.join(thin)} to calibrate apart; they use all rows.")
    return notes


def _restore(project: Project) -> dict[str, float]:
    with project.home.lock("cascade", "tuning the cascade"):
        previous = project.home.previous_cascade()
        if previous is None:
            raise AutorelError(f"{project.home.root} has no earlier cascade to restore.")
        project.home.install_cascade(previous)
    # Or the next fit would tune for the target and line-up that were just given up.
    memory = project.memory
    memory.target = previous.target or memory.target
    if all(member.fingerprint for member in previous.stages):
        project.leave_scores()
        memory.stages = previous.names
        memory.costs = {} if previous.dollars else {member.name: member.cost for member in previous.stages}
    project.remember(ROUTING)
    say("Restored the previous cascade; the same command swaps back.")
    return _summarise(previous, project.home.held_out(previous).of_split("calibration").labels)
