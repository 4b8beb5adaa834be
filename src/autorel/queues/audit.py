"""What people's grades for a random sample say about the cascade's accuracy now."""

from dataclasses import dataclass

import numpy as np

from autorel.data.splits import MIN_QUERIES
from autorel.queues.queues import Pick, QueueInfo
from autorel.queues.responses import GradedQueue
from autorel.routing.guarantee import lower_bound
from autorel.stats import Estimate, clustered_interval
from autorel.store.workdir import Workdir
from autorel.tables.text import query_groups

LEVEL = 0.9
COUNTS_IN_FIT = "The grades count in the next fit."
SKIPPED = "This audit cannot tell: its verdict rests on the pairs that people skipped being right. Have them graded."


def queue_info(workdir: Workdir, pick: Pick) -> QueueInfo:
    """Record the cascade's target as an accuracy, since the cascade may change before the grades come back."""
    cascade = workdir.cascade()
    if not cascade.checked:
        return QueueInfo(pick, cascade.grades, cascade.fingerprint, 0.0, "")
    target = cascade.target
    goal, basis = cascade.accuracy, "the accuracy that the cascade was tuned to"
    if target and target.accuracy is not None:
        goal, basis = target.accuracy, "the target"
    elif target and target.drop is not None:
        rows = workdir.held_out(cascade).of_split("calibration")
        grades = rows.probabilities.argmax(2)
        if cascade.alone:  # The target is a drop from the stages as they are after remapping.
            grades = np.array([cascade.alone.predict((i,), [own]).grade for i, own in enumerate(rows.probabilities)])
        goal = float((grades == rows.labels).mean(1).max()) - target.drop
        basis = f"the target ({target.drop:g} under the best single stage on the calibration rows)"
    return QueueInfo(pick, cascade.grades, cascade.fingerprint, goal, basis)


@dataclass(frozen=True)
class Audit:
    """A measured accuracy. If it seems to meet the goal, about ``more_queries`` would show that it does."""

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


def findings(graded: GradedQueue, cascade: str | None) -> list[str]:
    """What a queue's grades show, in sentences. ``cascade`` is the fingerprint of the one in use."""
    table, (rows, labels) = graded.queue.rows, graded.medians
    changed = table["grade"].to_numpy()[rows] != labels
    weights = _weights(graded)[rows]
    of_labels = f"People changed {changed.sum():,} of these {len(rows):,} labels."
    match graded.queue.info.pick:
        case "random" | "queries":
            return [*_accuracy_findings(graded, cascade), COUNTS_IN_FIT]
        case "decisive":
            return ["The grades count in the next fit, unless their queries are held out."]
        case "informative":
            return [
                "These pairs were picked for what they teach, so they say nothing of the cascade's accuracy. The "
                "grades of training queries count in the next fit.",
                "To let them all inform their queries' other pairs, run annotate again with known= this work "
                "directory. Pick the next queue from that output.",
            ]
        case "disputed":
            return [f"{of_labels} Their grades replace the raters' median, in known= and in the next fit."]
        case "suspect":
            return [
                f"{of_labels} Their grades replace the labels in known= and in the next fit's training. Calibration "
                "and test rows are still measured against their first labels."
            ]
        case "uncertain":
            return [
                f"People changed {weights[changed].sum():,} of the model's {weights.sum():,} grades. These pairs were "
                f"picked for being hard, so they say nothing of its accuracy. {COUNTS_IN_FIT}"
            ]
    return [COUNTS_IN_FIT]


def _weights(graded: GradedQueue) -> np.ndarray:
    """How many of the model's grades each row stands for: 0 if it had none, and 2 if it was drawn twice."""
    return graded.queue.rows["weight"].to_numpy() * graded.queue.rows["by_model"].to_numpy()


def _accuracy_findings(graded: GradedQueue, cascade: str | None) -> list[str]:
    table, info, (rows, labels) = graded.queue.rows, graded.queue.info, graded.medians
    weights, groups = _weights(graded), query_groups(table["query"].to_pylist())
    right = np.zeros(len(table), bool)
    right[rows] = table["grade"].to_numpy()[rows] == labels
    counted = np.repeat(rows, weights[rows])
    lines = []
    if len(counted):
        audit = measure(right[counted], groups[counted], info.goal)
        # People skip hard pairs, so a goal must also hold with the blanks before the last grade counted as wrong.
        seen = np.repeat(np.arange(rows[-1] + 1), weights[: rows[-1] + 1])
        doubtful = audit.holds(info.goal) and not measure(right[seen], groups[seen], info.goal).holds(info.goal)
        value, low, high = audit.accuracy
        lines.append(
            f"The accuracy is {value:.3f} ({LEVEL:.0%} interval {low:.3f} to {high:.3f}), "
            f"from {audit.pairs:,} pairs of {audit.queries:,} queries."
        )
        if info.basis:  # A cascade that nobody had checked had no goal.
            lines.append(SKIPPED if doubtful else _verdict(audit, info))
    if blank := len(table) - len(rows):
        lines.append(f"{blank:,} pairs have no grade yet.")
    if len(counted) and cascade != info.cascade:
        lines.append("The cascade has changed since this queue was written, so this is the earlier one's accuracy.")
    return lines


def _verdict(audit: Audit, info: QueueInfo) -> str:
    basis, goal = info.basis.capitalize(), f"{info.goal:.3f}"
    match audit.holds(info.goal):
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
    return f"This audit cannot tell whether {info.basis} holds, which takes an accuracy of {goal}. {advice}"
