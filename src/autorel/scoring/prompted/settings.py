"""A prompted stage's settings, and the prompt that they give."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from autorel.bounds import Amount, Count
from autorel.data.grades import Scale
from autorel.errors import AutorelError
from autorel.scoring.prompted.prompt import LETTERS, Prompt, default_rubric
from autorel.settings.values import user_path


@dataclass(frozen=True)
class Prompted:
    """``conf/stage/prompted.yaml`` explains each field."""

    name: str
    model: str
    rubric: str | None
    max_characters: Count
    precision: Literal["auto", "bf16", "float32"]
    url: str | None
    key_env: str | None
    price_input: Amount | None
    price_output: Amount | None
    max_dollars: Amount
    max_tokens: Count
    concurrency: Annotated[int, Meta(ge=1, le=1024)]
    retries: Annotated[int, Meta(ge=0)]
    timeout: Annotated[float, Meta(gt=0, le=86_400)]
    named_fields: bool = False
    price_cached: Amount | None = None
    price_cache_write: Amount | None = None
    products_per_prompt: Annotated[int, Meta(ge=1, le=len(LETTERS))] = 1

    def __post_init__(self) -> None:
        # These messages quote no value, since it may be a key that was put in the wrong place.
        if self.key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_env):
            raise AutorelError("stage.key_env takes the name of an environment variable, such as MY_KEY, not the key.")
        if self.url is None:
            return
        if not _is_plain_url(self.url):
            raise AutorelError(
                "stage.url must look like https://host/v1, with no password or query. "
                "A key goes in the environment variable that stage.key_env names."
            )
        if self.price_input is None or self.price_output is None:
            raise AutorelError(
                "A server's cost and spending cap need stage.price_input= and stage.price_output=, "
                "in dollars for a million tokens. Give 0 for a server that is free."
            )

    @property
    def input_prices(self) -> tuple[float, float, float]:
        """The prices of a plain input token, one read from the server's cache, and one written to it."""
        plain = self.price_input or 0
        cached, write = (plain if price is None else price for price in (self.price_cached, self.price_cache_write))
        return plain, cached, write

    def prompt(self, scale: Scale) -> Prompt:
        rubric = _read_rubric(user_path(self.rubric)) if self.rubric else default_rubric(scale)
        return Prompt(rubric, scale, self.max_characters, self.products_per_prompt if self.url else 1)


def _read_rubric(path: Path) -> str:
    try:
        rubric = path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise AutorelError(f"Cannot read the rubric {path}: {cause}. Name a text file with stage.rubric=.") from error
    if not rubric:
        raise AutorelError(f"The rubric {path} is empty. Say in it what each grade means.")
    return rubric


def _is_plain_url(url: str) -> bool:
    import httpx

    try:
        parts = httpx.URL(url)
        has_server = parts.scheme in ("http", "https") and bool(parts.host)
    except (httpx.InvalidURL, UnicodeError):
        return False
    valid_port = parts.port is None or 0 < parts.port < 2**16
    return has_server and valid_port and not parts.userinfo and not re.search(r"[\s?#]", url)
