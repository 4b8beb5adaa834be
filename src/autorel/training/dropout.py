"""Dropout for a CPU, where torch's own spends an eighth of each step drawing random numbers on one core."""

import torch

LEVELS = 2**16


class WideDropout(torch.nn.Dropout):
    """Takes four decisions from each 64-bit draw."""

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if not self.training or self.p in (0, 1):
            return super().forward(values)
        draws = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        kept = draws.view(torch.int16)[: values.numel()].view(values.shape) >= int((self.p - 0.5) * LEVELS)
        return values * (kept.to(values.dtype) / (1 - self.p))


def widen_dropout(model: torch.nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is torch.nn.Dropout:
                setattr(parent, name, WideDropout(child.p))
