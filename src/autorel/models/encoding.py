"""Pairs to token ids, for training and for every back end. It needs neither torch nor transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from autorel.data.pairs import BOUNDARY
from autorel.store.documents import damaged

MAX_CHARACTERS_PER_TOKEN = 50
"""Text is cut to this many characters for each token of room, which bounds the time that tokenising takes."""
USUAL_CHARACTERS_PER_TOKEN = 6
"""Few texts have more, so the words within this many characters for each token of room nearly always fill it."""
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
    """Tokenised pairs. Pair ``i`` is ``ids[starts[i] : starts[i] + lengths[i]]``, with no padding.

    ``second`` is the position in each pair from which the token type is 1. ``cut`` counts the truncated pairs.
    ``unreadable`` marks the pairs whose query or title is mostly unknown to the tokenizer.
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
        return cls(ids, _starts(lengths), lengths, second, sum(part.cut for part in parts), unreadable)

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

    A `BOUNDARY` between a product's fields becomes tokens that no text can give: the tokenizer's separator, or for a
    decoder a line break, which cleaning removes from text.
    """

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # "[SEP]" in a title is text.
        self.tokenizer, self.max_length = tokenizer, max_length

        # A sample pair shows which tokens the tokenizer puts before, between and after the two texts.
        probe = tokenizer.encode("a", "b")
        first, second = (np.flatnonzero([owner == part for owner in probe.sequence_ids]) for part in (0, 1))
        ids = np.array(probe.ids, np.int32)
        self.prefix, self.middle, self.suffix = ids[: first[0]], ids[first[-1] + 1 : second[0]], ids[second[-1] + 1 :]
        self.room = max_length - len(self.prefix) - len(self.middle) - len(self.suffix)
        self._second_offset = probe.type_ids.index(1) - len(first) if 1 in probe.type_ids else max_length

        # A SentencePiece vocabulary lists "</s>" as a piece, and finds it in text whatever the setting above.
        added = tokenizer.get_added_tokens_decoder().items()
        self._unknown = [id for id, token in added if token.special and "unk" in token.content.lower()]
        self._controls = [id for id, token in added if token.special and id not in self._unknown]
        self._ordinary_token = ids[first[0]]
        line_break = tokenizer.encode("\n", add_special_tokens=False).ids
        self._boundary = [id for id in self.middle.tolist() if id in self._controls][:1] or (
            line_break if "\n" in tokenizer.decode(line_break) else self._controls[:1]
        )

    @classmethod
    def load(cls, model: Path, max_length: int) -> "PairEncoder":
        path = model / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower.
            raise damaged(path, error) from error
        return cls(tokenizer, max_length)

    def encode(self, queries: Sequence[str], titles: Sequence[str]) -> Tokens:
        """Tokenise pairs. This takes kilobytes of memory a pair, so pass at most ``SLAB`` at a time."""
        indices: dict[str, int] = {}
        # Of shape (2, pairs): the index of each query, and of each title, among the distinct texts.
        pairs = np.array([indices.setdefault(text, len(indices)) for text in chain(queries, titles)]).reshape(2, -1)
        texts = [text[: MAX_CHARACTERS_PER_TOKEN * self.max_length] for text in indices]
        text_ids, sizes = self._tokenise(texts)

        unreadable = np.zeros(len(texts), bool)  # Only the few texts with an unknown token need a closer look.
        if len(unknown := np.flatnonzero(np.isin(text_ids, self._unknown, kind="sort"))):
            suspects = np.unique(np.cumsum(sizes).searchsorted(unknown, "right"))
            shares = self._unknown_shares([texts[index].replace(BOUNDARY, " ") for index in suspects])
            unreadable[suspects] = shares >= MAX_UNKNOWN_SHARE

        query_size, title_size = self._truncated(*sizes[pairs])
        cut = int(np.sum(query_size + title_size < sizes[pairs].sum(0)))

        # Each pair is five slices of one array: the prefix, its query, the middle, its title and the suffix.
        blocks = [self.prefix, self.middle, self.suffix, text_ids]
        before, between, after = map(len, blocks[:3])
        prefix, middle, suffix, first_text = np.cumsum([0, before, between, after])
        query, title = first_text + _starts(sizes)[pairs]
        slice_starts = np.column_stack(np.broadcast_arrays(prefix, query, middle, title, suffix))
        slice_sizes = np.column_stack(np.broadcast_arrays(before, query_size, between, title_size, after))
        ids = _join_slices(np.concatenate(blocks), slice_starts.ravel(), slice_sizes.ravel())
        lengths = slice_sizes.sum(1)
        return Tokens(ids, _starts(lengths), lengths, query_size + self._second_offset, cut, unreadable[pairs].any(0))

    def _tokenise(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts, end to end, and how many each text has."""
        fields = [field for text in texts for field in text.split(BOUNDARY)]
        pieces = self._first_ids(fields)
        sizes = np.fromiter(map(len, pieces), np.int64, len(pieces))
        ids = np.fromiter(chain.from_iterable(pieces), np.int32, sizes.sum())
        ids[np.isin(ids, self._controls, kind="sort")] = self._ordinary_token
        if len(fields) == len(texts):
            return ids, sizes
        counts = np.array([text.count(BOUNDARY) + 1 for text in texts])
        ends, width = np.delete(np.cumsum(sizes), np.cumsum(counts) - 1), len(self._boundary)
        ids = np.insert(ids, np.repeat(ends, width), np.tile(self._boundary, len(ends)))
        return ids, np.add.reduceat(sizes, _starts(counts)) + (counts - 1) * width

    def _first_ids(self, texts: list[str]) -> list[list[int]]:
        """Each text's ids, or more of its first ones than a pair has room for. That spares most of a long text."""

        def ids_of(texts: list[str]) -> list[list[int]]:
            return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

        limit = USUAL_CHARACTERS_PER_TOKEN * self.max_length
        starts = [text if len(text) <= limit else text[:limit].rpartition(" ")[0] for text in texts]
        pieces = ids_of(starts)
        again = [row for row, text in enumerate(texts) if len(text) > limit and len(pieces[row]) < self.max_length]
        for row, ids in zip(again, ids_of([texts[row] for row in again]) if again else [], strict=True):
            pieces[row] = ids
        return pieces

    def _truncated(self, query_size: np.ndarray, title_size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many tokens each query and title keeps. The title is cut first, but not below a quarter of the room."""
        reserved_for_title = np.minimum(title_size, self.room // 4)
        kept_query = np.minimum(query_size, self.room - reserved_for_title)
        return kept_query, np.minimum(title_size, self.room - kept_query)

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


def _starts(sizes: np.ndarray) -> np.ndarray:
    """Where each piece starts when pieces of these sizes are laid end to end."""
    return np.cumsum(sizes) - sizes


def _join_slices(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Concatenate ``values[start : start + size]`` for each start and size, without a Python loop."""
    return values[np.repeat(starts - _starts(sizes), sizes) + np.arange(sizes.sum())]
