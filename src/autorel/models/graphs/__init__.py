"""ONNX graphs for the CPU back end. Each takes token ids, and gives logits."""

from typing import Any

import onnx

from autorel.models.encoding import PairEncoder
from autorel.models.graphs.bert import bert_graph
from autorel.models.graphs.llama import LLAMA_FAMILY, llama_graph
from autorel.models.graphs.traced import traced_graph
from autorel.models.pretrained import BERT_FAMILY


def float_graph(model: Any, encoder: PairEncoder) -> onnx.ModelProto:
    """A float32 graph: written out for the common architectures, and traced by torch for any other."""
    config = model.config
    if config.model_type in BERT_FAMILY and config.hidden_act == "gelu":
        graph = bert_graph(model, encoder.max_length)
    elif config.model_type in LLAMA_FAMILY and config.hidden_act == LLAMA_FAMILY[config.model_type]:
        graph = llama_graph(model, encoder.prefix, encoder.max_length)
    else:
        graph = traced_graph(model, encoder)
    onnx.helper.set_model_props(graph, {"width": str(config.get_text_config().hidden_size)})
    return graph
