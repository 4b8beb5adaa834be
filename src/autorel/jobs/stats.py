"""What a job has answered so far, and whether its traffic still looks like the calibration rows."""

import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import duration
from autorel.data.ratings import HUMAN
from autorel.inference.answers import count_failed
from autorel.inference.labeller import Labeller
from autorel.inference.outputs import Output
from autorel.jobs.agreement import Agreement
from autorel.scoring.scorer import UNREADABLE

DRIFT_ROWS = 200
DRIFT = 0.1
"""The share of answers that must move between grades, confidence bands or stages to call for an audit."""
REFERENCE_ROWS = 20_000


def _counted(column: pa.ChunkedArray) -> Counter:
    return Counter({each["values"]: each["counts"] for each in pc.value_counts(column.drop_null()).to_pylist()})


def _profile(grades: np.ndarray, confidences: np.ndarray, stages: pa.ChunkedArray) -> dict[str, Counter]:
    bands = np.minimum(confidences * 10, 9).astype(int)
    counts = {"grades": np.bincount(grades), "confidences": np.bincount(bands)}
    return {name: Counter(dict(enumerate(each.tolist()))) for name, each in counts.items()} | {
        "stages": _counted(stages)
    }


class JobStats:
    def __init__(self, labeller: Labeller, output: Output) -> None:
        self.labeller, self.cascade, self.output, self.began = labeller, labeller.cascade, output, time.monotonic()
        self.min_confidence = output.min_confidence
        self.rows = self.earlier = self.failed = self.unsure = self.informed = self.queries = 0
        self.agreement = Agreement()
        self.stages: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.wanted: Counter[str] = Counter()
        self.profile: dict[str, Counter] = {name: Counter() for name in ("grades", "confidences", "stages")}

    def add(self, answers: pa.Table, earlier: bool = False) -> None:
        self.rows += len(answers)
        self.earlier += earlier * len(answers)
        self.failed += count_failed(answers)
        self.queries += int(answers.schema.metadata[b"queries"])
        self.agreement.add(answers.schema.metadata.get(b"agreement", b"[]"))
        self.stages += _counted(answers["stage"])
        self.reasons += _counted(answers["reason"])
        if self.labeller.has_judges:
            self.wanted += _counted(answers["needs_judge"])
        own = answers.filter(pc.not_equal(answers["stage"], HUMAN))
        confidences = np.nan_to_num(np.asarray(self.output.decided(own, self.labeller)[1]))
        self.unsure += int((confidences < (self.min_confidence or 0)).sum())
        if "informed" in own.column_names:  # These are surer and stop sooner by design, so they show no drift.
            self.informed += pc.sum(own["informed"], min_count=0).as_py()
            own = own.filter(pc.invert(own["informed"]))
        if not self.cascade.checked:  # It has no calibration rows to drift from.
            return
        for name, counts in _profile(own["grade"].to_numpy(), own["confidence"].to_numpy(), own["stage"]).items():
            self.profile[name] += counts

    def shares(self) -> str:
        return ", ".join(f"{name} {count / self.rows:.1%}" for name, count in self.stages.most_common())

    def summary(self, output: str, labeller: Labeller) -> str:
        seconds = time.monotonic() - self.began
        rate = f"{(self.rows - self.earlier) / seconds:,.0f} a second"
        lines = [f"Wrote {self.rows:,} rows to {output} in {duration(seconds)} ({rate}). {self.shares()}"]
        if self.informed:
            lines.append(f"Known grades of the same query informed {self.informed:,} rows.")
        for reason, count in self.reasons.most_common(5):
            lines.append(f"{count:,} rows are ungraded: {reason}.")
        if any(UNREADABLE in reason for reason in self.reasons):
            lines.append("For text in other scripts, train a stage that reads them: autorel fit stage=multilingual")
        for name, count in self.wanted.most_common():
            cost = count * self.cascade.stages[self.cascade.names.index(name)].cost
            price = f", for about ${cost / 1e6:.3g}," if self.cascade.dollars and cost else ""
            lines.append(
                f"{count:,} rows need a grade from {name}, and are marked in needs_judge. "
                f"Add those grades{price} and run this again."
            )
        if labeller.cut:
            lines.append(f"{labeller.cut:,} pairs were too long, and were cut for the model only.")
        if self.min_confidence is not None:
            lines.append(
                f"{self.unsure:,} grades are below min_confidence={self.min_confidence:g}, and marked needs_review."
            )
        if self.profile["grades"].total() >= DRIFT_ROWS and not self.wanted:
            lines.append(self._drift(output, labeller))
        return "\n".join([*lines, *self.agreement.summary(self.cascade)])

    def _drift(self, output: str, labeller: Labeller) -> str:
        rows = labeller.workdir.held_out(self.cascade).of_split("calibration").sample(REFERENCE_ROWS)
        state = self.cascade.routing.route(rows.probabilities)
        self.cascade.credit_whole_model(state, rows.probabilities)
        reference = _profile(state.grade, state.confidence, pa.chunked_array([self.cascade.answered_by(state)]))
        moved = []
        for name, expected in reference.items():
            keys = list(expected.keys() | self.profile[name].keys())
            before, now = (
                np.array([each[key] for key in keys]) / each.total() for each in (expected, self.profile[name])
            )
            # Twice the distance that chance alone would give, were each query a single draw.
            chance = 0.8 * np.sqrt(before * (1 - before) * (1 / self.queries + 1 / (rows.groups.max() + 1))).sum()
            if (distance := np.abs(before - now).sum() / 2) > max(DRIFT, chance):
                moved.append(f"{name} by {distance:.0%}")
        if not moved:
            return "The grades, confidences and stage shares are like those of the calibration rows."
        return (
            f"This traffic has drifted from the calibration rows: {', '.join(moved)}. The reported accuracy may not "
            f"hold, so audit it: autorel review input={output} output=audit.csv pick=random"
        )
