"""int8 for the matrix products of any graph.

An activation's scale is either fixed from sample rows or computed for each token. It never comes from the batch, so
a pair's answer does not depend on its neighbours.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autorel.models.encoding import Tokens
from autorel.models.graphs.builder import OPSETS, Builder, save_graph
from autorel.scoring.backend import plan_batches
from autorel.scoring.cpu import feed, open_session, usable_cores
from autorel.scoring.int8.activations import Channels, plan_quantisation
from autorel.scoring.int8.weights import round_together, weight_steps

WIDEST_COVARIANCE = 4096
"""A wider activation's covariance would take more memory than its weights, which then round one by one."""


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
        self._sample, self._watched = sample, scratch
        self.channels_ = {name: Channels() for name in self.products}
        for name, values in self._activations():
            self.channels_[name].add(values)
        self.plans_ = {
            name: plan_quantisation(self.channels_[name], np.hstack([self._array(node.input[1]) for node in nodes]))
            for name, nodes in self.products.items()
        }
        self.integers_: dict[str, np.ndarray] = {}
        return self

    def refine(self) -> "Quantiser":
        """Round the weights with less error, which costs another pass over the rows and nothing when serving."""
        sums: dict[str, np.ndarray] = {}
        for name, values in self._activations():
            if values.shape[1] <= WIDEST_COVARIANCE:
                scaled = (values - self.channels_[name].mean.astype(np.float32)) * self._factors(name)
                sums[name] = sums.get(name, 0) + scaled.T @ scaled
        for name, total in sums.items():
            for node in self.products[name]:
                weights = self._array(node.input[1]) / self._factors(name)[:, None]
                self.integers_[node.output[0]] = round_together(weights / weight_steps(weights), total).astype(np.int8)
        return self

    def _activations(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each product's (tokens, channels) input, a batch at a time."""
        session = open_session(self._watched, usable_cores())
        for rows in plan_batches(self._sample.lengths, 256, pad=False):
            values = session.run(list(self.products), feed(session, self._sample, rows))
            for name, value in zip(self.products, values, strict=False):
                yield name, value.reshape(-1, value.shape[-1])

    def _factors(self, name: str) -> np.ndarray:
        factors = self.plans_[name].factors
        return np.ones(len(self.channels_[name].mean), np.float32) if factors is None else factors

    def quantised(self, by_token: bool = False) -> onnx.ModelProto:
        """The graph in int8, with a fixed scale for each activation. ``by_token`` gives some a scale for each token."""
        op = Builder("int8_")
        rounded: dict[str, Rounded] = {}
        absorbed: set[str] = set()
        for node in self.model.graph.node:
            if node.input and node in self.products.get(node.input[0], ()):
                source = node.input[0]
                if source not in rounded:
                    rounded[source] = self._round(op, source, by_token and self._narrows(source))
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

    def _narrows(self, source: str) -> bool:
        """Whether an activation is at least as wide as its products' results together.

        These are the outputs of attention and of the feed-forward part. Their size varies most from token to token,
        since they do not come from a norm, and their results are the cheapest to scale back.
        """
        shapes = [self.constants[node.input[1]].dims for node in self.products[source]]
        return shapes[0][0] >= sum(columns for _, columns in shapes)

    def _round(self, op: Builder, source: str, by_token: bool) -> Rounded:
        plan = self.plans_[source]
        value = source if plan.factors is None else op("Mul", source, plan.factors)
        step, zero, peak = np.float32(plan.step), np.uint8(plan.zero), None
        if by_token:
            peak = op("Add", op("ReduceMax", op("Abs", value), [-1]), np.float32(1e-20))
            value, step, zero = op("Mul", value, op("Reciprocal", peak)), np.float32(1 / 127), np.uint8(128)
        return Rounded(op("QuantizeLinear", value, step, zero), step, zero, peak)

    def _product(self, op: Builder, node: onnx.NodeProto, rounded: Rounded) -> str:
        """Write one product with the bias that follows it, and return the name of their result."""
        weights, factors, output = self._array(node.input[1]), self._factors(node.input[0])[:, None], node.output[0]
        steps = weight_steps(weights / factors).astype(np.float32)
        integers = self.integers_[output] if output in self.integers_ else np.rint(weights / factors / steps)
        # The bias corrects the mean error that rounding the weights causes.
        bias = self.channels_[node.input[0]].mean @ (weights - integers * steps * factors)
        after = self.users[output]
        if len(after) == 1 and after[0].op_type == "Add" and self._rank(after[0].input[1]) == 1:
            bias, output = bias + self._array(after[0].input[1]), after[0].output[0]
        product = ("MatMulIntegerToFloat", rounded.value, integers.astype(np.int8), rounded.step, steps, rounded.zero)
        if rounded.peak is None:
            return op(*product, "", bias.astype(np.float32), output=output)
        return op("Add", op("Mul", op(*product), rounded.peak), bias.astype(np.float32), output=output)
