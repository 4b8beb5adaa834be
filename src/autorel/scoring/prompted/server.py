"""Requests to an OpenAI-compatible server: its key, its limits, its dialect and its faults."""

import os
import re
import threading
from contextlib import suppress
from typing import Any

import httpx
import msgspec

from autorel.console import duration, say
from autorel.errors import AutorelError
from autorel.retries import LONGEST_PAUSE, LOOPBACK, Retries, is_passing, retry_after
from autorel.scoring.prompted.budget import Budget
from autorel.scoring.prompted.replies import NoAnswer, Reply, TokenCounts
from autorel.scoring.prompted.settings import Prompted

OPENAI = ("https", "api.openai.com")
MAX_LOGPROBS, FEW_LOGPROBS = 20, 5
"""OpenAI's limit on ``top_logprobs``, and that of some other servers."""
TEMPLATE_TOKENS = 256
"""Room for what a server's chat template adds to a message."""
MEMBER_TOKENS = 12
"""Room for one product in a JSON answer about several. Indented, it takes SmolLM2 seven tokens."""
UNSENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)
NO_CREDIT = re.compile(
    r"insufficient[ _](quota|credit|balance|funds)|credit balance is too low|(out of|all available) credits?",
    re.IGNORECASE,
)
"""Servers say this under several statuses. "Billing" is not matched, since Gemini's temporary 429 mentions it."""
SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
DURATION = r"([0-9]{1,9}(?:\.[0-9]+)?) ?(ms|s|m(?!il)|h)"
WAITS_IN_BODY = [
    re.compile(rf"{lead}((?:{DURATION}){{1,3}})", re.IGNORECASE)
    for lead in (r'"retryDelay"\s*:\s*"', r"(?:retry|try again) (?:in|after) ")
]
"""Gemini's ``RetryInfo``, and messages such as "try again in 1m30s" or "retry after 20 seconds"."""


class Passing(NoAnswer):
    """A temporary fault, so the request is worth sending again."""


class Unreachable(Passing):
    pass


