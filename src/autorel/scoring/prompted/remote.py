"""A model behind an OpenAI-compatible server, as a stage."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from autorel.console import say
from autorel.data.pairs import Pairs
from autorel.errors import AutorelError
from autorel.retries import Stopped
from autorel.scoring.prompted.budget import Budget
from autorel.scoring.prompted.cache import Answer, AnswerCache
from autorel.scoring.prompted.prompt import Prompt, titles_of
from autorel.scoring.prompted.replies import NoAnswer, Reply, probabilities
from autorel.scoring.prompted.server import Passing, Server
from autorel.scoring.prompted.settings import Prompted
from autorel.scoring.scorer import Scorer

BYTES_PER_TOKEN = 4
FAILURES_IN_A_ROW = 50
"""This many failures in a row point to the server or the prompt, so the command stops."""


class RemotePromptScorer(Scorer):
    def __init__(self, recipe: Prompted, prompt: Prompt, cache: Path | None, budget: Budget) -> None:
        self.recipe, self.prompt = recipe, prompt
        self.server, self._cache = Server(recipe, budget), AnswerCache(cache)
        self._failures: dict[str, str] = {}
        self._lock, self._failing, self._estimating = threading.Lock(), 0, False
        self._pairs = self._read = self._written = 0
        self._turn = threading.Lock()
        self._has_worked = self._cache.get(self._request(prompt.instructions)) is not None

    def score(self, pairs: Pairs) -> np.ndarray:
        messages = list(map(self.prompt.message, pairs.queries, titles_of(pairs)))
        self.cut += sum(map(self.prompt.cuts, pairs.queries, pairs.titles))
        answers = {message: self._cache.get(self._request(message)) for message in dict.fromkeys(messages)}
        self.remembered += sum(answers[message] is not None for message in messages)
        answers |= self._ask_all([message for message, answer in answers.items() if answer is None])
        result = np.full((len(messages), len(self.prompt.scale)), np.nan)
        for row, message in enumerate(messages):
            if answer := answers[message]:
                result[row] = answer.probabilities
                self._pairs += 1
                self._read += answer.read
                self._written += answer.written
        return result

    def failure(self, pair: Pairs) -> str:
        return self._failures.get(self.prompt.message(pair.queries[0], titles_of(pair)[0]), "it gave no usable answer")

    def dollars_per_million(self) -> float:
        """What the answered pairs cost when they were first asked, whether or not they came from the cache now."""
        return self.server.dollars(self._read, self._written) / max(self._pairs, 1) * 1e6

    def record_spending(self, ledger: Path) -> None:
        self.server.budget.keep_in(ledger)

    def _request(self, message: str) -> object:
        return [str(self.server.url), self.recipe.model, self.server.decoding, message]

    def _ask_all(self, messages: list[str]) -> dict[str, Answer | None]:
        with self._turn, ThreadPoolExecutor(self.recipe.concurrency) as pool:
            self.server.retries.stop.clear()
            try:
                return dict(zip(messages, pool.map(self._ask, messages), strict=True))
            finally:  # After an error or Ctrl-C nothing more is sent, and what is in flight is still cached.
                self.server.retries.stop.set()

    def _ask(self, message: str) -> Answer | None:
        try:
            try:
                reply = self.server.ask(message)
                answer = Answer(probabilities(reply, self.prompt), *self._tokens(reply, message))
            except NoAnswer as error:
                self._fail(message, error)
                return None
            self._cache.put(self._request(message), answer)
        except Stopped:
            return None
        except BaseException:
            self.server.retries.stop.set()
            raise
        with self._lock:
            if not self._has_worked:
                self._cache.put(self._request(self.prompt.instructions), answer)
            self._failing, self._has_worked = 0, True
        return answer

    def _fail(self, message: str, reason: NoAnswer) -> None:
        # Once the prompt is known to work, a pair that is refused again does not count. Otherwise a run that asks
        # again for earlier refusals would stop at them every time, and never reach the pairs after them.
        counts = isinstance(reason, Passing) or self._cache.note_refusal(self._request(message)) or not self._has_worked
        with self._lock:
            self._failures[message] = str(reason)
            self._failing += counts
            if self._failing < FAILURES_IN_A_ROW:
                return
            self._failing = 0
        raise AutorelError(
            f"{self.recipe.name} failed on {FAILURES_IN_A_ROW} pairs in a row: {reason}. "
            "Check the server, stage.model and the rubric. The answers so far are kept."
        )

    def _tokens(self, reply: Reply, message: str) -> tuple[int, int]:
        if tokens := reply.tokens():
            return tokens
        with self._lock:
            if not self._estimating:
                say(f"The server reports no token counts, so its cost is estimated at {BYTES_PER_TOKEN} bytes a token.")
            self._estimating = True
        return len(message.encode()) // BYTES_PER_TOKEN, 1
