"""Fine-tuning one stage, from labelled rows to a folder that is ready to install."""

import csv
import shutil
import time
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from autorel.console import duration, progress, say
from autorel.data.labels import Labelled
from autorel.errors import AutorelError
from autorel.models.encoding import PairEncoder, Tokens
from autorel.routing.skill import majority_accuracy
from autorel.scoring.cpu import usable_cores
from autorel.store import documents
from autorel.store.stages import Stage, StageInfo, base_digest, digest_files, digest_folder
from autorel.tables.writing import write_table
from autorel.training import backbone
from autorel.training.batches import Examples
from autorel.training.launch import launch
from autorel.training.plan import Outcome, TrainingPlan
from autorel.training.recipe import Hardware, Recipe
from autorel.training.rows import TrainingRows, split_lessons
from autorel.training.run import Watch, read_checkpoint, run
from autorel.training.upkeep import trained_queries

PROBE_ROWS = {"train": 256, "calibration": 512}
MAX_UNREADABLE_SHARE = 0.1
"""Low, because an English tokenizer knows enough single characters to get through most Japanese pairs."""


@dataclass(frozen=True)
class Request:
    """What to train.

    ``digests`` are those of ``inputs_digests``, ``origin`` has the arguments that asked for the stage, and
    ``teachers`` the stages whose answers it learns from.
    """

    recipe: Recipe
    hardware: Hardware
    seed: int
    digests: list[str]
    origin: list[str] = field(default_factory=list)
    teachers: list[Stage] = field(default_factory=list)


def train_stage(
    folder: Path, labelled: Labelled, request: Request, taught: TrainingRows | None = None, watch: Watch | None = None
) -> Stage | None:
    """Train in ``folder``, resuming from a checkpoint there that was made for the same request.

    ``taught`` are a teacher's further rows, and ``watch`` gets the curves. Only the first node gets a result.
    """
    recipe, hardware, seed, inputs = request.recipe, request.hardware, request.seed, request.digests[0]
    base, teachers = base_digest(recipe.model), {stage.info.name: stage.info.version for stage in request.teachers}
    gpu, devices = _devices(hardware, recipe)
    node, config = hardware.node_rank(), backbone.load_config(recipe)
    shards = devices * hardware.num_nodes if gpu and hardware.strategy == "fsdp" else 1
    backbone.check_memory(recipe, config, torch.device("cuda:0" if gpu else "cpu"), shards)

    checkpoints = _checkpoint_folder(folder, request, "".join([base, *teachers.values()]))
    prepared, made = folder / f"node{node}", Stage(folder / "stage")
    for stale in [prepared, *([made.folder, *folder.glob("run-*")] if node == 0 else [])]:
        if stale != checkpoints:
            shutil.rmtree(stale, ignore_errors=True)
    tokenizer = backbone.load_tokenizer(recipe, config)
    tokenizer.save_pretrained(prepared / "model")
    encoder = PairEncoder.load(prepared / "model", recipe.max_length)
    train, validation = split_lessons(labelled)
    lessons = [train, taught] if taught else [train]
    _require_readable(_tokenise(lessons, encoder, prepared / "train")[: len(train)], recipe)
    _tokenise([validation], encoder, prepared / "validation")
    pa.default_memory_pool().release_unused()

    rows = sum(map(len, lessons))
    steps, validations = hardware.schedule(recipe, rows)
    grades = list(labelled.scale.names)
    plan = TrainingPlan(
        recipe=recipe,
        hardware=hardware,
        seed=seed,
        grades=grades,
        pad=tokenizer.pad_token_id,
        steps=steps,
        validations=validations,
        gpu=gpu,
        devices=devices,
        checkpoints=str(checkpoints.resolve()),
    )
    documents.save(plan, prepared / "plan.json")
    say(f"Training {recipe.name} on {rows:,} pairs for {steps:,} steps, on the {'GPU' if gpu else 'CPU'}.")
    began = time.perf_counter()
    if not (checkpoints / "outcome.json").exists():
        if plan.distributed:
            launch(prepared, plan)
            if watch:
                _replay(checkpoints / "logs", watch)
        else:
            torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
            run(prepared, watch)
    seconds = time.perf_counter() - began
    if node:
        return None

    outcome = documents.load(Outcome, checkpoints / "outcome.json")
    if outcome.validation["loss"] is None:
        raise AutorelError(f"Training {recipe.name} diverged. Lower stage.lr.")
    measured = {name: value or 0.0 for name, value in outcome.validation.items()}
    measured["commonest_grade"] = majority_accuracy(validation.targets.argmax(1))
    made.folder.mkdir()
    (prepared / "model").rename(made.model)
    _save_best(plan, made.model)
    shutil.copytree(checkpoints / "logs", made.folder / "logs")
    write_table(_probe(labelled), made.probe)
    hashes = np.concatenate(
        [trained_queries(request.teachers), *(lesson.query_hashes() for lesson in (*lessons, validation))]
    )
    write_table(pa.table({"hash": np.unique(hashes)}), made.trained_on)
    info = StageInfo(
        name=recipe.name,
        kind="trained",
        fingerprint=digest_folder(made.model, inputs),
        grades=grades,
        recipe=asdict(recipe),
        inputs=inputs,
        origin=request.origin,
        validation=measured,
        training_seconds=seconds,
        teachers=teachers,
        base=base,
    )
    documents.save(info, made.folder / "stage.json")
    say(
        f"Trained {recipe.name} in {duration(seconds)}: validation accuracy {measured['accuracy']:.3f} "
        f"(the commonest grade gets {measured['commonest_grade']:.3f})."
    )
    return made


