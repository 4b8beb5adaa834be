"""Which keys and files this user lets a stage send to which server.

A work directory may come from someone else, so what it says is no consent. That is kept in the user's own folder.
"""

import os
import shlex
from contextlib import suppress
from pathlib import Path

import httpx

from autorel.errors import AutorelError
from autorel.retries import LOOPBACK

ALLOW = "AUTOREL_ALLOW_KEY"
USUAL_KEYS = {
    "ANTHROPIC_API_KEY@https://api.anthropic.com",
    "DEEPSEEK_API_KEY@https://api.deepseek.com",
    "FIREWORKS_API_KEY@https://api.fireworks.ai",
    "GEMINI_API_KEY@https://generativelanguage.googleapis.com",
    "GOOGLE_API_KEY@https://generativelanguage.googleapis.com",
    "GROQ_API_KEY@https://api.groq.com",
    "MISTRAL_API_KEY@https://api.mistral.ai",
    "OPENAI_API_KEY@https://api.openai.com",
    "OPENROUTER_API_KEY@https://openrouter.ai",
    "TOGETHER_API_KEY@https://api.together.xyz",
    "XAI_API_KEY@https://api.x.ai",
}
_given_now: set[str] = set()
"""This process's pairings, which hold even where the user's folder cannot be written."""


def pairing(sent: str | Path, url: str | None) -> str:
    """A variable or file with the server that gets it, as in ``MY_KEY@https://host``."""
    if url is None:
        return f"{sent}@local"
    server = httpx.URL(url)
    return f"{sent}@{server.scheme}://{server.netloc.decode()}"


def is_allowed(wanted: str) -> bool:
    with suppress(OSError, RuntimeError):
        if wanted in _file().read_text("utf-8", "surrogateescape").splitlines():
            return True
    return wanted in _given_now


def allow(given: str) -> None:
    if given in USUAL_KEYS or is_allowed(given):
        return
    _given_now.add(given)
    if given.isprintable():  # A line break in a stored path would add a pairing of its author's choice.
        with suppress(OSError, RuntimeError):
            _file().parent.mkdir(parents=True, exist_ok=True)
            with _file().open("a", encoding="utf-8", errors="surrogateescape") as file:
                file.write(f"{given}\n")


def note_server(url: str) -> None:
    """The user typed this server, so this process may send it the tables that their work directory remembers."""
    _given_now.add(pairing("", url))


def check_table(stage: str, url: str, key: str, path: str, given: bool) -> None:
    """Refuse to send a table's pairs to a server if only the work directory brought the two together."""
    if httpx.URL(url).host in LOOPBACK:
        return
    if given or pairing("", url) in _given_now:
        allow(pairing(path, url))
    elif not is_allowed(pairing(path, url)):
        raise AutorelError(
            f"The stored stage {stage} would send pairs from {path} to {url}. "
            f"If you trust that server with them, give {key}={shlex.quote(path)} once in this command."
        )


def check_key(stage: str, variable: str, url: str, given: bool = False) -> None:
    """Refuse to send a variable to a server that the user has not allowed. ``given`` means they typed it just now."""
    wanted = pairing(variable, url)
    if wanted in USUAL_KEYS or httpx.URL(url).host in LOOPBACK:
        return
    if given or wanted in os.environ.get(ALLOW, "").replace(",", " ").split():
        allow(wanted)
    elif not is_allowed(wanted):
        raise AutorelError(
            f"The stored stage {stage} would send your {variable} to {wanted.partition('@')[2]}. "
            f"If you trust that server with it, run this once with {ALLOW}={shlex.quote(wanted)} in the environment."
        )


def _file() -> Path:
    """Raises ``RuntimeError`` for a user with no home folder."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "autorel" / "allowed.txt"
