"""The structs of ``metrics.json``. ``docs/files.md`` explains the keys."""

from msgspec import Struct

from autorel.routing.known_curve import KnownPoint


class Interval(Struct):
    value: float
    low: float
    high: float


class Point(Struct):
    cost: float
    accuracy: float


class Quality(Point):
    macro_f1: float
    kappa: float
    quadratic_kappa: float
    ece: float


class RouterQuality(Quality, omit_defaults=True):
    interval: tuple[float, float]
    router: str | None = None
    kind: str | None = None


class StageQuality(Quality):
    raw_accuracy: float
    remapped: bool
    raw_ece: float
    recalibrated_accuracy: float
    share: float
    reached: float
    pairs_per_second: float | None
    served: str | None


class Exit(Struct):
    share: float
    accuracy: float
    confidence: float


class Ablation(Point):
    ece: float
    difference: Interval
    p: float


class Coverage(Struct):
    min_confidence: float
    coverage: float
    accuracy: float


class Slice(Struct):
    value: str
    pairs: int
    queries: int
    accuracy: float
    low: float
    high: float
    majority_accuracy: float


class RaterAgreement(Struct):
    share: float
    pairs: int


class Previous(Struct):
    description: str
    rows: int
    accuracy: float
    accuracy_now: float
    gain: Interval
    cost: str


class LearningPoint(Interval):
    pairs: int


class LearningCurve(Struct):
    stage: str
    points: list[LearningPoint]
    last_gain: Interval


class Metrics(Struct):
    rows: int
    queries: int
    checked: bool
    cross_validated: bool
    generated: bool
    grades: list[str]
    majority_accuracy: float
    cascade: RouterQuality
    known: list[KnownPoint]
    never_given: dict[str, float]
    by: dict[str, list[Slice]]
    stages: dict[str, StageQuality]
    best_stage: str
    exits: dict[str, Exit]
    paper: RouterQuality
    curves: dict[str, list[Point]]
    ablation: dict[str, Ablation]
    coverage: list[Coverage]
    rater_agreement: RaterAgreement | None
    previous: Previous | None
    learning_curve: LearningCurve | None

    @property
    def cost_change(self) -> float:
        """The cascade's cost against the best stage's: -0.25 is a quarter less."""
        best = self.stages[self.best_stage].cost
        return self.cascade.cost / best - 1 if best else 0
