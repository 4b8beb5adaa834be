"""HTTP requests to one engine, and the messages for what can go wrong."""

import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx
import msgspec

from autorel.console import duration, say
from autorel.errors import AutorelError
from autorel.qrels.engines.credentials import HEADER_NAME, Credentials
from autorel.retries import LONGEST_PAUSE, LOOPBACK, Retries, is_passing, retry_after
from autorel.settings.values import user_path

MAX_REPLY_BYTES = 500_000_000
ERROR_PATH = "error.errors.failed_shards.root_cause.reason.caused_by.reason.detail.msg.message"
"""The keys that lead down to the cause in an error's body. Those that a body lacks are skipped."""


class Fault(Exception):
    """The engine gave no ranking. The text completes "The engine …", and ``query`` is the one at fault, if known."""

    query: str | None = None


class PassingFault(Fault):
    """A temporary fault, after which the request is tried again."""


def parse_url(url: str) -> httpx.URL:
    """Check a web address. No message repeats it, in case it holds a secret."""
    with suppress(httpx.InvalidURL, UnicodeError):
        parsed = httpx.URL(url)
        if parsed.userinfo:
            raise AutorelError("url= must not hold credentials. Put them in a variable, and name it with key_env=.")
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return parsed
    raise AutorelError("url= is not a web address. Give one such as url=http://localhost:9200.")


class Connection:
    """A pool of connections to one engine, which threads can share.

    It uses httpx's transport and not its client, which would log each URL with any key in it, and would send one
    reply's cookies with the next query. A transport follows no redirect.
    """

    def __init__(
        self,
        url: httpx.URL,
        credentials: Credentials,
        headers: Sequence[str],
        ca_file: str | None,
        timeout: float,
        retries: int,
    ) -> None:
        self.origin = f"{url.scheme}://{url.netloc.decode()}"
        self.credentials, self.retries, self._timeout = credentials, Retries(retries, PassingFault), timeout
        self._headers = httpx.Headers({"Accept": "application/json", "User-Agent": "autorel"})
        self._headers.update(dict(map(_header, headers)) | credentials.headers)
        remote = url.host not in LOOPBACK
        if remote and url.scheme == "http" and credentials.variable:
            say(f"{self.origin} is not https, so the credentials travel unencrypted.")
        verify = _trusted(ca_file) if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
        try:
            self._transport = httpx.HTTPTransport(verify, proxy=_proxy(url) if remote else None, limits=limits)
        except (ValueError, ImportError, httpx.InvalidURL):  # The error is not shown, as it may hold a password.
            raise AutorelError(
                f"Cannot use the proxy that the environment names. Give an http one, or add {url.host} to NO_PROXY."
            ) from None

    def close(self) -> None:
        self.retries.stop.set()
        self._transport.close()

    def send(self, url: httpx.URL, body: bytes | None, content_type: str = "application/json") -> Any:
        """POST a body, or GET without one, and return the reply's JSON."""
        if key := self.credentials.parameter:
            url = url.copy_with(query=b"&".join(filter(None, (url.query, key))))
        extensions = {"timeout": httpx.Timeout(self._timeout).as_dict()}
        request = httpx.Request(
            "POST" if body else "GET", url, headers=self._headers, content=body, extensions=extensions
        )
        if body:
            request.headers.setdefault("Content-Type", content_type)
        self.retries.wait()
        response, content = self._exchange(request)
        try:
            reply = msgspec.json.decode(content)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            reply = content[:100_000].decode(errors="replace")
            if response.is_success:
                raise Fault(f"did not answer in JSON ({self.complaint(reply)}). Check url=") from None
        if response.is_success:
            return reply
        if response.is_redirect:
            target = self.complaint(response.headers.get("location", "").partition("?")[0])
            raise Fault(f"redirects to {target}, and autorel follows no redirect. Give the final address in url=")
        fault = self.fault(response.status_code, reply)
        if isinstance(fault, PassingFault):
            if (pause := retry_after(response.headers)) > LONGEST_PAUSE:
                raise Fault(f"asks for a pause of {duration(pause)}. Run this again after it")
            self.retries.pause(pause)
        raise fault

    def _exchange(self, request: httpx.Request) -> tuple[httpx.Response, bytearray]:
        content = bytearray()
        try:
            response = self._transport.handle_request(request)
            try:
                for block in response.iter_bytes():
                    content += block
                    if len(content) > MAX_REPLY_BYTES:
                        raise Fault(f"sent over {MAX_REPLY_BYTES:,} bytes in one reply. Lower k= or batch=")
            finally:
                response.close()
        except httpx.TimeoutException:
            raise PassingFault(f"did not answer within timeout={self._timeout:g} seconds") from None
        except httpx.RequestError as error:
            cause = self.complaint(str(error))
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                fix = "Check the host's name, and give a private authority's certificate with ca_file="
                raise Fault(f"has a certificate that cannot be verified ({cause}). {fix}") from None
            raise PassingFault(f"cannot be reached ({cause}). Check url=, and that the engine is up") from None
        return response, content

    def fault(self, status: int, reply: Any) -> Fault:
        said = f"{status} {self.complaint(reply)}".strip()
        if status in (401, 403):
            variable = self.credentials.variable
            fix = f"Check {variable} and auth=" if variable else "Name the variable with its credentials in key_env="
            return Fault(f"refused access ({said}). {fix}")
        if status in (404, 405):
            return Fault(f"answered {said}. Check service=, url= and index=")
        if is_passing(status):
            return PassingFault(f"answered {said}")
        return Fault(f"refused the request ({said}). Check the template")

    def complaint(self, reply: Any) -> str:
        """The cause that an error's body gives, in one short line and without the secret."""
        for key in ERROR_PATH.split("."):
            reply = reply[0] if isinstance(reply, list) and reply else reply
            reply = (reply.get(key) or reply) if isinstance(reply, dict) else reply
        text = self.credentials.redacted(reply if isinstance(reply, str) else msgspec.json.encode(reply).decode())
        return "".join(filter(str.isprintable, " ".join(text.split())[:300])).rstrip(".")


def _header(line: str) -> tuple[str, str]:
    found = re.fullmatch(rf"({HEADER_NAME}): *([ -~]*?) *", line, re.ASCII)
    if not found:
        raise AutorelError("Each of headers= must be Name:value, in ASCII, as in headers=[X-Store:uk].")
    if found[1].lower() == "authorization":
        raise AutorelError("headers= must not hold credentials. Put them in a variable, and name it with key_env=.")
    return found[1], found[2]


def _proxy(url: httpx.URL) -> str | None:
    """The proxy that the environment names for this address."""
    proxies = {} if proxy_bypass(url.netloc.decode()) else getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _trusted(ca_file: str | None) -> ssl.SSLContext:
    if ca_file is None:
        return httpx.create_ssl_context()
    try:
        return ssl.create_default_context(cafile=user_path(ca_file))
    except OSError as error:
        raise AutorelError(f"ca_file={ca_file} is not a PEM file of certificates: {error}") from error
