"""A comparison's headline: what to do, and what that rests on."""

from autorel.comparison.metrics import HumanGrades
from autorel.comparison.verdict import MAX_MODEL_SHARE_GAP, Outcome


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
