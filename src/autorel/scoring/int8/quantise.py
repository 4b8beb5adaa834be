"""int8 for the matrix products of any graph.

An activation's scale is either fixed from sample rows or computed for each token. It never comes from the batch, so
a pair's answer does not depend on its neighbours.
"""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autorel.models.encoding import Tokens
from autorel.models.graphs.builder import OPSETS, Builder, save_graph
from autorel.scoring.backend import plan_batches
from autorel.scoring.cpu import feed, open_session, usable_cores
from autorel.scoring.int8.scales import Channels, plan_quantisation, weight_steps


class Rounded(NamedTuple):
    """An activation in uint8. With a scale for each token, ``peak`` names the tensor of their largest values."""

    value: str
    step: np.float32
    zero: np.uint8
    peak: str | None


class Quantiser:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.products: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.users: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self.users[name].append(node)
            if node.op_type == "MatMul" and self._rank(node.input[1]) == 2 and node.input[0] not in self.constants:
                self.products[node.input[0]].append(node)

    def _rank(self, name: str) -> int | None:
        return len(self.constants[name].dims) if name in self.constants else None

    def _array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def fit(self, sample: Tokens, scratch: Path) -> "Quantiser":
        """Measure the input of every matrix product on a sample, using a copy of the graph saved at ``scratch``."""
        watched = onnx.ModelProto()
        watched.CopyFrom(self.model)
        watched.graph.output.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in self.products)
        save_graph(watched, scratch)
        del watched
        session = open_session(scratch, usable_cores())
        self.channels_ = {name: Channels() for name in self.products}
        for rows in plan_batches(sample.lengths, 256, pad=False):
            outputs = session.run(list(self.products), feed(session, sample, rows))
            for name, values in zip(self.products, outputs, strict=False):
                self.channels_[name].add(values.reshape(-1, values.shape[-1]))
        self.plans_ = {
            name: plan_quantisation(self.channels_[name], np.hstack([self._array(node.input[1]) for node in nodes]))
            for name, nodes in self.products.items()
        }
        return self

    def _factors(self, name: str) -> np.ndarray:
        factors = self.plans_[name].factors
        return np.ones(len(self.channels_[name].mean), np.float32) if factors is None else factors

    def quantised(self, by_token: bool = False) -> onnx.ModelProto:
        """The graph in int8, with a fixed scale for each activation or, ``by_token``, a scale for each token."""
        op = Builder("int8_")
        rounded: dict[str, Rounded] = {}
        absorbed: set[str] = set()
        for node in self.model.graph.node:
            if node.input and node in self.products.get(node.input[0], ()):
                source = node.input[0]
                if source not in rounded:
                    rounded[source] = self._round(op, source, by_token)
                absorbed.add(self._product(op, node, rounded[source]))
            elif node.output[0] not in absorbed:
                op.nodes.append(node)

        result = op.model([], "")
        for part in ("input", "output"):
            result.graph.ClearField(part)
            getattr(result.graph, part).extend(getattr(self.model.graph, part))
        used = {name for node in op.nodes for name in node.input}
        result.graph.initializer.extend(tensor for name, tensor in self.constants.items() if name in used)
        result.metadata_props.extend(self.model.metadata_props)
        del result.opset_import[:]
        result.opset_import.extend({opset.domain: opset for opset in [*OPSETS, *self.model.opset_import]}.values())
        return result

    def _round(self, op: Builder, source: str, by_token: bool) -> Rounded:
        plan = self.plans_[source]
        value = source if plan.factors is None else op("Mul", source, plan.factors)
        step, zero, peak = np.float32(plan.step), np.uint8(plan.zero), None
        if by_token:
            peak = op("Add", op("ReduceMax", op("Abs", value), [-1]), np.float32(1e-20))
            value, step, zero = op("Div", value, peak), np.float32(1 / 127), np.uint8(128)
        return Rounded(op("QuantizeLinear", value, step, zero), step, zero, peak)

    def _product(self, op: Builder, node: onnx.NodeProto, rounded: Rounded) -> str:
        """Write one product with the bias that follows it, and return the name of their result."""
        weights, factors, output = self._array(node.input[1]), self._factors(node.input[0])[:, None], node.output[0]
        steps = weight_steps(weights / factors).astype(np.float32)
        integers = np.rint(weights / factors / steps)
        # The bias corrects the mean error that rounding the weights causes.
        bias = self.channels_[node.input[0]].mean @ (weights - integers * steps * factors)
        after = self.users[output]
        if len(after) == 1 and after[0].op_type == "Add" and self._rank(after[0].input[1]) == 1:
            bias, output = bias + self._array(after[0].input[1]), after[0].output[0]
        product = ("MatMulIntegerToFloat", rounded.value, integers.astype(np.int8), rounded.step, steps, rounded.zero)
        if rounded.peak is None:
            return op(*product, "", bias.astype(np.float32), output=output)
        return op("Add", op("Mul", op(*product), rounded.peak), bias.astype(np.float32), output=output)
