"""``fit unlabelled=``: the dearest stage grades a sample of pairs, and the small stages learn from its grades."""

import numpy as np

from autorel.console import progress, say
from autorel.data.labels import Labelled
from autorel.data.pairs import Pairs
from autorel.errors import AutorelError, CapReached
from autorel.routing.remap import Remap
from autorel.stages.heldout import score_held_out
from autorel.stages.kind import kind_of
from autorel.stages.runtime import Runtime
from autorel.store.stages import Stage
from autorel.tables.text import pair_key, query_groups

CAP_SHARE = 0.9
"""The share of the spending cap that a sample is planned to take. The rest allows for pairs longer than usual."""
STEP = 200
FLOOR = 0.005
"""Added to each probability, so that no answer of a judge rules a grade out."""


def ask_judge(stage: Stage, labelled: Labelled, runtime: Runtime, pairs: Pairs) -> np.ndarray:
    """The likelihood of an untrained stage's answer under each of people's grades; NaN where it gave none."""
    kind, name = kind_of(stage), stage.info.name
    held_out, serving = score_held_out(stage, labelled, runtime)
    pairs, price = pairs.select(kind.reads), serving.dollars_per_million or 0.0
    # Ordered by a hash of the text, so that a larger cap or file reuses the answers already paid for.
    order = np.argsort([pair_key(query, title) for query, title, *_ in pairs])
    rows = order[~kind.lacks(pairs)[order]]
    scorer = kind.open(stage, runtime)
    if (budget := scorer.spending) and price:
        # The held-out rows count even if they are already paid for, so that a rerun takes the same sample.
        if (affordable := int(CAP_SHARE * budget.cap / price * 1e6) - len(held_out)) < 1:
            raise AutorelError(
                f"{name}'s cap of ${budget.cap:g} leaves nothing for unlabelled pairs beside the {len(held_out):,} "
                f"held-out ones. A thousand more cost ${price / 1000:.3g}: raise stage.max_dollars=."
            )
        rows = rows[:affordable]
        say(
            f"{name} will grade {len(rows):,} of the {len(pairs):,} unlabelled pairs, for about "
            f"${len(rows) * price / 1e6:.3g} under its cap of ${budget.cap:g}. Answers already paid for cost nothing."
        )
    elif kind.given:
        say(f"{len(rows):,} of the {len(pairs):,} unlabelled pairs have a grade from {name}, so nothing is bought.")
    probabilities = np.full((len(pairs), len(labelled.scale)), np.nan)
    with progress(f"Asking {name}", len(rows)) as update:
        for start in range(0, len(rows), STEP):
            step = rows[start : start + STEP]
            try:
                probabilities[step] = labelled.scale.stretched(scorer.score(pairs.take(step)))
            except CapReached:
                if not start:
                    raise
                say(f"{name} reached its spending cap, so the students learn from {start:,} pairs.")
                break
            update(start + len(step), "")
    remap, shares = _remap(stage, labelled, runtime, held_out)
    likelihoods = (remap.distribution(probabilities) + FLOOR) / (shares + FLOOR)
    return likelihoods / likelihoods.sum(1, keepdims=True)


def _remap(stage: Stage, labelled: Labelled, runtime: Runtime, held_out: np.ndarray) -> tuple[Remap, np.ndarray]:
    """The stage's remap, and each grade's mean probability under it.

    It is fitted on the calibration rows, and on the training rows too where their grades cost nothing more.
    """
    kind, rows = kind_of(stage), labelled.rows("calibration")
    if kind.given:
        rows = labelled.rows("train", "calibration")
        probabilities = labelled.scale.stretched(runtime.open(stage).score(Pairs.stored(rows, kind.reads)))
    else:
        probabilities = held_out[labelled.rows("calibration", "test")["split"].to_numpy() == "calibration"]
    if not (graded := ~np.isnan(probabilities).any(1)).any():
        raise AutorelError(f"{stage.info.name} has graded no labelled pair, so it cannot be calibrated to teach.")
    rows = rows.filter(graded)
    remap = Remap.fit(probabilities[graded], rows["label"].to_numpy(), query_groups(rows["query"].to_pylist()))
    return remap, remap.distribution(probabilities[graded]).mean(0)
