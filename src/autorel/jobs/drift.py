"""Whether a job's answers are distributed like those of the calibration rows."""

from collections import Counter

import numpy as np
import pyarrow as pa

from autorel.inference.labeller import Labeller

MIN_ROWS = 200
MIN_SHIFT = 0.1
"""The share of answers that must move between grades, confidence bands or stages to call for an audit."""
REFERENCE_ROWS = 20_000


class Profile:
    """How many answers have each grade, each of ten bands of confidence, and each stage."""

    def __init__(self) -> None:
        self.counts: dict[str, Counter] = {name: Counter() for name in ("grades", "confidences", "stages")}

    def __len__(self) -> int:
        return self.counts["grades"].total()

    def add(self, grades: np.ndarray, confidences: np.ndarray, stages: pa.ChunkedArray) -> None:
        self.counts["grades"].update(grades.tolist())
        self.counts["confidences"].update(np.minimum(confidences * 10, 9).astype(int).tolist())
        self.counts["stages"].update(stages.to_pylist())


def describe_drift(profile: Profile, queries: int, labeller: Labeller, output: str) -> str:
    """Compare the answers for this many queries with the calibration rows', by total variation distance."""
    cascade = labeller.cascade
    rows = labeller.workdir.held_out(cascade).of_split("calibration").sample(REFERENCE_ROWS)
    state = cascade.routing.route(rows.probabilities)
    cascade.credit_whole_model(state, rows.probabilities)
    reference = Profile()
    reference.add(state.grade, state.confidence, pa.chunked_array([cascade.answered_by(state)]))
    moved = []
    for name, expected in reference.counts.items():
        found = profile.counts[name]
        keys = list(expected | found)
        before, now = (np.array([each[key] for key in keys]) / each.total() for each in (expected, found))
        # Twice the distance that chance alone would give, were each query a single draw.
        chance = 0.8 * np.sqrt(before * (1 - before) * (1 / queries + 1 / (rows.groups.max() + 1))).sum()
        if (distance := np.abs(before - now).sum() / 2) > max(MIN_SHIFT, chance):
            moved.append(f"{name} by {distance:.0%}")
    if not moved:
        return "The grades, confidences and stage shares are like those of the calibration rows."
    return (
        f"This traffic has drifted from the calibration rows: {', '.join(moved)}. The reported accuracy may not "
        f"hold, so audit it: autorel review input={output} output=audit.csv pick=random"
    )
