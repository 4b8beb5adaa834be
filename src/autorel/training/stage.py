"""Fine-tuning one stage, from labelled rows to a folder that is ready to install."""

import csv
import gc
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
from autorel.data.pairs import TITLE_FIELDS, Pairs
from autorel.errors import AutorelError
from autorel.models.encoding import PairEncoder, Tokens
from autorel.models.memory import release_freed_memory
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
from autorel.training.rows import TrainingRows, split_validation
from autorel.training.run import MetricsCallback, read_checkpoint, run
from autorel.training.upkeep import trained_queries

PROBE_ROWS = {"train": 256, "calibration": 512}
MIN_ROWS_TO_CHOOSE = 200
"""With fewer validation rows a taught stage keeps its last weights, since they would pick a checkpoint by chance."""
MAX_UNREADABLE_SHARE = 0.1
"""Low, because an English tokenizer knows enough single characters to get through most Japanese pairs."""


@dataclass(frozen=True)
class TrainingSpec:
    """The settings of one training run.

    ``digests`` come from ``inputs_digests``. ``origin`` holds the command's arguments, which the stage stores.
    ``teachers`` are the stages that it is distilled from.
    """

    recipe: Recipe
    hardware: Hardware
    seed: int
    digests: list[str]
    origin: list[str] = field(default_factory=list)
    teachers: list[Stage] = field(default_factory=list)


def train_stage(
    folder: Path,
    labelled: Labelled,
    spec: TrainingSpec,
    distilled: TrainingRows | None = None,
    on_metrics: MetricsCallback | None = None,
) -> Stage | None:
    """Train a stage in ``folder``, resuming from a checkpoint there if one was made with the same settings.

    ``distilled`` are extra rows labelled by a teacher, and ``on_metrics`` receives the training curves.
    On several nodes, all but the first return None.
    """
    recipe, hardware, seed, inputs = spec.recipe, spec.hardware, spec.seed, spec.digests[0]
    base, teachers = base_digest(recipe.model), {each.info.name: each.info.version for each in spec.teachers}
    gpu, devices = _devices(hardware, recipe)
    node, config = hardware.node_rank(), backbone.load_config(recipe)
    shards = devices * hardware.num_nodes if gpu and hardware.strategy == "fsdp" else 1
    backbone.check_memory(recipe, config, torch.device("cuda:0" if gpu else "cpu"), shards)

    checkpoints = _checkpoint_folder(folder, spec, "".join([base, *teachers.values()]))
    prepared, stage = folder / f"node{node}", Stage(folder / "stage")
    for stale in [prepared, *([stage.folder, *folder.glob("run-*")] if node == 0 else [])]:
        if stale != checkpoints:
            shutil.rmtree(stale, ignore_errors=True)
    tokenizer = backbone.load_tokenizer(recipe, config)
    tokenizer.save_pretrained(prepared / "model")
    encoder = PairEncoder.load(prepared / "model", recipe.max_length)
    train, validation = split_validation(labelled)
    row_sets = [train, distilled] if distilled else [train]
    _require_readable(_tokenise(row_sets, encoder, prepared / "train")[: len(train)], recipe)
    _tokenise([validation], encoder, prepared / "validation")
    pa.default_memory_pool().release_unused()

    rows = sum(map(len, row_sets))
    steps, validations = hardware.schedule(recipe, rows)
    if distilled and len(validation) < MIN_ROWS_TO_CHOOSE:
        validations = 1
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
            if on_metrics:
                _report_curves(checkpoints / "logs", on_metrics)
        else:
            torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
            run(prepared, on_metrics)
            gc.collect()  # Lightning's objects refer to each other, and would keep the model and its optimiser.
            release_freed_memory()
    seconds = time.perf_counter() - began
    if node:
        return None

    outcome = documents.load(Outcome, checkpoints / "outcome.json")
    if outcome.validation["loss"] is None:
        raise AutorelError(f"Training {recipe.name} diverged. Lower stage.lr.")
    measured = {name: value or 0.0 for name, value in outcome.validation.items()}
    measured["commonest_grade"] = majority_accuracy(validation.targets.argmax(1))
    stage.folder.mkdir()
    (prepared / "model").rename(stage.model)
    _save_best(plan, stage.model)
    shutil.copytree(checkpoints / "logs", stage.folder / "logs")
    write_table(_probe(labelled), stage.probe)
    hashes = np.concatenate(
        [trained_queries(spec.teachers), *(each.query_hashes() for each in (*row_sets, validation))]
    )
    write_table(pa.table({"hash": np.unique(hashes)}), stage.trained_on)
    info = StageInfo(
        name=recipe.name,
        kind="trained",
        fingerprint=digest_folder(stage.model, inputs),
        grades=grades,
        recipe=asdict(recipe),
        inputs=inputs,
        origin=spec.origin,
        validation=measured,
        training_seconds=seconds,
        teachers=teachers,
        base=base,
        taught_rows=len(distilled or ()),
    )
    documents.save(info, stage.folder / "stage.json")
    say(
        f"Trained {recipe.name} in {duration(seconds)}: validation accuracy {measured['accuracy']:.3f} "
        f"(the commonest grade gets {measured['commonest_grade']:.3f})."
    )
    return stage


