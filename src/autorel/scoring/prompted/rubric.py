"""A prompted stage's settings and prompt, and the folder that stores them."""

import hashlib
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec

from autorel.data.grades import Scale
from autorel.store import documents
from autorel.store.stages import Stage, StageInfo


@dataclass(frozen=True)
class Prompted:
    name: str
    model: str
    rubric: str | None
    url: str | None
    max_dollars: float

    def digest(self, scale: Scale) -> str:
        return hashlib.sha256(msgspec.json.encode([self, scale.names])).hexdigest()[:16]


def write_prompted(folder: Path, recipe: Prompted, scale: Scale, origin: list[str]) -> Stage:
    shutil.rmtree(folder, ignore_errors=True)
    digest = recipe.digest(scale)
    info = StageInfo(
        name=recipe.name,
        kind="prompted",
        fingerprint=digest,
        grades=list(scale.names),
        recipe=asdict(recipe),
        inputs=digest,
        origin=origin,
    )
    documents.save(info, folder / "stage.json")
    return Stage(folder)
