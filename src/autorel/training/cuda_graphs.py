"""CUDA graphs for small models, whose steps would otherwise be spent launching kernels rather than running them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from autorel.models.pretrained import BERT_FAMILY, Logits
from autorel.training.plan import TrainingPlan

LENGTH_STEP = 32
MAX_VALUES = 2**26
"""The most hidden values in a batch, over all layers. A larger batch keeps the GPU busy without a graph."""


def can_record(plan: TrainingPlan, config: Any) -> bool:
    """Whether a run can use CUDA graphs. They reuse gradient buffers, which rules out accumulation and DDP."""
    recipe = plan.recipe
    if not plan.gpu or config.model_type not in BERT_FAMILY or recipe.lora or recipe.gradient_checkpointing:
        return False
    values = recipe.batch_size * recipe.max_length * config.hidden_size * config.num_hidden_layers
    return not plan.distributed and plan.hardware.accumulate_grad_batches == 1 and values <= MAX_VALUES


class GraphedModel:
    """The forward and backward passes, recorded once for each of a few padded shapes."""

    def __init__(self, model: Any, rows: int, max_length: int) -> None:
        self.model, self.rows, self.max_length = model, rows, max_length
        self.graphs: dict[int, Any] = {}
        self.pool = torch.cuda.graph_pool_handle()

    def prepare(self, inputs: dict[str, torch.Tensor]) -> Callable[[], torch.Tensor]:
        """Return a function that computes the logits. Recording draws random numbers, so seed dropout afterwards."""
        ids = inputs["input_ids"]
        rows, length = ids.shape
        padded = min(-(-length // LENGTH_STEP) * LENGTH_STEP, self.max_length)
        # Padding rows stay unmasked, because attention over a fully masked row gives NaN.
        inputs = {"attention_mask": torch.ones_like(ids)} | inputs
        tensors = [
            pad(pad(value, (0, padded - length)), (0, 0, 0, self.rows - rows), value=name == "attention_mask")
            for name, value in inputs.items()
        ]
        if padded not in self.graphs:
            with torch.autocast("cuda", torch.bfloat16, torch.is_autocast_enabled("cuda"), cache_enabled=False):
                self.graphs[padded] = torch.cuda.make_graphed_callables(
                    Logits(self.model, list(inputs)), tuple(tensors), num_warmup_iters=1, pool=self.pool
                )
        return lambda: self.graphs[padded](*tensors)[:rows]
