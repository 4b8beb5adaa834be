"""Writing ONNX nodes as function calls."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
CONTRIBUTED = {"QuickGelu", "FastGelu", "MatMulIntegerToFloat"}
IR_VERSION = 10


class Builder:
    def __init__(self, prefix: str = "v") -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, value: Any) -> str:
        array = value.detach().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
        self.constants.append(numpy_helper.from_array(array, f"{self.prefix}_constant{len(self.constants)}"))
        return self.constants[-1].name

    def __call__(self, kind: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Add a node. An input is a value's name, or else a constant."""
        names = [input if isinstance(input, str) else self.constant(input) for input in inputs]
        output = output or f"{self.prefix}{len(self.nodes)}"
        domain = "com.microsoft" if kind in CONTRIBUTED else ""
        self.nodes.append(helper.make_node(kind, names, [output], domain=domain, **attributes))
        return output

    def linear(self, value: str, layer: torch.nn.Linear) -> str:
        product = self("MatMul", value, layer.weight.T)
        return product if layer.bias is None else self("Add", product, layer.bias)

    def head(self, value: str, layer: torch.nn.Linear) -> str:
        """A linear layer of the head. It sees one token of each pair, so it is cheap and is never quantised."""
        return self("Gemm", value, layer.weight, *([] if layer.bias is None else [layer.bias]), transB=1)

    def model(self, inputs: list[str], logits: str) -> onnx.ModelProto:
        model = helper.make_model(helper.make_graph([], "stage", [], []), opset_imports=OPSETS, ir_version=IR_VERSION)
        model.graph.input.extend(helper.make_tensor_value_info(name, TensorProto.INT64, None) for name in inputs)
        model.graph.output.append(helper.make_tensor_value_info(logits, TensorProto.FLOAT, None))
        model.graph.node.extend(self.nodes)
        while self.constants:  # One at a time, since a large model's weights should not be held twice.
            model.graph.initializer.add().CopyFrom(self.constants.pop())
        return model


def save_graph(model: onnx.ModelProto, path: Path) -> None:
    """Weights go beside the graph, which lifts protobuf's 2 GB limit. ``model`` loses its own copy of them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save_model(model, path, save_as_external_data=True, location="weights.bin")
    (path.parent / "weights.bin").chmod(path.stat().st_mode)  # onnx makes it private, whatever the umask.
