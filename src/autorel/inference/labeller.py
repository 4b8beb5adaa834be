"""Running a cascade: each stage scores only the pairs that reach it, and is loaded only if some do."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autorel.atomic import write_bytes
from autorel.console import say
from autorel.data.pairs import Pairs
from autorel.data.scores import Scores
from autorel.errors import AutorelError
from autorel.inference.cache import Cache
from autorel.inference.known import NO_GRADES, Known
from autorel.routing.balance import Balance
from autorel.routing.early_exit import WHOLE
from autorel.routing.known import Evidence, KnownModel
from autorel.routing.known_fit import fit_known_model
from autorel.routing.policy import Routing
from autorel.routing.router import STOP
from autorel.scoring.scorer import UNREADABLE, Scorer
from autorel.stages.column import ColumnStage
from autorel.stages.heldout import SERVED, fold_scores
from autorel.stages.kind import StageKind, fields_read, kind_of
from autorel.stages.runtime import Runtime
from autorel.stats import clustered_mean
from autorel.store.cascades import UNCHECKED, Cascade
from autorel.store.stages import Stage
from autorel.store.workdir import Workdir
from autorel.tables.text import pair_key

RECHECK_ROWS = 2000
RECHECK_LOSS = 0.005
RECHECK_AGREEMENT = 0.9

Scored = Iterator[tuple[np.ndarray, np.ndarray, dict[int, str]]]
"""Pieces of a stage's work: the rows that it scored, their probabilities, and why each other row failed."""


class Routed(NamedTuple):
    """The result of routing pairs. ``failures`` gives, by row, why a pair got no score."""

    routing: Routing
    failures: dict[int, str]


def kinds_on_path(workdir: Workdir, cascade: Cascade) -> dict[int, StageKind]:
    """The kind of each stage that a cascade asks, in order. Those of a score table are columns."""
    refs = {stage: cascade.stages[stage] for stage in cascade.routing.rule.path}
    return {
        stage: kind_of(workdir.stage_of(ref)) if ref.fingerprint else ColumnStage.of_score_table(ref, cascade.scale)
        for stage, ref in refs.items()
    }


