"""Training, calibration and test rows, by a stable hash of the query."""

from collections.abc import Sequence

import numpy as np

from autorel.errors import AutorelError
from autorel.tables.text import fold, query_hashes

SPLITS = ("train", "calibration", "test")
TRAIN, CALIBRATION, TEST = range(3)
MIN_QUERIES = 5
VALIDATION_SHARE = 0.1
VALIDATION_ROWS = 10_000
FEW_QUERIES = 150
FEW_PAIRS_TO_TRAIN, FEW_PAIRS_TO_SCORE = 1_000, 5_000
MIN_POOLED_QUERIES = 10


def is_few(queries: int, pairs: int, trains: bool) -> bool:
    """Whether to cross-validate on all the labels, in place of splitting them. That costs more if a stage trains."""
    return queries < FEW_QUERIES or pairs < (FEW_PAIRS_TO_TRAIN if trains else FEW_PAIRS_TO_SCORE)


def _uniform(hashes: np.ndarray, word: int) -> np.ndarray:
    """A number in [0, 1) from one of the four 16-bit words of each hash. Different words are independent."""
    return ((hashes >> np.uint64(16 * word)) & np.uint64(0xFFFF)) / 65536


def assign_splits(
    queries: Sequence[str],
    stated: Sequence[str] | None,
    shares: tuple[float, float, float] = (0.7, 0.15, 0.15),
    carve: bool = True,
) -> np.ndarray:
    """Each row's index into ``SPLITS``.

    A stated split holds for all rows of its query, and other queries go by their hash. With ``carve``, where
    the stated splits lack calibration or test rows, those come out of the training queries.
    """
    hashes = query_hashes(queries)
    splits = np.searchsorted(np.cumsum(shares)[:2], _uniform(hashes, 0), side="right")
    if stated is None:
        return splits
    given = _stated_by_query(queries, hashes, stated)
    missing = [split for split in (CALIBRATION, TEST) if carve and split not in given]
    return np.where((given < 0) | ((given == TRAIN) & np.isin(splits, missing)), splits, given)


def _stated_by_query(queries: Sequence[str], hashes: np.ndarray, stated: Sequence[str]) -> np.ndarray:
    codes = {}
    for name in set(stated):
        if fold(name) not in ("", *SPLITS):
            raise AutorelError(f"The split column holds {name!r}. Use {', '.join(SPLITS)}, or rename the column.")
        codes[name] = SPLITS.index(fold(name)) if fold(name) else -1
    own = np.array([codes[name] for name in stated])
    groups = np.unique(hashes, return_inverse=True)[1]
    of_query = np.full(len(own), -1)
    np.maximum.at(of_query, groups, own)
    given = of_query[groups]
    if len(conflicts := np.flatnonzero((own >= 0) & (own != given))):
        row = conflicts[0]
        raise AutorelError(
            f"The query {queries[row]!r} is in both the {SPLITS[own[row]]} and the {SPLITS[given[row]]} split, "
            "which would flatter the results. Keep each query in one split, or remove the split column."
        )
    return given


def require_enough(queries: Sequence[str], splits: np.ndarray, needed: Sequence[int]) -> None:
    hashes = query_hashes(queries)
    for split in needed:
        if (count := len(np.unique(hashes[splits == split]))) < MIN_QUERIES:
            raise AutorelError(
                f"Too few queries to split: {count} of {len(np.unique(hashes))} fall in the {SPLITS[split]} rows, "
                f"which need {MIN_QUERIES}. Label more queries, or remove any split column."
            )


def validation_rows(queries: Sequence[str]) -> np.ndarray:
    """A mask of the training rows that are held out to choose a checkpoint: whole queries, up to about a tenth."""
    position = _uniform(query_hashes(queries), 1)
    share = min(VALIDATION_SHARE, VALIDATION_ROWS / len(position))
    return position <= max(share, position.min())


def sample_queries(queries: Sequence[str], share: float, word: int = 2) -> np.ndarray:
    """A mask of about ``share`` of the queries. A smaller share is a subset of a larger one with that ``word``."""
    return _uniform(query_hashes(queries), word) < share
