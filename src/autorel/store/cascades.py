"""``cascade.json``: all that labelling needs besides the stages' own folders."""

import hashlib
import math
from typing import Any

import msgspec
import numpy as np

from autorel.data.conversions import Conversion, ScoreConversion
from autorel.data.grades import Scale
from autorel.data.scores import Scores
from autorel.routing.combiners import Remapped
from autorel.routing.crossfit import Sample
from autorel.routing.early_exit import EARLY, WHOLE
from autorel.routing.nested import Fold, outer_folds, route_folds
from autorel.routing.policy import Policy
from autorel.routing.router import VOTE, VOTE_NAME, RouteState, Rule
from autorel.routing.target import Target
from autorel.store import documents
from autorel.store.documents import Document

UNCHECKED = (
    "Nobody has checked this cascade against people's grades, so its grades have no confidence. "
    "To check it, have a queue from autorel review graded, and run autorel fit again."
)


class StageRef(msgspec.Struct):
    """One stage of the line-up. A column of a score table has no fingerprint, engine or precision.

    ``conversion`` turns a column of grades or scores into probabilities. ``score_only`` marks any other stage that
    has no grade of its own.
    """

    name: str
    cost: float
    fingerprint: str | None = None
    engine: str | None = None
    precision: str | None = None
    pairs_per_second: float | None = None
    gpu: bool = False
    conversion: Conversion | None = None
    score_only: bool = False


class EarlyExits(msgspec.Struct):
    """How the first of two stages, which is the second with early exits, was certified on the calibration rows.

    ``shares`` of the pairs were answered after ``depths`` layers, and the share ``differing`` got another grade.
    ``drop`` is the upper confidence bound on the loss of accuracy, if the target was a drop.
    """

    margin: float
    depths: list[float]
    shares: list[float]
    differing: float
    drop: float | None

    def describe(self, shares: list[float]) -> str:
        early = (
            f"layer {math.ceil(depth)} answers {share:.0%}"
            for depth, share in zip(self.depths[:-1], shares[:-1], strict=True)
        )
        return f"Of the pairs, {', '.join(early)}, and the whole model {shares[-1]:.0%}."


def sample_of(rows: Scores, stages: list[StageRef]) -> Sample:
    """Held-out rows of a line-up, as routing takes them."""
    costs = np.array([stage.cost for stage in stages])
    score_only = tuple(
        index for index, stage in enumerate(stages) if stage.score_only or isinstance(stage.conversion, ScoreConversion)
    )
    return Sample(rows.probabilities, rows.labels, rows.groups, costs, score_only)


class Cascade(Document):
    """A tuned cascade.

    Attributes
    ----------
    rows : str
        The name of the table of held-out scores that it was tuned on.
    reach : list of float
        The share of the calibration rows that each stage scores.
    dollars : bool
        Whether costs are in dollars a million pairs.
    frontier : list of Rule
        Other rules, for the report's curve of accuracy against cost.
    alone, best_stage
        How each stage would answer by itself, if stages are remapped, and the most accurate of them.
    folds : list of Fold
        With no test rows, the cross-validated cascades that measure this one.
    checked : bool
        False if it was made with no labels. Its accuracy, cost and confidences then mean nothing.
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
    alone: Remapped | None = None
    best_stage: str | None = None
    folds: list[Fold] = []
    checked: bool = True
    early_exits: EarlyExits | None = None

    @property
    def scale(self) -> Scale:
        return Scale(tuple(self.grades))

    @property
    def names(self) -> list[str]:
        return [stage.name for stage in self.stages]

    @property
    def costs(self) -> np.ndarray:
        return np.array([stage.cost for stage in self.stages])

    @property
    def fingerprint(self) -> str:
        """A digest of all that the answers depend on. Unfinished jobs and review queues hold it.

        It must outlive upgrades, so the structs in ``routing`` leave a field out while it has its default. Give each
        new field a default that keeps the old behaviour, and never give one to an existing field.
        """
        stages = [(stage.name, stage.fingerprint, stage.precision) for stage in self.stages]
        conversions = [stage.conversion for stage in self.stages if stage.conversion]
        margin = [self.early_exits.margin] if self.early_exits else []
        parts = [self.grades, stages, self.routing, *conversions, *margin, *([] if self.checked else ["unchecked"])]
        return hashlib.sha256(documents.encode(parts)).hexdigest()[:16]

    @property
    def time_shares(self) -> list[float]:
        """Each stage's expected share of a job's time."""
        seconds = [reach / (ref.pairs_per_second or 1) for ref, reach in zip(self.stages, self.reach, strict=True)]
        return [each / sum(seconds) for each in seconds]

    @property
    def description(self) -> str:
        if self.early_exits:
            return f"{' → '.join(self.names)}, by early exits"
        path = " → ".join(self.names[stage] for stage in self.routing.rule.path)
        return path + {"single": " alone", "paper": ", by the paper's recipe", "fused": ", fused"}[self.kind]

    def test_rows(self, held_out: Scores) -> tuple[Scores, np.ndarray]:
        """The rows that measure it, and each one's index into ``folds``, which is 0 if there are none."""
        rows = held_out if self.folds else held_out.of_split("test")
        return rows, outer_folds(rows.groups) if self.folds else np.zeros(len(rows), np.int64)

    def test_answers(self, held_out: Scores) -> tuple[Scores, RouteState]:
        """The rows that measure it, and answers to them from a policy that was tuned without their queries."""
        rows, numbers = self.test_rows(held_out)
        return rows, route_folds([fold.routing for fold in self.folds] or [self.routing], rows.probabilities, numbers)

    def price(self, cost: float) -> str:
        return f"${cost:.3g} a million pairs" if self.dollars else f"{cost:.3g} a pair"

    def credit_whole_model(self, state: RouteState, probabilities: np.ndarray) -> None:
        """Mark as answered by the whole model the pairs that took no exit. Their two stored scores are equal."""
        if self.early_exits:
            state.stage[(probabilities[EARLY] == probabilities[WHOLE]).all(1)] = WHOLE

    def answered_by(self, state: RouteState) -> np.ndarray:
        """For each pair, the name of the stage that answered, or of the vote."""
        names = np.array([*self.names, VOTE_NAME], dtype=object)
        return names[np.where(state.stage == VOTE, len(self.stages), state.stage)]
