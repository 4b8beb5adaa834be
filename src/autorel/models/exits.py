"""Exits: small heads that estimate an encoder's logits from its lower layers."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import gelu, relu

FEATURES = 128
POOLS = 8
"""How many weighted means of the tokens an exit takes."""


class Exit(torch.nn.Module):
    """Pools one layer's hidden states by attention. ``routing.early_exit`` describes its output."""

    reach: torch.Tensor
    """Each channel's largest magnitude in training, which sets its scale in int8."""

    def __init__(self, width: int, grades: int) -> None:
        super().__init__()
        self.tokens = torch.nn.Linear(width, FEATURES + POOLS)
        self.first = torch.nn.Linear(width, FEATURES)
        self.pooled = torch.nn.Linear(POOLS * FEATURES, FEATURES)
        self.inner = torch.nn.Linear(FEATURES, FEATURES)
        self.output = torch.nn.Linear(FEATURES, grades + 1)
        self.register_buffer("reach", torch.full((width,), 1e-3))

    def forward(self, hidden: torch.Tensor, padding: torch.Tensor | None = None) -> torch.Tensor:
        """``hidden`` has the shape (pairs, tokens, width), and ``padding`` is true for tokens to leave out."""
        features, scores = self.tokens(hidden).float().split([FEATURES, POOLS], -1)
        if padding is not None:
            scores = scores.masked_fill(padding[..., None], -torch.inf)
        with torch.autocast("cpu", enabled=False):  # In bf16, oneDNN would compile a kernel for each length.
            pooled = (scores.softmax(1).transpose(1, 2) @ relu(features)).flatten(1)
        return self.output(gelu(self.inner(gelu(self.pooled(pooled) + self.first(hidden[:, 0]))))).float()


def save_exits(exits: torch.nn.ModuleList, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(exits.state_dict(), path)


def load_exits(path: Path) -> torch.nn.ModuleList:
    weights = load_file(path)
    width, grades = len(weights["0.reach"]), len(weights["0.output.bias"]) - 1
    exits = torch.nn.ModuleList(Exit(width, grades) for name in weights if name.endswith(".reach"))
    exits.load_state_dict(weights)
    return exits.eval()
