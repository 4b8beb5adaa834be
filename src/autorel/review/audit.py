"""What people's grades for a random sample say about the cascade's accuracy now."""

from dataclasses import dataclass

import numpy as np

from autorel.data.splits import FEWEST_QUERIES
from autorel.data.text import query_groups
from autorel.review.filled import Filled
from autorel.review.queues import About, Pick
from autorel.review.returned import medians
from autorel.routing.guarantee import lower_bound
from autorel.stats import Estimate, resampled_mean
from autorel.store.workdir import Workdir

LEVEL = 0.9


def about_cascade(workdir: Workdir, pick: Pick) -> About:
    """Note the cascade's target as an accuracy now, since it may be another cascade's by the time grades return."""
    cascade = workdir.cascade()
    target = cascade.target
    goal, basis = cascade.accuracy, "the accuracy that the cascade was tuned to"
    if target and target.accuracy is not None:
        goal, basis = target.accuracy, "the target"
    elif target and target.drop is not None:
        rows = workdir.held_out(cascade).of_split("calibration")
        goal = float((rows.probabilities.argmax(2) == rows.labels).mean(1).max()) - target.drop
        basis = f"the target ({target.drop:g} under the best single stage on the calibration rows)"
    return About(pick, cascade.grades, cascade.fingerprint, goal, basis)


@dataclass(frozen=True)
class Audit:
    """``more_queries`` is about how many more would show that the goal is met, if it seems to be."""

    accuracy: Estimate
    pairs: int
    queries: int
    more_queries: int | None

    def holds(self, goal: float) -> bool | None:
        if self.queries < FEWEST_QUERIES or self.accuracy.low < goal <= self.accuracy.high:
            return None
        return self.accuracy.low >= goal


def measure(right: np.ndarray, groups: np.ndarray, goal: float) -> Audit:
    """Resampling queries gives no width to a sample with no mistakes, and too little to one of few queries.

    So the interval is widened to the bound with which targets are certified.
    """
    resampled = resampled_mean(right, groups, LEVEL)
    above, below = (lower_bound(values, groups, (1 - LEVEL) / 2) for values in (right, 1 - right))
    low, high = max(min(resampled.low, above.low), 0), min(max(resampled.high, 1 - below.low), 1)
    more = above.more_queries(goal) if above.queries >= FEWEST_QUERIES else None
    return Audit(Estimate(resampled.value, low, high), len(right), above.queries, more)


def findings(filled: Filled, cascade: str | None) -> list[str]:
    """What a queue's grades show, in sentences. ``cascade`` is the fingerprint of the one in use."""
    queue, about = filled.queue, filled.queue.about
    rows, labels = medians(filled)
    table = queue.rows.take(rows)
    weights = table["weight"].to_numpy() * table["by_model"].to_numpy()
    right = np.repeat(1.0 * (table["grade"].to_numpy() == labels), weights)
    if about.pick == "uncertain":
        return [
            f"People changed {int((1 - right).sum()):,} of the model's {len(right):,} grades. These pairs were picked "
            "for being hard, so they say nothing of its accuracy. Those of training queries count in the next fit."
        ]
    lines = []
    if len(right):
        audit = measure(right, np.repeat(query_groups(table["query"].to_pylist()), weights), about.goal)
        value, low, high = audit.accuracy
        lines += [
            f"The accuracy is {value:.3f} ({LEVEL:.0%} interval {low:.3f} to {high:.3f}), "
            f"from {audit.pairs:,} pairs of {audit.queries:,} queries.",
            _verdict(audit, about),
        ]
    if blank := len(queue.rows) - len(rows):
        lines.append(f"{blank:,} pairs have no grade yet. If people passed over the hard ones, the accuracy is lower.")
    if cascade != about.cascade:
        lines.append("The cascade has changed since this queue was written, and these figures are the earlier one's.")
    return [*lines, "The grades count in the next fit."]


def _verdict(audit: Audit, about: About) -> str:
    basis, goal = about.basis.capitalize(), f"{about.goal:.3f}"
    match audit.holds(about.goal):
        case True:
            return f"{basis} still holds: the whole interval is above {goal}."
        case False:
            return f"{basis} no longer holds: the whole interval is below {goal}. Label more such pairs, and refit."
    if audit.queries < FEWEST_QUERIES:
        advice = f"That takes {FEWEST_QUERIES} queries or more."
    elif audit.more_queries:
        advice = f"About {audit.more_queries:,} more queries would settle it."
    else:
        advice = "A larger size= may settle it."
    return f"This audit cannot tell whether {about.basis} holds, which takes an accuracy of {goal}. {advice}"
