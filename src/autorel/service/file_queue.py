"""A queue for the grading page, from files of pairs or runs."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.console import say
from autorel.data.grades import Scale
from autorel.data.pairs import IDS, PREFIX
from autorel.errors import AutorelError
from autorel.qrels.catalogue import Catalogue
from autorel.qrels.inputs import InputTable
from autorel.qrels.lookups import title_fields
from autorel.qrels.runs import Run, RunOrder
from autorel.queues.queues import ADAPTIVE, FIELDS, ID, UNJUDGED, Queue, QueueIndex, QueueInfo
from autorel.service.details import cells_at
from autorel.store.workdir import Workdir
from autorel.tables.text import fold, pair_key

MAX_PAIRS = 100_000


def written_queue(sources: Sequence[InputTable], workdir: Workdir) -> Queue | None:
    """The queue that these files are, if ``review`` wrote them. An audit stays an audit, however it is opened."""
    index, files = QueueIndex(workdir), [source for source in sources if source.holds(ID)]
    if files and len(sources) > 1:
        raise AutorelError(f"{files[0].file.name} is a queue, which the page lists by itself. Leave it out of input=.")
    return index.require(files[0].strings(ID)[0].as_py(), files[0].file.name)[0] if files else None


def file_queue(
    catalogue: Catalogue,
    inputs: Sequence[InputTable],
    runs: Sequence[InputTable],
    order: RunOrder,
    k: int,
    scale: Scale,
    adaptive: bool,
) -> Queue:
    """All pairs of the ``inputs``, and the first ``k`` of each run's. The same files always give the same queue.

    The queries, and each one's products, are shuffled: a ranker's order would sway the grades, and if people stop
    early, what they graded should be a random sample.
    """
    tops = [Run.read(source.file.name, source, catalogue, order, k).pairs for source in runs]
    pairs = np.unique(np.concatenate([*map(catalogue.pairs, inputs), *tops]))
    if len(pairs) > MAX_PAIRS:
        raise AutorelError(f"The page takes {MAX_PAIRS:,} pairs, not {len(pairs):,}. Pick some with autorel review.")
    queries, titles = catalogue.texts(pairs)
    kept = [row for row in range(len(pairs)) if queries[row] and titles[row]]
    if not kept:
        raise AutorelError("These pairs have no text for people to read. Give it with queries= and products=.")
    if len(kept) < len(pairs):
        say(f"Left out {len(pairs) - len(kept):,} pairs with no text. Give it with queries= and products=.")
    kept.sort(key=lambda row: (pair_key(fold(queries[row]), ""), pair_key(queries[row], titles[row])))
    pairs, size, sources = pairs[kept], len(kept), [*inputs, *runs]

    columns = {name: cells for name, cells in catalogue.columns(pairs).items() if name in IDS}
    columns |= {"query": pa.array(queries).take(kept), "title": pa.array(titles).take(kept)}
    columns |= {"grade": np.full(size, -1), "confidence": pa.nulls(size, pa.float64())}
    columns |= {"by_model": np.zeros(size, bool), "weight": np.ones(size, np.int64)}
    if any(fields := title_fields(catalogue, pairs, columns["title"].to_pylist())):
        columns[FIELDS] = pa.array(fields)
    found = [pc.index_in(pairs, pa.array(catalogue.pairs(source))) for source in sources]
    # People may fill in the label column later, and the queue must stay the same one.
    own = {fold(name) for each in sources for role in vars(each.columns) for name in each.columns.names(role)}
    own |= {fold(name) for name in (order.score, order.rank) if name}
    columns |= {PREFIX + name: cells for name, cells in cells_at(sources, found).items() if name not in own}
    return Queue(QueueInfo.without_goal(ADAPTIVE if adaptive else UNJUDGED, scale), pa.table(columns))
