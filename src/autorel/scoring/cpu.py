"""The CPU back end: ONNX Runtime, with one single-threaded worker a core."""

import time
from pathlib import Path

import numpy as np
import onnxruntime

from autorel.models.encoding import PairEncoder, Tokens
from autorel.models.sharing import in_token_order, padded_lengths, shared_inputs
from autorel.scoring.backend import Backend, plan_batches
from autorel.store.documents import damaged

GRAPH = "model.onnx"
CACHED_VALUES = 120_000
"""About how many hidden values a batch holds, so that a layer's work stays in one core's cache."""
MIN_TOKENS = 256
SHARING_TOKENS = 640
"""A decoder's batch is larger, so that more of its pairs share a query."""


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    from joblib import cpu_count

    return cpu_count()


def open_session(graph: Path | bytes, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # The graphs are already fused as wanted, and the optimiser's SkipLayerNormalization is eight times slower.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # It would keep a plan for every batch shape.
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no other base.
        if isinstance(graph, bytes):
            raise
        raise damaged(graph.parent, str(error).splitlines()[0]) from error


def shares_tokens(session: onnxruntime.InferenceSession) -> bool:
    """Whether the graph takes `shared_inputs`."""
    return any(input.name == "layout" for input in session.get_inputs())


def feed(session: onnxruntime.InferenceSession, tokens: Tokens, rows: np.ndarray) -> dict[str, np.ndarray]:
    if shares_tokens(session):
        return shared_inputs(tokens, rows)
    batch = tokens.batch(rows)
    return {input.name: getattr(batch, input.name) for input in session.get_inputs()}


class OnnxBackend(Backend):
    def __init__(self, path: Path, encoder: PairEncoder, grades: int, workers: int | None = None) -> None:
        """``path`` is a graph, or the folder of an export."""
        self.session = open_session(path if path.suffix == ".onnx" else path / GRAPH)
        width = int(self.session.get_modelmeta().custom_metadata_map["width"])
        budget = SHARING_TOKENS if shares_tokens(self.session) else max(MIN_TOKENS, CACHED_VALUES // width)
        super().__init__(encoder, grades, workers or usable_cores(), budget, pad=False)

    def clock(self) -> float:
        """CPU time for each worker, so that another busy process does not inflate a stage's cost."""
        return time.process_time() / self.workers

    def batches(self, tokens: Tokens, rows: np.ndarray) -> list[np.ndarray]:
        if not shares_tokens(self.session):
            return super().batches(tokens, rows)
        rows = in_token_order(tokens, rows)
        return [rows[batch] for batch in plan_batches(padded_lengths(tokens.lengths[rows]), self.budget, pad=False)]

    def logits(self, tokens: Tokens, rows: np.ndarray) -> np.ndarray:
        return self.session.run(None, feed(self.session, tokens, rows))[0]
