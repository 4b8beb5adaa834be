"""What a job has answered so far, and the summary that it ends with."""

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
from autorel.jobs import drift
from autorel.jobs.agreement import Agreement
from autorel.scoring.scorer import UNREADABLE


def _counted(column: pa.ChunkedArray) -> Counter:
    return Counter({each["values"]: each["counts"] for each in pc.value_counts(column.drop_null()).to_pylist()})


class JobStats:
    """``earlier`` counts the rows that an earlier run answered, and ``wanted`` those that need each judge."""

    def __init__(self, labeller: Labeller, output: Output) -> None:
        self.labeller, self.cascade, self.output, self.began = labeller, labeller.cascade, output, time.monotonic()
        self.rows = self.earlier = self.failed = self.unsure = self.informed = self.queries = 0
        self.agreement, self.profile = Agreement(), drift.Profile()
        self.stages: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.wanted: Counter[str] = Counter()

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
        self.unsure += int((confidences < (self.output.min_confidence or 0)).sum())
        if "informed" in own.column_names:  # These are surer and stop sooner, which would look like drift.
            self.informed += pc.sum(own["informed"], min_count=0).as_py()
            own = own.filter(pc.invert(own["informed"]))
        if self.cascade.checked:  # An unchecked cascade has no calibration rows to drift from.
            self.profile.add(own["grade"].to_numpy(), own["confidence"].to_numpy(), own["stage"])

    def shares(self) -> str:
        return ", ".join(f"{name} {count / self.rows:.1%}" for name, count in self.stages.most_common())

    def summary(self, output: str) -> str:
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
        if self.labeller.cut:
            lines.append(f"{self.labeller.cut:,} pairs were too long, and were cut for the model only.")
        if (minimum := self.output.min_confidence) is not None:
            lines.append(f"{self.unsure:,} grades are below min_confidence={minimum:g}, and marked needs_review.")
        if len(self.profile) >= drift.MIN_ROWS and not self.wanted:
            lines.append(drift.describe_drift(self.profile, self.queries, self.labeller, output))
        return "\n".join([*lines, *self.agreement.summary(self.cascade)])
