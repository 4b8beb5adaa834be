"""Cutting an encoder's export into parts that each end in an exit. The encoder's own nodes stay as they are."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from autorel.models.exits import FEATURES, POOLS, Exit
from autorel.models.graphs.builder import Builder
from autorel.scoring.exits import part_path
from autorel.scoring.int8.weights import weight_steps

HEADROOM = 1.2
"""New text may reach further than the pairs that taught an exit."""


def with_hidden_states(graph: Path, depths: Sequence[float]) -> bytes:
    """The export, with the hidden states after these numbers of layers as further outputs."""
    model = onnx.load(graph)
    model.graph.output.extend(_floats(model.graph.node[end - 1].output[0]) for end in _ends(model, depths))
    return model.SerializeToString()


def save_parts(graph: Path, depths: Sequence[float], exits: Any, folder: Path) -> None:
    """Each part but the last gives its hidden states and its exit's output. The last gives the logits."""
    model = onnx.load(graph)
    nodes, ends = list(model.graph.node), _ends(model, depths)
    quantised = any(node.op_type == "MatMulIntegerToFloat" for node in nodes)
    inputs = list(model.graph.input)
    folder.mkdir(parents=True, exist_ok=True)
    for index, (start, end) in enumerate(zip([0, *ends], [*ends, len(nodes)], strict=True)):
        op, outputs = Builder("exit_"), list(model.graph.output)
        op.nodes += nodes[start:end]
        if index < len(ends):
            hidden = op.nodes[-1].output[0]
            outputs = [_floats(hidden), _floats(_exit(op, hidden, exits[index], quantised))]
        used = {name for node in op.nodes for name in node.input}
        constants = [tensor for tensor in (*model.graph.initializer, *op.constants) if tensor.name in used]
        part = helper.make_graph(op.nodes, "part", inputs, outputs, constants)
        result = helper.make_model(part, opset_imports=model.opset_import, ir_version=model.ir_version)
        result.metadata_props.extend(model.metadata_props)
        onnx.save(result, part_path(folder, index))
        inputs = outputs[:1]


def _ends(model: onnx.ModelProto, depths: Sequence[float]) -> list[int]:
    """The number of nodes before each exit. A layer norm ends the embeddings, and each half of a layer."""
    norms = [index for index, node in enumerate(model.graph.node) if node.op_type == "LayerNormalization"]
    return [norms[round(2 * depth)] + 1 for depth in depths]


def _floats(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


def _exit(op: Builder, hidden: str, exit: Exit, quantised: bool) -> str:
    """Write `Exit.forward`. Only its first product runs on every token, so only that one is worth quantising."""
    if quantised:
        steps = exit.reach.numpy() * np.float32(HEADROOM / 127)
        weights = exit.tokens.weight.detach().numpy().T * steps[:, None]
        scales, one, zero = weight_steps(weights).astype(np.float32), np.float32(1), np.uint8(128)
        rounded = op("QuantizeLinear", op("Mul", hidden, 1 / steps), one, zero)
        integers = np.rint(weights / scales).astype(np.int8)
        tokens = op("MatMulIntegerToFloat", rounded, integers, one, scales, zero, "", exit.tokens.bias)
    else:
        tokens = op.linear(hidden, exit.tokens)
    features = op("Relu", op("Slice", tokens, [0], [FEATURES], [2]))
    scores = op("Transpose", op("Slice", tokens, [FEATURES], [FEATURES + POOLS], [2]), perm=[0, 2, 1])
    pooled = op("Flatten", op("MatMul", op("Softmax", scores), features))
    mixed = op("Add", op.head(pooled, exit.pooled), op.head(op("Gather", hidden, 0, axis=1), exit.first))
    return op.head(op("Gelu", op.head(op("Gelu", mixed), exit.inner)), exit.output)
