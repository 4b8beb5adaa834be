"""``project.json``: the settings that a work directory remembers."""

from dataclasses import dataclass
from typing import Any

from autorel.bounds import Count
from autorel.routing.target import Target
from autorel.store.documents import Document
from autorel.tables.columns import Columns


@dataclass(frozen=True)
class DataSpec:
    """Where the labelled pairs come from. A ``file`` with no ``path`` was a data frame."""

    name: str
    path: str | list[str] | None = None
    locale: str | None = "us"
    queries: Count = 1500
    vague: bool = False


class ProjectState(Document):
    """``presets`` has the router, calibrator and thresholds that were last asked for, each with its own keys."""

    data: DataSpec | None = None
    scores: str | list[str] | None = None
    queries: str | list[str] | None = None
    products: str | list[str] | None = None
    columns: Columns = Columns()
    grades: list[str] | None = None
    ignore: list[str] = []
    encoding: str = "utf-8"
    stages: list[str] | None = None
    costs: dict[str, float] = {}
    price_hour: float | None = None
    target: Target = Target()
    presets: dict[str, dict[str, Any]] = {}

    @property
    def has_fixed_thresholds(self) -> bool:
        return self.presets.get("thresholds", {}).get("preset") == "fixed"
