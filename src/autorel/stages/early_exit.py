"""A fine-tuned encoder with exits on its lower layers, where the pairs whose grade is already clear leave."""

import json
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from filelock import FileLock

from autorel.bounds import Count
from autorel.console import duration, say
from autorel.data.labels import Labelled
from autorel.data.pairs import TITLE_FIELDS, Pairs, with_fields
from autorel.data.splits import CALIBRATION, TRAIN
from autorel.errors import AutorelError, require
from autorel.models.encoding import PairEncoder
from autorel.models.memory import free_memory
from autorel.routing.early_exit import ExitRule
from autorel.scoring.exits import ExitBackend, part_path
from autorel.stages.finetuned import FineTunedStage
from autorel.stages.kind import StageKind, StageRequest, digest, kind_of
from autorel.stages.runtime import Runtime
from autorel.store import documents
from autorel.store.cascades import Cascade
from autorel.store.stages import Serving, Stage, StageInfo, digest_files, digest_folder
from autorel.tables.text import query_hashes
from autorel.tables.writing import write_table
from autorel.training.pairings import made_up_pairs
from autorel.training.upkeep import leaked_query

ENCODERS = ("bert", "roberta", "xlm-roberta")
EXITS = 4
PAIRS_FOR_EACH_LABEL = 15
"""With `default_tokens`, this keeps teaching no longer than fine-tuning."""
MAX_SOURCE_PAIRS = 200_000
MAX_UNSEEN_PAIRS = 20_000
ATTENTION_WORK, EXIT_WORK, LAST_LAYER_WORK, FIXED_WORK = 0.38, 0.08, 0.17, 0.25
"""In layers, as measured for minilm on a CPU. The last layer runs for one token, and tokenising is a fixed cost."""


def layers_of(stage: Stage) -> int:
    """The number of a stage's layers, or 0 if it is not an encoder that can take exits."""
    kind, path = kind_of(stage), stage.model / "config.json"
    if not isinstance(kind, FineTunedStage) or kind.lora:
        return 0
    config = json.loads(path.read_bytes())
    return config["num_hidden_layers"] if config["model_type"] in ENCODERS and config["hidden_act"] == "gelu" else 0


