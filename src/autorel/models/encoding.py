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
MAX_UNKNOWN_SHARE = 0.5
"""A text is unreadable when this share of its letters and digits, or more, becomes the unknown token."""


class Batch(NamedTuple):
    """int64 arrays of shape (rows, length), padded on the right."""

    ids: np.ndarray
    types: np.ndarray
    mask: np.ndarray


@dataclass(frozen=True)
class Tokens:
    """Unpadded pairs, end to end.

    ``second`` is where each pair's token type turns to 1. ``unreadable`` is true for each pair whose query or title
    the tokenizer mostly does not know.
    """

    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    second: np.ndarray
    cut: int
    unreadable: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["Tokens"]) -> "Tokens":
        ids, lengths, second, unreadable = (
            np.concatenate([vars(part)[key] for part in parts]) for key in ("ids", "lengths", "second", "unreadable")
        )
        return cls(ids, np.cumsum(lengths) - lengths, lengths, second, sum(part.cut for part in parts), unreadable)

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
        self._unknown = [id for id, token in added if token.special and "unk" in token.content.lower()]
        self._controls = [id for id, token in added if token.special and id not in self._unknown]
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

        unreadable = np.zeros(len(texts), bool)  # Only the few texts with an unknown token need a closer look.
        suspects = np.unique(np.cumsum(sizes).searchsorted(np.flatnonzero(np.isin(words, self._unknown)), "right"))
        unreadable[suspects] = self._unknown_shares([texts[index] for index in suspects]) >= MAX_UNKNOWN_SHARE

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
        second = kept_query + self._to_second
        return Tokens(ids, np.cumsum(lengths) - lengths, lengths, second, int(cut.sum()), unreadable[chosen].any(0))

    def _unknown_shares(self, texts: list[str]) -> np.ndarray:
        """The share of each text's letters and digits that lie in unknown tokens, or 1 if it has none.

        Characters are counted because one unknown token can swallow a whole Thai sentence. Emoji and other symbols
        are not, since a title reads as well without them.
        """
        shares = np.ones(len(texts))
        for index, encoding in enumerate(self.tokenizer.encode_batch(texts, add_special_tokens=False)):
            text, spans = texts[index], zip(encoding.ids, encoding.offsets, strict=True)
            unknown = "".join(text[start:stop] for id, (start, stop) in spans if id in self._unknown)
            if letters := sum(map(str.isalnum, text)):
                shares[index] = sum(map(str.isalnum, unknown)) / letters
        return shares
