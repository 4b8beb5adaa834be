"""Label cells that hold a list of ratings, as Argilla and Label Studio write them."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from autorel.tables.aliases import aliases_in
from autorel.tables.cells import is_text, to_array, to_values
from autorel.tables.columns import Needs, find_column
from autorel.tables.text import as_list, fold


def one_rating_a_cell(table: pa.Table, needs: Needs) -> pa.Table:
    """Repeat a row for each rating in its label cells, which leaves the same table as one row a rater would."""
    wanted = [name for need in needs for name, key in need.items() if key == "columns.label"]
    labels = set(map(fold, wanted + aliases_in(table.column_names, needs).get("label", [])))
    names = [name for name in table.column_names if fold(name) in labels and _has_lists(find_column(table, name))]
    if not names:
        return table
    lists = {name: [[*map(_rating, cell)] for cell in _lists(table[name])] for name in names}
    # Argilla has lists of the raters and of their states beside the ratings. Drafts and discarded ones do not count.
    for name in names:
        if (states := find_column(table, f"{name}.status")) is not None:
            for ratings, cell in zip(lists[name], _lists(states), strict=True):
                for index, state in enumerate(cell[: len(ratings)]):
                    if state in ("draft", "discarded"):
                        ratings[index] = None
    if (users := find_column(table, f"{names[0]}.users")) is not None and len(names) == 1:
        lists["rater"] = _lists(users)
    sizes = [max(1, *map(len, cells)) for cells in zip(*lists.values(), strict=True)]
    rows = pa.array([row for row, size in enumerate(sizes) for _ in range(size)], pa.int64())
    table = table.select([index for index, name in enumerate(table.column_names) if name not in lists]).take(rows)
    for name, cells in lists.items():
        padded = (cell + [None] * (size - len(cell)) for cell, size in zip(cells, sizes, strict=True))
        table = table.append_column(name, to_array([value for cell in padded for value in cell], pa.string()))
    return table


def _has_lists(column: pa.ChunkedArray) -> bool:
    if is_text(column):
        return bool(pc.any(pc.starts_with(column, "[")).as_py())
    return pa.types.is_nested(column.type) or column.type == pa.json_()


def _lists(column: pa.ChunkedArray) -> list[list[Any]]:
    return [as_list(value) for value in to_values(column)]


def _rating(item: Any) -> Any:
    """Label Studio writes a rating as {"rating": 2} or {"number": 2}, and Argilla as {"value": 2, "user_id": …}."""
    if isinstance(item, dict):
        return next((item[key] for key in ("rating", "number", "value") if key in item), item)
    return item
