"""What people's grades for a random sample say about the cascade's accuracy now."""

from dataclasses import dataclass

import numpy as np

from autorel.data.splits import MIN_QUERIES
from autorel.queues.grade_store import medians
from autorel.queues.queues import UNJUDGED, About, Pick
from autorel.queues.responses import Filled
from autorel.routing.guarantee import lower_bound
from autorel.stats import Estimate, clustered_interval
from autorel.store.workdir import Workdir
from autorel.tables.text import query_groups

LEVEL = 0.9
SKIPPED = "This audit cannot tell: its verdict rests on the pairs that people skipped being right. Have them graded."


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
        if self.queries < MIN_QUERIES or self.accuracy.low < goal <= self.accuracy.high:
            return None
        return self.accuracy.low >= goal


def measure(right: np.ndarray, groups: np.ndarray, goal: float) -> Audit:
    """``right`` marks the model's grades that people agreed with, and ``groups`` numbers their queries."""
    right = right.astype(bool)
    above = lower_bound(right, groups, (1 - LEVEL) / 2)
    more = above.more_queries(goal) if above.queries >= MIN_QUERIES else None
    return Audit(clustered_interval(right, groups, LEVEL), len(right), above.queries, more)


def findings(filled: Filled, cascade: str | None) -> list[str]:
    """What a queue's grades show, in sentences. ``cascade`` is the fingerprint of the one in use."""
    queue, about = filled.queue, filled.queue.about
    rows, labels = medians(filled)
    table = queue.rows.take(rows)
    weights = table["weight"].to_numpy() * table["by_model"].to_numpy()
    right = np.repeat(1.0 * (table["grade"].to_numpy() == labels), weights)
    if about.pick == UNJUDGED:
        return ["The grades count in the next fit."]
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
            _verdict(audit, about) if _stands(audit, filled) else SKIPPED,
        ]
    if blank := len(queue.rows) - len(rows):
        lines.append(f"{blank:,} pairs have no grade yet.")
    if cascade != about.cascade:
        lines.append("The cascade has changed since this queue was written, and these figures are the earlier one's.")
    return [*lines, "The grades count in the next fit."]


def _stands(audit: Audit, filled: Filled) -> bool:
    """People skip hard pairs, so a goal must also hold with those counted wrong. Stopping early skips nothing."""
    goal, (rows, labels) = filled.queue.about.goal, medians(filled)
    if not audit.holds(goal):
        return True
    table = filled.queue.rows.slice(0, rows[-1] + 1)
    right = np.zeros(len(table), bool)
    right[rows] = table["grade"].to_numpy()[rows] == labels
    weights = table["weight"].to_numpy() * table["by_model"].to_numpy()
    groups = query_groups(table["query"].to_pylist())
    return bool(measure(np.repeat(right, weights), np.repeat(groups, weights), goal).holds(goal))


def _verdict(audit: Audit, about: About) -> str:
    basis, goal = about.basis.capitalize(), f"{about.goal:.3f}"
    match audit.holds(about.goal):
        case True:
            return f"{basis} still holds: the whole interval is above {goal}."
        case False:
            return f"{basis} no longer holds: the whole interval is below {goal}. Label more such pairs, and refit."
    if audit.queries < MIN_QUERIES:
        advice = f"That takes {MIN_QUERIES} queries or more."
    elif audit.more_queries:
        advice = f"About {audit.more_queries:,} more queries would settle it."
    else:
        advice = "A larger size= may settle it."
    return f"This audit cannot tell whether {about.basis} holds, which takes an accuracy of {goal}. {advice}"
