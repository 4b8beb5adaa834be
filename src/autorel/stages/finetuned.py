"""A fine-tuned cross-encoder or decoder, served by ONNX Runtime on a CPU and by torch on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from filelock import FileLock

from autorel.console import say
from autorel.data.pairs import TITLE_FIELDS
from autorel.errors import AutorelError, require
from autorel.models.encoding import PairEncoder
from autorel.models.memory import free_memory
from autorel.scoring.integrity import check_export
from autorel.scoring.scorer import Scorer
from autorel.settings.values import user_path
from autorel.stages.kind import StageKind, StageRequest
from autorel.stages.runtime import Runtime
from autorel.store.stages import Serving, Stage, StageInfo, base_digest, digest_files
from autorel.training.recipe import SAME_WEIGHTS, Recipe
from autorel.training.rows import inputs_digests
from autorel.training.upkeep import leaked_query, stored_keys


@dataclass(frozen=True)
class FineTunedStage(Recipe, StageKind):
    trains = True
    path_keys = ("model",)
    warm_up_rows = 256

    @property
    def reads(self) -> Sequence[str]:
        return (TITLE_FIELDS,) if self.boundaries else ()

    def digests(self, request: StageRequest, stored: Stage | None = None) -> list[str]:
        folder = user_path(self.model)
        spellings = [str(folder.absolute())] if folder.is_dir() else []
        if stored and (typed := stored.info.recipe.get("model")):  # It may be another path to the same folder.
            given_then = stored_keys(stored).get("stage.model", typed)
            if isinstance(given_then, str) and user_path(given_then).resolve() == folder.resolve():
                spellings.append(typed)
        older = not stored or "boundaries" not in stored.info.recipe  # Format 1's stages and checkpoints still count.
        return inputs_digests(
            request.labelled, self, request.hardware, request.seed, request.teaching, spellings, older
        )

    def why_stale(self, stage: Stage, request: StageRequest) -> str | None:
        if super().why_stale(stage, request):
            return "its settings or training rows have changed"
        if stage.info.base and base_digest(self.model) not in ("", stage.info.base):
            return "the weights in its stage.model folder have changed"
        if leaked_query([stage], request.labelled) is not None:
            return "it learnt from queries that are now held out"
        try:
            stage.check_model()
        except AutorelError:
            return "its stored model is damaged"
        return None

    def updated(self, info: StageInfo, request: StageRequest) -> StageInfo:
        settings = {key: getattr(self, key) for key in SAME_WEIGHTS}
        if settings.items() <= info.recipe.items():
            return info
        changed = msgspec.structs.replace(info, recipe=info.recipe | settings, origin=request.origin)
        if self.serve != info.recipe["serve"]:
            changed.trained_as, changed.fingerprint = info.version, digest_files([], info.version + self.serve)
        return changed

    def make(self, folder: Path, request: StageRequest) -> Stage | None:
        require("lightning", "train", "Training")
        from autorel.training.stage import TrainingSpec, train_stage

        taught, teachers = request.teach() if request.teach else (None, [])
        recipe = replace(self, boundaries=request.labelled.has_title_fields)
        training = TrainingSpec(recipe, request.hardware, request.seed, self.digests(request), request.origin, teachers)
        return train_stage(folder, request.labelled, training, taught, request.watch)

    def prepare(self, stage: Stage, runtime: Runtime) -> Serving:
        """The stage is exported the first time that a back end needs it. Damaged files are refused."""
        gpu = runtime.on_gpu()
        backend = "torch" if gpu else "onnx"
        if gpu:
            stage.check_model()
        if not (serving := stage.serving(backend)):
            with FileLock(stage.folder / ".export.lock"):
                serving = stage.serving(backend) or self._export(stage, gpu)
                stage.save_serving(serving)
        return serving if gpu else check_export(stage, serving)

    def _export(self, stage: Stage, gpu: bool) -> Serving:
        stage.check_model()
        require("torch", "train", f"Exporting {self.name} for this machine, which is done once,")
        from autorel.scoring.export import prepare_cpu, prepare_gpu

        say(f"Preparing {self.name} for the {'GPU' if gpu else 'CPU'}.")
        return (prepare_gpu if gpu else prepare_cpu)(stage, PairEncoder.load(stage.model, self.max_length))

    def has_room(self, stage: Stage, runtime: Runtime) -> bool:
        if runtime.on_gpu():
            from autorel.scoring.gpu import fits

            return fits(stage.model, len(stage.scale), self.prepare(stage, runtime).precision)
        # ONNX Runtime repacks the weights, and holds them twice while it does.
        return 2 * sum(path.stat().st_size for path in stage.engine_folder("onnx").glob("*")) < free_memory()

    def open(self, stage: Stage, runtime: Runtime) -> Scorer:
        serving, grades = self.prepare(stage, runtime), len(stage.scale)
        encoder = PairEncoder.load(stage.model, self.max_length)
        if runtime.on_gpu():
            from autorel.scoring.gpu import TorchBackend, visible_gpus

            return TorchBackend(stage.model, encoder, grades, serving.precision, visible_gpus()[: runtime.workers])
        from autorel.scoring.cpu import OnnxBackend

        return OnnxBackend(stage.engine_folder("onnx"), encoder, grades, runtime.workers)
