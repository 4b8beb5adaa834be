"""Pairs to token ids, for training and for every engine. It needs neither torch nor transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from autorel.store.documents import damaged

CHARACTERS_A_TOKEN = 50
"""Text is cut to this many characters for each token of room, which bounds the time that tokenising takes."""
SLAB = 8192


class Batch(NamedTuple):
    """int64 arrays of shape (rows, length), padded on the right."""

    ids: np.ndarray
    types: np.ndarray
    mask: np.ndarray


@dataclass(frozen=True)
class Tokens:
    """Unpadded pairs, end to end. ``second`` is where each pair's token type turns to 1."""

    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    second: np.ndarray
    cut: int

    @classmethod
    def joined(cls, parts: Sequence["Tokens"]) -> "Tokens":
        ids, lengths, second = (np.concatenate([vars(p)[key] for p in parts]) for key in ("ids", "lengths", "second"))
        return cls(ids, np.cumsum(lengths) - lengths, lengths, second, sum(part.cut for part in parts))

    def __len__(self) -> int:
        return len(self.lengths)

    def batch(self, rows: np.ndarray, pad: int = 0) -> Batch:
        positions = np.arange(self.lengths[rows].max())
        mask = positions < self.lengths[rows, None]
        ids = np.where(mask, self.ids.take(self.starts[rows, None] + positions, mode="clip"), pad)
        types = mask & (positions >= self.second[rows, None])
        return Batch(ids.astype(np.int64), types.astype(np.int64), mask.astype(np.int64))


class PairEncoder:
    """Gives the ids of ``tokenizer(query, title)``, but tokenises each distinct text once.

    A pair that is too long loses the end of its title, and only then the end of its query.
    """

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # "[SEP]" in a title is text.
        self.tokenizer, self.max_length = tokenizer, max_length

        probe = tokenizer.encode("a", "b")
        first, second = (np.flatnonzero([owner == part for owner in probe.sequence_ids]) for part in (0, 1))
        ids = np.array(probe.ids, np.int32)
        self.prefix, self.middle, self.suffix = ids[: first[0]], ids[first[-1] + 1 : second[0]], ids[second[-1] + 1 :]
        self.room = max_length - len(self.prefix) - len(self.middle) - len(self.suffix)
        self._to_second = probe.type_ids.index(1) - len(first) if 1 in probe.type_ids else max_length

        # A SentencePiece vocabulary lists "</s>" as a piece, and finds it in text whatever the setting above.
        added = tokenizer.get_added_tokens_decoder().items()
        self._controls = [id for id, token in added if token.special and "unk" not in token.content.lower()]
        self._harmless = ids[first[0]]

    @classmethod
    def load(cls, model: Path, max_length: int) -> "PairEncoder":
        path = model / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower.
            raise damaged(path, error) from error
        return cls(tokenizer, max_length)

    def encode(self, queries: Sequence[str], titles: Sequence[str]) -> Tokens:
        """It needs kilobytes a pair while it works, so give it at most ``SLAB`` pairs at a time."""
        places: dict[str, int] = {}
        chosen = np.array([places.setdefault(text, len(places)) for text in chain(queries, titles)]).reshape(2, -1)
        texts = [text[: CHARACTERS_A_TOKEN * self.max_length] for text in places]
        pieces = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
        words = np.fromiter(chain.from_iterable(pieces), np.int32, sizes.sum())
        words[np.isin(words, self._controls)] = self._harmless

        query_size, title_size = sizes[chosen]
        kept_query = np.minimum(query_size, self.room - np.minimum(title_size, self.room // 4))
        kept_title = np.minimum(title_size, self.room - kept_query)

        # Each pair is five runs of one pool: prefix, query, middle, title and suffix.
        pool = np.concatenate([self.prefix, self.middle, self.suffix, words])
        head, body = len(self.prefix), len(self.prefix) + len(self.middle)
        query_start, title_start = (np.cumsum(sizes) - sizes + body + len(self.suffix))[chosen]
        starts = np.column_stack(np.broadcast_arrays(0, query_start, head, title_start, body)).ravel()
        runs = np.column_stack(np.broadcast_arrays(head, kept_query, len(self.middle), kept_title, len(self.suffix)))
        counts = runs.ravel()
        ids = pool[np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())]
        lengths, cut = runs.sum(1), kept_query + kept_title < query_size + title_size
        return Tokens(ids, np.cumsum(lengths) - lengths, lengths, kept_query + self._to_second, int(cut.sum()))
