"""The cascade at work: each stage scores only the pairs that reach it, and is loaded only if some do."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from autorel.atomic import write_bytes
from autorel.console import say
from autorel.errors import AutorelError
from autorel.inference.cache import Cache
from autorel.routing.policy import Routing
from autorel.scoring.scorer import UNREADABLE, Scorer
from autorel.stages.precision import serving_here
from autorel.stages.runtime import Runtime
from autorel.stats import clustered_mean
from autorel.store.cascades import Cascade
from autorel.store.workdir import Workdir
from autorel.tables.text import pair_key

RECHECK_ROWS = 2000
RECHECK_LOSS = 0.005
RECHECK_AGREEMENT = 0.9

Scored = Iterator[tuple[np.ndarray, np.ndarray]]
"""Pieces of a stage's work: some rows, and their probabilities."""


class Labeller:
    """``runtimes`` says where every stage runs, or where each of the line-up does.

    It keeps to the ``cascade`` that it was made with, by default the one in use, whatever is fitted later. With a
    ``ledgers`` folder, paid stages count their spending there. ``failures`` says why pairs of the latest ``route``
    got no score.
    """

    def __init__(
        self,
        workdir: Workdir,
        runtimes: Runtime | Sequence[Runtime],
        cascade: Cascade | None = None,
        ledgers: Path | None = None,
    ) -> None:
        self.workdir, self.cascade, self._ledgers = workdir, cascade or workdir.cascade(), ledgers
        weakref.finalize(self, workdir.pin(self.cascade).close)
        self.path = self.cascade.routing.rule.path
        self.runtimes = [runtimes] * len(self.cascade.stages) if isinstance(runtimes, Runtime) else runtimes
        for stage in self.path:
            workdir.stage_of(self.cascade.stages[stage])
        self.scorers: dict[int, Scorer] = {}
        self.cut = 0
        self._caches = {stage: Cache(len(self.cascade.grades)) for stage in self.path}
        self.failures: dict[tuple[str, str], str] = {}

    @classmethod
    def load(cls, workdir: Workdir, runtime: Runtime) -> "Labeller":
        return cls(workdir, runtime).rechecked()

    def scorer(self, stage: int) -> Scorer:
        if stage not in self.scorers:
            stored, runtime = self.workdir.stage_of(self.cascade.stages[stage]), self.runtimes[stage]
            if self.scorers and not runtime.has_room(stored):  # Then the stages take turns.
                self.scorers.clear()
                gc.collect()
            self.scorers[stage] = runtime.open(stored)
            if self._ledgers:
                self.scorers[stage].record_spending(self._ledgers / f"spent-{stage}")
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
            for row in asked[piece][failed]:
                self.failures[queries[row], titles[row]] = scorer.failure(queries[row], titles[row])
            if stage == self.path[0]:
                self.cut, cut = self.cut + scorer.cut - cut, scorer.cut
            yield asked[piece], probabilities

    def failure(self, query: str, title: str) -> str:
        return self.failures.get((query, title), "it gave no usable answer")

    def route(
        self,
        queries: Sequence[str],
        titles: Sequence[str],
        score: Callable[[int, np.ndarray], Scored] | None = None,
        through: int | None = None,
    ) -> Routing:
        """Take distinct pairs through the cascade, or only ``through`` one of its stages.

        A pair that a stage cannot read goes on to the next stage, and the first that can read it answers alone.
        """
        routing, unread = self.cascade.routing.start(len(queries)), np.zeros(0, np.int64)
        self.failures.clear()
        for stage in self.path:
            waiting, scores = routing.waiting(stage), np.full((len(queries), len(self.cascade.grades)), np.nan)
            rows = np.sort(np.concatenate([waiting, unread]))
            for row in unread.tolist():
                self.failures.pop((queries[row], titles[row]), None)
            for scored, probabilities in score(stage, rows) if score else self.score(stage, rows, queries, titles):
                scores[scored] = probabilities
            if stage == through:
                return routing
            routing.give(stage, scores[waiting])
            _answer_alone(routing, stage, unread, scores)
            failed = rows[np.isnan(scores[rows]).any(1)]
            unread = failed[[self.failure(queries[row], titles[row]) == UNREADABLE for row in failed]]
        routing.finish()
        return routing

    def engines(self) -> list[str]:
        members = self.cascade.stages
        servings = [serving_here(self.workdir.stage_of(members[stage]), self.runtimes[stage]) for stage in self.path]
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
        queries, titles = rows.table["query"].to_pylist(), rows.table["title"].to_pylist()
        before, now = cascade.routing.route(rows.probabilities).grade, self.route(queries, titles).walk.grade
        # Earlier releases scored unreadable rows too. That they now get no grade says nothing of this machine.
        now = np.where([self.failure(*pair) == UNREADABLE for pair in zip(queries, titles, strict=True)], before, now)
        loss, error = clustered_mean(1.0 * (before == rows.labels) - (now == rows.labels), rows.groups)
        agreement, self.cut = (before == now).mean(), 0
        if loss > RECHECK_LOSS + 2 * error or agreement < RECHECK_AGREEMENT:
            raise AutorelError(
                f"On this machine the cascade changes {1 - agreement:.1%} of its grades and {-loss:+.1%} in accuracy. "
                "Calibrate it here with autorel cascade, or choose the other engine with device=."
            )
        with suppress(OSError):  # A read-only work directory is rechecked each time.
            write_bytes(passed, b"")
        return self


def _answer_alone(routing: Routing, stage: int, rows: np.ndarray, scores: np.ndarray) -> None:
    """Give rows that have left the route the calibrated answer of this one stage, where it has scored them."""
    walk = routing.walk
    walk.abandon(rows, stage)
    if len(rows := rows[~np.isnan(scores[rows]).any(1)]):
        view = routing.policy.judge.view((stage,), [scores[rows]])
        routing.scores[stage][rows] = scores[rows]
        walk.seen[rows], walk.grade[rows], walk.confidence[rows] = 1 << stage, view.grade, view.confidence
