"""``project.json``: the settings that a work directory remembers."""

from typing import Any

from autorel.data.columns import Columns
from autorel.routing.target import Target
from autorel.store.documents import Document


class Memory(Document):
    data: dict[str, Any] | None = None
    scores: str | None = None
    columns: Columns = Columns()
    grades: list[str] | None = None
    ignore: list[str] = []
    encoding: str = "utf-8"
    stages: list[str] | None = None
    costs: dict[str, float] = {}
    price_hour: float | None = None
    target: Target = Target()
