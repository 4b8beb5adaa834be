"""The machine and the spending limits under which stages run."""

import ctypes
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from autorel.errors import AutorelError
from autorel.scoring.prompted.budget import Budget
from autorel.scoring.scorer import Scorer
from autorel.stages.kind import kind_of
from autorel.store.stages import Serving, Stage


def has_gpu() -> bool:
    try:  # Without NVIDIA's driver there is no need to import torch.
        ctypes.CDLL("nvcuda.dll" if hasattr(ctypes, "windll") else "libcuda.so.1")
    except OSError:
        return False
    if find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


class SourceTable(NamedTuple):
    """A table that pairs were read from. Unless the command has ``given`` its ``key``, the work directory named it."""

    key: str
    path: str
    given: bool


@dataclass(frozen=True)
class Runtime:
    """Where and how stages run. ``cache`` is the work directory's, and ``max_dollars`` replaces all caps."""

    device: str = "auto"
    cache: Path | None = None
    workers: int | None = None
    max_dollars: float | None = None
    remembered_pairs: int = 400_000
    """How many pairs' scores each stage keeps in memory."""
    sources: list[SourceTable] = field(default_factory=list, compare=False)
    """A stage that sends pairs off this machine checks these first."""
    _budgets: dict[str, Budget] = field(default_factory=dict, init=False, compare=False)

    def on_gpu(self) -> bool:
        if self.device == "gpu" and not has_gpu():
            raise AutorelError("device=gpu needs a CUDA GPU and the [train] extra, and this machine lacks one of them.")
        return self.device != "cpu" and has_gpu()

    def budget(self, stage: str, own_cap: float) -> Budget:
        """The spending cap of a paid stage: its own, or with ``max_dollars``, one that all stages share."""
        payer, cap = (stage, own_cap) if self.max_dollars is None else ("", self.max_dollars)
        return self._budgets.setdefault(payer, Budget(cap))

    @property
    def spent(self) -> float:
        """What the paid stages that it opened have cost, in dollars."""
        return sum(budget.spent for budget in self._budgets.values())

    def prepare(self, stage: Stage) -> Serving:
        return kind_of(stage).prepare(stage, self)

    def open(self, stage: Stage) -> Scorer:
        return kind_of(stage).open(stage, self)
