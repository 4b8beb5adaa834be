"""int8 for the matrix products of any graph.

Activation scales are fixed from sample rows, so that a pair's answer owes nothing to the rest of its batch.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autorel.scoring.cpu import feed, open_session, usable_cores
from autorel.scoring.encoding import Tokens
from autorel.scoring.engine import plan_batches
from autorel.scoring.graphs.builder import OPSETS, Builder, save_graph

SMOOTHING = (0.5, 0.75)
WORTH_SMOOTHING = 0.6
"""Smoothing costs a pass over the activations, so it must cut their squared error to this share."""


class Channels:
    """Running statistics of each channel of one activation."""

    def __init__(self) -> None:
        self.rows = 0
        self.low = self.high = self.total = self.squares = np.zeros(1)

    def add(self, values: np.ndarray) -> None:
        values = values.reshape(-1, values.shape[-1])
        self.rows += len(values)
        self.low, self.high = np.minimum(self.low, values.min(0)), np.maximum(self.high, values.max(0))
        self.total, self.squares = self.total + values.sum(0), self.squares + np.einsum("ij,ij->j", values, values)

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.rows

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.squares / self.rows - self.mean**2, 0)


@dataclass(frozen=True)
class Plan:
    """An activation is multiplied by ``factors``, then rounded to ``step``. ``error`` is relative and squared."""

    factors: np.ndarray | None
    step: float
    zero: int
    error: float


def weight_steps(weights: np.ndarray) -> np.ndarray:
    """Each column's step, as fine as it can be without overflow on any CPU.

    Without VNNI, x86 adds the products of rows 2k and 2k + 1 in 16 bits, so that with activations of up to 255
    their two weights may sum to 128 at most. Rounding adds up to 1.
    """
    pairs = weights[: len(weights) // 2 * 2].reshape(-1, 2, weights.shape[1]).sum(1)
    return np.maximum(np.maximum(np.abs(weights).max(0), np.abs(pairs).max(0, initial=0)), 1e-20) / 127


def plan(channels: Channels, weights: np.ndarray) -> Plan:
    """Choose how far to move the spread between channels from the activations into the weights."""
    powers = np.einsum("ij,ij->i", weights, weights) + 1e-20
    reach = np.maximum(channels.high, -channels.low)
    reach = np.maximum(reach, 0.1 * np.median(reach) + 1e-6)  # A channel silent in the sample may yet speak.

    def planned(factors: np.ndarray | None) -> Plan:
        scale = np.ones(len(weights), np.float32) if factors is None else factors
        low, high = (channels.low * scale).min(), (channels.high * scale).max()
        step = max(high - low, 1e-12) / 255
        noise = step**2 * (powers / scale**2).sum()
        noise += (weight_steps(weights / scale[:, None]) ** 2).sum() * (channels.variance * scale**2).sum()
        return Plan(factors, step, round(-low / step), noise / 12 / (channels.variance @ powers + 1e-20))

    plain = planned(None)
    smoothed = [planned((powers ** ((1 - share) / 2) / reach**share).astype(np.float32)) for share in SMOOTHING]
    best = min(smoothed, key=lambda each: each.error)
    return best if best.error < WORTH_SMOOTHING * plain.error else plain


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
        """Watch the input of every product on some rows, in a copy of the graph saved at ``scratch``."""
        watched = onnx.ModelProto()
        watched.CopyFrom(self.model)
        watched.graph.output.extend(helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in self.products)
        save_graph(watched, scratch)
        del watched
        session = open_session(scratch, usable_cores())
        self.channels_ = {name: Channels() for name in self.products}
        for rows in plan_batches(sample.lengths, 256, pad=False):
            values = session.run(list(self.products), feed(session, sample, rows))
            for channels, value in zip(self.channels_.values(), values, strict=False):
                channels.add(value)
        self.plans_ = {
            name: plan(self.channels_[name], np.hstack([self._array(node.input[1]) for node in nodes]))
            for name, nodes in self.products.items()
        }
        return self

    def quantised(self, float_share: float) -> onnx.ModelProto:
        """The graph in int8, but for the ``float_share`` of its activations that would suffer most."""
        by_error = sorted(self.plans_, key=lambda name: -self.plans_[name].error)
        chosen = set(by_error[int(np.ceil(float_share * len(by_error))) :])
        op = Builder("int8_")
        rounded: dict[str, str] = {}
        absorbed: set[str] = set()
        for node in self.model.graph.node:
            if node.input and node.input[0] in chosen and node in self.products[node.input[0]]:
                source = node.input[0]
                if source not in rounded:
                    rounded[source] = self._round(op, source)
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

    def _round(self, op: Builder, source: str) -> str:
        plan = self.plans_[source]
        scaled = source if plan.factors is None else op("Mul", source, plan.factors)
        return op("QuantizeLinear", scaled, np.float32(plan.step), np.uint8(plan.zero))

    def _product(self, op: Builder, node: onnx.NodeProto, rounded: str) -> str:
        """Write one product with the bias that follows it, and return the name of their result."""
        plan, weights, output = self.plans_[node.input[0]], self._array(node.input[1]), node.output[0]
        factors = np.ones(len(weights), np.float32) if plan.factors is None else plan.factors
        steps = weight_steps(weights / factors[:, None])
        integers = np.rint(weights / factors[:, None] / steps)
        # The bias also takes up the mean of the error that rounding the weights makes.
        bias = self.channels_[node.input[0]].mean @ (weights - integers * steps * factors[:, None])
        after = self.users[output]
        if len(after) == 1 and after[0].op_type == "Add" and self._rank(after[0].input[1]) == 1:
            bias, output = bias + self._array(after[0].input[1]), after[0].output[0]
        scales = (np.float32(plan.step), steps.astype(np.float32), np.uint8(plan.zero), "")
        return op(
            "MatMulIntegerToFloat", rounded, integers.astype(np.int8), *scales, bias.astype(np.float32), output=output
        )
