"""A server's reply, and the grade probabilities in it."""

import math

import msgspec
import numpy as np

from autorel.scoring.prompted.prompt import Prompt

PLAIN_CONFIDENCE = 0.9
"""Given to an answer that has no log-probabilities. Calibration replaces it with how often such answers are right."""
LEAST = 1e-9


class NoAnswer(Exception):
    """Why one pair has no grade. Other pairs may still get theirs."""


class Token(msgspec.Struct):
    token: str
    logprob: float | None = None
    top_logprobs: list["Token"] | None = None


class Logprobs(msgspec.Struct):
    content: list[Token] | None = None


class Message(msgspec.Struct):
    content: str | None = None


class Choice(msgspec.Struct):
    message: Message
    finish_reason: str | None = None
    logprobs: Logprobs | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Reply(msgspec.Struct):
    choices: list[Choice]
    usage: Usage | None = None

    def tokens(self) -> tuple[int, int] | None:
        """How many were read and written, if the server says."""
        if self.usage and self.usage.prompt_tokens:
            return self.usage.prompt_tokens, self.usage.completion_tokens or 0
        return None


def probabilities(reply: Reply, prompt: Prompt) -> list[float]:
    if not reply.choices:
        raise NoAnswer("the server's reply held no answer")
    choice = reply.choices[0]
    text = choice.message.content or ""
    grade = prompt.grade_of(text.rpartition("</think>")[2])
    if choice.finish_reason == "content_filter":
        raise NoAnswer("the server's content filter stopped the answer")
    if grade is None and choice.finish_reason == "length":
        raise NoAnswer("the answer reached stage.max_tokens before it gave a grade")
    if grade is None:
        raise NoAnswer(f"the answer {text[:40]!r} is not a grade")
    weights = _from_logprobs(choice.logprobs.content or [] if choice.logprobs else [], prompt.symbols, grade)
    if weights is None:
        weights = np.full(len(prompt.symbols), (1 - PLAIN_CONFIDENCE) / (len(prompt.symbols) - 1))
        weights[grade] = PLAIN_CONFIDENCE
    return (weights / weights.sum()).tolist()


def _from_logprobs(tokens: list[Token], symbols: list[str], grade: int) -> np.ndarray | None:
    """Each grade's weight at the token that gave the answer, or None if no one token did."""
    start = max((place + 1 for place, token in enumerate(tokens) if "</think>" in token.token), default=0)
    answer = next((token for token in tokens[start:] if token.token.strip() == symbols[grade]), None)
    if answer is None or not answer.top_logprobs:
        return None
    listed = [*answer.top_logprobs, *([] if any(t.token == answer.token for t in answer.top_logprobs) else [answer])]
    chances = [(token.token.strip(), math.exp(min(token.logprob, 0))) for token in listed if token.logprob is not None]
    weights = np.array([sum(chance for text, chance in chances if text == symbol) for symbol in symbols], float)
    if not weights[grade]:
        return None
    # A grade that is not listed is no likelier than the last that is, nor than all that is left.
    unlisted = min(min(chance for _, chance in chances), 1 - sum(chance for _, chance in chances))
    return np.where(weights > 0, weights, unlisted / len(symbols)).clip(LEAST)
