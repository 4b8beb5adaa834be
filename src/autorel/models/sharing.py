"""Batches for a decoder, in which pairs that begin alike compute those tokens once.

A decoder's token depends only on the tokens before it, so the pairs of one query share the query's work. Padding
enters attention alone, and its amount depends only on the pair's own length. A pair therefore gets exactly the same
answer in any batch.
"""

from typing import Any

import numpy as np

from autorel.models.encoding import Tokens

LENGTH_STEP = 16
"""Pairs are padded to a multiple of this, so that many pairs of one query fit in one batch."""


def padded_lengths(lengths: Any) -> Any:
    return -(-lengths // LENGTH_STEP) * LENGTH_STEP


def in_token_order(tokens: Tokens, rows: np.ndarray) -> np.ndarray:
    """The rows sorted as in a dictionary, which puts those that begin alike side by side."""
    return rows[np.lexsort(tokens.batch(rows).ids.T[::-1])] if len(rows) else rows


def shared_inputs(tokens: Tokens, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The inputs of `llama_graph`, which explains them. A row shares its start with the row before it."""
    ids, _, mask = tokens.batch(rows)
    shared = np.zeros(ids.shape, bool)
    shared[1:] = np.logical_and.accumulate((ids[1:] == ids[:-1]) & (mask[:-1] == 1), axis=1)
    new = (mask == 1) & ~shared
    # A shared token has the number of the one above it, which is the greatest so far in its column.
    numbers = np.maximum.accumulate(np.where(new, new.cumsum().reshape(ids.shape) - 1, 0))
    ends = tokens.lengths[rows].astype(np.int64) - 1
    positions = np.minimum(np.arange(padded_lengths(ids.shape[1])), ends[:, None])
    return {
        "ids": ids[new],
        "origins": np.argwhere(new),
        "layout": np.take_along_axis(numbers, positions, 1),
        "ends": ends,
    }
