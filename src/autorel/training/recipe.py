"""How a stage is trained, and on what hardware. ``conf/stage`` and ``conf/trainer`` explain each field."""

import math
import os
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from autorel.bounds import Amount, Count, Positive, Share
from autorel.errors import AutorelError

MAX_VALIDATION_INTERVAL = 5000
MIN_STEPS = 200
SAME_WEIGHTS = {"serve": ("auto", "float32"), "gradient_checkpointing": (False, True)}
"""The settings that do not change what is learnt, with all their values."""


@dataclass(frozen=True)
class Lora:
    r: Count
    alpha: Count
    dropout: Share
    qlora: bool


@dataclass(frozen=True)
class Recipe:
    """Add a field last, with a default that keeps the old behaviour, so that stored stages need no retraining."""

    name: str
    model: str
    layers: Count | None
    max_length: Annotated[int, Meta(ge=24)]
    lora: Lora | None
    gradient_checkpointing: bool
    precision: Literal["auto", "bf16", "float32"]
    serve: Literal["auto", "float32"]
    epochs: Positive | None
    batch_size: Count
    lr: Positive
    weight_decay: Share
    warmup: Share
    dropout: Share | None
    attention_dropout: Share | None
    freeze_embeddings: bool
    keep_head: bool
    head_lr_factor: Positive
    boundaries: bool = False
    """Whether it was trained on titles of several columns, with their boundaries. The data decides this."""

    def epochs_for(self, rows: int) -> float:
        """``epochs`` if set. Otherwise 1 to 3 by the number of rows, or up to 10 if needed to reach ``MIN_STEPS``."""
        usual = 3 if rows <= 15_000 else 2 if rows <= 200_000 else 1
        return self.epochs or min(10, max(usual, math.ceil(MIN_STEPS * self.batch_size / rows)))


@dataclass(frozen=True)
class Hardware:
    accelerator: Literal["auto", "cpu", "gpu"]
    strategy: Literal["auto", "ddp", "fsdp"]
    devices: Count | Literal["auto"]
    num_nodes: Count
    accumulate_grad_batches: Count
    max_epochs: Count | None
    max_steps: Count | None
    checkpoint_seconds: Amount

    def node_rank(self) -> int:
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
            raise AutorelError(
                "autorel starts its own ranks. Run it once on each node, with trainer=ddp and no torchrun."
            )
        if self.num_nodes == 1:
            return 0
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]:
            raise AutorelError(f"trainer.num_nodes needs {' and '.join(missing)} in each node's environment.")
        return int(os.environ["NODE_RANK"])

    def schedule(self, recipe: Recipe, rows: int) -> tuple[int, int]:
        """The number of steps, and of validations: about one an epoch, evenly spaced, with one at the very end."""
        per_epoch = math.ceil(rows / recipe.batch_size)
        steps = math.ceil(per_epoch * min(recipe.epochs_for(rows), self.max_epochs or math.inf))
        steps = min(steps, self.max_steps or steps)
        validations = max(1, round(steps / min(per_epoch, MAX_VALIDATION_INTERVAL)))
        return steps - steps % validations, validations
