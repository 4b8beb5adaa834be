"""llama.cpp's server on loopback, and GGUF files for it.

``python tests/llama_server.py MODEL out.gguf`` converts SmolLM2, from the hub or a folder.
"""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def write_gguf(path, config, weights, tokens, merges, template):
    """A Llama with a byte-level vocabulary, from weights under transformers' names."""
    import gguf

    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if "<|" in token[:2] else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index("<|im_start|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)
    for name, values in weights.items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring rows, and transformers two halves.
            half = config["hidden_size"] // heads // 2
            values = values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), values.astype("f2" if values.ndim > 1 else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_tiny(path):
    """One random layer, in which each byte is a token. It likes the digits 0 to 3, so they are among its top 20."""
    from tokenizers.pre_tokenizers import ByteLevel

    tokens, width = [*sorted(ByteLevel.alphabet()), "\u0100\u0100", "<|im_start|>", "<|im_end|>"], 64
    rng = np.random.default_rng(0)
    parts = [*(f"self_attn.{letter}_proj" for letter in "qkvo"), *(f"mlp.{way}_proj" for way in ("gate", "up", "down"))]
    weights = {f"model.layers.0.{part}.weight": rng.normal(0, 0.2, (width, width)) for part in parts}
    for name in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        weights[f"model.{name}.weight"] = np.ones(width)
    embeddings, head = rng.normal(0, 1, (len(tokens), width)), rng.normal(0, 0.1, (len(tokens), width))
    embeddings[:, 0], head[[tokens.index(digit) for digit in "0123"], 0] = 20, 1
    weights |= {"model.embed_tokens.weight": embeddings, "lm_head.weight": head}
    config = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "hidden_size": width}
    config |= {"intermediate_size": width, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    write_gguf(path, config, weights, tokens, ["\u0100 \u0100"], CHAT_TEMPLATE)


def convert(model, path):
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "model.s*"]))
    config, tokenizer, chat = (
        json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    weights = {name: values.float().numpy() for name, values in load_file(folder / "model.safetensors").items()}
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    write_gguf(path, config, weights, sorted(vocabulary, key=vocabulary.get), merges, chat["chat_template"])


def is_up(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextmanager
def running(command, port, log, env=None):
    """Run a server until it is healthy, and give its base URL."""
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)], stdout=output, stderr=output, env=env
        )
    try:
        deadline = time.monotonic() + 120
        while not is_up(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


if __name__ == "__main__":
    convert(*sys.argv[1:])
