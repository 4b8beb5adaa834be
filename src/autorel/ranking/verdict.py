"""Whether one ranker beats another, in plain words."""

from typing import Literal, NamedTuple

from autorel.ranking.intervals import ROUNDING
from autorel.stats import Estimate

MOST_UNJUDGED = 0.05


class Verdict(NamedTuple):
    outcome: Literal["better", "worse", "same", "unclear", "withheld"]
    words: str


def withheld(judged: dict[str, float], k: int) -> Verdict | None:
    """Unjudged results count as worthless, which punishes the ranker that finds new products."""
    name = min(judged, key=lambda name: judged[name])
    if 1 - judged[name] <= MOST_UNJUDGED + ROUNDING:
        return None
    return Verdict(
        "withheld",
        f"No verdict: {1 - judged[name]:.1%} of the top {k} of {name} is unjudged, and the limit is "
        f"{MOST_UNJUDGED:.0%}. Label the pairs in unjudged.parquet, or give a cascade their text.",
    )


def verdict(run: str, baseline: str, lead: Estimate, k: int, level: float, corrected: bool, alike: bool) -> Verdict:
    """``alike`` says that the two score the same on every query."""
    if lead.low == lead.high == 0:
        if alike:
            return Verdict("same", f"{run} and {baseline} have the same NDCG@{k} on every query.")
        return Verdict("unclear", f"{run} and {baseline} differ, but on no query that people judged. Judge more.")
    figures = f"NDCG@{k} {lead.value:+.4f} ({100 * level:g}% interval {lead.low:+.4f} to {lead.high:+.4f}), " + (
        "corrected by people's labels" if corrected else "by the labels as they are"
    )
    if lead.low > 0:
        return Verdict("better", f"{run} is better than {baseline}: {figures}.")
    if lead.high < 0:
        return Verdict("worse", f"{run} is worse than {baseline}: {figures}.")
    return Verdict("unclear", f"No clear difference between {run} and {baseline}: {figures}.")
