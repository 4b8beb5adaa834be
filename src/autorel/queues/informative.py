"""Picking the pairs whose grades would most improve the rest."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from autorel.console import say
from autorel.data.pairs import TITLE_FIELDS, Pairs
from autorel.errors import AutorelError
from autorel.queues.label_picks import graded_by_people
from autorel.routing.informative import OpenQuery, most_informative_across
from autorel.routing.similarity import QueryPairs
from autorel.store.workdir import Workdir
from autorel.tables.text import fold

MAX_QUERIES = 10_000
"""The picks come from a random sample of this many of the input's queries, or of as many as there are picks."""
TYPICAL_KERNEL = np.array([1.0, 0.3, 0.2, 1.9, 0.4, 0.8])
"""For a work directory with no fitted kernel: the mean of those fitted on the calibration rows of WANDS and ESCI."""


def informative_rows(candidates: pa.Table, workdir: Workdir, size: int) -> pa.Table:
    """The best ``size`` of some rows of a ``Queue``, given people's grades among them and in the work directory."""
    pairs, earlier = Pairs.stored(candidates, [TITLE_FIELDS]), graded_by_people(workdir)
    known: dict[str, dict[str, str]] = defaultdict(dict)  # Short titles, by folded query and title.
    for query, title, short_title in zip(earlier.queries, earlier.titles, earlier.short_titles, strict=True):
        known[fold(query)][title] = short_title
    titles, by_person = pairs.short_titles, (candidates["grade"].to_numpy() >= 0) & ~candidates["by_model"].to_numpy()
    rows: dict[str, dict[str, int]] = defaultdict(dict)
    for row, (query, title) in enumerate(zip(map(fold, pairs.queries), pairs.titles, strict=True)):
        if by_person[row]:
            known[query][title] = titles[row]
        elif title:
            rows[query].setdefault(title, row)
    confidence, queries, candidate_rows = candidates["confidence"].to_numpy(), [], []
    for query, found in rows.items():
        candidate_rows.append(own := np.array([row for title, row in found.items() if title not in known[query]], int))
        graded = QueryPairs(query, list(known[query].values()))
        queries.append(OpenQuery(QueryPairs(query, titles).take(own), graded, confidence[own]))
    if not (picks := most_informative_across(_kernel(workdir), queries, size)):
        raise AutorelError("The input has no pair left to review: people have graded every one that has a title.")
    if np.isnan(confidence[~by_person]).all():
        say("The input has no confidences, so every pair counts as equally doubtful.")
    return candidates.take(np.array([candidate_rows[query][index] for query, index in picks], int))


def _kernel(workdir: Workdir) -> np.ndarray:
    model = workdir.cascade().routing.known if workdir.has_cascade() else None
    return model.kernel if model and len(model.kernel) else TYPICAL_KERNEL
