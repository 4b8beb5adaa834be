"""BERT, RoBERTa and XLM-RoBERTa, with the last layer computed only for the token that the head reads."""

from typing import Any

import onnx

from autorel.models.graphs.builder import Builder


def bert_graph(model: Any, max_length: int) -> onnx.ModelProto:
    op, config, base = Builder(), model.config, model.base_model
    heads = config.num_attention_heads

    def norm(value: str, layer: Any) -> str:
        return op("LayerNormalization", value, layer.weight, layer.bias, epsilon=layer.eps)

    embeddings = base.embeddings
    first = 0 if config.model_type == "bert" else config.pad_token_id + 1
    length = op("Shape", "ids", start=1)
    positions = op("Slice", embeddings.position_embeddings.weight[first : first + max_length], [0], length)
    typed = config.type_vocab_size > 1
    types = op("Gather", embeddings.token_type_embeddings.weight, "types" if typed else 0)
    words = op("Gather", embeddings.word_embeddings.weight, "ids")
    hidden = norm(op("Add", op("Add", words, types), positions), embeddings.LayerNorm)

    for layer in base.encoder.layer:
        attention, output = layer.attention.self, layer.attention.output
        attending = op("Slice", hidden, [0], [1], [1]) if layer is base.encoder.layer[-1] else hidden
        query, key, value = (
            op.linear(attending, attention.query),
            op.linear(hidden, attention.key),
            op.linear(hidden, attention.value),
        )
        mixed = op("Attention", query, key, value, q_num_heads=heads, kv_num_heads=heads)
        hidden = norm(op("Add", op.linear(mixed, output.dense), attending), output.LayerNorm)
        inner = op("Gelu", op.linear(hidden, layer.intermediate.dense))
        hidden = norm(op("Add", op.linear(inner, layer.output.dense), hidden), layer.output.LayerNorm)

    if config.model_type == "bert":
        dense, classifier = base.pooler.dense, model.classifier
    else:
        dense, classifier = model.classifier.dense, model.classifier.out_proj
    logits = op.head(op("Tanh", op.head(op("Squeeze", hidden, [1]), dense)), classifier)
    return op.model(["ids", "types"] if typed else ["ids"], logits)
