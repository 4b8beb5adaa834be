"""``autorel train``: make one stage, score the held-out rows and measure its speed."""

import shutil
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from autorel.commands.arguments import as_typed
from autorel.commands.labelled import Source
from autorel.commands.project import DATA, Project, absolute
from autorel.commands.settings import Settings, load_settings, refuse, within
from autorel.commands.tracking import Tracker, tracking
from autorel.console import say
from autorel.data.files import find_files
from autorel.errors import AutorelError, require, suggest
from autorel.scoring.heldout import score_held_out
from autorel.scoring.prompted.rubric import Prompted, write_prompted
from autorel.store.stages import Stage
from autorel.store.workdir import check_stage_name
from autorel.training.lessons import inputs_digest
from autorel.training.recipe import Hardware, Recipe

ROUTING_KEYS = ("stages", "costs", "target", "scores", "router", "calibrator", "thresholds", "restore")
ORIGIN_KEYS = ("stage", "experiment", "seed", "teacher", "unlabelled")


def run(given: Mapping[str, str]) -> dict[str, float]:
    refuse(given, ROUTING_KEYS, "in train; it belongs to cascade or fit")
    settings = load_settings("train", given)
    project = Project(settings)
    project.leave_scores()
    order = Order(settings)
    settings.refuse(["trainer", "seed"] if order.prompted else [], "on a prompted stage")
    source = Source(project)
    with tracking(settings, "train", project.home) as tracker:
        stage = order.make(project, source, tracker)
    if stage and project.memory.stages and stage.info.name not in project.memory.stages:
        say(
            f"To use it, add it to the line-up: autorel cascade stages={as_typed([*project.memory.stages, order.name])}"
        )
    return stage.info.validation if stage else {}


class Order:
    """One stage as the settings ask for it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.prompted = "rubric" in settings["stage"]
        self.recipe = settings.typed("stage", Prompted if self.prompted else Recipe)
        self.hardware = settings.typed("trainer", Hardware)
        self.seed = settings.typed("seed", int) % 2**32
        self.name: str = self.recipe.name
        check_stage_name(self.name)
        if self.prompted:
            settings.refuse(["teacher", "unlabelled"], "on a prompted stage")
            settings.refuse(*self.recipe.idle_keys())
        known = [field.name for field in fields(self.recipe)]
        for key in settings["stage"].keys() - set(known):
            raise AutorelError(f"The config of {self.name} has the unknown key {key}.{suggest(key, known)}")
        if bool(settings["teacher"]) != bool(settings["unlabelled"]):
            raise AutorelError("teacher= and unlabelled= go together, as in teacher=cascade unlabelled=pairs.parquet.")

    def digest(self, source: Source) -> str:
        if self.prompted:
            return self.recipe.digest(source.labelled.scale)
        teacher = self.settings["teacher"]
        teaching = teacher and [teacher, *(file.digest() for file in find_files(self.settings["unlabelled"]))]
        return inputs_digest(source.labelled, self.recipe, self.hardware, self.seed, teaching)

    def origin(self) -> list[str]:
        """The arguments with which ``fit`` asks for this stage again."""
        kept = {key: value for key, value in self.settings.given.items() if within(key, ORIGIN_KEYS)}
        for key in kept.keys() & {"stage.model", "stage.rubric", "unlabelled"}:
            if key == "unlabelled" or (self.settings[key] and Path(self.settings[key]).exists()):
                kept[key] = as_typed(absolute(self.settings[key]))
        return [f"{key}={value}" for key, value in kept.items()]

    def make(self, project: Project, source: Source, tracker: Tracker) -> Stage | None:
        """Train, score and install the stage. On any node but the first, the result is None."""
        folder, labelled = project.out.training(self.name), source.labelled
        node = self.hardware.node_rank()
        with project.out.lock(f"stage-{self.name}-{node}", f"training {self.name}"):
            if self.prompted:
                made: Stage | None = write_prompted(folder / "stage", self.recipe, labelled.scale, self.origin())
            else:
                made = self._train(folder, project, source, tracker)
            if made is None:
                return None
            _, serving = score_held_out(made, labelled, project.machine)
            stage = project.out.install_stage(made)
            shutil.rmtree(folder)
        source.keep()
        project.remember(DATA)
        tracker.stage(stage, serving)
        if serving.pairs_per_second:
            precision = "" if self.prompted else f", in {serving.precision}"
            say(f"{self.name} scores {serving.pairs_per_second:,.0f} pairs a second{precision}.")
        return stage

    def _train(self, folder: Path, project: Project, source: Source, tracker: Tracker) -> Stage | None:
        require("lightning", "train", "Training")
        from autorel.commands.teaching import teach
        from autorel.training.stage import Request, train_stage

        taught = teach(self.settings, project, source.labelled, project.machine) if self.settings["teacher"] else None
        request = Request(self.recipe, self.hardware, self.seed, self.digest(source), self.origin())
        return train_stage(folder, source.labelled, request, taught, tracker.curves(self.name))
