"""Runs and labels joined, with the gaps in the labels filled by the cascade."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from autorel.comparison.cascade_labels import CascadeLabels
from autorel.data.pairs import IDS, Pairs
from autorel.errors import AutorelError
from autorel.qrels.catalogue import Catalogue, product_of, query_of
from autorel.qrels.grading import Grading
from autorel.qrels.inputs import InputTable
from autorel.qrels.judgements import UNJUDGED, Judgements, find
from autorel.qrels.ratings import Ratings
from autorel.qrels.runs import Run, RunOrder, run_names


@dataclass(frozen=True)
class Inputs:
    runs: Sequence[InputTable]
    labels: Sequence[Ratings]
    human: Sequence[Ratings]
    queries: Sequence[InputTable]
    products: Sequence[InputTable]
    order: RunOrder

    @property
    def paired(self) -> list[InputTable]:
        """The files whose rows are pairs."""
        return [*self.runs, *(ratings.source for ratings in [*self.labels, *self.human])]

    @property
    def sources(self) -> list[InputTable]:
        return [*self.paired, *self.queries, *self.products]


class JudgedRuns:
    """``labels`` has the files' grades and the cascade's, ``labelled`` only the latter, and ``notes`` any caveats.

    The cascade labels each run's first ``depth`` results; with no depth, nothing.
    """

    def __init__(
        self, inputs: Inputs, grading: Grading, k: int, model: CascadeLabels | None, depth: int | None
    ) -> None:
        self.inputs, self.grading, self.k, self.model, self._depth = inputs, grading, k, model, depth
        self.notes: list[str] = []
        self.catalogue = Catalogue(inputs.paired, inputs.queries, inputs.products)
        named = zip(run_names([source.file for source in inputs.runs]), inputs.runs, strict=True)
        self.runs = [Run.read(name, source, self.catalogue, inputs.order, depth or k) for name, source in named]
        self.labels = Judgements.read(inputs.labels, self.catalogue, grading.scale)
        self.labelled = self._fill()
        for run, source in zip(self.runs, inputs.runs, strict=True):
            self._require_overlap(run, source)
            if run.rounded:
                self.notes.append(
                    f"{run.rounded:,} scores of {run.name} tie with the next only as 32-bit floats, which is how "
                    "trec_eval compares them. To keep their order, give a table with a rank column."
                )

    def unjudged(self, depth: int) -> np.ndarray:
        """The sorted pairs without a label among any run's first results."""
        tops = [run.top(depth)[0] for run in self.runs]
        pairs = np.sort(np.concatenate([top[self.labels.of(top) == UNJUDGED] for top in tops]))
        return pairs[np.diff(pairs, prepend=-1) != 0]

    def table(self, pairs: np.ndarray, **columns: np.ndarray | pa.Array) -> pa.Table:
        """The ids and text of some pairs, as far as the files have them, with further columns."""
        return pa.table(self.catalogue.columns(pairs) | columns)

    def model_share(self, run: Run) -> float:
        """The share of a run's top k that a model graded."""
        top = run.top(self.k)[0]
        indices, shown = find(top, self.labels.pairs), np.isin(query_of(top), self.labels.queries).sum()
        return float(self.labels.by_model[indices[indices >= 0]].sum() / max(shown, 1))

    def ask(self, pairs: np.ndarray) -> tuple[np.ndarray, pa.Table | None]:
        """Those of the pairs that the cascade can be asked about, and its answers."""
        if not self.model or not self._depth or not len(pairs):
            return pairs[:0], None
        ids = {name: cells.to_pylist() for name, cells in self.catalogue.columns(pairs).items() if name in IDS}
        texts = Pairs(*self.catalogue.texts(pairs), ids)
        known = np.flatnonzero([bool(query and title) for query, title, *_ in texts])
        if not len(known):
            return pairs[:0], None
        if not self.model.cascade.scale.same_as(self.grading.scale):
            raise AutorelError(
                f"The labels are on the scale {self.grading.scale}, and the cascade in {self.model.workdir.root} on "
                f"{self.model.cascade.scale}. Name another workdir=, list all grades with grades=[…], "
                "or leave pairs unjudged with annotate=false."
            )
        return pairs[known], self.model.grade(texts.take(known))

    def _fill(self) -> pa.Table | None:
        if not self.model or not self._depth:
            return None
        wanted = self.unjudged(self._depth)
        pairs, answers = self.ask(wanted)
        if lacking := len(wanted) - len(pairs):
            self.notes.append(
                f"{lacking:,} pairs stay unjudged because their text is missing. Give it with queries= and products=."
            )
        if answers is None:
            return None
        grades = answers["grade"].to_numpy()
        self.labels = self.labels.plus(pairs, grades)
        self.notes.append(f"The cascade in {self.model.workdir.root} labelled {(grades >= 0).sum():,} pairs.")
        if failed := answers["reason"].drop_null().to_pylist():
            self.notes.append(f"{len(failed):,} pairs stay unjudged, the first because {failed[0]}.")
        if self.model.cascade.generated:
            self.notes.append("That cascade learnt from the demo catalogue; its grades mean nothing for real products.")
        decoded = self.grading.scale.decode(grades)
        return self.table(pairs, grade=decoded, confidence=answers["confidence"], stage=answers["stage"])

    def _require_overlap(self, run: Run, source: InputTable) -> None:
        """A run that shares nothing with the labels has other ids, and its zeros would mean nothing."""
        if not len(self.labels):
            raise AutorelError("No pair has a grade. Give labels=, or the cascade their text: queries= and products=.")
        if (self.labels.of(run.pairs) != UNJUDGED).any() or (find(self.labels.pairs, run.candidates) >= 0).any():
            return
        catalogue = self.catalogue
        shares_queries = np.isin(query_of(run.pairs), self.labels.queries).any()
        names, half = (catalogue.products, product_of) if shares_queries else (catalogue.queries, query_of)
        fix = (
            "Write the ids alike in both"
            if names.by_id
            else f"Give every file a column {names.entity.id}, or the text of the ids with {names.entity.key}="
        )
        raise AutorelError(
            f"No result of {source.file.name} has a label. It names a {names.entity.noun} "
            f"{names.shown(half(run.pairs)[0])}, and the labels {names.shown(half(self.labels.pairs)[0])}. {fix}."
        )