class Server:
    def __init__(self, recipe: Prompted, budget: Budget) -> None:
        assert recipe.url
        self.recipe, self.budget, self.retries = recipe, budget, Retries(recipe.retries, Passing)
        self.url = httpx.URL(recipe.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")
        self._variable, self._key = find_key(self.url, recipe.key_env)
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=recipe.timeout,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=recipe.concurrency),
            trust_env=self.url.host not in LOOPBACK,  # A proxy cannot reach this machine's own server.
        )
        # max_tokens is tried first. Servers that lack it say so, but max_completion_tokens may be silently ignored.
        self.decoding = {
            "temperature": 0,
            "max_tokens": recipe.max_tokens,
            "logprobs": True,
            "top_logprobs": MAX_LOGPROBS,
        }
        self._accepted: dict[str, Any] = self.decoding
        if recipe.products_per_prompt > 1:
            self._accepted = self.decoding | {"response_format": {"type": "json_schema"}}
        self._lock = threading.Lock()

    def dollars(self, tokens: TokenCounts) -> float:
        plain, cached, cache_write = self.recipe.input_prices
        read = (tokens.read - tokens.cached - tokens.cache_writes) * plain
        read += tokens.cached * cached + tokens.cache_writes * cache_write
        return (read + tokens.written * (self.recipe.price_output or 0)) / 1e6

    def ask(self, message: str, schema: dict[str, Any] | None = None) -> Reply:
        """Raises ``NoAnswer`` if this message failed, and ``AutorelError`` if every other would too."""
        try:
            return self.retries.call(lambda: self._try(message, schema))
        except Unreachable as error:
            raise AutorelError(
                f"Cannot reach {self.url}: {error}. Check stage.url, and that the server is up."
            ) from error

    def _try(self, message: str, schema: dict[str, Any] | None) -> Reply:
        while True:
            decoding = self._accepted
            response, reply = self._post(message, decoding, schema)
            if reply:
                return reply
            if not (response.status_code in (400, 403, 422) and self._adapt(decoding, self._complaint(response))):
                raise self._fault(response)

    def _post(
        self, message: str, decoding: dict[str, Any], schema: dict[str, Any] | None
    ) -> tuple[httpx.Response, Reply | None]:
        body: dict[str, Any] = {
            "model": self.recipe.model,
            "messages": [{"role": "user", "content": message}],
            **decoding,
        }
        read, longest = len(message.encode()) + TEMPLATE_TOKENS, self.recipe.max_tokens  # No token is under a byte.
        if schema:
            longest += MEMBER_TOKENS * len(schema["properties"])
            body["max_tokens" if "max_tokens" in body else "max_completion_tokens"] = longest
        if schema and "response_format" in body:
            body["response_format"] = body["response_format"] | {
                "json_schema": {"name": "grades", "strict": True, "schema": schema}
            }
            read += len(msgspec.json.encode(schema))  # Some servers add it to the prompt.
        most = (read * max(self.recipe.input_prices) + longest * (self.recipe.price_output or 0)) / 1e6
        self.budget.reserve(most)
        cost: float | None = 0
        try:
            self.retries.wait()
            cost = None  # A request whose reply is lost may still be billed.
            response = self._client.post(self.url, json=body)
            if not response.is_success:
                cost = 0
                return response, None
            reply = msgspec.json.decode(response.content, type=Reply)
            cost = self.dollars(tokens) if (tokens := reply.tokens()) else None
            return response, reply
        except UNSENT as error:
            cost = 0
            raise Unreachable(self._redacted(str(error)) or "the connection timed out") from error
        except httpx.TimeoutException as error:
            raise Passing(f"the server did not answer within stage.timeout={self.recipe.timeout:g} seconds") from error
        except httpx.RequestError as error:
            raise Passing("the server broke off its reply") from error
        except (msgspec.DecodeError, UnicodeError) as error:
            raise Passing("the server's reply was not a chat completion") from error
        finally:
            self.budget.settle(most, cost)

    def _adapt(self, sent: dict[str, Any], complaint: str) -> bool:
        """Do without a parameter that the server complains of. True if the request is worth sending again."""
        with self._lock:
            if sent is not self._accepted:  # Another request has already adapted to it.
                return True
            decoding, complaint = dict(sent), complaint.lower()
            if "max_completion_tokens" in complaint and "max_tokens" in decoding:
                decoding["max_completion_tokens"] = decoding.pop("max_tokens")
            elif "logprob" in complaint and decoding.get("top_logprobs") == MAX_LOGPROBS:
                decoding["top_logprobs"] = FEW_LOGPROBS
            elif "logprob" in complaint and "logprobs" in decoding:
                del decoding["logprobs"], decoding["top_logprobs"]
                say(f"{self.recipe.model} refuses to give log-probabilities, so only its answers are used.")
            elif "temperature" in complaint and "temperature" in decoding:
                del decoding["temperature"]
                say(f"{self.recipe.model} refuses temperature 0, so its answers may vary.")
            elif re.search(r"response.?format|schema|structured", complaint) and "response_format" in decoding:
                del decoding["response_format"]
                say(f"{self.recipe.model} refuses a JSON schema, so only the prompt asks for JSON.")
            else:
                return False
            self._accepted = decoding
            return True

    def _fault(self, response: httpx.Response) -> Exception:
        status, complaint = response.status_code, self._complaint(response)
        said = f"{status} {complaint}".strip().rstrip(".")
        if status == 402 or NO_CREDIT.search(response.text):
            return AutorelError(f"{self.url} says that the account has no credit left ({said}). Top it up.")
        if status in (401, 403):
            fix = f"Check the key in {self._variable}." if self._key else "Name its key's variable with stage.key_env=."
            return AutorelError(f"{self.url} refused access ({said}). {fix}")
        if status in (404, 405) or response.is_redirect:
            return AutorelError(
                f"{self.url} answered {said}. Check stage.model, and stage.url, which often ends in /v1."
            )
        if not is_passing(status):
            return NoAnswer(f"the server refused the request ({said})")
        if (pause := retry_after(response.headers) or wait_in_body(response.text)) > LONGEST_PAUSE:
            return AutorelError(f"{self.url} asks for a pause of {duration(pause)} ({said}). Run this again after it.")
        self.retries.pause(pause)
        return Passing(f"the server kept answering {status} {response.reason_phrase}".strip())

    def _complaint(self, response: httpx.Response) -> str:
        found: Any = response.text
        with suppress(ValueError):
            found = response.json()
        found = found[0] if isinstance(found, list) and found else found  # Gemini wraps its errors in a list.
        for key in ("error", "detail", "message"):
            found = found.get(key, found) if isinstance(found, dict) else found
        return self._redacted(" ".join(str(found).split()))[:300]

    def _redacted(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def find_key(url: httpx.URL, variable: str | None) -> tuple[str | None, str | None]:
    """The variable that holds this server's key, and the key. Only OpenAI gets OPENAI_API_KEY unasked."""
    variable = variable or ("OPENAI_API_KEY" if (url.scheme, url.host) == OPENAI else None)
    if variable is None:
        return None, None
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise AutorelError(f"The environment variable {variable} holds no key. Set it to the key for {url.host}.")
    return variable, key


def wait_in_body(body: str) -> float:
    """The seconds that an error's body asks for, or 0."""
    for pattern in WAITS_IN_BODY:
        if found := pattern.search(body):
            parts = re.findall(DURATION, found[1].lower())
            return sum(float(number) * SECONDS_IN[unit] for number, unit in parts)
    return 0
