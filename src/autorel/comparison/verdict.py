"""Whether one ranker beats another, in plain words."""

from typing import Literal, NamedTuple

from autorel.comparison.intervals import Interval
from autorel.stats import ROUNDING

MAX_UNJUDGED = 0.05
MAX_MODEL_SHARE_GAP = 0.05
Outcome = Literal["better", "worse", "same", "unclear", "withheld"]


class Verdict(NamedTuple):
    outcome: Outcome
    words: str


def too_many_unjudged(judged: dict[str, float], k: int) -> Verdict | None:
    """Unjudged results count as worthless, which punishes the ranker that finds new products."""
    name = min(judged, key=lambda name: judged[name])
    if 1 - judged[name] <= MAX_UNJUDGED + ROUNDING:
        return None
    return Verdict(
        "withheld",
        f"No verdict: {1 - judged[name]:.1%} of the top {k} of {name} is unjudged, and the limit is "
        f"{MAX_UNJUDGED:.0%}. Label the pairs in unjudged.parquet, or give a cascade their text.",
    )


def unevenly_graded(model_shares: dict[str, float], k: int) -> Verdict | None:
    """A model's bias passes for a difference between the runs if it graded more of one than of the other."""
    (fewer, low), (more, high) = sorted(model_shares.items(), key=lambda item: item[1])
    if high - low <= MAX_MODEL_SHARE_GAP + ROUNDING:
        return None
    return Verdict(
        "withheld",
        f"No verdict: a model graded {high:.1%} of the top {k} of {more} and {low:.1%} of that of {fewer}, so its "
        "bias could pass for a difference. Have people grade the rest, or audit random queries and give human=.",
    )


def verdict(run: str, baseline: str, lead: Interval, k: int, level: float, corrected: bool, alike: bool) -> Verdict:
    """``alike`` says that the two score the same on every query."""
    if alike and lead.value == 0:
        return Verdict("same", f"{run} and {baseline} have the same NDCG@{k} on every query.")
    basis = "corrected by people's labels" if corrected else "by the labels as they are"
    evidence = f"NDCG@{k} {lead.value:+.4f} ({100 * level:g}% interval {lead.low:+.4f} to {lead.high:+.4f}), {basis}"
    if lead.low > 0:
        return Verdict("better", f"{run} is better than {baseline}: {evidence}.")
    if lead.high < 0:
        return Verdict("worse", f"{run} is worse than {baseline}: {evidence}.")
    return Verdict("unclear", f"No clear difference between {run} and {baseline}: {evidence}.")
