"""One integer code for each query, or each product, whichever files name it."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from autorel.errors import AutorelError
from autorel.qrels.inputs import QUERY, Entity, InputTable
from autorel.tables.text import fold


class KeyIndex:
    """The queries, or the products. They match by id if every source has ids, and otherwise by text in any case.

    ``sources`` are the runs and labels, and ``lookups`` the files of ``queries=`` or ``products=``. ``keys`` has each
    id or text once, and ``codes[file]`` each row's index into it. A lookup's row that no source needs has the code -1.
    """

    def __init__(
        self, entity: Entity, sources: Sequence[InputTable], lookups: Sequence[InputTable], by_text: bool = False
    ) -> None:
        self.entity, self.sources, self.lookups, self._needs_text = entity, sources, lookups, by_text
        self.by_id = not by_text and all(source.has(entity.id) for source in sources)
        self.role = entity.id if self.by_id else entity.text
        chunks = [chunk for source in sources for chunk in self._keys_in(source).chunks]
        encoded = pa.chunked_array(chunks, pa.string()).dictionary_encode()
        self.keys: pa.Array = encoded.chunks[-1].dictionary
        codes = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
        ends = np.cumsum([len(source) for source in sources])
        self.codes = dict(zip(sources, np.split(codes, ends[:-1]), strict=True))
        for lookup in lookups:
            if self.by_id and not lookup.has(entity.id):
                raise AutorelError(f"{lookup.file.name} has no ids. Name their column with columns.{entity.id}=NAME.")
            self.codes[lookup] = pc.index_in(self._keys_in(lookup), self.keys).fill_null(-1).to_numpy()
        if not self.by_id:
            self._merge_spellings()
        self.blank: int = pc.index(self.keys, "").as_py()  # The code of an empty cell, or -1 if there is none.

    def __len__(self) -> int:
        return len(self.keys)

    def _keys_in(self, source: InputTable) -> pa.ChunkedArray:
        """Each row's id or text. A file of ids that must match by text takes the texts from the other files."""
        if self.by_id:
            return source.ids(self.entity)
        if source.has(self.entity.text):
            return pa.chunked_array([source.text(self.entity)], pa.string())
        ids = source.ids(self.entity)
        texts = self.only_texts(self.texts_by_id(pc.unique(ids)))
        keys = pa.array(texts.values(), pa.string()).take(pc.index_in(ids, pa.array(list(texts), pa.string())))
        if self._needs_text and keys.null_count:
            raise self.no_text(repr(ids.filter(keys.is_null())[0].as_py()))
        return pc.coalesce(keys, ids)

    def _merge_spellings(self) -> None:
        """Give one code to texts that differ only in letter case or width, unless one file uses both."""
        folded = pa.array([fold(text) for text in self.keys.to_pylist()], pa.string())
        groups = folded.dictionary_encode().indices.to_numpy()
        # Labels often spell one query in several ways. So if there are runs, only a run's spellings stay apart.
        runs = [source for source in self.sources if source.is_run and self.entity is QUERY]
        apart = np.zeros(len(self), bool)
        for source in runs or self.sources:
            apart |= np.bincount(groups[np.unique(self.codes[source])], minlength=len(self))[groups] > 1
        first_spellings = np.unique(groups, return_index=True)[1][groups]
        kept, merged = np.unique(np.where(apart, np.arange(len(self)), first_spellings), return_inverse=True)
        self.keys = self.keys.take(kept)
        self.codes = {source: np.append(merged, -1)[codes] for source, codes in self.codes.items()}

    def texts_by_id(self, ids: pa.Array, files: Sequence[InputTable] | None = None) -> dict[str, dict[str, str]]:
        """For each id, its different texts, each with the name of the first file that has it.

        Unless ``files`` are given, they come from the lookups, or from the sources if the lookups have none for it.
        """
        if files is None:
            listed = self.texts_by_id(ids, self.lookups)
            unlisted = ids.filter(pc.invert(pc.is_in(ids, pa.array(list(listed), pa.string()))))
            return listed | self.texts_by_id(unlisted, self.sources)
        found: dict[str, dict[str, str]] = defaultdict(dict)
        seen = set()
        for source in files:
            if len(ids) and source.has(self.entity.id) and source.has(self.entity.text):
                for id, text in source.ids_with_text(self.entity, ids):
                    if id and text and (key := (id, fold(text))) not in seen:
                        seen.add(key)
                        found[id][text] = source.file.name
        return dict(found)

    def only_texts(self, texts_by_id: dict[str, dict[str, str]]) -> dict[str, str]:
        """The one text of each id. Files that give an id two texts cannot be joined."""
        for id, texts in texts_by_id.items():
            if len(texts) > 1:
                (first, first_file), (second, second_file), *_ = texts.items()
                raise AutorelError(
                    f"The {self.entity.id} {id!r} is {first!r} in {first_file} and {second!r} in {second_file}. "
                    f"Give each {self.entity.noun} its own id and one text, or remove the id column."
                )
        return {id: next(iter(texts)) for id, texts in texts_by_id.items()}

    def no_text(self, shown: str) -> AutorelError:
        return AutorelError(
            f"The {self.entity.noun} {shown} has no text, which this format needs. "
            f"Name its column with columns.{self.entity.text}=NAME, or give it with {self.entity.key}=FILE."
        )

    def text(self, codes: np.ndarray) -> list[str]:
        """The text of each code, from the first file that has one; empty if none does."""
        keys = self.keys.take(codes)
        if not self.by_id:
            return keys.to_pylist()
        texts = self.texts_by_id(pc.unique(keys))
        return [next(iter(texts.get(id, [""]))) for id in keys.to_pylist()]

    def first_rows(self, source: InputTable) -> np.ndarray:
        """For each code, its first row in a file, or -1."""
        rows = np.full(len(self) + 1, len(source))  # The last entry takes the rows with the code -1.
        np.minimum.at(rows, self.codes[source], np.arange(len(source)))
        return np.where(rows < len(source), rows, -1)[:-1]

    def columns(self, codes: np.ndarray) -> dict[str, pa.Array]:
        """The id and the text of each code, as far as the files have them."""
        columns = {self.role: self.keys.take(codes)}
        if self.by_id and any(source.has(self.entity.text) for source in self.codes):
            columns[self.entity.text] = pa.array(self.text(codes), pa.string())
        return columns

    def shown(self, code: int) -> str:
        return repr(self.keys[int(code)].as_py())
