"""A server's reply, and the grade probabilities in it."""

import json
import math
import re
from itertools import dropwhile
from typing import NamedTuple

import msgspec
import numpy as np

from autorel.scoring.prompted.prompt import LETTERS, Prompt

PLAIN_CONFIDENCE = 0.9
"""Given to an answer that has no log-probabilities. Calibration replaces it with how often such answers are right."""
MIN_PROBABILITY = 1e-9
CUT_SHORT = "the answer reached stage.max_tokens before it gave a grade"
END_OF_THINKING = re.compile(r"</(?:think|thinking|thought)>|\[/THINK\]|◁/think▷")
END_TOKEN = re.compile(r"\s*(<.*>)?\s*")
"""White space, or a token such as ``<|im_end|>`` that ends a reply and is no part of its text."""


class NoAnswer(Exception):
    """Why one pair has no grade. Other pairs may still get theirs."""


class Token(msgspec.Struct):
    token: str
    logprob: float | None = None
    top_logprobs: list["Token"] | None = None


class Logprobs(msgspec.Struct):
    content: list[Token] | None = None


class Part(msgspec.Struct):
    type: str = "text"
    text: str | None = None


class Message(msgspec.Struct):
    content: str | list[Part] | None = None

    def answer(self) -> str:
        """The text without the model's thinking, which may come before it or as parts of their own."""
        content = self.content or ""
        if not isinstance(content, str):
            content = "".join(part.text or "" for part in content if part.type == "text")
        return END_OF_THINKING.split(content)[-1]


class Choice(msgspec.Struct):
    message: Message | None = None
    finish_reason: str | None = None
    logprobs: Logprobs | None = None


class TokenCounts(NamedTuple):
    """``cached`` and ``cache_writes`` are the parts of ``read`` that came from the server's cache, and went into it."""

    read: float
    written: float
    cached: float = 0
    cache_writes: float = 0


class PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek's name for the cached tokens.


class Reply(msgspec.Struct):
    choices: list[Choice]
    usage: Usage | None = None

    def text(self) -> str:
        return message.answer() if self.choices and (message := self.choices[0].message) else ""

    def tokens(self) -> TokenCounts | None:
        """How many tokens were read and written, if the server says."""
        usage = self.usage or Usage()
        if not (usage.prompt_tokens or usage.total_tokens):
            return None
        read, details = usage.prompt_tokens or 0, usage.prompt_tokens_details or PromptDetails()
        # Gemini and xAI bill thinking as output, but count it only in the total.
        written = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - read)
        cached = min(max(details.cached_tokens or usage.prompt_cache_hit_tokens or 0, 0), read)
        return TokenCounts(read, written, cached, min(max(details.cache_write_tokens or 0, 0), read - cached))


def probabilities(reply: Reply, prompt: Prompt, count: int) -> list[list[float] | NoAnswer]:
    """For each of the ``count`` products asked about, its grades' probabilities or why it has none."""
    if not reply.choices:
        raise NoAnswer("the server's reply held no answer")
    choice, text = reply.choices[0], reply.text()
    if (choice.finish_reason or "").startswith("content_filter"):
        raise NoAnswer("the server's content filter stopped the answer")
    if prompt.products == 1 or (count == 1 and "{" not in text):
        return [_graded(choice, prompt, text, text)]
    try:
        members = json.loads(text[text.find("{") : text.rfind("}") + 1], object_pairs_hook=list)
    except (ValueError, RecursionError):
        members = []
    # A model that skips or adds a product may have lettered the others wrongly, so then none of its grades counts.
    if [letter for letter, _ in members] != list(LETTERS[:count]):
        raise NoAnswer(
            CUT_SHORT
            if choice.finish_reason == "length"
            else f"the answer {text[:40]!r} lacks one grade for each title"
        )
    return [_graded(choice, prompt, _as_text(grade), text.rpartition(f'"{letter}"')[2]) for letter, grade in members]


def _as_text(value: object) -> str:
    """A JSON value as an answer to parse. A list such as ``[2]`` must not be read as the grade 2."""
    return str(value) if isinstance(value, int | str) else f"not a number: {value}"


def _graded(choice: Choice, prompt: Prompt, answer: str, to_the_end: str) -> list[float] | NoAnswer:
    """One product's probabilities. ``to_the_end`` is its ``answer`` with all that follows it in the reply."""
    grade = prompt.grade_of(answer)
    if grade is None and choice.finish_reason == "length":
        return NoAnswer(CUT_SHORT)
    if grade is None:
        return NoAnswer(f"the answer {answer[:40]!r} is not a grade")
    symbol, tokens = prompt.symbols[grade], choice.logprobs.content or [] if choice.logprobs else []
    token = _answer_token(tokens, to_the_end, symbol) if symbol in answer else None
    weights = _from_logprobs(token, prompt.symbols, grade)
    if weights is None:
        weights = np.full(len(prompt.symbols), (1 - PLAIN_CONFIDENCE) / (len(prompt.symbols) - 1))
        weights[grade] = PLAIN_CONFIDENCE
    return (weights / weights.sum()).tolist()


def _answer_token(tokens: list[Token], answer: str, symbol: str) -> Token | None:
    """The token that wrote the grade's ``symbol`` in the answer, or None if no one token did.

    The list may start with the model's thinking, with nothing to mark its end. So the answer is matched from the
    end: the token is the one from which the rest spell out the rest of the answer.
    """
    _, found, rest = answer.partition(symbol)
    wanted, spelt = "".join((found + rest).split()), ""
    for token in dropwhile(lambda token: END_TOKEN.fullmatch(token.token), reversed(tokens)):
        spelt = "".join(token.token.split()) + spelt
        if len(spelt) >= len(wanted):
            return token if spelt == wanted and token.token.strip() == symbol else None
    return None


def _from_logprobs(answer: Token | None, symbols: list[str], grade: int) -> np.ndarray | None:
    """Each grade's weight at the token that gave the answer, if the server lists them."""
    if answer is None or not answer.top_logprobs:
        return None
    listed = [*answer.top_logprobs, *([] if any(t.token == answer.token for t in answer.top_logprobs) else [answer])]
    chances = [(token.token.strip(), math.exp(min(token.logprob, 0))) for token in listed if token.logprob is not None]
    weights = np.array([sum(chance for text, chance in chances if text == symbol) for symbol in symbols], float)
    if not weights[grade]:
        return None
    # A grade that is not listed is no likelier than the last that is, nor than all that is left.
    unlisted = min(min(chance for _, chance in chances), 1 - sum(chance for _, chance in chances))
    return np.where(weights > 0, weights, unlisted / len(symbols)).clip(MIN_PROBABILITY)
