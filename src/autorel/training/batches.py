"""Training and validation batches. A batch holds pairs of similar length, and depends only on the seed and step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch

from autorel.models.encoding import Tokens
from autorel.models.pretrained import model_inputs
from autorel.scoring.backend import plan_batches

BATCHES_PER_BUCKET = 32
VALIDATION_TOKENS = 2048
LONG_BATCH = 1.75
"""A batch is long if it is padded to this many times the mean length. Those few batches set the peak of memory."""


@dataclass(frozen=True)
class Examples:
    """Tokenised pairs with float32 (rows, grades) ``targets``: one-hot labels, or a teacher's probabilities.

    The rows in the mask ``noisy`` have likelihoods instead, as in `TrainingRows`.
    """

    tokens: Tokens
    targets: np.ndarray
    noisy: np.ndarray

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in {**vars(self.tokens), "targets": self.targets, "noisy": self.noisy}.items():
            np.save(folder / f"{name}.npy", array)

    @classmethod
    def load(cls, folder: Path) -> "Examples":
        """Memory-map the arrays, so that the ranks of one machine share one copy."""
        arrays = {path.stem: np.load(path, mmap_mode="r") for path in folder.glob("*.npy")}
        return cls(Tokens(*(arrays[field.name] for field in fields(Tokens))), arrays["targets"], arrays["noisy"])


def epoch_batches(lengths: np.ndarray, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """One epoch's batches. Rows are sorted by length only within random buckets, so batches differ each epoch."""
    order, bucket = rng.permutation(len(lengths)), batch_size * BATCHES_PER_BUCKET
    order = order[np.lexsort((lengths[order], np.arange(len(order)) // bucket))]
    batches = np.array_split(order, math.ceil(len(order) / batch_size))
    return [batches[index] for index in rng.permutation(len(batches))]


class PairDataModule(lightning.LightningDataModule):
    """``batch_size`` is global. Ranks and gradient accumulation split each batch, and so do not change the result."""

    def __init__(
        self, train: Examples, validation: Examples, config: Any, batch_size: int, steps: int, seed: int
    ) -> None:
        super().__init__()
        self.train, self.validation, self.config = train, validation, config
        self.batch_size, self.steps, self.seed = batch_size, steps, seed
        self.long = LONG_BATCH * train.tokens.lengths.mean()
        self.steps_per_epoch = math.ceil(len(train.tokens) / batch_size)

    def train_dataloader(self) -> "_Loader":
        assert self.trainer
        return _Loader(self._training_batches, self.steps * self.trainer.accumulate_grad_batches)

    def val_dataloader(self) -> "_Loader":
        batches = plan_batches(self.validation.tokens.lengths, VALIDATION_TOKENS, pad=True)
        return _Loader(lambda: (next(self._micro_batches(self.validation, rows, 1)) for rows in batches), len(batches))

    def _training_batches(self) -> Iterator[dict[str, Any]]:
        """All epochs as one stream. It starts at the trainer's current step, so a resumed run repeats no batch."""
        assert self.trainer
        batches: list[np.ndarray] = []
        for step in range(self.trainer.global_step, self.steps):
            epoch, position = divmod(step, self.steps_per_epoch)
            if position == 0 or not batches:
                rng = np.random.default_rng([self.seed, epoch])
                batches = epoch_batches(self.train.tokens.lengths, self.batch_size, rng)
            yield from self._micro_batches(self.train, batches[position], self.trainer.accumulate_grad_batches)

    def _micro_batches(self, examples: Examples, rows: np.ndarray, parts: int) -> Iterator[dict[str, Any]]:
        """This rank's micro-batches of a batch. Every rank must step, so an empty one gets a row of weight 0."""
        assert self.trainer
        ranks = self.trainer.world_size
        for share in np.array_split(rows, ranks * parts)[self.trainer.global_rank :: ranks]:
            taken = share if len(share) else rows[:1]
            yield {
                "inputs": model_inputs(self.config, examples.tokens.batch(taken, self.config.pad_token_id)),
                "targets": torch.from_numpy(np.array(examples.targets[taken])),
                "noisy": torch.from_numpy(np.array(examples.noisy[taken])),
                "long": bool(examples.tokens.lengths[rows].max() > self.long),
                "weight": len(share) * ranks * parts / len(rows),
            }


class _Loader:
    def __init__(self, batches: Any, length: int) -> None:
        self.batches, self.length = batches, length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[dict[str, Any]]:
        yield from self.batches()
