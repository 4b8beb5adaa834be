"""Search relevance labels from a calibrated cascade of fine-tuned classifiers."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from autorel.errors import AutorelError

if TYPE_CHECKING:
    from autorel.commands.python import fit
    from autorel.jobs.annotator import Annotator

__all__ = ["Annotator", "AutorelError", "fit"]

# Each library reads its switch when it is imported, so they are set before anything else.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

_HOMES = {"Annotator": "autorel.jobs.annotator", "fit": "autorel.commands.python"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `autorel --help` loads no library.
    if name not in _HOMES:
        raise AttributeError(f"module 'autorel' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
