"""Preparing a stage for a back end, at the lowest precision that still agrees with float32 on held-out rows."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import torch

from autorel.console import say
from autorel.data.pairs import Pairs
from autorel.errors import AutorelError
from autorel.models.encoding import PairEncoder
from autorel.models.pretrained import base_of, count_parameters, load_saved, memory_of, require_memory, saved_config
from autorel.scoring.cpu import GRAPH, OnnxBackend
from autorel.scoring.gpu import TorchBackend, visible_gpus
from autorel.store import documents
from autorel.store.stages import Serving, Stage

MAX_LOSS = 0.001
"""The accuracy that an export may be expected to lose, taking float32's probabilities as the truth."""
MAX_SHIFT = 0.025
"""The probability that an export may move between grades, on average."""
CPU = torch.device("cpu")


def agreement(reference: np.ndarray, served: np.ndarray) -> tuple[bool, float]:
    """Whether ``served`` may stand in for ``reference``, and the share of rows on which their grades agree."""
    read = ~np.isnan(reference).any(1)  # An unreadable pair has no answer at any precision.
    reference, served = reference[read], served[read]
    if not read.any() or not np.isfinite(served).all():
        return False, 0.0
    loss = reference.max(1) - reference[np.arange(len(served)), served.argmax(1)]
    close = loss.mean() <= MAX_LOSS and np.abs(reference - served).sum(1).mean() / 2 <= MAX_SHIFT
    return bool(close), float((reference.argmax(1) == served.argmax(1)).mean())


def _probe(stage: Stage, split: str) -> Pairs:
    rows = documents.load_table(stage.probe).filter(pc.field("split") == split)
    return Pairs(rows["query"].to_pylist(), rows["title"].to_pylist())


def prepare_gpu(stage: Stage, encoder: PairEncoder, devices: list[torch.device] | None = None) -> Serving:
    """Choose the precision for a GPU. If float32 does not fit, the reference is bf16 with an unmerged adapter."""
    device, grades = (devices or visible_gpus())[0], len(stage.scale)
    size = count_parameters(saved_config(stage.model, grades))
    require_memory(2.2 * size, device, f"Serving {stage.info.name}", "Use a larger GPU.")
    precisions = ["bf16", *(["bf16-unmerged"] if base_of(stage.model) else [])]
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        precisions = [] if 4.5 * size < memory_of(device) else precisions
    if stage.info.recipe["serve"] == "float32":
        precisions = ["float32"]
    elif 4.5 * size < memory_of(device):
        precisions.append("float32")

    def scored(precision: str) -> np.ndarray:
        return TorchBackend(stage.model, encoder, grades, precision, [device]).score(_probe(stage, "calibration"))

    reference = scored(precisions[-1])
    for precision in precisions[:-1]:
        close, share = agreement(reference, scored(precision))
        if close:
            return Serving(engine="torch", gpu=True, precision=precision, agreement=share)
        say(f"{stage.info.name} is inexact in {precision} ({share:.1%} of grades agree). Trying more precision.")
    return Serving(engine="torch", gpu=True, precision=precisions[-1], agreement=1.0)


def prepare_cpu(stage: Stage, encoder: PairEncoder) -> Serving:
    grades, pairs = len(stage.scale), _probe(stage, "calibration")
    size = count_parameters(saved_config(stage.model, grades))
    require_memory(12 * size, CPU, f"Exporting {stage.info.name} for the CPU", "Serve it on a GPU, with device=gpu.")
    reference = TorchBackend(stage.model, encoder, grades, "float32", [CPU]).score(pairs)
    destination = stage.engine_folder("onnx")
    destination.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        for precision, folder in _exports(stage, encoder, Path(scratch)):
            close, share = agreement(reference, OnnxBackend(folder, encoder, grades).score(pairs))
            if close:
                shutil.rmtree(destination, ignore_errors=True)
                folder.rename(destination)
                return Serving(engine="onnx", precision=precision, agreement=share, checksum=stage.export_checksum())
            say(f"{stage.info.name} is inexact in {precision} ({share:.1%} of grades agree). Trying more precision.")
    raise AutorelError(
        f"{stage.info.name} gives different answers once exported for the CPU. Use device=gpu, or another model."
    )


def _exports(stage: Stage, encoder: PairEncoder, scratch: Path) -> Iterator[tuple[str, Path]]:
    """Export at each precision in turn, fastest first, and yield the precision and its folder."""
    from autorel.models.graphs import float_graph
    from autorel.models.graphs.builder import save_graph
    from autorel.scoring.int8.quantise import Quantiser

    graph = float_graph(load_saved(stage.model, len(stage.scale), torch.float32, CPU), encoder)
    if stage.info.recipe["serve"] != "float32":
        sample = _probe(stage, "train")
        quantiser = Quantiser(graph).fit(encoder.encode(sample.queries, sample.titles), scratch / "ranges" / GRAPH)
        save_graph(quantiser.quantised(), scratch / "int8" / GRAPH)
        yield "int8", scratch / "int8"
        save_graph(quantiser.refine().quantised(by_token=True), scratch / "int8-tokens" / GRAPH)
        yield "int8-tokens", scratch / "int8-tokens"
    save_graph(graph, scratch / "float32" / GRAPH)
    yield "float32", scratch / "float32"