def _checkpoint_folder(folder: Path, request: Request, sources: str) -> Path:
    """That of an unfinished run which this one can continue, or else a new one.

    A checkpoint counts batches, so it suits only the same accumulation. ``sources`` stands for the teachers and the
    local weights; a folder whose name does not record them is taken to have had the same.
    """
    endings = [f"-{digest_files([], sources)}", ""] if sources else [""]
    parts = request.hardware.accumulate_grad_batches
    folders = [folder / f"run-{digest}-{parts}{ending}" for ending in endings for digest in request.digests]
    return next(filter(Path.exists, folders), folders[0])


def _require_readable(unreadable: np.ndarray, recipe: Recipe) -> None:
    if unreadable.mean() > MAX_UNREADABLE_SHARE:
        advice = "Use stage=multilingual, or" if recipe.name != "multilingual" else "Check encoding=, or use"
        raise AutorelError(
            f"{recipe.name} cannot read {unreadable.mean():.0%} of the training pairs: their query or title is mostly "
            f"unknown to its tokenizer. {advice} a stage.model= that knows their language."
        )


def _tokenise(lessons: list[TrainingRows], encoder: PairEncoder, folder: Path) -> np.ndarray:
    """Save the lessons' tokens and targets, and return which pairs are unreadable."""
    parts = []
    with progress("Tokenising", sum(map(len, lessons))) as update:
        for slab in chain.from_iterable(lesson.slabs() for lesson in lessons):
            parts.append(encoder.encode(*slab))
            update(sum(map(len, parts)), "")
    tokens = Tokens.joined(parts)
    Examples(tokens, np.vstack([lesson.targets for lesson in lessons])).save(folder)
    if tokens.cut:
        say(f"{tokens.cut:,} {folder.name} pairs are cut to stage.max_length={encoder.max_length} tokens.")
    return tokens.unreadable


def _devices(hardware: Hardware, recipe: Recipe) -> tuple[bool, int]:
    gpus = 0 if hardware.accelerator == "cpu" else torch.cuda.device_count()
    if not gpus and hardware.accelerator == "gpu":
        raise AutorelError("trainer=gpu needs a CUDA GPU, and this machine has none. Use trainer=cpu.")
    if hardware.strategy == "fsdp" and recipe.lora and recipe.lora.qlora:
        raise AutorelError(
            "4-bit weights are not sharded. Use stage.lora.qlora=true with trainer=ddp, or trainer=fsdp alone."
        )
    devices = (gpus or 2) if hardware.devices == "auto" else hardware.devices
    if gpus and devices > gpus:
        raise AutorelError(f"trainer.devices={devices}, but this machine has {gpus} GPUs.")
    return bool(gpus), devices


def _replay(logs: Path, watch: Watch) -> None:
    """Pass on the curves that another process wrote."""
    for path in sorted(logs.glob("*/metrics.csv")):
        for row in csv.DictReader(path.read_text().splitlines()):
            watch({key: float(value) for key, value in row.items() if value})


def _save_best(plan: TrainingPlan, folder: Path) -> None:
    """The best checkpoint's weights in a fresh model, free of whatever wrapped, sharded or quantised it."""
    weights = read_checkpoint(Path(plan.checkpoints, "best.ckpt"))["state_dict"]
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise AutorelError(f"Training {plan.recipe.name} diverged. Lower stage.lr.")
    model = backbone.load_model(plan.recipe, plan.grades, plan.pad, torch.device("cpu"), to_save=True)
    model.load_state_dict({name.removeprefix("model."): tensor for name, tensor in weights.items()}, strict=False)
    model.save_pretrained(folder, **({"save_embedding_layers": False} if plan.recipe.lora else {}))
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card.


def _probe(labelled: Labelled) -> pa.Table:
    parts = []
    for split, count in PROBE_ROWS.items():
        rows = labelled.places(split)
        parts.append(labelled.table.take(np.random.default_rng(0).permutation(rows)[:count]))
    return pa.concat_tables(parts).select(["query", "title", "split"])
