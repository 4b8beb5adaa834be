"""A stage's folder: its model, what it was made from, and how it is served."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from autorel.data.grades import Scale
from autorel.errors import AutorelError
from autorel.settings.values import user_path
from autorel.store import documents
from autorel.store.documents import Document

Word = Annotated[str, Meta(pattern=r"^[\w-]+\Z")]
"""Text that becomes part of a path, and so must not be able to name another folder."""


class StageInfo(Document):
    """``stage.json``.

    ``inputs`` is a digest of the settings and rows that it was trained with, and ``origin`` the arguments that ask
    for it again. ``trained_as`` is its first fingerprint, if ``stage.serve`` has changed since. ``teachers`` has the
    version of each stage that taught it, and ``base`` is a digest of the local weights that it started from.
    ``taught_rows`` counts the pairs that its teachers graded for it.
    """

    name: str
    kind: str
    fingerprint: Word
    grades: list[str]
    recipe: dict[str, Any]
    inputs: str = ""
    origin: list[str] = []
    validation: dict[str, float] = {}
    training_seconds: float = 0.0
    trained_as: str = ""
    teachers: dict[str, str] = {}
    base: str = ""
    taught_rows: int = 0

    @property
    def version(self) -> str:
        """Changes with the weights or the prompt, but not with how they are served."""
        return self.trained_as or self.fingerprint


class Serving(Document):
    """How one back end, named by ``engine``, serves a stage, and how close to float32 and how fast it proved."""

    engine: Word
    precision: Word
    gpu: bool = False
    agreement: float | None = None
    pairs_per_second: float | None = None
    workers: int = 1
    dollars_per_million: float | None = None
    checksum: str = ""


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
    def fold_scores(self) -> Path:
        """Only a cross-fitted stage has this: each training pair's out-of-fold probabilities, and its own."""
        return self.folder / "folds.parquet"

    @property
    def probe(self) -> Path:
        """A few hundred pairs: training rows that set int8 ranges, and calibration rows that check an export."""
        return self.folder / "probe.parquet"

    @property
    def trained_on(self) -> Path:
        """The hashes of all queries that shaped the weights."""
        return self.folder / "trained_on.parquet"

    def trained_queries(self) -> np.ndarray:
        """The hashes in `trained_on`. A stage with no model of its own has learnt from none."""
        if not (self.model.exists() or self.trained_on.exists()):
            return np.zeros(0, np.uint64)
        return documents.load_table(self.trained_on)["hash"].to_numpy()

    def check_model(self) -> None:
        """Refuse weights, a config or a tokenizer other than those that training saved."""
        if digest_folder(self.model, self.info.inputs) != self.info.version:
            raise AutorelError(
                f"{self.model} is damaged: its files are not those that training saved. "
                "Restore them from a copy, or train the stage again with autorel fit."
            )
        adapter = self.model / "adapter_config.json"
        if self.info.base and adapter.exists():
            folder = json.loads(adapter.read_bytes())["base_model_name_or_path"]
            if base_digest(folder) not in ("", self.info.base):
                raise AutorelError(
                    f"The weights in {folder} have changed since {self.info.name} was trained on top of them. "
                    "Restore them, or train the stage again with autorel fit."
                )

    def export_checksum(self) -> str:
        """A digest of all the files that the CPU back end reads."""
        folder = self.engine_folder("onnx")
        return digest_files([folder / "model.onnx", folder / "weights.bin", self.model / "tokenizer.json"])

    def engine_folder(self, engine: str) -> Path:
        return self.folder / "engines" / engine

    def serving(self, engine: str) -> Serving | None:
        path = self.engine_folder(engine) / "serving.json"
        return documents.load(Serving, path) if path.exists() else None

    def save_serving(self, serving: Serving) -> None:
        documents.save(serving, self.engine_folder(serving.engine) / "serving.json")


def base_digest(model: str) -> str:
    """A digest of the weights in a local folder. It is empty for a hub id, or a folder that has gone."""
    folder = user_path(model)
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])
    return digest_files(files) if files else ""


def digest_folder(folder: Path, salt: str = "") -> str:
    """A digest of a model's files. Hidden files and model cards, which other programs add, do not count."""
    files = [path for path in folder.glob("[!.]*") if path.suffix != ".md"]
    return digest_files(sorted(files), salt)


def digest_files(paths: list[Path], salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for path in filter(Path.is_file, paths):
        status = path.stat()
        digest.update(_sha256(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest.hexdigest()[:16]


@lru_cache(256)
def _sha256(path: Path, *status: int) -> bytes:
    """A process reads a file again only if its ``status`` has changed."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
