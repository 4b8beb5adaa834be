"""Any other architecture, such as DeBERTa or MPNet, as torch traces it."""

import logging
import warnings
from typing import Any

import numpy as np
import onnx
import torch

from autorel.errors import AutorelError
from autorel.models.encoding import PairEncoder
from autorel.models.pretrained import Logits, model_inputs

NAMES = {"input_ids": "ids", "token_type_ids": "types"}


def traced_graph(model: Any, encoder: PairEncoder) -> onnx.ModelProto:
    inputs = model_inputs(model.config, encoder.encode(["a b"] * 2, ["c d e"] * 2).batch(np.arange(2)))
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                Logits(model, list(inputs)).eval(),
                tuple(inputs.values()),
                input_names=[NAMES[name] for name in inputs],
                dynamic_shapes=((free,) * len(inputs),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise AutorelError(f"torch cannot export {model.config.model_type} to ONNX. Use device=gpu.") from error
    assert program is not None
    return program.model_proto
