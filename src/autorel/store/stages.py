"""A stage's folder: its model, what it was made from, and how it is served."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from autorel.data.grades import Scale
from autorel.store import documents
from autorel.store.documents import Document


class StageInfo(Document):
    """``inputs`` is a digest of all that training depends on, and ``origin`` the arguments that ask for it again."""

    name: str
    kind: Literal["trained", "prompted"]
    fingerprint: str
    grades: list[str]
    recipe: dict[str, Any]
    inputs: str = ""
    origin: list[str] = []
    validation: dict[str, float] = {}
    training_seconds: float = 0.0


class Serving(Document):
    """How one engine serves a stage, and how close to float32 and how fast it proved."""

    engine: str
    precision: str
    gpu: bool = False
    agreement: float | None = None
    pairs_per_second: float | None = None
    workers: int = 1
    dollars_per_million: float | None = None


@dataclass(frozen=True)
class Stage:
    folder: Path

    @cached_property
    def info(self) -> StageInfo:
        return documents.load(StageInfo, self.folder / "stage.json")

    @property
    def scale(self) -> Scale:
        return Scale(tuple(self.info.grades))

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def scores(self) -> Path:
        return self.folder / "scores.parquet"

    @property
    def probe(self) -> Path:
        """A few hundred pairs: training rows that set int8 ranges, and calibration rows that check an export."""
        return self.folder / "probe.parquet"

    @property
    def trained_on(self) -> Path:
        """The hashes of all queries that shaped the weights."""
        return self.folder / "trained_on.parquet"

    def trained_queries(self) -> np.ndarray:
        if self.info.kind == "prompted":
            return np.zeros(0, np.uint64)
        return documents.load_table(self.trained_on)["hash"].to_numpy()

    def engine_folder(self, engine: str) -> Path:
        return self.folder / "engines" / engine

    def serving(self, engine: str) -> Serving | None:
        path = self.engine_folder(engine) / "serving.json"
        return documents.load(Serving, path) if path.exists() else None

    def save_serving(self, serving: Serving) -> None:
        documents.save(serving, self.engine_folder(serving.engine) / "serving.json")


def digest_folder(folder: Path, salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for path in sorted(folder.iterdir()):
        with path.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:16]
