"""How an activation is scaled for int8, from the statistics of its channels."""

from dataclasses import dataclass

import numpy as np

from autorel.scoring.int8.weights import weight_steps

SMOOTHING = (0.5, 0.75)
MAX_SMOOTHED_ERROR = 0.6
"""Smoothing costs a pass over the activations, so it must cut their squared error to this share."""


class Channels:
    """Running statistics of each channel of one activation."""

    def __init__(self) -> None:
        self.rows = 0
        self.low = self.high = self.total = self.squares = np.zeros(1)

    def add(self, values: np.ndarray) -> None:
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
class QuantisationPlan:
    """Multiply an activation by ``factors``, then round it to ``step``. ``error`` is the relative squared error."""

    factors: np.ndarray | None
    step: float
    zero: int
    error: float


def plan_quantisation(channels: Channels, weights: np.ndarray) -> QuantisationPlan:
    """Choose the scales with the least expected error. Smoothing (SmoothQuant) moves large ranges into the weights."""
    powers = np.einsum("ij,ij->i", weights, weights) + 1e-20
    peak = np.maximum(channels.high, -channels.low)
    peak = np.maximum(peak, 0.1 * np.median(peak) + 1e-6)  # A channel near 0 in the sample may grow later.

    def planned(factors: np.ndarray | None) -> QuantisationPlan:
        scale = np.ones(len(weights), np.float32) if factors is None else factors
        low, high = (channels.low * scale).min(), (channels.high * scale).max()
        step = max(high - low, 1e-12) / 255
        noise = step**2 * (powers / scale**2).sum()
        noise += (weight_steps(weights / scale[:, None]) ** 2).sum() * (channels.variance * scale**2).sum()
        return QuantisationPlan(factors, step, round(-low / step), noise / 12 / (channels.variance @ powers + 1e-20))

    plain = planned(None)
    smoothed = [planned((powers ** ((1 - share) / 2) / peak**share).astype(np.float32)) for share in SMOOTHING]
    best = min(smoothed, key=lambda each: each.error)
    return best if best.error < MAX_SMOOTHED_ERROR * plain.error else plain
