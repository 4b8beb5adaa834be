"""``autorel train``: make one stage, score the held-out rows and measure its speed."""

import shutil
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path

from autorel.commands.arguments import AS_TYPED, as_typed, parse_arguments, text_value
from autorel.commands.labelled import Source
from autorel.commands.project import DATA, Project, absolute
from autorel.commands.settings import Settings, load_settings, refuse, within
from autorel.commands.teaching import complete_students, teach
from autorel.commands.tracking import Tracker, tracking
from autorel.console import say
from autorel.data.files import find_files
from autorel.errors import AutorelError, require, suggest
from autorel.scoring.heldout import score_held_out
from autorel.scoring.prompted.rubric import Prompted, write_prompted
from autorel.store import documents
from autorel.store.stages import Stage, StageInfo, base_digest
from autorel.store.workdir import check_stage_name
from autorel.training import upkeep
from autorel.training.lessons import inputs_digests
from autorel.training.recipe import Hardware, Recipe

ROUTING_KEYS = ("stages", "costs", "target", "scores", "router", "calibrator", "thresholds", "restore", "force")
ORIGIN_KEYS = ("stage", "experiment", "seed", "teacher", "unlabelled")


def run(given: Mapping[str, str]) -> dict[str, float]:
    refuse(given, ROUTING_KEYS, "in train; it belongs to cascade or fit")
    settings = load_settings("train", given)
    project = Project(settings)
    project.leave_scores()
    order = Order(settings)
    settings.refuse(["trainer", "seed"] if order.prompted else [], "on a prompted stage")
    source = Source(project)
    complete_students(project.home)
    with tracking(settings, "train", project.home) as tracker:
        stage = order.make(project, source, tracker)
    if stage and project.memory.stages and stage.info.name not in project.memory.stages:
        say(
            f"To use it, add it to the line-up: autorel cascade stages={as_typed([*project.memory.stages, order.name])}"
        )
    return stage.info.validation if stage else {}


def stored_arguments(stage: Stage) -> dict[str, str]:
    """The arguments that ask for a stored stage again.

    The file may come from someone else, and Hydra would fill an interpolation with any environment variable.
    So a setting that holds one takes the value that it had in training.
    """
    given = parse_arguments(stage.info.origin)
    for key, typed in given.items():
        if "$" in typed and key not in AS_TYPED and key.startswith("stage."):
            value = stage.info.recipe
            for part in key.split(".")[1:]:
                value = value.get(part, typed) if isinstance(value, dict) else typed
            given[key] = as_typed(value)
        if not within(key, ORIGIN_KEYS) or ("$" in given[key] and key not in AS_TYPED):
            raise documents.damaged(stage.folder / "stage.json", f"its origin cannot set {key} like that")
    return given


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

    def digests(self, source: Source, stored: Stage | None = None) -> list[str]:
        """The digest of the inputs, and then those that mean the same, such as with the ``stored`` stage's path."""
        if self.prompted:
            return [self.recipe.digest(source.labelled.scale)]
        teacher, model = self.settings["teacher"], self.recipe.model
        teaching = teacher and [teacher, *(file.digest() for file in find_files(self.settings["unlabelled"]))]
        models = [absolute(model)] if Path(model).expanduser().is_dir() else []
        if stored and "model" in stored.info.recipe:
            typed = stored.info.recipe["model"]
            then = text_value("stage.model", stored_arguments(stored).get("stage.model", as_typed(typed)))
            if isinstance(then, str) and Path(then).expanduser().resolve() == Path(model).expanduser().resolve():
                models.append(typed)
        return inputs_digests(source.labelled, self.recipe, self.hardware, self.seed, teaching, models)

    def origin(self) -> list[str]:
        """The arguments with which ``fit`` asks for this stage again."""
        kept = {key: value for key, value in self.settings.given.items() if within(key, ORIGIN_KEYS)}
        for key in kept.keys() & {"stage.model", "stage.rubric", "unlabelled"}:
            if key == "unlabelled" or (self.settings[key] and Path(self.settings[key]).exists()):
                kept[key] = as_typed(absolute(self.settings[key]))
        for key in kept.keys() - AS_TYPED:
            if "$" in kept[key]:  # An interpolation is stored as its value.
                kept[key] = as_typed(self.settings[key])
        return [f"{key}={value}" for key, value in kept.items()]

    def update(self, project: Project, source: Source, tracker: Tracker, waiting: Collection[str]) -> None:
        """Do only what the stored stage lacks. The stages in ``waiting`` have not had their turn yet."""
        infos = {name: project.stage(name).info for name in project.stage_names()}
        if self.name not in infos:
            self.make(project, source, tracker)
            return
        stage, base = project.stage(self.name), "" if self.prompted else base_digest(self.recipe.model)
        if reason := upkeep.why_stale(stage, self.digests(source, stage), base, source.labelled, infos):
            say(f"{self.name} is out of date: {reason}.")
            self.make(project, source, tracker, waiting)
            return
        info = stage.info if self.prompted else upkeep.restated(stage.info, self.recipe, self.origin())
        if info.fingerprint != stage.info.fingerprint:
            say(f"{self.name} keeps its weights, and is exported again for stage.serve={self.recipe.serve}.")
            self.make(project, source, tracker, copied=info)
            return
        if info != stage.info and project.out == project.home:
            documents.save(info, stage.folder / "stage.json")
        say(f"{self.name} is up to date.")

    def make(
        self,
        project: Project,
        source: Source,
        tracker: Tracker,
        waiting: Collection[str] | None = None,
        copied: StageInfo | None = None,
    ) -> Stage | None:
        """Train, score and install the stage. On any node but the first, the result is None.

        With ``copied``, the stored weights get that record and are not trained.
        """
        folder, labelled = project.out.training(self.name), source.labelled
        node = self.hardware.node_rank()
        with project.out.lock(f"stage-{self.name}-{node}", f"training {self.name}"):
            if self.prompted:
                made: Stage | None = write_prompted(folder / "stage", self.recipe, labelled.scale, self.origin())
            elif copied:
                folder /= "export"  # An unfinished training run may lie beside it.
                made = upkeep.copy_unexported(project.stage(self.name), copied, folder / "stage")
            else:
                made = self._train(folder, project, source, tracker, waiting)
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

    def _train(
        self, folder: Path, project: Project, source: Source, tracker: Tracker, waiting: Collection[str] | None
    ) -> Stage | None:
        require("lightning", "train", "Training")
        from autorel.training.stage import Request, train_stage

        taught, teachers = None, list[Stage]()
        if self.settings["teacher"]:
            taught, teachers = teach(self.settings, project, source.labelled, self.name, waiting)
        request = Request(self.recipe, self.hardware, self.seed, self.digests(source), self.origin(), teachers)
        return train_stage(folder, source.labelled, request, taught, tracker.curves(self.name))
