"""What a cascade is asked to achieve."""

from dataclasses import dataclass

from autorel.errors import AutorelError

DEFAULT_DROP = 0.005


@dataclass(frozen=True)
class Target:
    """At most one of ``accuracy``, ``max_drop`` and ``cost``; with none, the default drop."""

    accuracy: float | None = None
    max_drop: float | None = None
    cost: float | None = None
    confidence: float | None = 0.9

    def __post_init__(self) -> None:
        if sum(value is not None for value in (self.accuracy, self.max_drop, self.cost)) > 1:
            raise AutorelError("Give only one of target.accuracy, target.max_drop and target.cost.")
        for name in ("accuracy", "max_drop"):
            if (value := getattr(self, name)) is not None and not 0 <= value <= 1:
                raise AutorelError(f"target.{name}={value:g} must be a fraction from 0 to 1, such as 0.89 for 89%.")
        if self.confidence is not None and not 0.5 <= self.confidence < 1:
            raise AutorelError("target.confidence must be at least 0.5 and below 1, or null for a point estimate.")
        if self.cost is not None and not self.cost > 0:
            raise AutorelError("target.cost must be above 0.")

    @property
    def drop(self) -> float | None:
        if self.accuracy is not None or self.cost is not None:
            return None
        return DEFAULT_DROP if self.max_drop is None else self.max_drop

    @property
    def goal(self) -> float:
        """What a lower bound must reach: the accuracy, or for a drop, minus that drop."""
        return self.accuracy or -(self.drop or 0.0)

    @property
    def risk(self) -> float | None:
        """The chance of missing the target that is accepted, or None for a point estimate."""
        return None if self.confidence is None or self.cost is not None else 1 - self.confidence

    def __str__(self) -> str:
        if self.cost is not None:
            return f"the best accuracy at a mean cost of at most {self.cost:g}"
        goal = f"accuracy {self.accuracy:g}" if self.drop is None else f"within {self.drop:g} of the best single stage"
        return goal + (", as a point estimate" if self.risk is None else f", with {self.confidence:.0%} confidence")