def _checkpoint_folder(folder: Path, spec: TrainingSpec, sources: str) -> Path:
    """The checkpoint folder of an unfinished run that this one can resume, or else a new folder.

    Its name holds the inputs' digest, the gradient accumulation (since a checkpoint counts micro-batches), and a
    digest of ``sources``: the versions of the teachers and local weights. A name without the last also matches.
    """
    endings = [f"-{digest_files([], sources)}", ""] if sources else [""]
    parts = spec.hardware.accumulate_grad_batches
    folders = [folder / f"run-{digest}-{parts}{ending}" for ending in endings for digest in spec.digests]
    return next(filter(Path.exists, folders), folders[0])


def _require_readable(unreadable: np.ndarray, recipe: Recipe) -> None:
    if unreadable.mean() > MAX_UNREADABLE_SHARE:
        advice = "Use stage=multilingual, or" if recipe.name != "multilingual" else "Check encoding=, or use"
        raise AutorelError(
            f"{recipe.name} cannot read {unreadable.mean():.0%} of the training pairs: their query or title is mostly "
            f"unknown to its tokenizer. {advice} a stage.model= that knows their language."
        )


def _tokenise(row_sets: list[TrainingRows], encoder: PairEncoder, folder: Path) -> np.ndarray:
    """Save the rows' tokens and targets, and return which pairs are unreadable."""
    parts = []
    with progress("Tokenising", sum(map(len, row_sets))) as update:
        for chunk in chain.from_iterable(each.chunks() for each in row_sets):
            parts.append(encoder.encode(*chunk))
            update(sum(map(len, parts)), "")
    tokens = Tokens.joined(parts)
    noisy = np.repeat([each.noisy for each in row_sets], list(map(len, row_sets)))
    Examples(tokens, np.vstack([each.targets for each in row_sets]), noisy).save(folder)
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


def _report_curves(logs: Path, on_metrics: MetricsCallback) -> None:
    """Report the curves that the ranks of a distributed run wrote to CSV files."""
    for path in sorted(logs.glob("*/metrics.csv")):
        for row in csv.DictReader(path.read_text().splitlines()):
            on_metrics({key: float(value) for key, value in row.items() if value})


def _save_best(plan: TrainingPlan, folder: Path) -> None:
    """Save the best checkpoint's weights in a newly loaded model, which no DDP, FSDP or QLoRA has altered."""
    weights = read_checkpoint(Path(plan.checkpoints, "best.ckpt"))["state_dict"]
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise AutorelError(f"Training {plan.recipe.name} diverged. Lower stage.lr.")
    model = backbone.load_model(plan.recipe, plan.grades, plan.pad, torch.device("cpu"), to_save=True)
    model.load_state_dict({name.removeprefix("model."): tensor for name, tensor in weights.items()}, strict=False)
    model.save_pretrained(folder, **({"save_embedding_layers": False} if plan.recipe.lora else {}))
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card.


def _probe(labelled: Labelled) -> pa.Table:
    """A sample of pairs for exports: training rows to set the int8 scales, and calibration rows to check them."""
    parts = []
    for split, count in PROBE_ROWS.items():
        rows = labelled.places("train")[::-1] if labelled.pooled and split != "train" else labelled.places(split)
        parts.append(labelled.table.take(np.random.default_rng(0).permutation(rows)[:count]))
    table, splits = pa.concat_tables(parts), np.repeat(list(PROBE_ROWS), list(map(len, parts)))
    pairs = Pairs.stored(table, [TITLE_FIELDS])
    return pa.table({"query": pairs.queries, "title": pairs.products, "split": splits})
