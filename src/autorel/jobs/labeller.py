"""The cascade at work: each stage scores only the pairs that reach it, and is loaded only if some do."""

import gc
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from autorel.atomic import write_bytes
from autorel.console import say
from autorel.data.text import pair_key
from autorel.errors import AutorelError
from autorel.jobs.cache import Cache
from autorel.routing.policy import Routing
from autorel.scoring.scorer import Scorer
from autorel.scoring.serving import Machine
from autorel.stats import clustered_mean
from autorel.store.workdir import Workdir

RECHECK_ROWS = 2000
RECHECK_LOSS = 0.005
RECHECK_AGREEMENT = 0.9

Scored = Iterator[tuple[np.ndarray, np.ndarray]]
"""Pieces of a stage's work: some rows, and their probabilities."""


class Labeller:
    """``machines`` says where every stage runs, or where each of the line-up does."""

    def __init__(self, workdir: Workdir, machines: Machine | Sequence[Machine]) -> None:
        self.workdir, self.cascade = workdir, workdir.cascade()
        self.path = self.cascade.routing.rule.path
        self.machines = [machines] * len(self.cascade.stages) if isinstance(machines, Machine) else machines
        for stage in self.path:
            workdir.stage_of(self.cascade.stages[stage])
        self.scorers: dict[int, Scorer] = {}
        self.cut = 0
        self._caches = {stage: Cache(len(self.cascade.grades)) for stage in self.path}
        self._failures: dict[bytes, str] = {}

    @classmethod
    def load(cls, workdir: Workdir, machine: Machine) -> "Labeller":
        return cls(workdir, machine).rechecked()

    def scorer(self, stage: int) -> Scorer:
        if stage not in self.scorers:
            stored, machine = self.workdir.stage_of(self.cascade.stages[stage]), self.machines[stage]
            if self.scorers and not machine.has_room(stored):  # Then the stages take turns.
                self.scorers.clear()
                gc.collect()
            self.scorers[stage] = machine.open(stored)
        return self.scorers[stage]

    def score(self, stage: int, rows: np.ndarray, queries: Sequence[str], titles: Sequence[str]) -> Scored:
        """Score some rows of distinct pairs, a few seconds' worth at a time."""
        keys, cache = [pair_key(queries[row], titles[row]) for row in rows.tolist()], self._caches[stage]
        found, probabilities = cache.get(keys)
        if len(found):
            yield rows[found], probabilities
        missing = np.delete(np.arange(len(rows)), found)
        if not len(missing):
            return
        scorer, asked = self.scorer(stage), rows[missing]
        pairs, cut = ([queries[row] for row in asked.tolist()], [titles[row] for row in asked.tolist()]), scorer.cut
        for piece, probabilities in scorer.score_in_steps(*pairs):
            failed, places = np.isnan(probabilities).any(1), missing[piece]
            cache.put([keys[place] for place in places[~failed].tolist()], probabilities[~failed])
            for place in places[failed]:
                self._failures[keys[place]] = scorer.failure(queries[rows[place]], titles[rows[place]])
            if stage == self.path[0]:
                self.cut, cut = self.cut + scorer.cut - cut, scorer.cut
            yield asked[piece], probabilities

    def failure(self, query: str, title: str) -> str:
        return self._failures.pop(pair_key(query, title), "it gave no usable answer")

    def route(
        self,
        queries: Sequence[str],
        titles: Sequence[str],
        score: Callable[[int, np.ndarray], Scored] | None = None,
        through: int | None = None,
    ) -> Routing:
        """Take distinct pairs through the cascade, or only ``through`` one of its stages."""
        routing = self.cascade.routing.start(len(queries))
        for stage in self.path:
            rows, scores = routing.waiting(stage), np.full((len(queries), len(self.cascade.grades)), np.nan)
            for scored, probabilities in score(stage, rows) if score else self.score(stage, rows, queries, titles):
                scores[scored] = probabilities
            if stage == through:
                return routing
            routing.give(stage, scores[rows])
        routing.finish()
        return routing

    def engines(self) -> list[str]:
        members = self.cascade.stages
        servings = [self.machines[stage].prepare(self.workdir.stage_of(members[stage])) for stage in self.path]
        return [f"{serving.engine}-{serving.precision}" for serving in servings]

    def rechecked(self) -> "Labeller":
        """On other engines than those calibrated, first make sure that stored calibration rows fare as they did."""
        cascade, engines = self.cascade, self.engines()
        calibrated = [f"{cascade.stages[stage].engine}-{cascade.stages[stage].precision}" for stage in self.path]
        passed = self.workdir.cache / f"rechecked-{cascade.fingerprint}-{'-'.join(engines)}"
        if engines == calibrated or passed.exists():
            return self
        say(f"The cascade was calibrated on {', '.join(calibrated)}. Rechecking it on {', '.join(engines)}.")
        rows = self.workdir.held_out(cascade).of_split("calibration").sample(RECHECK_ROWS)
        before = cascade.routing.route(rows.probabilities).grade
        now = self.route(rows.table["query"].to_pylist(), rows.table["title"].to_pylist()).walk.grade
        loss, error = clustered_mean(1.0 * (before == rows.labels) - (now == rows.labels), rows.groups)
        agreement, self.cut = (before == now).mean(), 0
        if loss > RECHECK_LOSS + 2 * error or agreement < RECHECK_AGREEMENT:
            raise AutorelError(
                f"On this machine the cascade changes {1 - agreement:.1%} of its grades and {-loss:+.1%} in accuracy. "
                "Calibrate it here with autorel cascade, or choose the other engine with device=."
            )
        write_bytes(passed, b"")
        return self
