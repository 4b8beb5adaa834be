"""Whether one ranker beats another, what to do about it, and what that rests on, in plain words."""

from typing import NamedTuple

from autorel.comparison.intervals import Interval
from autorel.comparison.metrics import HumanGrades, Outcome
from autorel.stats import ROUNDING

MAX_MODEL_SHARE_GAP = 0.05


class Verdict(NamedTuple):
    outcome: Outcome
    words: str


def too_many_unjudged(judged: dict[str, float], k: int, limit: float) -> Verdict | None:
    """Unjudged results count as worthless, which punishes the ranker that finds new products."""
    name = min(judged, key=lambda name: judged[name])
    if 1 - judged[name] <= limit + ROUNDING:
        return None
    return Verdict(
        "withheld",
        f"No verdict: {1 - judged[name]:.1%} of the top {k} of {name} is unjudged, and the limit is {100 * limit:g}%. "
        "Audit a sample with review pick=decisive, label the pairs in unjudged.parquet, or give a cascade their text.",
    )


def unevenly_graded(model_shares: dict[str, float], k: int) -> Verdict | None:
    """A model's bias passes for a difference between the runs if it graded more of one than of the other."""
    (fewer, low), (more, high) = sorted(model_shares.items(), key=lambda item: item[1])
    if high - low <= MAX_MODEL_SHARE_GAP + ROUNDING:
        return None
    return Verdict(
        "withheld",
        f"No verdict: a model graded {high:.1%} of the top {k} of {more} and {low:.1%} of that of {fewer}, so its "
        "bias could pass for a difference. Audit a sample with review pick=decisive, and give it as human=.",
    )


def outcome_of(lead: Interval, margin: float) -> Outcome:
    """``margin`` is a loss that does not matter: ``same`` means that any larger one is ruled out."""
    if lead.low > 0:
        return "better"
    if lead.low > -margin:
        return "same"
    return "worse" if lead.high < 0 and lead.value < -margin else "unclear"


def verdict(run: str, baseline: str, lead: Interval, margin: float, evidence: str) -> Verdict:
    claims = {
        "better": f"{run} is better than {baseline}",
        "same": f"{run} is within the margin of {margin:g} of {baseline}, or above it",
        "worse": f"{run} is worse than {baseline}",
        "unclear": f"No clear difference between {run} and {baseline}",
    }
    if lead.high < 0:
        claims["unclear"] = f"{run} is below {baseline}, perhaps by more than the margin of {margin:g}"
    outcome = outcome_of(lead, margin)
    return Verdict(outcome, f"{claims[outcome]}: {evidence}.")


def decision(run: str, baseline: str, outcome: Outcome, model_share: float) -> str:
    """``model_share`` is the share of the grades that a model gave and no audit corrected."""
    if outcome == "withheld":
        return f"No decision on {run}: the labels cannot show whether it beats {baseline}."
    if outcome == "unclear":
        return f"Not settled: it is too close to call between {run} and {baseline}."
    claim = f"{'no worse' if outcome == 'same' else outcome} than {baseline}"
    if model_share > MAX_MODEL_SHARE_GAP:
        source = "a model's grades alone" if model_share == 1 else "grades that are partly a model's"
        return f"Unconfirmed: {run} is {claim}, by {source}."
    action = {"better": "Ship", "worse": "Do not ship", "same": "Safe to ship"}[outcome]
    return f"{action} {run}: it is {claim}{' by any amount that matters' if outcome == 'same' else ''}."


def basis(queries: int, human: HumanGrades | None, model_share: float, accuracy: float | None) -> str:
    if human and human.known is not None:
        earlier = f", and {human.known:,} earlier grades" if human.known else ""
        return f"It rests on people's audit of {human.labels:,} pairs{earlier}, for {human.queries:,} queries."
    if human:
        return f"It rests on people's grades for {human.queries:,} of {queries:,} queries, and a model's for the rest."
    if not model_share:
        return f"It rests on the given labels for {queries:,} queries, none of which is marked as a model's."
    source = (
        "a model's grades alone" if model_share == 1 else f"a model's grades for up to {model_share:.0%} of the results"
    )
    measured = "has no measured accuracy" if accuracy is None else f"agreed with people on {accuracy:.1%} of test pairs"
    return f"It rests on {source}, for {queries:,} queries. That model {measured}."
