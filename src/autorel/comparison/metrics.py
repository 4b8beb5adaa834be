"""The contents of ``metrics.json``. ``docs/rankers.md`` explains each key."""

from datetime import date
from typing import Literal

from msgspec import Struct

from autorel.comparison.intervals import Interval
from autorel.comparison.slices import Slice

Outcome = Literal["better", "worse", "same", "unclear", "withheld"]


class RunMetrics(Struct, omit_defaults=True):
    ndcg: float
    precision: float
    mrr: float
    irrelevant: float
    judged: float
    model_share: float
    ndcg_interval: tuple[float, float]
    reachable: float
    bad_queries: dict[str, int]
    corrected: float | None = None
    interval: tuple[float, float] | None = None
    human_alone: Interval | None = None
    labels_saved: int | None = None
    measures: dict[str, float] = {}


class Difference(Struct, omit_defaults=True):
    outcome: Outcome
    verdict: str
    decision: str
    won: int
    lost: int
    tied: int
    ndcg: Interval
    precision: Interval
    mrr: Interval
    irrelevant: Interval
    corrected: Interval | None = None
    human_alone: Interval | None = None
    labels_saved: int | None = None
    audit: Interval | None = None
    advice: str | None = None
    more_labels: int | None = None
    more_dollars: float | None = None
    measures: dict[str, Interval] = {}


class HumanGrades(Struct, omit_defaults=True):
    queries: int
    labels: int
    known: int | None = None


class Gate(Struct):
    fail_on: list[Outcome]
    failed: list[str]


class Metrics(Struct, omit_defaults=True):
    k: int
    level: float
    queries: int
    grades: list[str | float]
    gains: list[float]
    relevant: str | float
    baseline: str
    verdicts: list[str]
    runs: dict[str, RunMetrics]
    differences: dict[str, Difference]
    causes: dict[str, list[Slice]]
    notes: list[str]
    date: date
    basis: str
    margin: float
    dollars: float
    human: HumanGrades | None = None
    model_accuracy: float | None = None
    gate: Gate | None = None
    fractional: bool = False
