"""The base class of every kind of stage, and finding the class that a config or a stored stage names."""

import hashlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np

from autorel.data.grades import Scale
from autorel.data.labels import Labelled
from autorel.data.pairs import Pairs
from autorel.scoring.scorer import Scorer
from autorel.store import documents
from autorel.store.cascades import Cascade
from autorel.store.registry import class_name, find_class
from autorel.store.stages import Serving, Stage, StageInfo
from autorel.training.recipe import Hardware
from autorel.training.rows import TrainingRows

if TYPE_CHECKING:
    from autorel.stages.runtime import Runtime

BUILT_IN = {
    "trained": "autorel.stages.finetuned.FineTunedStage",
    "early_exit": "autorel.stages.early_exit.EarlyExitStage",
    "prompted": "autorel.stages.prompted.PromptedStage",
    "column": "autorel.stages.column.ColumnStage",
}
"""The built-in classes by their ``kind`` in ``stage.json``. Any other kind is stored as its class's full name."""
OWN_PRECISION = "own"


@dataclass(frozen=True)
class StageRequest:
    """What a stage is made from, besides its own settings.

    ``origin`` has the arguments that ask for it again, and ``watch`` receives training curves. With a teacher,
    ``teaching`` identifies it and its unlabelled files, and ``teach`` gives the rows it graded and its stages.
    A stage that is built on another gets that as ``base``, and from ``unlabelled`` any pairs that the user gave.
    """

    labelled: Labelled
    hardware: Hardware
    seed: int
    origin: list[str] = field(default_factory=list)
    teaching: list[str] | None = None
    teach: Callable[[], tuple[TrainingRows, list[Stage]]] | None = None
    watch: Callable[[dict[str, float]], None] | None = None
    base: Stage | None = None
    unlabelled: Callable[[Sequence[str]], Pairs] | None = None


class StageKind(ABC):
    """One kind of stage: how it is made, fingerprinted and opened.

    A subclass is a frozen dataclass of the keys in its ``conf/stage/NAME.yaml``, whose ``_target_`` names the class.
    It must have a ``name`` and implement `open`. The other defaults suit a stage that its settings fully describe.
    """

    name: str
    trains = False
    """Whether it learns from the training rows, and so takes ``trainer``, ``seed`` and ``teacher``."""
    given = False
    """Whether its answers come with the pairs, so that reading them takes no time and spends nothing."""
    path_keys: Sequence[str] = ()
    """The settings that may name a file. They are remembered as absolute paths."""
    warm_up_rows = 0
    """How many pairs it scores before it is timed."""
    forecast_rows = 2000
    """The largest sample that a dry run may send to it."""
    max_actors: int | None = None
    """The most copies of it that Ray may run."""

    @property
    def reads(self) -> Sequence[str]:
        """The fields that it reads besides the query and title: ``query_id``, ``product_id`` or any column."""
        return ()

    @property
    def built_on(self) -> str | None:
        """The name of a stage that must be made first, because this one is made from it."""
        return None

    @property
    def paid(self) -> bool:
        """Whether it spends from ``max_dollars``."""
        return False

    @property
    def priced(self) -> bool:
        """Whether its cost is known or can be measured."""
        return True

    @property
    def score_only(self) -> bool:
        """Whether it only ranks pairs, and so has no grade of its own to keep."""
        return False

    def column_scorer(self) -> Scorer | None:
        """For a ``given`` kind, its scorer, which needs no stored files."""
        return None

    def lacks(self, pairs: Pairs) -> np.ndarray:
        """For a ``given`` kind, a mask of the pairs that came without its answer."""
        return np.zeros(len(pairs), bool)

    def unused_keys(self) -> tuple[list[str], str]:
        """The keys that have no effect with these settings, and the reason."""
        return [], ""

    def vetted(self, stored: Stage | None, given: Collection[str]) -> Self:
        """These settings, made safe to use. If they come from a ``stored`` stage, only those ``given`` are trusted."""
        return self

    def fingerprint(self, scale: Scale) -> str:
        """A digest that changes whenever an answer could."""
        return digest(class_name(type(self)), self, scale.names)

    def digests(self, request: StageRequest, stored: Stage | None = None) -> list[str]:
        """A digest of all that `make` would use, and then any older digests that stand for the same stage."""
        return [self.fingerprint(request.labelled.scale)]

    def why_stale(self, stage: Stage, request: StageRequest) -> str | None:
        """Why the stored stage must be made again, or None."""
        return None if stage.info.inputs in self.digests(request, stage) else "its settings have changed"

    def updated(self, info: StageInfo, request: StageRequest) -> StageInfo:
        """A stored stage's record, with any new settings that need no training. A new fingerprint rescores it."""
        return info

    def make(self, folder: Path, request: StageRequest) -> Stage | None:
        """Write the stage to ``folder / "stage"``. Only on a training node other than the first is the result None."""
        own, scale = class_name(type(self)), request.labelled.scale
        info = StageInfo(
            name=self.name,
            kind=next((kind for kind, target in BUILT_IN.items() if target == own), own),
            fingerprint=self.fingerprint(scale),
            grades=list(scale.names),
            recipe=self.stored_settings(),
            inputs=self.digests(request)[0],
            origin=request.origin,
        )
        shutil.rmtree(folder / "stage", ignore_errors=True)
        documents.save(info, folder / "stage" / "stage.json")
        return Stage(folder / "stage")

    def stored_settings(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    def prepare(self, stage: Stage, runtime: "Runtime") -> Serving:
        """Get the stage ready for this machine, and say how it is served here."""
        return stage.serving("python") or Serving(engine="python", precision=OWN_PRECISION)

    def has_room(self, stage: Stage, runtime: "Runtime") -> bool:
        """Whether it fits in memory beside the stages that are open now."""
        return True

    @abstractmethod
    def open(self, stage: Stage, runtime: "Runtime") -> Scorer:
        """Load the stage, ready to score pairs."""

    def open_in(self, cascade: Cascade, index: int, stage: Stage, runtime: "Runtime") -> Scorer:
        """`open`, with whatever a cascade has tuned for it as the stage of this ``index``."""
        return self.open(stage, runtime)


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:16]


def find_kind(name: str) -> type[StageKind]:
    return find_class(BUILT_IN.get(name, name), StageKind, "stage", BUILT_IN.values())


def kind_of(stage: Stage) -> StageKind:
    """A stored stage's kind, with the settings that it was made with."""
    try:
        return msgspec.convert(stage.info.recipe, find_kind(stage.info.kind))
    except msgspec.ValidationError as error:
        raise documents.damaged(stage.folder / "stage.json", error) from error


def fields_read(kinds: Iterable[StageKind]) -> list[str]:
    return sorted({name for kind in kinds for name in kind.reads})
