"""The precision in which a local prompted model runs, which ``precision=auto`` leaves to the machine."""

import msgspec

from autorel.errors import require
from autorel.stages.runtime import Runtime
from autorel.store.stages import Serving, Stage


def serving_here(stage: Stage, runtime: Runtime) -> Serving:
    """The stage's serving on this machine. Scores and speeds from another precision do not count for it."""
    serving, recipe = runtime.prepare(stage), stage.info.recipe
    if serving.engine != "prompted" or recipe["url"] or recipe["precision"] != "auto":
        return serving
    require("torch", "train", "A local prompted model")
    import torch

    from autorel.models.pretrained import has_bf16

    gpu = runtime.on_gpu()
    precision = "bf16" if has_bf16(torch.device("cuda" if gpu else "cpu")) else "float32"
    if precision == serving.precision:
        return serving
    return msgspec.structs.replace(serving, precision=precision, gpu=gpu, pairs_per_second=None)
