"""Search relevance labels from a calibrated cascade of fine-tuned classifiers.

Every command of the ``autorel`` program is a function here, and takes the command's keys as arguments.
Messages and progress go to the logger ``autorel``.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from autorel.errors import AutorelError

if TYPE_CHECKING:
    from autorel.inference.annotator import Annotator
    from autorel.pipeline.annotate import annotate
    from autorel.pipeline.cascade import cascade
    from autorel.pipeline.command import Result
    from autorel.pipeline.compare import compare
    from autorel.pipeline.evaluate import evaluate
    from autorel.pipeline.export import export
    from autorel.pipeline.fit import fit
    from autorel.pipeline.review import review
    from autorel.pipeline.search import search
    from autorel.pipeline.serve import serve
    from autorel.pipeline.train import train

__all__ = [
    "Annotator",
    "AutorelError",
    "Result",
    "annotate",
    "cascade",
    "compare",
    "evaluate",
    "export",
    "fit",
    "review",
    "search",
    "serve",
    "train",
]

# Each library reads its switch when it is imported, so they are set before anything else.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

_CLASSES = {"Annotator": "inference.annotator", "Result": "pipeline.command"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `autorel --help` loads no library.
    if name not in __all__:
        raise AttributeError(f"module 'autorel' has no attribute {name!r}")
    return getattr(import_module(f"autorel.{_CLASSES.get(name, f'pipeline.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__
