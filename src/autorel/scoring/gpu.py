"""The GPU back end: torch, one worker a device, and padded batches within a budget of tokens."""

from collections.abc import Callable, Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from autorel.errors import AutorelError
from autorel.models.encoding import PairEncoder, Tokens
from autorel.models.pretrained import (
    count_parameters,
    load_saved,
    memory_of,
    model_inputs,
    ready_kernels,
    saved_config,
    skip_unread_tokens,
)
from autorel.scoring.backend import Backend

BATCH_VALUES = 2**25
"""About how many hidden values a batch holds."""
WORKING_MEMORY = 2**31
PRECISIONS = {"bf16": torch.bfloat16, "bf16-unmerged": torch.bfloat16, "float32": torch.float32}

Forward = Callable[[Any, dict[str, torch.Tensor], np.ndarray], np.ndarray]
"""Gives the logits from a replica of the model, its inputs, and their indices in the whole batch."""


def visible_gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def fits(model: Path, grades: int, precision: str) -> bool:
    needed = count_parameters(saved_config(model, grades)) * PRECISIONS[precision].itemsize + WORKING_MEMORY
    return all(needed < memory_of(device) for device in visible_gpus())


class TorchBackend(Backend):
    def __init__(
        self, model: Path, encoder: PairEncoder, grades: int, precision: str, devices: Sequence[torch.device]
    ) -> None:
        self._idle: SimpleQueue[Any] = SimpleQueue()
        for device in devices:
            try:
                replica = load_saved(model, grades, PRECISIONS[precision], device, precision != "bf16-unmerged")
            except torch.OutOfMemoryError as error:
                raise AutorelError(f"{model} does not fit in the free memory of {device} in {precision}.") from error
            skip_unread_tokens(replica)
            self._idle.put(replica)
        self.config = replica.config
        budget = BATCH_VALUES // self.config.get_text_config().hidden_size if devices[0].type == "cuda" else 1024
        super().__init__(encoder, grades, len(devices), budget, pad=True)

    def in_batches(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        with ready_kernels():
            return super().in_batches(*arguments, **keywords)

    def logits(self, tokens: Tokens, rows: np.ndarray) -> np.ndarray:
        def forward(replica: Any, inputs: dict[str, torch.Tensor], _: np.ndarray) -> np.ndarray:
            return replica(**inputs).logits.float().cpu().numpy()

        return self.within_memory(forward, tokens, rows, np.arange(len(rows)))

    def within_memory(self, forward: Forward, tokens: Tokens, rows: np.ndarray, part: np.ndarray) -> np.ndarray:
        """The logits of ``rows[part]``. A batch that runs out of memory is halved, and so are later ones."""
        size = len(part) * int(tokens.lengths[rows[part]].max())
        if size <= self.budget or len(part) == 1:
            try:
                return self._forward(forward, tokens, rows, part)
            except torch.OutOfMemoryError as error:
                if len(part) == 1:
                    raise AutorelError("The GPU has no room for even one pair. Free some of its memory.") from error
                self.budget = min(self.budget, size // 2)
        return np.concatenate([self.within_memory(forward, tokens, rows, half) for half in np.array_split(part, 2)])

    def _forward(self, forward: Forward, tokens: Tokens, rows: np.ndarray, part: np.ndarray) -> np.ndarray:
        inputs = model_inputs(self.config, tokens.batch(rows[part], self.config.pad_token_id))
        replica = self._idle.get()
        try:
            with torch.inference_mode():
                return forward(replica, {name: value.to(replica.device) for name, value in inputs.items()}, part)
        finally:
            self._idle.put(replica)
