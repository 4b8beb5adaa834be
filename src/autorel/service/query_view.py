"""What a rater sees of one query: its products, the suggestions for them, and the one to grade next."""

from statistics import median_low

import msgspec
import numpy as np
import pyarrow as pa

from autorel.data.pairs import TITLE_FIELDS, Pairs
from autorel.errors import AutorelError
from autorel.inference.known import Known, QueryGrades
from autorel.routing.informative import expected_accuracy, is_settled, most_informative
from autorel.routing.similarity import QueryPairs
from autorel.service.details import Details
from autorel.service.model import Served, ServedModel
from autorel.service.worklist import Mark, Worklist
from autorel.tables.text import fold


class Product(msgspec.Struct, omit_defaults=True):
    """``mark`` is this rater's own, ``known`` other people's grade, and ``suggestion`` the model's.

    A ``confidence`` of NaN, from a cascade that nobody has checked, is sent as null.
    """

    row: int
    title: str
    fields: dict[str, str]
    image: str | None = None
    mark: Mark = None
    known: int | None = None
    suggestion: int | None = None
    confidence: float | None = None


class QueryView(msgspec.Struct):
    """``next`` is the row to ask about, if any. ``accuracy`` is the share of suggestions that should be right."""

    group: int
    text: str
    products: list[Product]
    next: int | None
    second_opinion: bool
    settled: bool = False
    accuracy: float | None = None
    notice: str | None = None


class QueryViews:
    """Makes the views of one queue's queries."""

    def __init__(self, worklist: Worklist, model: ServedModel, details: Details) -> None:
        self.worklist, self._model, self._details = worklist, model, details
        self._table = details.table(worklist.queue)
        read = model.served.columns_read if model.served else ()
        self._shown = details.shown(self._table, worklist.queue.scale, read)

    def products(self, rows: np.ndarray) -> list[Product]:
        """The products as people read them, with no grades."""
        pairs, products = Pairs.stored(self.worklist.queue.rows.take(rows), [TITLE_FIELDS]), []
        parts = rows.tolist(), pairs.short_titles, pairs.named_fields, self._table.take(rows).to_pylist()
        for row, title, title_columns, cells in zip(*parts, strict=True):
            shown = title_columns | {name: cells[name] for name in self._shown}
            fields = {name: text for name, text in shown.items() if text and text != title}
            products.append(Product(row, title, fields, self._details.images and cells.get(fold(self._details.images))))
        return products

    def view(self, rater: str, group: int) -> QueryView:
        worklist, served = self.worklist, self._model.served
        rows = worklist.rows(group)
        products = self.products(rows)
        with worklist.lock:
            own, skipped = worklist.grades_of(rater), worklist.state.skipped.get(rater, ())
            first, second = (rows[mask[rows]].tolist() for mask in worklist.tasks(rater))
        for product in products:
            product.mark = "skip" if product.row in skipped else None
            if product.row in own:
                product.mark = median_low(own[product.row])
        view = QueryView(group, worklist.queries[rows[0]], products, next(iter(second + first), None), bool(second))
        # A second rater sees nothing of the first one's grades, or their agreement would mean nothing.
        if not (worklist.blind or second) and served and served.labeller.cascade.scale.same_as(worklist.queue.scale):
            try:
                self._suggest(view, rows, served)
            except AutorelError as error:  # People can grade without a model.
                view.notice = f"There are no suggestions now. {error}"
        return view

    def _known(self, rows: np.ndarray, pairs: Pairs) -> Known:
        with self.worklist.lock:
            ratings, earlier = self.worklist.graded.ratings, self.worklist.earlier
        given = [(index, grade) for index, row in enumerate(rows.tolist()) for grade in ratings.get(row, ())]
        indices, grades = np.array(given, int).reshape(-1, 2).T
        return earlier.plus(Known.of(pairs.take(indices), grades, len(self.worklist.queue.scale)))

    def _suggest(self, view: QueryView, rows: np.ndarray, served: Served) -> None:
        """Add the suggestions to a view, note whether its query is settled, and choose the product to ask about."""
        worklist, labeller = self.worklist, served.labeller
        pairs = self._details.pairs(worklist.queue, self._table, rows, served.fields)
        known = self._known(rows, pairs)
        answers: pa.Table = self._model.batcher.submit(labeller, pairs, known).result()
        confidence, by_people = answers["confidence"].to_numpy(), known.grades(pairs) >= 0
        for index, (product, grade) in enumerate(zip(view.products, answers["grade"].to_pylist(), strict=True)):
            if by_people[index]:
                product.known = grade
            elif grade >= 0:
                product.suggestion, product.confidence = grade, round(float(confidence[index]), 3)
        titles = [each.short_title for each in known.queries.get(fold(view.text), QueryGrades()).grades.values()]
        if labeller.cascade.checked and not by_people.all():
            view.accuracy = expected_accuracy(confidence[~by_people])
            view.settled = worklist.adaptive and is_settled(confidence[~by_people], len(titles), worklist.state.settle)
        with worklist.lock:
            worklist.set_settled(view.group, view.settled)
            wanted = worklist.tasks().first[rows] & [product.mark is None for product in view.products]
        view.next = None
        if len(candidates := np.flatnonzero(wanted)):
            model = labeller.known_model(known) or labeller.cascade.routing.known
            asked = QueryPairs(view.text, pairs.short_titles).take(candidates)
            best = most_informative(
                model.kernel if model else None, asked, QueryPairs(view.text, titles), confidence[candidates]
            )
            view.next = int(rows[candidates[best[0]]])
