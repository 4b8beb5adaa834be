"""A model behind an OpenAI-compatible server, as a stage."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autorel.console import say
from autorel.data.pairs import Pairs
from autorel.errors import AutorelError
from autorel.retries import Stopped
from autorel.scoring.prompted.budget import Budget
from autorel.scoring.prompted.cache import Answer, AnswerCache
from autorel.scoring.prompted.prompt import Prompt, titles_of
from autorel.scoring.prompted.replies import NoAnswer, Reply, TokenCounts, probabilities
from autorel.scoring.prompted.server import Passing, Server
from autorel.scoring.prompted.settings import Prompted
from autorel.scoring.scorer import Scorer

BYTES_PER_TOKEN = 4
GROUPS_PER_WORKER = 4
"""How many prompts of several products each worker sends between two reports of progress."""
FAILURES_IN_A_ROW = 50
"""This many failures in a row point to the server or the prompt, so the command stops."""


class Pair(NamedTuple):
    """A query and a title, quoted as the prompt has them."""

    query: str
    title: str


Group = tuple[Pair, ...]
"""The pairs of one request. They share their query."""
Answers = dict[Pair, Answer]
UNASKED = Answer([], 0, 0)


class RemotePromptScorer(Scorer):
    """Answers are stored by pair, not by request, so a pair is not bought again when it falls in another group."""

    def __init__(self, recipe: Prompted, prompt: Prompt, cache: Path | None, budget: Budget) -> None:
        self.recipe, self.prompt, self.spending = recipe, prompt, budget
        self.server, self._cache = Server(recipe, budget), AnswerCache(cache)
        self._failures: dict[Pair, str] = {}
        self._lock, self._failures_in_a_row = threading.Lock(), 0
        self._said: set[str] = set()
        self._answered, self._dollars = 0, 0.0
        self._one_batch_at_a_time = threading.Lock()
        self._has_worked = self._cache.get(self._request(None)) is not None

    def score(self, pairs: Pairs) -> np.ndarray:
        return next(self._score_pieces(pairs, [slice(None)]))[1]

    def score_in_steps(self, pairs: Pairs) -> Iterator[tuple[slice, np.ndarray]]:
        if self.prompt.products == 1:
            return super().score_in_steps(pairs)
        step = self.prompt.products * self.recipe.concurrency * GROUPS_PER_WORKER
        return self._score_pieces(pairs, [slice(at, min(at + step, len(pairs))) for at in range(0, len(pairs), step)])

    def failure(self, pair: Pairs) -> str:
        return self._failures.get(self._quoted(pair)[0], "it gave no usable answer")

    def dollars_per_million(self) -> float:
        """What the answered pairs cost when they were first asked, whether or not they came from the cache now."""
        return self._dollars / max(self._answered, 1) * 1e6

    def record_spending(self, ledger: Path) -> None:
        self.server.budget.keep_in(ledger)

    def _score_pieces(self, pairs: Pairs, pieces: list[slice]) -> Iterator[tuple[slice, np.ndarray]]:
        """Groups are formed over all the pairs, since a query's rows may lie in several pieces."""
        quoted = self._quoted(pairs)
        self.cut += sum(map(self.prompt.cuts, pairs.queries, pairs.titles))
        answers = {pair: self._cache.get(self._request(pair)) or UNASKED for pair in dict.fromkeys(quoted)}
        self.remembered += sum(bool(answers[pair].probabilities) for pair in quoted)
        waiting = {pair: group for group in _groups(answers, self.prompt.products) for pair in group}
        for piece in pieces:
            due = dict.fromkeys(waiting[pair] for pair in quoted[piece] if pair in waiting)
            self._ask_all(due, answers)
            for group in due:
                for pair in group:
                    del waiting[pair]
            result = np.full((len(quoted[piece]), len(self.prompt.scale)), np.nan)
            for row, answer in enumerate(answers[pair] for pair in quoted[piece]):
                if answer.probabilities:
                    result[row] = answer.probabilities
                    self._answered += 1
                    self._dollars += self.server.dollars(answer.tokens)
            yield piece, result

    def _quoted(self, pairs: Pairs) -> list[Pair]:
        return list(map(Pair, map(self.prompt.quoted, pairs.queries), map(self.prompt.quoted, titles_of(pairs))))

    def _request(self, pair: Pair | None) -> object:
        """The cache key of a pair's answer. Under the key of None, an entry records that the prompt has worked."""
        message = self.prompt.asking(pair.query, [pair.title]) if pair else self.prompt.instructions
        return [str(self.server.url), self.recipe.model, self.server.decoding, message, *self.prompt.grouping]

    def _ask_all(self, groups: Iterable[Group], answers: Answers) -> None:
        def ask(group: Group) -> None:
            try:
                self._ask(group, answers)
            except Stopped:
                pass
            except BaseException:
                self.server.retries.stop.set()
                raise

        with self._one_batch_at_a_time, ThreadPoolExecutor(self.recipe.concurrency) as pool:
            self.server.retries.stop.clear()
            try:
                list(pool.map(ask, groups))
            finally:  # After an error or Ctrl-C nothing more is sent, and what is in flight is still cached.
                self.server.retries.stop.set()

    def _ask(self, group: Group, answers: Answers) -> None:
        """Store the group's grades. A pair that got none among others is asked again alone, and bears both costs."""
        outcomes, tokens = self._outcomes(group)
        kept = {}
        for pair, outcome in zip(group, outcomes, strict=True):
            if isinstance(outcome, list) or (len(group) > 1 and not isinstance(outcome, Passing)):
                total = (own + shared / len(group) for own, shared in zip(answers[pair].tokens, tokens, strict=True))
                kept[pair] = Answer(outcome if isinstance(outcome, list) else [], *total)
        self._cache.put([(self._request(pair), answer) for pair, answer in kept.items()])
        answers.update(kept)
        for pair, outcome in zip(group, outcomes, strict=True):
            if isinstance(outcome, list):
                self._succeed(kept[pair])
            elif pair in kept:
                self._say_once(f"Products that {self.recipe.name} fails to grade together are asked again one by one.")
                self._ask((pair,), answers)
            else:
                self._fail(pair, outcome)

    def _outcomes(self, group: Group) -> tuple[list[list[float] | NoAnswer], TokenCounts]:
        """Each pair's probabilities or why it has none, and what the request used."""
        message, tokens = self.prompt.asking(group[0].query, [pair.title for pair in group]), TokenCounts(0, 0)
        try:
            reply = self.server.ask(message, self.prompt.schema(len(group)) if self.prompt.products > 1 else None)
            tokens = reply.tokens() or self._estimated(reply, message)
            return probabilities(reply, self.prompt, len(group)), tokens
        except NoAnswer as error:
            return [error] * len(group), tokens

    def _succeed(self, answer: Answer) -> None:
        with self._lock:
            if not self._has_worked:
                self._cache.put([(self._request(None), answer)])
            self._failures_in_a_row, self._has_worked = 0, True

    def _fail(self, pair: Pair, reason: NoAnswer) -> None:
        # Once the prompt is known to work, a pair that is refused again does not count. Otherwise a run that asks
        # again for earlier refusals would stop at them every time, and never reach the pairs after them.
        counts = isinstance(reason, Passing) or self._cache.note_refusal(self._request(pair)) or not self._has_worked
        with self._lock:
            self._failures[pair] = str(reason)
            self._failures_in_a_row += counts
            if self._failures_in_a_row < FAILURES_IN_A_ROW:
                return
            self._failures_in_a_row = 0
        raise AutorelError(
            f"{self.recipe.name} failed on {FAILURES_IN_A_ROW} pairs in a row: {reason}. "
            "Check the server, stage.model and the rubric. The answers so far are kept."
        )

    def _estimated(self, reply: Reply, message: str) -> TokenCounts:
        self._say_once(
            f"The server reports no token counts, so its cost is estimated at {BYTES_PER_TOKEN} bytes a token."
        )
        read, written = (len(text.encode()) // BYTES_PER_TOKEN for text in (message, reply.text()))
        return TokenCounts(read, max(written, 1))

    def _say_once(self, message: str) -> None:
        with self._lock:
            if message not in self._said:
                self._said.add(message)
                say(message)


def _groups(answers: Answers, size: int) -> Iterator[Group]:
    """Divide each query's ungraded pairs evenly into groups of at most ``size``.

    They are shuffled by their text. The order of the rows may follow people's grades or a ranker's, and a model that
    favours the first product would then look better than it is, or favour that ranker.
    """
    by_query: dict[str, list[Pair]] = defaultdict(list)
    for pair, answer in answers.items():
        if answer is UNASKED and size > 1:
            by_query[pair.query].append(pair)
        elif not answer.probabilities:
            yield (pair,)
    for pairs in by_query.values():
        pairs.sort(key=lambda pair: hashlib.sha256("".join(pair).encode()).digest())
        count = -(-len(pairs) // size)
        yield from (tuple(pairs[first::count]) for first in range(count))
