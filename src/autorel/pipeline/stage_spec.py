"""One stage as the settings ask for it, and making it."""

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from autorel.console import say
from autorel.errors import AutorelError, require
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.distillation import teach
from autorel.pipeline.presets import experiment_keys, preset
from autorel.pipeline.project import DATA_FIELDS, Project, absolute
from autorel.pipeline.tracking import Tracker
from autorel.scoring.prompted.rubric import Prompted, write_prompted
from autorel.settings.base import flatten, within
from autorel.settings.project import TrainSettings
from autorel.settings.values import as_typed, checked_struct, names_a_file, parse_arguments, parse_value
from autorel.stages.heldout import score_held_out
from autorel.store import documents
from autorel.store.stages import Stage, StageInfo, base_digest
from autorel.store.workdir import check_stage_name
from autorel.tables.files import find_files
from autorel.training import upkeep
from autorel.training.recipe import Hardware, Recipe
from autorel.training.rows import inputs_digests

ORIGIN_KEYS = ("stage", "experiment", "seed", "teacher", "unlabelled")


def stored_keys(stage: Stage) -> dict[str, Any]:
    """The keys that ask for a stored stage again."""
    keys = {key: parse_value(key, typed) for key, typed in parse_arguments(stage.info.origin).items()}
    if stray := next((key for key in keys if not within(key, ORIGIN_KEYS)), None):
        raise documents.damaged(stage.folder / "stage.json", f"its origin cannot set {stray}")
    # Format 1 could store one of Hydra's interpolations, which stands for the value that it had in training.
    trained = dict(flatten(stage.info.recipe, "stage."))
    return {key: trained.get(key, value) if str(value).startswith("${") else value for key, value in keys.items()}


class StageSpec:
    """``unlabelled`` names the files whose pairs the teacher grades."""

    def __init__(self, settings: TrainSettings, unlabelled: str | list[str] | None) -> None:
        self.settings, self.unlabelled = settings, unlabelled
        config = preset("stage", settings.stage, "minilm", settings.experiment)
        self.prompted = "rubric" in config
        kind: Any = Prompted if self.prompted else Recipe
        self.recipe = checked_struct("stage", config, kind)
        self.hardware = checked_struct("trainer", preset("trainer", settings.trainer, "auto"), Hardware)
        self.seed = settings.seed % 2**32
        self.name: str = self.recipe.name
        check_stage_name(self.name)
        if self.prompted:
            settings.refuse(["teacher", "unlabelled"], "on a prompted stage")
            settings.refuse(*self.recipe.idle_keys())
        if bool(settings.teacher) != bool(unlabelled):
            raise AutorelError("teacher= and unlabelled= go together, as in teacher=cascade unlabelled=pairs.parquet.")

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> "StageSpec":
        return cls(TrainSettings.from_keys(keys, experiment_keys(keys)), keys.get("unlabelled"))

    def digests(self, dataset: Dataset, stored: Stage | None = None) -> list[str]:
        """The digest of the inputs, and then those that mean the same, such as with the ``stored`` stage's path."""
        if self.prompted:
            return [self.recipe.digest(dataset.labelled.scale)]
        teacher, model = self.settings.teacher, self.recipe.model
        teaching = teacher and [teacher, *(file.digest() for file in find_files(self.unlabelled))]
        models = [absolute(model)] if Path(model).expanduser().is_dir() else []
        if stored and "model" in stored.info.recipe:
            typed = stored.info.recipe["model"]
            then = stored_keys(stored).get("stage.model", typed)
            if isinstance(then, str) and Path(then).expanduser().resolve() == Path(model).expanduser().resolve():
                models.append(typed)
        return inputs_digests(dataset.labelled, self.recipe, self.hardware, self.seed, teaching, models)

    def origin(self) -> list[str]:
        """The arguments with which ``fit`` asks for this stage again."""
        kept = {key: value for key, value in self.settings.given.items() if within(key, ORIGIN_KEYS)}
        for key in kept.keys() & {"stage.model", "stage.rubric"}:
            if kept[key] and names_a_file(str(kept[key])):
                kept[key] = absolute(kept[key])
        if self.unlabelled:
            kept["unlabelled"] = self.unlabelled
        return [f"{key}={as_typed(value)}" for key, value in kept.items()]

    def update(self, project: Project, dataset: Dataset, tracker: Tracker, waiting: Collection[str]) -> None:
        """Do only what the stored stage lacks. The stages in ``waiting`` have not had their turn yet."""
        infos = {name: project.stage(name).info for name in project.stage_names()}
        if self.name not in infos:
            self.make(project, dataset, tracker)
            return
        stage, base = project.stage(self.name), "" if self.prompted else base_digest(self.recipe.model)
        if reason := upkeep.why_stale(stage, self.digests(dataset, stage), base, dataset.labelled, infos):
            say(f"{self.name} is out of date: {reason}.")
            self.make(project, dataset, tracker, waiting)
            return
        info = stage.info if self.prompted else upkeep.restated(stage.info, self.recipe, self.origin())
        if info.fingerprint != stage.info.fingerprint:
            say(f"{self.name} keeps its weights, and is exported again for stage.serve={self.recipe.serve}.")
            self.make(project, dataset, tracker, copied=info)
            return
        if info != stage.info and project.out == project.home:
            documents.save(info, stage.folder / "stage.json")
        say(f"{self.name} is up to date.")

    def make(
        self,
        project: Project,
        dataset: Dataset,
        tracker: Tracker,
        waiting: Collection[str] | None = None,
        copied: StageInfo | None = None,
    ) -> Stage | None:
        """Train, score and install the stage. On any node but the first, the result is None.

        With ``copied``, the stored weights get that record and are not trained.
        """
        folder, labelled = project.out.training(self.name), dataset.labelled
        node = self.hardware.node_rank()
        with project.out.lock(f"stage-{self.name}-{node}", f"training {self.name}"):
            if self.prompted:
                made: Stage | None = write_prompted(folder / "stage", self.recipe, labelled.scale, self.origin())
            elif copied:
                folder /= "export"  # An unfinished training run may lie beside it.
                made = upkeep.copy_unexported(project.stage(self.name), copied, folder / "stage")
            else:
                made = self._train(folder, project, dataset, tracker, waiting)
            if made is None:
                return None
            _, serving = score_held_out(made, labelled, project.runtime)
            stage = project.out.install_stage(made)
            shutil.rmtree(folder)
        dataset.keep()
        project.remember(DATA_FIELDS)
        tracker.stage(stage, serving)
        if serving.pairs_per_second:
            precision = "" if self.prompted else f", in {serving.precision}"
            say(f"{self.name} scores {serving.pairs_per_second:,.0f} pairs a second{precision}.")
        return stage

    def _train(
        self, folder: Path, project: Project, dataset: Dataset, tracker: Tracker, waiting: Collection[str] | None
    ) -> Stage | None:
        require("lightning", "train", "Training")
        from autorel.training.stage import Request, train_stage

        taught, teachers = None, list[Stage]()
        if self.settings.teacher and self.unlabelled:
            taught, teachers = teach(
                self.settings.teacher, self.unlabelled, project, dataset.labelled, self.name, waiting
            )
        request = Request(self.recipe, self.hardware, self.seed, self.digests(dataset), self.origin(), teachers)
        return train_stage(folder, dataset.labelled, request, taught, tracker.curves(self.name))
