"""Runs and labels joined, with the gaps in the labels filled by the cascade."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from autorel.comparison.cascade_labels import CascadeLabels
from autorel.data.pairs import IDS, TITLE_FIELDS, Pairs, column_of, read_fields
from autorel.errors import AutorelError
from autorel.qrels.catalogue import Catalogue, product_of, query_of
from autorel.qrels.grading import Grading
from autorel.qrels.inputs import InputTable
from autorel.qrels.judgements import UNJUDGED, Judgements, find
from autorel.qrels.lookups import title_fields
from autorel.qrels.ratings import Ratings
from autorel.qrels.runs import Run, RunOrder, run_names
from autorel.routing.router import VOTE_NAME
from autorel.store.cascades import UNCHECKED


@dataclass(frozen=True)
class AuditPlan:
    """The stored plan of an audit of decisive pairs, of which people ``reached`` this many rows."""

    source: InputTable
    reached: int


@dataclass(frozen=True)
class Inputs:
    runs: Sequence[InputTable]
    labels: Sequence[Ratings]
    human: Sequence[Ratings]
    queries: Sequence[InputTable]
    products: Sequence[InputTable]
    order: RunOrder
    plans: Sequence[AuditPlan] = ()

    @property
    def paired(self) -> list[InputTable]:
        """The files whose rows are pairs."""
        return [*self.runs, *(each.source for files in (self.labels, self.human, self.plans) for each in files)]

    @property
    def sources(self) -> list[InputTable]:
        return [*self.paired, *self.queries, *self.products]


class JudgedRuns:
    """Runs with their labels. Each run keeps the order of a query's first ``reach`` results.

    `fill` has the cascade label each run's first ``depth`` results, unless that is None. ``labels`` then has the
    files' grades and the cascade's, and ``labelled`` only the cascade's. ``notes`` collects caveats for the report.
    """

    def __init__(
        self, inputs: Inputs, grading: Grading, k: int, model: CascadeLabels | None, depth: int | None, reach: int
    ) -> None:
        self.inputs, self.grading, self.k, self.model, self.depth = inputs, grading, k, model, depth
        self.notes: list[str] = []
        self.catalogue = Catalogue(inputs.paired, inputs.queries, inputs.products)
        named = zip(run_names([source.file for source in inputs.runs]), inputs.runs, strict=True)
        self.runs = [Run.read(name, source, self.catalogue, inputs.order, reach) for name, source in named]
        self.labels = Judgements.read(inputs.labels, self.catalogue, grading.scale)
        self.labelled: pa.Table | None = None
        for run in (run for run in self.runs if run.rounded):
            self.notes.append(
                f"{run.rounded:,} scores of {run.name} tie with the next only as 32-bit floats, which is how "
                "trec_eval compares them. To keep their order, give a table with a rank column."
            )

    def top_pairs(self, depth: int) -> np.ndarray:
        """Every run's first results. A pair occurs once for each run that has it there."""
        return np.concatenate([run.top(depth)[0] for run in self.runs])

    def keep_run_queries(self) -> None:
        """Drop the labels of queries that no run has."""
        labels, queries = self.labels, np.concatenate([query_of(self.top_pairs(1)), *(run.empty for run in self.runs)])
        if (kept := np.isin(query_of(labels.pairs), queries)).any():
            self.labels = Judgements(labels.pairs[kept], labels.grades[kept], labels.rows[kept], labels.by_model[kept])

    def by_people(self, pairs: np.ndarray) -> np.ndarray:
        """Each pair's grade, unless it has none or a model's."""
        grades = np.where(self.labels.by_model, UNJUDGED, self.labels.grades)
        return np.append(grades, UNJUDGED)[find(pairs, self.labels.pairs)]

    def unjudged(self, depth: int) -> np.ndarray:
        """The sorted pairs without a label among any run's first results."""
        pairs = self.top_pairs(depth)
        pairs = np.sort(pairs[self.labels.of(pairs) == UNJUDGED])
        return pairs[np.diff(pairs, prepend=-1) != 0]

    def table(self, pairs: np.ndarray, **columns: np.ndarray | pa.Array) -> pa.Table:
        """The ids and text of some pairs, as far as the files have them, with further columns."""
        return pa.table(self.catalogue.columns(pairs) | columns)

    def model_share(self, run: Run) -> float:
        """The share of a run's top k that a model graded."""
        top = run.top(self.k)[0]
        indices, shown = find(top, self.labels.pairs), np.isin(query_of(top), self.labels.queries).sum()
        return float(self.labels.by_model[indices[indices >= 0]].sum() / max(shown, 1))

    def texts(self, pairs: np.ndarray, strict: bool = True) -> Pairs:
        """The pairs as the cascade reads them. An ambiguous title is an error if ``strict``, or else empty."""
        ids = {name: cells.to_pylist() for name, cells in self.catalogue.columns(pairs).items() if name in IDS}
        titles = self.catalogue.titles(pairs, strict)
        fields = ids | {TITLE_FIELDS: title_fields(self.catalogue, pairs, titles)}
        for name in self.model.judges if self.model else ():
            fields[name] = self._cells(name, pairs)
        return Pairs(self.catalogue.queries.text(query_of(pairs)), titles, fields)

    def _cells(self, field: str, pairs: np.ndarray) -> list[str]:
        """Each pair's first filled cell in a column of the runs or labels."""
        cells: dict[int, str] = {}
        for source in self.inputs.paired:
            if source.holds(column_of(field, source.columns)):
                own = self.catalogue.pairs(source)
                rows = np.flatnonzero(np.isin(own, pairs))
                found = read_fields(source.table.take(rows), source.columns, [field])[field]
                cells = {pair: cell for pair, cell in zip(own[rows].tolist(), found, strict=True) if cell} | cells
        return [cells.get(pair, "") for pair in pairs.tolist()]

    def ask(self, pairs: np.ndarray, known: Judgements | None = None) -> tuple[np.ndarray, pa.Table | None]:
        """The pairs that have text for the cascade, and its answers. People's ``known`` grades inform their queries."""
        if not self.model or not self.depth or not len(pairs):
            return pairs[:0], None
        texts = self.texts(pairs)
        if not len(rows := np.flatnonzero([bool(query and title) for query, title, *_ in texts])):
            return pairs[:0], None
        if not self.model.cascade.scale.same_as(self.grading.scale):
            raise AutorelError(
                f"The labels are on the scale {self.grading.scale}, and the cascade in {self.model.workdir.root} on "
                f"{self.model.cascade.scale}. Name another workdir=, list all grades with grades=[…], "
                "or leave pairs unjudged with annotate=false."
            )
        if known is None:
            return pairs[rows], self.model.grade(texts.take(rows))
        useful = ~known.by_model & np.isin(query_of(known.pairs), query_of(pairs))
        known_texts = self.texts(known.pairs[useful], strict=False)
        return pairs[rows], self.model.grade(texts.take(rows), known_texts, known.grades[useful])

    def fill(self) -> None:
        """Have the cascade grade the runs' unjudged results."""
        if not self.model or not self.depth:
            return
        wanted = self.unjudged(self.depth)
        # With an audit of whole queries, no grade may inform the cascade: labels= may hold the audit's own.
        pairs, answers = self.ask(wanted, None if self.inputs.human else self.labels)
        if lacking := len(wanted) - len(pairs):
            self.notes.append(
                f"{lacking:,} pairs stay unjudged because their text is missing. Give it with queries= and products=."
            )
        if answers is None:
            return
        grades = answers["grade"].to_numpy()
        self.labels = self.labels.plus(pairs, grades)
        self.notes.append(f"The cascade in {self.model.workdir.root} labelled {(grades >= 0).sum():,} pairs.")
        needs = answers["needs_judge"].filter(grades >= 0).drop_null().to_pylist()
        if needs:
            self.notes.append(f"{len(needs):,} of them lack the grade of {needs[0]}, so a cheaper stage answered.")
        if failed := answers["reason"].drop_null().to_pylist():
            self.notes.append(f"{len(failed):,} pairs stay unjudged, the first because {failed[0]}.")
        if not self.model.cascade.checked:
            self.notes.append(UNCHECKED)
        if self.model.cascade.generated:
            self.notes.append("That cascade learnt from the demo catalogue; its grades mean nothing for real products.")
        decoded = self.grading.scale.decode(grades)
        self.labelled = self.table(pairs, grade=decoded, confidence=answers["confidence"], stage=answers["stage"])

    def model_accuracy(self) -> float | None:
        """The cascade's accuracy on its test pairs, if it is the only model that the labels come from."""
        if not self.model or not self.model.cascade.checked:
            return None
        cascade, files = self.model.cascade, [each for each in self.inputs.labels if each.by_model.any()]
        gave_any = bool(files) or self.labelled is not None
        if not gave_any or not all(each.given_by([*cascade.names, VOTE_NAME]) for each in files):
            return None
        rows, state = cascade.test_answers(self.model.workdir.held_out(cascade))
        return float((state.grade == rows.labels).mean()) if len(rows) else None

    def require_overlap(self, any_run: bool = False) -> None:
        """Refuse a run with no labelled result: its ids must be written differently. ``any_run`` needs only one."""
        if not len(self.labels):
            raise AutorelError("No pair has a grade. Give labels=, or the cascade their text: queries= and products=.")
        unlabelled = [
            (run, source)
            for run, source in zip(self.runs, self.inputs.runs, strict=True)
            if len(run.pairs) and (find(self.labels.pairs, run.candidates) < 0).all()
        ]
        if not unlabelled or (any_run and len(unlabelled) < len(self.runs)):
            return
        catalogue, (run, source) = self.catalogue, unlabelled[0]
        shares_queries = np.isin(query_of(run.pairs), self.labels.queries).any()
        names, code_of = (catalogue.products, product_of) if shares_queries else (catalogue.queries, query_of)
        fix = (
            "Write the ids alike in both"
            if names.by_id
            else f"Give every file a column {names.entity.id}, or the text of the ids with {names.entity.key}="
        )
        raise AutorelError(
            f"No result of {source.file.name} has a label. It names a {names.entity.noun} "
            f"{names.shown(code_of(run.pairs)[0])}, and the labels {names.shown(code_of(self.labels.pairs)[0])}. {fix}."
        )