@dataclass(frozen=True)
class EarlyExitStage(StageKind):
    """Its folder holds a copy of the ``teacher`` stage, so it keeps its answers when that is trained again.

    `make` sets the fields after ``pairs``. ``depths`` has the number of layers before each exit, in which a half
    stands for a layer's attention without its feed-forward part.
    """

    name: str
    teacher: str
    pairs: Count | None
    depths: tuple[float, ...] = ()
    layers: int = 0
    boundaries: bool = False

    trains = True
    warm_up_rows = 256

    @property
    def built_on(self) -> str:
        return self.teacher

    @property
    def reads(self) -> Sequence[str]:
        return (TITLE_FIELDS,) if self.boundaries else ()

    @property
    def work(self) -> np.ndarray:
        """The work of a pair that leaves at each exit, and then of one that does not, as a share of the teacher's."""
        whole = self.layers - 1 + LAST_LAYER_WORK
        exits = np.minimum(np.arange(len(self.depths) + 1) + 1, len(self.depths))
        done = [int(depth) + ATTENTION_WORK * (depth % 1 > 0) for depth in self.depths]
        return (np.array([*done, whole]) + EXIT_WORK * exits + FIXED_WORK) / (whole + FIXED_WORK)

    def digests(self, request: StageRequest, stored: Stage | None = None) -> list[str]:
        assert request.base
        limits = [request.hardware.max_steps, self.pairs]
        return [digest(self.name, request.base.info.fingerprint, limits, request.seed, request.teaching)]

    def why_stale(self, stage: Stage, request: StageRequest) -> str | None:
        if super().why_stale(stage, request):
            return f"its settings or {self.teacher} have changed"
        if leaked_query([stage], request.labelled) is not None:
            return "it learnt from queries that are now held out"
        try:
            stage.check_model()
            _base(stage).check_model()
        except AutorelError:
            return "its stored model is damaged"
        return None

    def make(self, folder: Path, request: StageRequest) -> Stage | None:
        require("torch", "train", "Training")
        from autorel.models.exits import save_exits
        from autorel.scoring.cpu import GRAPH, usable_cores
        from autorel.training.exits import BATCH_SIZE, default_tokens, teach_exits, tokenise

        teacher, labelled = request.base, request.labelled
        assert teacher
        if (layers := layers_of(teacher)) < 2:
            raise AutorelError(
                f"{self.teacher} cannot take exits. They need a BERT or RoBERTa of two layers or more, without LoRA."
            )
        if labelled.pooled:
            raise AutorelError(f"There are too few labels to certify early exits. Use stages=[{self.teacher}].")
        if request.hardware.node_rank():
            return None
        made = Stage(folder / "stage")
        shutil.rmtree(made.folder, ignore_errors=True)
        Runtime("cpu").prepare(teacher)
        shutil.copytree(teacher.folder, _base(made).folder, ignore=shutil.ignore_patterns("logs", ".*"))

        depths = _depths(layers)
        settings = replace(self, depths=depths, layers=layers, boundaries=TITLE_FIELDS in kind_of(teacher).reads)
        given = request.unlabelled(settings.reads) if request.unlabelled else Pairs([], []).select(settings.reads)
        real, unseen = _divide(given, labelled, teacher, request.seed)
        train = labelled.places("train")
        sample = np.sort(np.random.default_rng(0).permutation(train)[:MAX_SOURCE_PAIRS])
        own = Pairs.stored(labelled.table.take(sample), settings.reads)
        sources = [*zip(own.queries, own.products, strict=True), *real]
        count = self.pairs or PAIRS_FOR_EACH_LABEL * len(train) + len(real)
        count = min(count, (request.hardware.max_steps or count) * BATCH_SIZE)
        # The teacher has memorised its own training pairs, so they are only a small part of the lesson.
        stream = chain(
            real, Random(0).sample(sources, min(len(own), count // 10)), made_up_pairs(sources, request.seed)
        )
        tokens = tokenise(stream, _encoder(made), count, np.inf if self.pairs else default_tokens())

        own_share = (
            f", {min(len(real), len(tokens)):,} of them from unlabelled=" if real else " made from the training text"
        )
        say(f"Teaching {self.name} on {len(tokens):,} pairs{own_share}.")
        began, graph = time.process_time(), _base(made).engine_folder("onnx") / GRAPH
        exits = teach_exits(graph, depths, tokens, len(labelled.scale), request.seed, f"Teaching {self.name}")
        save_exits(exits, _exits(made))
        hashes = np.union1d(teacher.trained_queries(), query_hashes(list({query for query, _ in sources})))
        write_table(pa.table({"hash": hashes}), made.trained_on)
        if len(unseen):
            table = pa.table({"query": unseen.queries, "title": unseen.titles})
            write_table(with_fields(table, unseen.fields), _unseen(made))
        inputs = self.digests(request)[0]
        info = StageInfo(
            name=self.name,
            kind="early_exit",
            fingerprint=digest_folder(made.model, inputs),
            grades=teacher.info.grades,
            recipe=settings.stored_settings(),
            inputs=inputs,
            origin=request.origin,
            training_seconds=(time.process_time() - began) / usable_cores(),  # As a stage's speed is counted.
            teachers={self.teacher: teacher.info.version},
        )
        documents.save(info, made.folder / "stage.json")
        say(f"Taught {self.name} in {duration(info.training_seconds)} of the cores' time.")
        return made

    def prepare(self, stage: Stage, runtime: Runtime) -> Serving:
        """It is served in its teacher's precision. On a CPU, that is from the teacher's export, cut into parts."""
        if runtime.on_gpu():
            stage.check_model()
            base = runtime.prepare(_base(stage))
            return stage.serving("torch") or msgspec.structs.replace(base, pairs_per_second=None)
        if not (serving := stage.serving("onnx")):
            with FileLock(stage.folder / ".export.lock"):
                serving = stage.serving("onnx") or self._export(stage, runtime)
        if serving.checksum != self._checksum(stage):
            raise AutorelError(
                f"{stage.engine_folder('onnx')} is damaged: it is not the export that was calibrated. "
                "Restore it from a copy, or remove that folder, and autorel exports the stage again."
            )
        return serving

    def _export(self, stage: Stage, runtime: Runtime) -> Serving:
        stage.check_model()
        require("torch", "train", f"Exporting {self.name} for this machine, which is done once,")
        from autorel.models.exits import load_exits
        from autorel.scoring.cpu import GRAPH
        from autorel.scoring.exit_export import save_parts

        base, whole = runtime.prepare(_base(stage)), _base(stage).engine_folder("onnx")
        save_parts(whole / GRAPH, self.depths, load_exits(_exits(stage)), stage.engine_folder("onnx"))
        serving = msgspec.structs.replace(base, pairs_per_second=None, checksum=self._checksum(stage))
        stage.save_serving(serving)
        shutil.rmtree(whole)  # The parts hold the same weights.
        return serving

    def _parts(self, stage: Stage) -> list[Path]:
        return [part_path(stage.engine_folder("onnx"), index) for index in range(len(self.depths) + 1)]

    def _checksum(self, stage: Stage) -> str:
        return digest_files([*self._parts(stage), _base(stage).model / "tokenizer.json"])

    def has_room(self, stage: Stage, runtime: Runtime) -> bool:
        if runtime.on_gpu():
            return kind_of(_base(stage)).has_room(_base(stage), runtime)
        return 2 * sum(path.stat().st_size for path in self._parts(stage) if path.exists()) < free_memory()

    def open(self, stage: Stage, runtime: Runtime) -> ExitBackend:
        serving, encoder, grades = self.prepare(stage, runtime), _encoder(stage), len(stage.scale)
        if runtime.on_gpu():
            from autorel.scoring.gpu import visible_gpus
            from autorel.scoring.gpu_exits import TorchExitBackend

            model, devices = _base(stage).model, visible_gpus()[: runtime.workers]
            return TorchExitBackend(model, _exits(stage), self.depths, encoder, grades, serving.precision, devices)
        from autorel.scoring.cpu_exits import OnnxExitBackend

        return OnnxExitBackend(stage.engine_folder("onnx"), len(self.depths), encoder, grades, runtime.workers)

    def open_in(self, cascade: Cascade, index: int, stage: Stage, runtime: Runtime) -> ExitBackend:
        scorer = self.open(stage, runtime)
        if exits := cascade.early_exits:
            scorer.rule, scorer.marks_whole = ExitRule.serving(cascade.routing.combiner, index, exits.margin), True
        return scorer

    def unseen_pairs(self, stage: Stage, labelled: Labelled) -> Pairs:
        """Real pairs without labels, whose queries shaped neither it nor its teacher, and are not test queries."""
        if not _unseen(stage).exists():
            return Pairs([], []).select(self.reads)
        pairs = Pairs.stored(documents.load_table(_unseen(stage)), self.reads)
        return pairs.take(np.flatnonzero(labelled.splits_of(list(pairs.queries)) == CALIBRATION))

    def outputs(self, stage: Stage, runtime: Runtime, pairs: Pairs, purpose: str) -> np.ndarray:
        """`ExitBackend.outputs`, kept under the name ``purpose`` so that tuning again scores nothing."""
        if not len(pairs):
            return np.zeros((len(self.depths) + 1, 0, len(stage.scale) + 1))
        serving = self.prepare(stage, runtime)
        path = stage.engine_folder(serving.engine) / f"{purpose}.parquet"
        key = {b"pairs": digest(serving.precision, pairs.queries, pairs.products).encode()}
        if not path.exists() or (table := documents.load_table(path)).schema.metadata != key:
            table = pa.table({"output": self.open(stage, runtime).outputs(pairs).ravel()}, metadata=key)
            write_table(table, path)
        return table["output"].to_numpy().reshape(len(self.depths) + 1, len(pairs), len(stage.scale) + 1)


def _depths(layers: int) -> tuple[float, ...]:
    """Where the exits go. One that follows a layer's attention is about as good as one that follows the whole layer.

    The last layer gets none, since it runs for one token only.
    """
    before = {min(round(layers * (index + 1) / (EXITS + 2)), layers - 2) for index in range(EXITS)}
    return tuple(count + 0.5 for count in sorted(before))


def _divide(pairs: Pairs, labelled: Labelled, teacher: Stage, seed: int) -> tuple[list[Any], Pairs]:
    """The user's pairs that can teach, in random order, and those that are kept to certify the exits."""
    pairs = pairs.take(list({pair[:2]: row for row, pair in enumerate(pairs) if all(pair[:2])}.values()))
    splits, hashes = labelled.splits_of(list(pairs.queries)), query_hashes(list(pairs.queries))
    teaching = pairs.take(np.random.default_rng(seed).permutation(np.flatnonzero(splits == TRAIN))[:MAX_SOURCE_PAIRS])
    unseen = np.flatnonzero((splits == CALIBRATION) & ~np.isin(hashes, teacher.trained_queries()))
    whole_queries = unseen[np.argsort(hashes[unseen], kind="stable")]
    return list(zip(teaching.queries, teaching.products, strict=True)), pairs.take(whole_queries[:MAX_UNSEEN_PAIRS])


def _base(stage: Stage) -> Stage:
    return Stage(stage.folder / "teacher")


def _exits(stage: Stage) -> Path:
    return stage.model / "exits.safetensors"


def _unseen(stage: Stage) -> Path:
    return stage.folder / "unseen.parquet"


def _encoder(stage: Stage) -> PairEncoder:
    return PairEncoder.load(_base(stage).model, _base(stage).info.recipe["max_length"])
