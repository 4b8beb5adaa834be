"""A prompted stage's settings and rubric, and the folder that stores them."""

import hashlib
import re
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from autorel.atomic import write_bytes
from autorel.bounds import Amount, Count
from autorel.data.grades import Scale
from autorel.errors import AutorelError
from autorel.scoring.prompted.prompt import Prompt, default_rubric
from autorel.store import documents
from autorel.store.stages import Stage, StageInfo

RUBRIC = "rubric.txt"
LOCAL_KEYS = ("precision",)
SERVER_KEYS = (
    "key_env",
    "price_input",
    "price_output",
    "max_dollars",
    "max_tokens",
    "concurrency",
    "retries",
    "timeout",
)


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

    def idle_keys(self) -> tuple[list[str], str]:
        """The keys that would have no effect, and why."""
        keys, reason = (LOCAL_KEYS, "with stage.url") if self.url else (SERVER_KEYS, "without stage.url")
        return [f"stage.{key}" for key in keys], reason

    def prompt(self, scale: Scale) -> Prompt:
        rubric = _read_rubric(Path(self.rubric).expanduser()) if self.rubric else default_rubric(scale)
        return Prompt(rubric, scale, self.max_characters)

    def fingerprint(self, prompt: Prompt) -> str:
        """Changes whenever an answer could, and so not with prices, the cap or concurrency."""
        decoding = self.max_tokens if self.url else self.precision
        return _hashed(self.model, self.url, decoding, prompt.message("", ""), prompt.max_characters)

    def digest(self, scale: Scale) -> str:
        """Changes with any setting, so that ``fit`` stores a new price or cap."""
        recipe = self.portable()
        return _hashed(recipe, recipe.fingerprint(self.prompt(scale)))

    def portable(self) -> "Prompted":
        """The settings as they are stored: the rubric has its own file, and a folder means the same from anywhere."""
        folder = Path(self.model).expanduser()
        model = str(folder.absolute()) if not self.url and folder.is_dir() else self.model
        return replace(self, model=model, rubric=None)


def write_prompted(folder: Path, recipe: Prompted, scale: Scale, origin: list[str]) -> Stage:
    prompt, stored = recipe.prompt(scale), recipe.portable()
    info = StageInfo(
        name=recipe.name,
        kind="prompted",
        fingerprint=stored.fingerprint(prompt),
        grades=list(scale.names),
        recipe=asdict(stored),
        inputs=recipe.digest(scale),
        origin=origin,
    )
    shutil.rmtree(folder, ignore_errors=True)
    write_bytes(folder / RUBRIC, f"{prompt.rubric}\n".encode())
    documents.save(info, folder / "stage.json")
    return Stage(folder)


def read_prompted(stage: Stage) -> tuple[Prompted, Prompt]:
    try:
        recipe = msgspec.convert(stage.info.recipe, Prompted)
    except msgspec.ValidationError as error:
        raise documents.damaged(stage.folder / "stage.json", error) from error
    prompt = Prompt(_read_rubric(stage.folder / RUBRIC), stage.scale, recipe.max_characters)
    if recipe.fingerprint(prompt) != stage.info.fingerprint:
        raise AutorelError(
            f"The prompt of {recipe.name} has changed since it was scored, so its calibration no longer holds. "
            f"To adopt the change: autorel fit stage.rubric={stage.folder / RUBRIC}"
        )
    return recipe, prompt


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
    try:
        parts = urlsplit(url)
        reachable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return reachable and not re.search(r"[\s?#]", url) and "@" not in parts.netloc


def _hashed(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:16]
