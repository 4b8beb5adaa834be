"""Early exits on the GPU back end."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from autorel.models.encoding import PairEncoder, Tokens
from autorel.models.exits import load_exits
from autorel.scoring.exits import ExitBackend, Leaves
from autorel.scoring.gpu import TorchBackend


class TorchExitBackend(ExitBackend, TorchBackend):
    def __init__(
        self,
        model: Path,
        exits: Path,
        depths: Sequence[float],
        encoder: PairEncoder,
        grades: int,
        precision: str,
        devices: Sequence[torch.device],
    ) -> None:
        super().__init__(model, encoder, grades, precision, devices)
        self.depths, self.exits = list(depths), len(depths)
        self._heads = {device: load_exits(exits).to(device) for device in devices}

    def run(self, tokens: Tokens, rows: np.ndarray, leaves: Leaves) -> np.ndarray:
        def forward(replica: Any, inputs: dict[str, torch.Tensor], waiting: np.ndarray) -> np.ndarray:
            base, first = replica.base_model, waiting[0]
            logits = np.empty((len(waiting), self.grades), np.float32)
            padding = inputs.pop("attention_mask") == 0 if "attention_mask" in inputs else None
            hidden = base.embeddings(**inputs)
            for depth in np.arange(0.5, len(base.encoder.layer) + 0.5, 0.5):
                layer = base.encoder.layer[math.ceil(depth) - 1]
                if depth % 1:
                    hidden = layer.attention(hidden, None if padding is None else _bias(padding, hidden.dtype))[0]
                else:
                    hidden = layer.feed_forward_chunk(hidden)
                if depth in self.depths:
                    index = self.depths.index(depth)
                    outputs = self._heads[replica.device][index](hidden.float(), padding).cpu().numpy()
                    logits[waiting - first], stay = outputs[:, :-1], ~leaves(index, waiting, outputs)
                    if not stay.any():
                        return logits
                    kept = torch.from_numpy(stay).to(hidden.device)
                    waiting, hidden, padding = waiting[stay], hidden[kept], None if padding is None else padding[kept]
            pooled = hidden if base.pooler is None else base.pooler(hidden)  # RoBERTa's classifier does the pooling.
            logits[waiting - first] = replica.classifier(pooled).float().cpu().numpy()
            return logits

        return self.within_memory(forward, tokens, rows, np.arange(len(rows)))


def _bias(padding: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The mask as a term of the attention scores, which every attention kernel accepts."""
    return padding[:, None, None].to(dtype) * torch.finfo(dtype).min
