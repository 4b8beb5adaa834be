"""The secret that a search engine asks for."""

import os
import re
from base64 import b64encode
from urllib.parse import quote, quote_plus

import msgspec

from autorel.errors import AutorelError

HEADER_NAME = r"[\w!#$%&'*+.^`|~-]+"


class Credentials:
    """The secret in an environment variable, as a header or a URL's parameter. No other object holds it."""

    def __init__(self, variable: str | None, auth: str | None, key_scheme: str) -> None:
        self.variable = variable
        self.headers: dict[str, str] = {}
        self.parameter = b""
        self._forms: list[str] = []  # The ways in which an error message could repeat the secret.
        if variable is None:
            return
        secret = os.environ.get(variable, "").strip()
        if not secret:  # The name is not shown, since a common slip is to give the secret itself.
            raise AutorelError("The variable that key_env= names is not set. Give the variable's name, not its value.")
        kind, _, name = (auth or ("basic" if ":" in secret else key_scheme)).partition(":")
        if not (secret.isprintable() and (secret.isascii() or kind in ("basic", "param"))):
            raise AutorelError(f"{variable} holds a character that a header cannot. Set it to the key alone.")
        encoded = b64encode(secret.encode()).decode()
        schemes = {"basic": f"Basic {encoded}", "bearer": f"Bearer {secret}", "apikey": f"ApiKey {secret}"}
        if kind in schemes and not name:
            self.headers = {"Authorization": schemes[kind]}
        elif kind == "header" and re.fullmatch(HEADER_NAME, name, re.ASCII):
            self.headers = {name: secret}
        elif kind == "param" and name:
            self.parameter = f"{quote(name, safe='')}={quote(secret, safe='')}".encode()
        else:
            raise AutorelError("auth= must be basic, bearer, apikey, header:NAME or param:NAME.")
        for part in filter(None, (secret, secret.partition(":")[2], encoded)):
            in_json = msgspec.json.encode(part).decode()[1:-1]
            self._forms += [part, quote(part, safe=""), quote_plus(part), in_json, in_json.replace("/", "\\/")]

    def redacted(self, text: str) -> str:
        for form in sorted(self._forms, key=len, reverse=True):
            text = text.replace(form, "[key]")
        return text
