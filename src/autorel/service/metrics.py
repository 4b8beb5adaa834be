"""The figures that ``/metrics`` gives to Prometheus."""

import collections

import pyarrow as pa
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector


class Metrics:
    """One server's metrics. No label holds a user's text."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("autorel_requests", "Requests answered.", ["route", "status"], registry=registry)
        self.seconds = Histogram("autorel_request_seconds", "The time to answer.", ["route"], registry=registry)
        self.pairs = Counter("autorel_pairs", "Pairs, by the stage that answered.", ["stage"], registry=registry)
        sizes = [2**power for power in range(11)]
        self.batches = Histogram("autorel_batch_pairs", "Pairs in a batch.", buckets=sizes, registry=registry)
        self.waiting = Gauge("autorel_waiting_pairs", "Pairs that wait for an answer.", registry=registry)
        self.cascade = Info("autorel_cascade", "The cascade in use.", registry=registry)
        self.reloads = Counter("autorel_reloads", "Attempts to load a new cascade.", ["outcome"], registry=registry)
        self.dollars = Gauge("autorel_spent_dollars", "What paid stages have cost this period.", registry=registry)

    def count_batch(self, answers: pa.Table) -> None:
        self.batches.observe(len(answers))
        for stage, count in collections.Counter(answers["stage"].to_pylist()).items():
            self.pairs.labels(stage or "ungraded").inc(count)
