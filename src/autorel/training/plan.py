"""The documents that pass between a training run and the process that starts it."""

import math
from collections.abc import Mapping

from autorel.store.documents import Document
from autorel.training.recipe import Hardware, Recipe


class TrainingPlan(Document):
    recipe: Recipe
    hardware: Hardware
    seed: int
    grades: list[str]
    pad: int
    steps: int
    validations: int
    gpu: bool
    devices: int
    checkpoints: str

    @property
    def distributed(self) -> bool:
        return self.hardware.strategy != "auto" or self.devices * self.hardware.num_nodes > 1


class Outcome(Document):
    """The validation metrics of the best checkpoint, with None for NaN or infinity."""

    validation: dict[str, float | None]

    @classmethod
    def of(cls, metrics: Mapping[str, float]) -> "Outcome":
        return cls(validation={name: value if math.isfinite(value) else None for name, value in metrics.items()})
