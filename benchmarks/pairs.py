"""Pairs of real text for the speed benchmarks, made from a labelled file's test rows."""

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from autorel.tables.text import clean


def test_rows(path, long):
    """A long title is followed by the product's bullet points or description."""
    rows = pq.read_table(path).filter(pc.field("split") == "test").to_pylist()
    if not long:
        return rows
    more = "bullet_points" if "bullet_points" in rows[0] else "description"
    return [row | {"title": f"{row['title']} {row[more]}"} for row in rows if row[more]]


class RealPairs:
    """A random sample of the test pairs. A cascade needs these: it would settle random pairings at its first step."""

    def __init__(self, path, long=False):
        self.pairs = sorted({(clean(row["query"]), clean(row["title"])) for row in test_rows(path, long)})
        self.rng = np.random.default_rng(0)

    def take(self, count):
        rows = np.sort(self.rng.permutation(len(self.pairs))[:count])
        return tuple(map(list, zip(*(self.pairs[row] for row in rows), strict=True)))


class RecasedPairs(RealPairs):
    """Real pairs without end. Titles get random capitals, which an uncased model ignores and a cache does not."""

    def take(self, count):
        start = self.rng.integers(len(self.pairs) - count + 1)
        queries, titles = zip(*self.pairs[start : start + count], strict=True)
        return list(queries), ["".join(map(self._recased, title)) for title in titles]

    def _recased(self, letter):
        return letter.upper() if letter.isascii() and self.rng.random() < 0.5 else letter.lower()


class Pairs:
    """Each query comes with about twenty titles, as in a ranking, and no pair is ever given twice."""

    def __init__(self, path, long=False):
        rows = test_rows(path, long)
        self.queries, self.titles = (sorted({clean(row[key]) for row in rows}) for key in ("query", "title"))
        self.rng, self.given = np.random.default_rng(0), set()

    def take(self, count):
        pairs = []
        while len(pairs) < count:
            query = self.rng.integers(len(self.queries))
            for title in self.rng.integers(len(self.titles), size=min(20, count - len(pairs))):
                if (query, title) not in self.given:
                    self.given.add((query, title))
                    pairs.append((self.queries[query], self.titles[title]))
        return tuple(map(list, zip(*pairs, strict=True)))
