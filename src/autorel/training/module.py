"""The LightningModule that trains every stage."""

from typing import Any

import lightning
import torch
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassCohenKappa, MulticlassF1Score

from autorel.training.backbone import output_layer, recompute_activations
from autorel.training.cuda_graphs import GraphedModel, can_record
from autorel.training.plan import TrainingPlan


class StageModule(lightning.LightningModule):
    def __init__(self, model: Any, plan: TrainingPlan) -> None:
        super().__init__()
        self.model, self.recipe, self.steps, self.seed = model, plan.recipe, plan.steps, plan.seed
        recorded = can_record(plan, model.config)
        self.graphed = GraphedModel(model, self.recipe.batch_size, self.recipe.max_length) if recorded else None
        self.trainable = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
        head = set(output_layer(model).parameters())
        self.head = {name for name, parameter in self.named_parameters() if parameter in head}
        self.strict_loading = False  # Checkpoints leave out frozen weights; on_load_checkpoint checks the rest.
        grades = model.config.num_labels
        self.loss = MeanMetric()
        self.metrics = MetricCollection(
            {
                "accuracy": MulticlassAccuracy(grades, average="micro"),
                "macro_f1": MulticlassF1Score(grades, average="macro"),
                "kappa": MulticlassCohenKappa(grades),
            },
            prefix="validation/",
            compute_groups=False,
        )

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            from torch.distributed.fsdp import fully_shard

            blocks = {
                name for module in self.model.modules() for name in getattr(module, "_no_split_modules", ()) or ()
            }
            layers = [module for module in self.model.modules() if type(module).__name__ in blocks]
            for module in (*layers, self.model):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: dict[str, Any], index: int) -> torch.Tensor:
        recorded = self.graphed.prepare(batch["inputs"]) if self.graphed else None
        # Seed dropout from the step, so that a resumed run ends with the same weights as an uninterrupted one.
        generator = torch.cuda.default_generators[self.device.index] if self.on_gpu else torch.default_generator
        generator.manual_seed(hash((self.seed, index, self.global_rank)) % 2**63)
        if not self.on_gpu:
            recompute_activations(self.model, self.recipe.gradient_checkpointing or batch["long"])
        logits = recorded() if recorded else self.model(**batch["inputs"]).logits
        loss = _loss(logits.float(), batch["targets"], batch["noisy"])
        self.log("train/loss", loss, batch_size=len(batch["targets"]))
        return loss * batch["weight"]

    def validation_step(self, batch: dict[str, Any], index: int) -> None:
        logits, labels = self.model(**batch["inputs"]).logits.float(), batch["targets"].argmax(1)
        if batch["weight"]:
            self.loss.update(cross_entropy(logits, labels, reduction="none"))
            self.metrics.update(logits.argmax(1), labels)

    def on_validation_epoch_end(self) -> None:
        metrics = self.metrics.compute()
        # Kappa is 0 / 0 when all labels and predictions are one grade. Count that as chance agreement.
        metrics["validation/kappa"] = metrics["validation/kappa"].nan_to_num(0.0)
        self.log_dict({"validation/loss": self.loss.compute(), **metrics})
        self.loss.reset()
        self.metrics.reset()

    def configure_optimizers(self) -> Any:
        recipe = self.recipe
        groups: dict[tuple[float, float], list[torch.Tensor]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                rate = recipe.lr * (recipe.head_lr_factor if name in self.head else 1)
                decay = 0.0 if name.endswith("bias") or "norm" in name.lower() else recipe.weight_decay
                groups.setdefault((rate, decay), []).append(parameter)
        optimizer = torch.optim.AdamW(
            [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()],
            fused=True,
        )
        warmup = max(1.0, recipe.warmup * self.steps)
        cooldown = max(1.0, self.steps - warmup)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warmup, (self.steps - step) / cooldown, 1.0)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(self, optimizer: Any, *_: Any, **__: Any) -> None:
        # Lightning's own clipping refuses a fused optimiser.
        torch.nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 1.0)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = {name: t for name, t in checkpoint["state_dict"].items() if name in self.trainable}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if set(checkpoint.get("state_dict", self.trainable)) != self.trainable:  # FSDP has already taken them out.
            raise RuntimeError("The checkpoint's weights are not those that this stage trains.")


def _loss(logits: torch.Tensor, targets: torch.Tensor, noisy: torch.Tensor) -> torch.Tensor:
    """Cross-entropy. A ``noisy`` row's target is its grade's posterior, given the judge's answer and the model's own.

    That maximises the likelihood of the judge's answers. Trained on the judge's calibrated probabilities alone, a
    model would learn its uncertainty too, and seldom give a rare grade.
    """
    posterior = (logits.detach() + targets.log()).softmax(1)
    return cross_entropy(logits, torch.where(noisy[:, None], posterior, targets))
