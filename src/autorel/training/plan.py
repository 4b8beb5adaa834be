"""What the ranks of a training run are told, and what they report."""

from autorel.store.documents import Document
from autorel.training.recipe import Hardware, Recipe


class Plan(Document):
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
    validation: dict[str, float]