class Labeller:
    """A cascade with its stages. Threads may share one, and take turns to `route`.

    It keeps the ``cascade`` that it was made with, by default the one in use, whatever is fitted later. ``runtimes``
    is one runtime, or one for each stage of the line-up. Paid stages record their spending in the folder ``ledgers``.
    Workers of one job are given its ``known_model``, so that they all route alike.
    """

    def __init__(
        self,
        workdir: Workdir,
        runtimes: Runtime | Sequence[Runtime],
        cascade: Cascade | None = None,
        ledgers: Path | None = None,
        known_model: KnownModel | None = None,
    ) -> None:
        self.workdir, self.cascade, self._ledgers = workdir, cascade or workdir.cascade(), ledgers
        weakref.finalize(self, workdir.pin(self.cascade).close)
        self.path = self.cascade.routing.rule.path
        self.runtimes = [runtimes] * len(self.cascade.stages) if isinstance(runtimes, Runtime) else runtimes
        self.kinds = kinds_on_path(workdir, self.cascade)
        self.fields = fields_read(self.kinds.values())
        self.scorers: dict[int, Scorer] = {}
        self.cut = 0
        self._known_model, self._said_no_update = known_model or self.cascade.routing.known, False
        self.width = len(self.cascade.grades) + bool(self.cascade.early_exits)
        """The columns of a stage's scores: the probabilities, and with early exits whether the pair took none."""
        self._caches = {stage: Cache(self.width, self.runtimes[stage].remembered_pairs) for stage in self.path}
        self._balances: dict[bool, Balance] = {}
        self._lock = threading.RLock()

    @classmethod
    def load(cls, workdir: Workdir, runtime: Runtime) -> "Labeller":
        return cls(workdir, runtime).rechecked()

    def _stored(self, stage: int) -> Stage:
        return self.workdir.stage_of(self.cascade.stages[stage])  # Not kept, since a refit moves the folder.

    @property
    def has_judges(self) -> bool:
        """Whether the cascade asks a stage whose answers come with the pairs."""
        return any(kind.given for kind in self.kinds.values())

    def check_cells(self, pairs: Pairs) -> None:
        """Refuse a judge's cell that holds no grade or score, before any work is done on the pairs."""
        for kind in self.kinds.values():
            if column := kind.column_scorer():
                column.score(pairs)

    def known_model(self, known: Known) -> KnownModel | None:
        """The model by which these grades inform their queries, if they do. The paper's router never uses one."""
        if not (known and known.informs) or self.cascade.router == "paper":
            return None
        if self._known_model is None:  # Format 1 stored none.
            say("Learning from the calibration rows how to use known grades. autorel cascade would store the result.")
            self._known_model = fit_known_model(self.cascade.routing, self._calibration)
        if not self._known_model.updates and not self._said_no_update:
            self._said_no_update = True
            say("Known grades serve only their own pairs: the calibration rows do not show that they help the others.")
        return self._known_model

    def evidence(self, pairs: Pairs, known: Known) -> Evidence | None:
        model = self.known_model(known)
        column = self.kinds[self.path[0]].column_scorer()
        reference = column.score if column else None
        return known.evidence(pairs, model, self._trained_queries, reference) if model else None

    @cached_property
    def _trained_queries(self) -> np.ndarray:
        return np.unique(self.workdir.trained_queries(self.cascade))

    @cached_property
    def _calibration(self) -> Scores:
        return self.workdir.held_out(self.cascade).of_split("calibration")

    def balance(self, informed: bool) -> Balance:
        """The cuts of ``decide=balanced``, for the pairs that known grades informed or for the others."""
        if informed not in self._balances:
            model = self._known_model if informed else None
            self._balances[informed] = Balance.of(self.cascade.routing, self._calibration, self.cascade.scale, model)
        return self._balances[informed]

    def scorer(self, stage: int) -> Scorer:
        with self._lock:
            if column := self.kinds[stage].column_scorer():  # That of a score table has no folder.
                return column
            if stage not in self.scorers:
                kind, stored, runtime = self.kinds[stage], self._stored(stage), self.runtimes[stage]
                if self.scorers and not kind.has_room(stored, runtime):  # Then the stages take turns.
                    self.scorers.clear()
                    gc.collect()
                self.scorers[stage] = kind.open_in(self.cascade, stage, stored, runtime)
                if self._ledgers:
                    self.scorers[stage].record_spending(self._ledgers / f"spent-{stage}")
            return self.scorers[stage]

    def score(self, stage: int, rows: np.ndarray, pairs: Pairs) -> Scored:
        """Score some rows of distinct pairs, a few seconds' worth at a time."""
        pairs, cache = pairs.select(self.kinds[stage].reads).take(rows), self._caches[stage]
        keys = [pair_key(query, "\n".join(rest)) for query, *rest in pairs]
        found, probabilities = cache.get(keys)
        if len(found):
            yield rows[found], probabilities, {}
        missing = np.delete(np.arange(len(rows)), found)
        if not len(missing):
            return
        scorer = self.scorer(stage)
        cut = scorer.cut
        for piece, probabilities in scorer.score_in_steps(pairs.take(missing)):
            if not self.cascade.early_exits:  # Their last column is no grade.
                probabilities = self.cascade.scale.stretched(probabilities)
            failed = np.isnan(probabilities).any(1)
            scored = missing[piece][~failed]
            cache.put([keys[index] for index in scored.tolist()], probabilities[~failed])
            failures = {int(rows[index]): scorer.failure(pairs.take([index])) for index in missing[piece][failed]}
            if stage == self.path[0]:
                self.cut, cut = self.cut + scorer.cut - cut, scorer.cut
            yield rows[scored], probabilities[~failed], failures

    def route(
        self,
        pairs: Pairs,
        score: Callable[[int, np.ndarray, Pairs], Scored] | None = None,
        through: int | None = None,
        known: Known = NO_GRADES,
    ) -> Routed:
        """Take distinct pairs through the cascade, or stop once the stage ``through`` has scored them.

        ``score`` replaces `score`. A pair that a stage cannot read goes on, and the first that can answers alone.
        A pair that lacks a judge's grade keeps its answer so far. If it has none, a later judge's grade may serve.
        """
        routing, failures = routed = Routed(self.cascade.routing.start(len(pairs), self.evidence(pairs, known)), {})
        for stage in self.path:
            unread = np.array([row for row, cause in failures.items() if cause == UNREADABLE], np.int64)
            for row in unread.tolist():
                del failures[row]
            if self.kinds[stage].given:
                lacking = self.kinds[stage].lacks(pairs)
                routing.hold(np.flatnonzero(lacking & (routing.state.next == stage)), stage)
                failures.update(dict.fromkeys(unread[lacking[unread]].tolist(), UNREADABLE))
                unanswered = (routing.wanted != STOP) & (routing.state.grade < 0)
                unread = np.union1d(unread[~lacking[unread]], np.flatnonzero(unanswered & ~lacking))
            waiting, scores = routing.waiting(stage), np.full((len(pairs), self.width), np.nan)
            rows = np.sort(np.concatenate([waiting, unread]))
            with self._lock:
                for scored, probabilities, failed in (score or self.score)(stage, rows, pairs):
                    scores[scored] = probabilities
                    failures.update(failed)
            if stage == through:
                return routed
            scores, marks = np.hsplit(scores, [len(self.cascade.grades)])
            routing.give(stage, scores[waiting])
            _answer_alone(routing, stage, unread, scores)
        routing.finish()
        routing.state.stage[(marks == 1).any(1)] = WHOLE
        return routed

    def rechecked(self) -> "Labeller":
        """On other back ends than those calibrated, first check that stored calibration rows get the same grades."""
        cascade = self.cascade
        if not cascade.checked:
            say(UNCHECKED)
            return self
        if all(kind.given for kind in self.kinds.values()):
            return self
        servings = [kind.prepare(self._stored(stage), self.runtimes[stage]) for stage, kind in self.kinds.items()]
        backends = [f"{serving.engine}-{serving.precision}" for serving in servings]
        calibrated = [f"{cascade.stages[stage].engine}-{cascade.stages[stage].precision}" for stage in self.path]
        passed = self.workdir.cache / f"rechecked-{cascade.fingerprint}-{'-'.join(backends)}"
        if backends == calibrated or passed.exists():
            return self
        say(f"The cascade was calibrated on {', '.join(calibrated)}. Rechecking it on {', '.join(backends)}.")
        rows = self.workdir.held_out(cascade).of_split("calibration").sample(RECHECK_ROWS)
        routing, failures = self.route(Pairs.stored(rows.table, self.fields))
        stored = rows.probabilities.copy()
        for stage, kind in self.kinds.items():  # Out-of-fold scores came from other weights than those served.
            found, served = fold_scores(self._stored(stage), Pairs.stored(rows.table, kind.reads), SERVED)
            stored[stage, found] = cascade.scale.stretched(served)
        before = cascade.routing.route(stored).grade
        # Earlier releases scored unreadable rows too. That they now get no grade says nothing of this machine.
        now = np.where([failures.get(row) == UNREADABLE for row in range(len(rows))], before, routing.state.grade)
        loss, error = clustered_mean(1.0 * (before == rows.labels) - (now == rows.labels), rows.groups)
        agreement, self.cut = (before == now).mean(), 0
        if loss > RECHECK_LOSS + 2 * error or agreement < RECHECK_AGREEMENT:
            raise AutorelError(
                f"On this machine the cascade changes {1 - agreement:.1%} of its grades and {-loss:+.1%} in accuracy. "
                "Calibrate it here with autorel cascade, or choose the calibrated back end with device=."
            )
        with suppress(OSError):  # A read-only work directory is rechecked each time.
            write_bytes(passed, b"")
        return self


def _answer_alone(routing: Routing, stage: int, rows: np.ndarray, scores: np.ndarray) -> None:
    """Give rows that have left the route the calibrated answer of this one stage, where it has scored them."""
    state = routing.state
    state.abandon(rows, stage)
    if len(rows := rows[~np.isnan(scores[rows]).any(1)]):
        answer = routing.policy.combiner.predict((stage,), [scores[rows]])
        routing.scores[stage][rows] = scores[rows]
        state.scored_by[rows], state.grade[rows], state.confidence[rows] = 1 << stage, answer.grade, answer.confidence
