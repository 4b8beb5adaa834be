"""Llama and its relatives, with the fixed start of the prompt computed once, at export.

This saves work on every pair, and keeps the first token's very large activations out of the int8 ranges.
"""

from typing import Any

import numpy as np
import onnx
import torch

from autorel.models.graphs.builder import Builder
from autorel.models.sharing import LENGTH_STEP

LLAMA_FAMILY = {"llama": "silu", "mistral": "silu", "qwen2": "silu", "gemma": "gelu_pytorch_tanh"}
"""Each architecture, with the activation that the graph assumes."""
END = np.iinfo(np.int64).max


def llama_graph(model: Any, prefix: np.ndarray, max_length: int) -> onnx.ModelProto:
    """Every step but attention runs on a flat list of tokens, in which pairs may share their first ones.

    ``ids`` has those tokens, beginning with the prefix. ``layout`` is (pairs, positions), and has each pair's tokens as
    indices into ``ids``; a short pair repeats its last. ``origins`` has a (pair, position) where each token stands,
    and ``ends`` has each pair's last position.
    """
    op, config, base = Builder(), model.config, model.base_model
    gemma, skipped, room = config.model_type == "gemma", len(prefix), max_length + LENGTH_STEP
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    prefix_cache = _prefix_projections(base, prefix)

    def norm(value: str, layer: Any) -> str:
        return op("RMSNormalization", value, layer.weight + gemma, epsilon=config.rms_norm_eps)

    def past_prefix(value: str, axis: int) -> str:
        return op("Slice", value, [skipped], [END], [axis])

    def with_prefix(value: str, projection: Any) -> str:
        """Keys or values, as (pairs, positions, width)."""
        return op("Gather", op("Concat", prefix_cache[projection], op.linear(value, projection), axis=0), "layout")

    angles = base.rotary_emb(torch.zeros(1), torch.arange(room)[None])
    cos, sin = (op.constant(table[0, :, : table.shape[2] // 2]) for table in angles)
    length = op("Shape", "layout", start=1)
    positions = op("Expand", op("Slice", np.arange(room), [0], length), op("Shape", "layout"))
    masks = {}
    for window in sorted({_window(config, layer, room) for layer in base.layers}):
        distance = np.arange(room)[:, None] - np.arange(room)
        masked = np.where((distance < 0) | (distance >= window), -1e30, 0).astype(np.float32)
        masks[window] = op("Slice", masked, [0, 0], op("Concat", length, length, axis=0))
    own_masks = {window: past_prefix(mask, 0) for window, mask in masks.items()}
    own_layout, own_positions = op("Sub", past_prefix("layout", 1), skipped), past_prefix(positions, 1)
    origins = op("Sub", past_prefix("origins", 0), [0, skipped])

    hidden = op("Gather", base.embed_tokens.weight, past_prefix("ids", 0))
    if gemma:
        hidden = op("Mul", hidden, np.float32(config.hidden_size**0.5))
    for layer in base.layers:
        attention, mlp, window = layer.self_attn, layer.mlp, _window(config, layer, room)
        normed, is_last = norm(hidden, layer.input_layernorm), layer is base.layers[-1]
        if is_last:  # The head reads only each pair's last token.
            last = op("Gather", own_layout, -1, axis=1)
            query = op("Unsqueeze", op.linear(op("Gather", normed, last), attention.q_proj), [1])
            hidden, own_positions = op("Gather", hidden, last), op("Unsqueeze", "ends", [1])
            mask = op("Unsqueeze", op("Gather", masks[window], "ends"), [1, 2])
        else:
            query, mask = op("Gather", op.linear(normed, attention.q_proj), own_layout), own_masks[window]
        query = op("RotaryEmbedding", query, cos, sin, own_positions, num_heads=heads)
        key = op("RotaryEmbedding", with_prefix(normed, attention.k_proj), cos, sin, positions, num_heads=kv_heads)
        value = with_prefix(normed, attention.v_proj)
        mixed = op("Attention", query, key, value, mask, q_num_heads=heads, kv_num_heads=kv_heads)
        mixed = op("Squeeze", mixed, [1]) if is_last else op("GatherND", mixed, origins)
        hidden = op("Add", hidden, op.linear(mixed, attention.o_proj))
        normed = norm(hidden, layer.post_attention_layernorm)
        gate = op.linear(normed, mlp.gate_proj)
        gate = op("FastGelu", gate) if gemma else op("QuickGelu", gate, alpha=1.0)  # With α = 1 this is SiLU.
        hidden = op("Add", hidden, op.linear(op("Mul", gate, op.linear(normed, mlp.up_proj)), mlp.down_proj))
    return op.model(["ids", "layout", "origins", "ends"], op.head(norm(hidden, base.norm), model.score))


def _window(config: Any, layer: Any, max_length: int) -> int:
    """How many tokens a token attends to, itself included. Mistral has one window, and Qwen2 one for each layer."""
    owner = config if config.model_type == "mistral" else layer.self_attn
    return min(getattr(owner, "sliding_window", None) or max_length, max_length)


def _prefix_projections(base: Any, prefix: np.ndarray) -> dict[Any, torch.Tensor]:
    """What each key and value projection gives for the prefix."""
    outputs: dict[Any, torch.Tensor] = {}
    projections = [part for layer in base.layers for part in (layer.self_attn.k_proj, layer.self_attn.v_proj)]
    hooks = [
        p.register_forward_hook(lambda module, _, output: outputs.update({module: output[0]})) for p in projections
    ]
    with torch.no_grad():
        base(torch.from_numpy(prefix).long()[None])
    for hook in hooks:
        hook.remove()
    return outputs
