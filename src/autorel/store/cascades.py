"""``cascade.json``: all that labelling needs besides the stages' own folders."""

import hashlib
from typing import Any

import msgspec
import numpy as np

from autorel.data.grades import Scale
from autorel.routing.policy import Policy
from autorel.routing.router import VOTE, VOTE_NAME, RouteState, Rule
from autorel.routing.target import Target
from autorel.store import documents
from autorel.store.documents import Document


class StageRef(msgspec.Struct):
    """One stage of the line-up. A column of a score table has no fingerprint, engine or precision."""

    name: str
    cost: float
    fingerprint: str | None = None
    engine: str | None = None
    precision: str | None = None
    pairs_per_second: float | None = None
    gpu: bool = False


class Cascade(Document):
    """A tuned cascade.

    ``rows`` names the score table that it was tuned on, ``reach`` is the share of those that each stage scores,
    ``frontier`` has other rules for the report's curve, and ``dollars`` says if costs are $ a million pairs.
    """

    grades: list[str]
    stages: list[StageRef]
    router: str
    kind: str
    target: Target | None
    accuracy: float
    cost: float
    dollars: bool
    generated: bool
    rows: str
    routing: Policy
    frontier: list[Rule]
    reach: list[float]
    presets: dict[str, dict[str, Any]] = {}

    @property
    def scale(self) -> Scale:
        return Scale(tuple(self.grades))

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.stages]

    @property
    def costs(self) -> np.ndarray:
        return np.array([member.cost for member in self.stages])

    @property
    def fingerprint(self) -> str:
        """Changes whenever an answer could."""
        stages = [(member.name, member.fingerprint, member.precision) for member in self.stages]
        return hashlib.sha256(documents.encode([self.grades, stages, self.routing])).hexdigest()[:16]

    @property
    def time_shares(self) -> list[float]:
        """Each stage's expected share of a job's time."""
        seconds = [reach / (m.pairs_per_second or 1) for m, reach in zip(self.stages, self.reach, strict=True)]
        return [each / sum(seconds) for each in seconds]

    @property
    def description(self) -> str:
        path = " → ".join(self.names[stage] for stage in self.routing.rule.path)
        return {"single": f"{path} alone", "paper": f"{path}, by the paper's recipe", "fused": f"{path}, fused"}[
            self.kind
        ]

    def price(self, cost: float) -> str:
        return f"${cost:.3g} a million pairs" if self.dollars else f"{cost:.3g} a pair"

    def answered_by(self, walk: RouteState) -> np.ndarray:
        """The name of whoever answered each pair."""
        names = np.array([*self.names, VOTE_NAME], dtype=object)
        return names[np.where(walk.stage == VOTE, len(self.stages), walk.stage)]
