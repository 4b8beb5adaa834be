"""Distinct pairs of real text for the speed benchmarks, made from a labelled file's test rows."""

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from autorel.tables.text import clean


class Pairs:
    """Each query comes with about twenty titles, as in a ranking, and no pair is ever given twice."""

    def __init__(self, path, long=False):
        rows = pq.read_table(path).filter(pc.field("split") == "test").to_pylist()
        if long:
            rows = [row | {"title": f"{row['title']} {row['bullet_points']}"} for row in rows if row["bullet_points"]]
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
