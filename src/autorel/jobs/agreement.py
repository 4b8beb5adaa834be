"""A job's check that early exits agree with the whole model on its own pairs. It needs no labels."""

import zlib
from dataclasses import dataclass, field

import msgspec
import numpy as np

from autorel.data.pairs import Pairs
from autorel.inference.labeller import Labeller
from autorel.routing.exit_margin import ExitSample
from autorel.scoring.exits import ExitBackend
from autorel.stats import clustered_interval
from autorel.store.cascades import Cascade

SAMPLE_PAIRS = 2000
MAX_SHARE = 0.02
MIN_PAIRS = 50
"""A smaller sample says too little to report."""


def sampled_share(rows: int) -> float:
    """The share of a job's pairs that are checked."""
    return 0.0 if rows * MAX_SHARE < MIN_PAIRS else min(MAX_SHARE, SAMPLE_PAIRS / rows)


def check(labeller: Labeller, pairs: Pairs, share: float) -> bytes:
    """For each pair in the sample: a hash of its query, its exit, and whether that changed its grade, as JSON.

    A hash of the text picks the sample, so it does not depend on the order of the rows, the chunks or the engine.
    """
    if not (labeller.cascade.early_exits and share):
        return b"[]"
    hashes = np.array([zlib.crc32(f"{query}\n{title}".encode()) for query, title, *_ in pairs])
    stage = labeller.path[0]
    pairs = pairs.select(labeller.kinds[stage].reads).take(np.flatnonzero(hashes < share * 2**32))
    scorer = labeller.scorer(stage)
    assert isinstance(scorer, ExitBackend)
    outputs = scorer.outputs(pairs)
    read = np.flatnonzero(~np.isnan(outputs).any((0, 2)))
    if not len(read):
        return b"[]"
    queries = np.array([zlib.crc32(query.encode()) for query in pairs.take(read).queries])
    sample = ExitSample(outputs[:, read], queries, [(scorer.rule, np.arange(len(read)))])
    exits, differs = sample.probabilities(scorer.rule.margin)[1], sample.grades(scorer.rule.margin) != sample.whole
    return msgspec.json.encode(np.column_stack([queries, exits, differs]).tolist())


@dataclass
class Agreement:
    """The results of `check` for a job's chunks."""

    rows: list[list[int]] = field(default_factory=list)

    def add(self, checked: bytes) -> None:
        self.rows += msgspec.json.decode(checked)

    def summary(self, cascade: Cascade) -> list[str]:
        if not (exits := cascade.early_exits) or not self.rows:
            return []
        queries, taken, differs = np.array(self.rows).T
        shares, groups = np.bincount(taken, minlength=len(exits.depths)) / len(taken), np.unique_inverse(queries)[1]
        share, low, high = clustered_interval(1.0 * differs, groups, 0.8) if groups.any() else (differs.mean(), 0, 1)
        early, whole = cascade.names
        lines = [
            f"On a sample of {len(taken):,} pairs, {early} changed {share:.1%} of the grades of {whole} (at most "
            f"{high:.1%}, with 90% confidence), against {exits.differing:.1%} on the calibration rows. "
            + exits.describe(shares.tolist())
        ]
        if low > 2 * exits.differing + (exits.drop or 0):
            lines.append(
                "That is clearly more, so the guarantee may not hold here. "
                f"To use no exits: autorel cascade stages=[{whole}]"
            )
        return lines
