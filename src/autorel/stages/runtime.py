"""From a stored stage to a scorer on this machine."""

import ctypes
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from autorel.console import say
from autorel.errors import AutorelError, require
from autorel.models.encoding import PairEncoder
from autorel.models.memory import free_memory
from autorel.scoring.integrity import check_export
from autorel.scoring.prompted.budget import Budget
from autorel.scoring.scorer import Scorer
from autorel.store.stages import Serving, Stage


def has_gpu() -> bool:
    try:  # Without NVIDIA's driver there is no need to import torch.
        ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "windll") else "libcuda.so.1")
    except OSError:
        return False
    if find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


@dataclass(frozen=True)
class Runtime:
    """Where and how stages run. ``cache`` holds a paid service's answers, and ``max_dollars`` replaces its cap."""

    device: str = "auto"
    cache: Path | None = None
    workers: int | None = None
    max_dollars: float | None = None
    _budgets: dict[str, Budget] = field(default_factory=dict, init=False, compare=False)

    def on_gpu(self) -> bool:
        if self.device not in ("auto", "cpu", "gpu"):
            raise AutorelError(f"device={self.device} must be auto, cpu or gpu.")
        if self.device == "gpu" and not has_gpu():
            raise AutorelError("device=gpu needs a CUDA GPU and the [train] extra, and this machine lacks one of them.")
        return self.device != "cpu" and has_gpu()

    def engine(self, stage: Stage) -> str:
        if stage.info.kind == "prompted":
            return "prompted"
        return "torch" if self.on_gpu() else "onnx"

    def prepare(self, stage: Stage) -> Serving:
        """The stage's serving on this machine's engine, exported the first time. Damaged files are refused."""
        engine = self.engine(stage)
        if engine == "torch":
            stage.check_model()
        if not (serving := stage.serving(engine)):
            with FileLock(stage.folder / ".export.lock"):
                serving = stage.serving(engine) or self._export(stage, engine)
                stage.save_serving(serving)
        return check_export(stage, serving) if engine == "onnx" else serving

    def _export(self, stage: Stage, engine: str) -> Serving:
        if engine == "prompted":
            return Serving(engine=engine, precision="own", gpu=not stage.info.recipe["url"] and self.on_gpu())
        stage.check_model()
        require("torch", "train", f"Exporting {stage.info.name} for this machine, which is done once,")
        from autorel.scoring.export import prepare_cpu, prepare_gpu

        say(f"Preparing {stage.info.name} for the {'GPU' if engine == 'torch' else 'CPU'}.")
        return (prepare_gpu if engine == "torch" else prepare_cpu)(stage, _encoder(stage))

    def open(self, stage: Stage) -> Scorer:
        serving, grades = self.prepare(stage), len(stage.scale)
        if serving.engine == "prompted":
            return self._open_prompted(stage)
        if serving.engine == "torch":
            from autorel.scoring.gpu import TorchBackend, visible_gpus

            return TorchBackend(stage.model, _encoder(stage), grades, serving.precision, visible_gpus()[: self.workers])
        from autorel.scoring.cpu import OnnxBackend

        return OnnxBackend(stage.engine_folder("onnx"), _encoder(stage), grades, self.workers)

    def _open_prompted(self, stage: Stage) -> Scorer:
        from autorel.scoring.prompted.rubric import read_prompted

        recipe, prompt = read_prompted(stage)
        if recipe.url:
            from autorel.scoring.prompted.remote import RemotePromptScorer

            fresh = Budget(recipe.max_dollars if self.max_dollars is None else self.max_dollars)
            payer = recipe.name if self.max_dollars is None else ""  # A command's cap covers all its stages together.
            return RemotePromptScorer(recipe, prompt, self.cache, self._budgets.setdefault(payer, fresh))
        require("torch", "train", "A local prompted model")
        from autorel.scoring.prompted.local import LocalPromptScorer

        return LocalPromptScorer(recipe, prompt, self.on_gpu(), self.workers)

    def has_room(self, stage: Stage) -> bool:
        """Whether the stage fits beside whatever is loaded now."""
        engine = self.engine(stage)
        if engine == "torch":
            from autorel.scoring.gpu import fits

            return fits(stage.model, len(stage.scale), self.prepare(stage).precision)
        # ONNX Runtime repacks the weights, and holds them twice while it does.
        return 2 * sum(path.stat().st_size for path in stage.engine_folder(engine).glob("*")) < free_memory()


def _encoder(stage: Stage) -> PairEncoder:
    return PairEncoder.load(stage.model, stage.info.recipe["max_length"])
