"""Llama and its relatives, with the fixed start of the prompt computed once, at export.

This saves work on every pair, and keeps the first token's very large activations out of the int8 ranges.
"""

from typing import Any

import numpy as np
import onnx
import torch

from autorel.models.graphs.builder import Builder

LLAMA_FAMILY = {"llama": "silu", "mistral": "silu", "qwen2": "silu", "gemma": "gelu_pytorch_tanh"}
"""Each architecture, with the activation that the graph assumes."""


def llama_graph(model: Any, prefix: np.ndarray, max_length: int) -> onnx.ModelProto:
    op, config, base = Builder(), model.config, model.base_model
    gemma, skipped = config.model_type == "gemma", len(prefix)
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    prefix_cache = _prefix_projections(base, prefix)

    def norm(value: str, layer: Any) -> str:
        return op("RMSNormalization", value, layer.weight + gemma, epsilon=config.rms_norm_eps)

    angles = base.rotary_emb(torch.zeros(1), torch.arange(max_length)[None])
    cos, sin = (op.constant(table[0, :, : table.shape[2] // 2]) for table in angles)
    length = op("Shape", "ids", start=1)
    positions = op("Expand", op("Slice", np.arange(max_length), [0], length), op("Shape", "ids"))
    own_positions, last_position = (op("Slice", positions, [start], length, [1]) for start in (skipped, -1))
    masks = {}
    for window in sorted({_window(config, layer, max_length) for layer in base.layers}):
        distance = np.arange(max_length)[:, None] - np.arange(max_length)
        masked = np.where((distance < 0) | (distance >= window), -1e30, 0).astype(np.float32)
        masks[window] = op("Slice", masked, [skipped, 0], op("Concat", length, length, axis=0))
    each_row = op("Concat", op("Shape", "ids", end=1), [1, 1], axis=0)

    def after_prefix(value: str, projection: Any) -> str:
        return op("Concat", op("Expand", prefix_cache[projection], each_row), op.linear(value, projection), axis=1)

    hidden = op("Gather", base.embed_tokens.weight, op("Slice", "ids", [skipped], length, [1]))
    if gemma:
        hidden = op("Mul", hidden, np.float32(config.hidden_size**0.5))
    for layer in base.layers:
        attention, mlp = layer.self_attn, layer.mlp
        attending = normed = norm(hidden, layer.input_layernorm)
        window = _window(config, layer, max_length)
        mask = masks[window]
        if layer is base.layers[-1]:  # The head reads only the last token.
            attending, hidden = (op("Slice", value, [-1], length, [1]) for value in (normed, hidden))
            own_positions, mask = last_position, op("Slice", mask, [-1], length, [0]) if window < max_length else ""
        query = op("RotaryEmbedding", op.linear(attending, attention.q_proj), cos, sin, own_positions, num_heads=heads)
        key = op("RotaryEmbedding", after_prefix(normed, attention.k_proj), cos, sin, positions, num_heads=kv_heads)
        value = after_prefix(normed, attention.v_proj)
        mixed = op("Attention", query, key, value, mask, q_num_heads=heads, kv_num_heads=kv_heads)
        hidden = op("Add", hidden, op.linear(mixed, attention.o_proj))
        normed = norm(hidden, layer.post_attention_layernorm)
        gate = op.linear(normed, mlp.gate_proj)
        gate = op("FastGelu", gate) if gemma else op("QuickGelu", gate, alpha=1.0)  # With α = 1 this is SiLU.
        hidden = op("Add", hidden, op.linear(op("Mul", gate, op.linear(normed, mlp.up_proj)), mlp.down_proj))
    return op.model(["ids"], op.head(op("Squeeze", norm(hidden, base.norm), [1]), model.score))


def _window(config: Any, layer: Any, max_length: int) -> int:
    """How many tokens a token attends to, itself included. Mistral has one window, and Qwen2 one for each layer."""
    owner = config if config.model_type == "mistral" else layer.self_attn
    return min(getattr(owner, "sliding_window", None) or max_length, max_length)


def _prefix_projections(base: Any, prefix: np.ndarray) -> dict[Any, torch.Tensor]:
    """What each key and value projection gives for the prefix."""
    outputs: dict[Any, torch.Tensor] = {}
    projections = [part for layer in base.layers for part in (layer.self_attn.k_proj, layer.self_attn.v_proj)]
    hooks = [p.register_forward_hook(lambda module, _, output: outputs.update({module: output})) for p in projections]
    with torch.no_grad():
        base(torch.from_numpy(prefix).long()[None])
    for hook in hooks:
        hook.remove()
    return outputs
