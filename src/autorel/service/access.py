"""Who may use the server: the checks of a request's host, origin and token."""

import base64
import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from autorel.errors import AutorelError

TOKEN_VARIABLE = "AUTOREL_TOKEN"
MIN_TOKEN = 16


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Access:
    """``host`` is the address that the server listens on. With a ``token``, every request but ``/health`` needs it."""

    host: str
    token: str = ""
    proxy_hosts: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.token and (self.proxy_hosts or not is_loopback(self.host)):
            raise AutorelError(
                f"With {'proxy_hosts=' if self.proxy_hosts else f'host={self.host}'} other machines could reach the "
                f"server, so it needs a token. Put a long random text in the environment variable {TOKEN_VARIABLE}."
            )
        if self.token and len(self.token) < MIN_TOKEN:
            raise AutorelError(f"{TOKEN_VARIABLE} is short enough to guess. Give it {MIN_TOKEN} characters or more.")

    def check(self, path: str, headers: Headers) -> None:
        """Raise the refusal, if a request earns one."""
        host, origin = headers.get("host", ""), headers.get("origin")
        try:
            name, source = urlsplit(f"//{host}").hostname or "", urlsplit(origin or "")
        except ValueError as error:
            raise HTTPException(403, "The Host or Origin header is not an address.") from error
        proxies = [each.lower() for each in self.proxy_hosts]
        # A web page can point its own name at 127.0.0.1. On any other address, the token keeps such a page out.
        if is_loopback(self.host) and not is_loopback(name) and name not in proxies:
            raise HTTPException(403, "This server does not answer to that Host. Name a proxy with proxy_hosts=.")
        if origin is not None and source.netloc.lower() != host.lower() and source.hostname not in proxies:
            raise HTTPException(403, "This server does not answer pages from another Origin.")
        if self.token and path != "/health" and not secrets.compare_digest(_token_in(headers), self.token.encode()):
            raise HTTPException(
                401,
                "Send the token as 'Authorization: Bearer TOKEN'. In a browser, give it as the password.",
                {"WWW-Authenticate": 'Basic realm="autorel", charset="UTF-8"'},
            )


def _token_in(headers: Headers) -> bytes:
    """A program's bearer token, or the password that a browser asked for."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode("latin-1")
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""
