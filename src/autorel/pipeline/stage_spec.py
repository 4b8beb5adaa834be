"""One stage as the settings ask for it, and making it."""

import shutil
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

from autorel.console import say
from autorel.data.labels import Labelled
from autorel.errors import AutorelError
from autorel.pipeline.dataset import Dataset
from autorel.pipeline.distillation import read_pairs, teach
from autorel.pipeline.presets import experiment_keys, preset
from autorel.pipeline.project import DATA_FIELDS, Project, absolute
from autorel.pipeline.tracking import Tracker
from autorel.settings.base import within
from autorel.settings.project import TrainSettings
from autorel.settings.values import as_typed, checked_struct, names_a_file
from autorel.stages.folds import make_stage
from autorel.stages.heldout import score_held_out
from autorel.stages.kind import BUILT_IN, OWN_PRECISION, StageKind, StageRequest, find_kind
from autorel.store import documents
from autorel.store.stages import Stage, StageInfo
from autorel.store.workdir import check_stage_name
from autorel.tables.files import find_files
from autorel.training import upkeep
from autorel.training.recipe import Hardware, Recipe


class StageSpec:
    """A stage's checked settings. ``unlabelled`` names the files whose pairs its teacher grades."""

    def __init__(
        self,
        settings: TrainSettings,
        unlabelled: str | list[str] | None,
        stored: Stage | None = None,
        given: Collection[str] = (),
    ) -> None:
        self.settings, self.unlabelled = settings, unlabelled
        config = preset("stage", settings.stage, "minilm", settings.experiment)
        kind = find_kind(config.pop("_target_", BUILT_IN["trained"]))
        if settings.experiment:  # Its keys for fine-tuning are not meant for other kinds of stage.
            foreign = {key.name for key in fields(Recipe)} - {key.name for key in fields(kind)}  # type: ignore[arg-type]
            config = {key: value for key, value in config.items() if key not in foreign}
        self.kind: StageKind = checked_struct("stage", config, kind)
        self.hardware = checked_struct("trainer", preset("trainer", settings.trainer, "auto"), Hardware)
        self.name = self.kind.name
        check_stage_name(self.name)
        settings.refuse(*self.kind.unused_keys())
        self.refuse_untrained("teacher", "unlabelled")
        if base := self.kind.built_on:
            settings.refuse(["teacher"], f"on a stage that is made from {base}; stage.teacher names another")
        elif bool(settings.teacher) != bool(unlabelled):
            raise AutorelError("teacher= and unlabelled= go together, as in teacher=cascade unlabelled=pairs.parquet.")
        self.kind = self.kind.vetted(stored, given)

    @classmethod
    def from_keys(
        cls, keys: Mapping[str, Any], stored: Stage | None = None, given: Collection[str] = ()
    ) -> "StageSpec":
        """If the keys come from a ``stored`` stage, ``given`` names those that the user gave in this command."""
        return cls(TrainSettings.from_keys(keys, experiment_keys(keys)), keys.get("unlabelled"), stored, given)

    def refuse_untrained(self, *keys: str) -> None:
        self.settings.refuse([] if self.kind.trains else keys, "on a stage that is not trained")

    def request(self, project: Project, labelled: Labelled) -> StageRequest:
        request = StageRequest(labelled.for_training(), self.hardware, self.settings.seed % 2**32, self.origin())
        if base := self.kind.built_on:
            request = replace(request, base=project.stage(base))
        if self.unlabelled:
            files = [file.digest() for file in find_files(self.unlabelled)]
            read = partial(read_pairs, self.unlabelled, project)
            request = replace(request, teaching=[self.settings.teacher or base or "", *files], unlabelled=read)
        return request

    def origin(self) -> list[str]:
        """The arguments with which ``fit`` asks for this stage again."""
        kept = {key: value for key, value in self.settings.given.items() if within(key, upkeep.ORIGIN_KEYS)}
        for key in kept.keys() & {f"stage.{key}" for key in self.kind.path_keys}:
            if kept[key] and names_a_file(str(kept[key])):
                kept[key] = absolute(kept[key])
        if self.unlabelled:
            kept["unlabelled"] = self.unlabelled
        return [f"{key}={as_typed(value)}" for key, value in kept.items()]

    def update(self, project: Project, dataset: Dataset, tracker: Tracker, waiting: Collection[str]) -> None:
        """Train or export the stage if it is out of date. ``fit`` has yet to update the stages in ``waiting``."""
        infos = project.stage_infos()
        if self.name not in infos:
            self.make(project, dataset, tracker)
            return
        stage, request = project.stage(self.name), self.request(project, dataset.labelled)
        teachers = upkeep.retrained_teachers(self.name, infos)
        if reason := self.kind.why_stale(stage, request) or (teachers and f"its teacher {teachers[0]} has changed"):
            say(f"{self.name} is out of date: {reason}.")
            self.make(project, dataset, tracker, waiting)
            return
        info = self.kind.updated(stage.info, request)
        if info.fingerprint != stage.info.fingerprint:
            say(f"{self.name} keeps its weights, and is exported again with the new settings.")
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

        With ``copied``, nothing is trained: the stored weights are installed again under that record.
        """
        folder, labelled = project.out.training(self.name), dataset.labelled
        node = self.hardware.node_rank()
        with project.out.lock(f"stage-{self.name}-{node}", f"training {self.name}"):
            made: Stage | None
            if copied:
                folder /= "export"  # An unfinished training run may lie beside it.
                made = upkeep.copy_unexported(project.stage(self.name), copied, folder / "stage")
            else:
                request = replace(self.request(project, labelled), watch=tracker.curves(self.name))
                if self.settings.teacher and self.unlabelled:
                    arguments = (self.settings.teacher, self.unlabelled, project, labelled, self.name, waiting)
                    request = replace(request, teach=partial(teach, *arguments))
                made = make_stage(self.kind, folder, request, project.runtime)
            if made is None:
                return None
            _, serving = score_held_out(made, labelled, project.runtime)
            stage = project.out.install_stage(made)
            shutil.rmtree(folder)
        dataset.keep()
        project.remember(DATA_FIELDS)
        tracker.stage(stage, serving)
        if serving.pairs_per_second and not self.kind.given:
            precision = "" if serving.precision == OWN_PRECISION else f", in {serving.precision}"
            say(f"{self.name} scores {serving.pairs_per_second:,.0f} pairs a second{precision}.")
        return stage
