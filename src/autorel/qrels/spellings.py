"""Texts that several files spell in different letter case or width."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from autorel.tables.text import fold


def merge_spellings(spellings: pa.Array, files: Sequence[np.ndarray]) -> tuple[pa.Array, np.ndarray]:
    """One text for each group of spellings, and each spelling's index into those texts.

    ``files`` has, for each file, its rows' indices into ``spellings``. A group that one file spells in two ways
    stays apart, as that file means two things by them.
    """
    folded = pa.array([fold(text) for text in spellings.to_pylist()], pa.string())
    groups = folded.dictionary_encode().indices.to_numpy()
    apart = np.zeros(len(spellings), bool)
    for codes in files:
        apart |= np.bincount(groups[np.unique(codes)], minlength=len(spellings))[groups] > 1
    firsts = np.unique(groups, return_index=True)[1]
    kept, codes = np.unique(np.where(apart, np.arange(len(spellings)), firsts[groups]), return_inverse=True)
    return spellings.take(kept), codes
