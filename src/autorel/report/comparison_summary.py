"""A comparison in the terminal."""

from typing import Any

from autorel.console import format_table

SHOWN_CAUSES = 3


def summary(metrics: dict[str, Any]) -> str:
    lines = list(metrics["notes"])
    k, human = metrics["k"], metrics.get("human")
    rows = []
    for name, run in metrics["runs"].items():
        rows.append([name, *(f"{run[measure]:.4f}" for measure in ("ndcg", "precision", "mrr"))])
        rows[-1] += [f"{run[share]:.1%}" for share in ("irrelevant", "judged", "model_share")]
        if human:
            rows[-1].append(f"{run['corrected']:.4f} ({run['interval'][0]:.4f} to {run['interval'][1]:.4f})")
    header = ["", f"NDCG@{k}", f"P@{k}", f"MRR@{k}", "irrelevant", "judged", "by a model"]
    lines.append(format_table([*header, *["corrected NDCG"] * bool(human)], rows))
    lines.append(conventions(metrics))
    for words in metrics["verdicts"]:
        lines.append(words)
    if human:
        lines.append(savings(metrics))
    for name, causes in metrics["causes"].items():
        for cause in causes[:SHOWN_CAUSES]:
            against = "" if metrics["differences"] else " against the ideal ranking"
            lines.append(
                f"Cause in {name}: {cause['column']} = {cause['value']}, "
                f"{cause['change']:+.4f}{against} on {cause['queries']:,} queries."
            )
    return "\n".join(lines)


def conventions(metrics: dict[str, Any]) -> str:
    gains = ", ".join(f"{grade} = {gain:g}" for grade, gain in zip(metrics["grades"], metrics["gains"], strict=True))
    return f"{metrics['queries']:,} labelled queries. Gains: {gains}. Relevant from {metrics['relevant']} up."


def savings(metrics: dict[str, Any]) -> str:
    """What the model saved on the differences, or on a lone run's NDCG."""
    human, what = metrics["human"], "difference" if metrics["differences"] else "NDCG"
    saved = sorted({each["labels_saved"] for each in (metrics["differences"] or metrics["runs"]).values()})
    given = f"People gave {human['labels']:,} labels for {human['queries']:,} queries."
    if not saved[-1]:
        return f"{given} The model's labels saved none: people's alone give as narrow an interval for the {what}."
    count = f"{saved[0]:,}" + (f" to {saved[-1]:,}" if len(saved) > 1 else "")
    return f"{given} The model's labels saved about {count} more, for an interval as narrow on the {what}."
