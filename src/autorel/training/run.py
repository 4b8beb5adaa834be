"""One training run under Lightning, from a prepared folder. As a module, it is one rank of a distributed run."""

import logging
import os
import pickle
import signal
import sys
import threading
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import SIGTERMException

from autorel.console import progress, say
from autorel.errors import AutorelError
from autorel.models.pretrained import ready_kernels, skip_unread_tokens
from autorel.signals import Stopped, set_handler
from autorel.store import documents
from autorel.training.backbone import load_model, uses_bf16
from autorel.training.batches import Examples, PairDataModule
from autorel.training.dropout import widen_dropout
from autorel.training.module import StageModule
from autorel.training.plan import Outcome, TrainingPlan

MetricsCallback = Callable[[dict[str, float]], None]


class _Progress(lightning.Callback):
    """Reports progress, and keeps the best validation metrics so far, which are saved in each checkpoint."""

    def __init__(self, plan: TrainingPlan) -> None:
        self.plan, self.stack = plan, ExitStack()
        self.best: dict[str, float] = {}

    def on_train_start(self, trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
        self.update = self.stack.enter_context(progress(f"Training {self.plan.recipe.name}", self.plan.steps))

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        self.update(trainer.global_step, f"validation accuracy {self.best['accuracy']:.3f}" if self.best else "")

    def on_validation_end(self, trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
        logged = trainer.callback_metrics.items()
        now = {name.removeprefix("validation/"): float(value) for name, value in logged if "validation/" in name}
        if not self.best or now["accuracy"] > self.best["accuracy"]:
            self.best = now

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict


class _RestoreSigterm(lightning.Callback):
    """Restores our SIGTERM handler. Lightning's exits with status 0, and under DDP waits for the other ranks."""

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, *_: Any) -> None:
        set_handler(signal.SIGTERM, self.handler)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Raise Ctrl-C and SIGTERM as exceptions again, where Lightning has turned them into a silent exit."""
    try:
        yield
    except SIGTERMException:
        raise Stopped(signal.SIGTERM) from None
    except SystemExit as ended:
        if isinstance(ended.__context__, KeyboardInterrupt):
            raise ended.__context__ from None
        raise


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint's tensors and plain values, after verifying its checksums, which torch does not do."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, FileNotFoundError) as error:
        raise AutorelError(
            f"{path} is damaged, or holds objects that are unsafe to load. Remove {path.parent} to train afresh."
        ) from error


class _ResumableCheckpoint(ModelCheckpoint):
    """Saves only where a run can resume exactly: after a whole step, and not between a step and its validation."""

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        done = batch_idx + 1
        if done % trainer.accumulate_grad_batches == 0 and done % trainer.val_check_batch:
            super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)


class _CurveLogger(CSVLogger):
    def __init__(self, folder: Path, on_metrics: MetricsCallback | None) -> None:
        super().__init__(folder, name=None, flush_logs_every_n_steps=50)
        self.on_metrics = on_metrics

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        metrics.pop("epoch", None)  # Always 0, since Lightning is given all epochs as one.
        super().log_metrics(metrics, step)
        if self.on_metrics:
            self.on_metrics({"step": step or 0, **metrics})


def run(folder: Path, on_metrics: MetricsCallback | None = None) -> None:
    """Train or resume, and leave ``best.ckpt`` and ``outcome.json`` in the plan's checkpoint folder."""
    plan = documents.load(TrainingPlan, folder / "plan.json")
    hardware, checkpoints = plan.hardware, Path(plan.checkpoints)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if not plan.distributed:  # Lightning has read a rank from a cluster's variables, and only rank 0 writes files.
        rank_zero_only.rank = 0  # type: ignore[attr-defined]  # Lightning sets it at run time.
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK'] if plan.distributed else 0}" if plan.gpu else "cpu")
    torch.manual_seed(plan.seed)
    model = load_model(plan.recipe, plan.grades, plan.pad, device)
    skip_unread_tokens(model)
    if not plan.gpu:
        widen_dropout(model)
    train, validation = (Examples.load(folder / part) for part in ("train", "validation"))
    data = PairDataModule(train, validation, model.config, plan.recipe.batch_size, plan.steps, plan.seed)

    reporter = _Progress(plan)
    shared: dict[str, Any] = {"dirpath": checkpoints, "enable_version_counter": False}
    best = ModelCheckpoint(
        filename="best",
        monitor="validation/accuracy",
        mode="max",
        save_weights_only=True,
        save_on_train_epoch_end=False,
        **shared,
    )
    every: dict[str, Any] = {"train_time_interval": timedelta(seconds=hardware.checkpoint_seconds)}
    latest = _ResumableCheckpoint(
        filename="latest", **shared, **(every if hardware.checkpoint_seconds else {"every_n_train_steps": 1})
    )
    resumed = checkpoints / "latest.ckpt"
    with warnings.catch_warnings(action="ignore"), ready_kernels(), reporter.stack, _interruptible():
        trainer = lightning.Trainer(
            accelerator="gpu" if plan.gpu else "cpu",
            devices=plan.devices,
            num_nodes=hardware.num_nodes,
            strategy=_strategy(plan),
            plugins=[LightningEnvironment()],
            precision="bf16-mixed" if uses_bf16(plan.recipe, device) else "32-true",
            accumulate_grad_batches=hardware.accumulate_grad_batches,
            max_epochs=1,
            val_check_interval=plan.steps // plan.validations * hardware.accumulate_grad_batches,
            num_sanity_val_steps=0,
            use_distributed_sampler=False,
            logger=_CurveLogger(checkpoints / "logs", on_metrics),
            log_every_n_steps=10,
            callbacks=[_RestoreSigterm(), reporter, best, latest],
            default_root_dir=checkpoints,  # Under SLURM, Lightning looks here for a checkpoint to resume.
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        if resumed.exists():
            read_checkpoint(resumed)
            say(f"Resuming {plan.recipe.name} from its last checkpoint.")
        try:
            module = StageModule(model, plan)
            trainer.fit(module, datamodule=data, ckpt_path=resumed if resumed.exists() else None, weights_only=True)
        except torch.OutOfMemoryError as error:
            raise AutorelError(
                f"Training {plan.recipe.name} ran out of GPU memory. Raise trainer.accumulate_grad_batches, "
                "or set stage.gradient_checkpointing=true or stage.lora.qlora=true."
            ) from error
    if trainer.is_global_zero:
        documents.save(Outcome.of(reporter.best), checkpoints / "outcome.json")


def _strategy(plan: TrainingPlan) -> Any:
    if plan.hardware.strategy == "fsdp":
        # FSDP2. Lightning's FSDPStrategy is FSDP1, which cannot save a model that has frozen weights.
        ranks = plan.devices * plan.hardware.num_nodes
        return ModelParallelStrategy(
            data_parallel_size=ranks, tensor_parallel_size=1, save_distributed_checkpoint=False
        )
    return DDPStrategy() if plan.distributed else "auto"


def _rank(folder: Path) -> None:
    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # The pipe closes when the parent dies, however it dies.
        os._exit(1)

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # The parent reports Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()
    plan = documents.load(TrainingPlan, folder / "plan.json")
    if plan.hardware.num_nodes == 1:  # Ranks find each other through a file, so that no port is opened to the network.
        rank = int(os.environ["LOCAL_RANK"])
        rendezvous = (folder / "rendezvous").resolve().as_uri()
        torch.distributed.init_process_group(
            "nccl" if plan.gpu else "gloo", rendezvous, rank=rank, world_size=plan.devices
        )
    try:
        run(folder)
    except AutorelError as error:
        sys.exit(str(error))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _rank(Path(sys.argv[1]))
