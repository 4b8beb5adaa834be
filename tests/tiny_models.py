"""Tiny random models of the architectures that stages use, each with its own kind of tokenizer."""

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from autorel.data.demo import generate

SIZE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZE, "num_key_value_heads": 1, "head_dim": 16, "bos_token_id": 0, "eos_token_id": 1}
RELATIVE = {"relative_attention": True, "position_buckets": 32, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
CONFIGS = {
    "bert": ("bert", SIZE),
    "xlm": ("xlm-roberta", {**SIZE, "type_vocab_size": 1, "pad_token_id": 2}),
    "deberta": ("deberta-v2", {**SIZE, **RELATIVE, "position_biased_input": False, "pooler_hidden_size": 32}),
    "llama": ("llama", DECODER),
    "gemma": ("gemma", DECODER),
}
WINDOWED = {**DECODER, "sliding_window": 5}
VISION = {**SIZE, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
UNUSUAL = {
    "mistral": WINDOWED,
    "qwen2": {**WINDOWED, "use_sliding_window": True, "max_window_layers": 1},
    "gemma3": {"text_config": {**WINDOWED, "vocab_size": 600}, "vision_config": VISION, "mm_tokens_per_image": 4},
}
"""Decoders with a sliding window shorter than a pair. Gemma 3 also keeps its settings in a nested config."""
CHAT = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"  # noqa: E501


def _texts():
    demo = generate(150)
    return [*demo["query"].to_pylist(), *demo["title"].to_pylist(), "Query: Product: Relevance: 0123456789 [] <>/ qxz"]


def _tokenizer(name):
    import transformers

    if name == "bert":
        pieces = sorted({word for text in _texts() for word in text.lower().replace(",", " , ").split()})
        letters = [prefix + letter for letter in "abcdefghijklmnopqrstuvwxyz0123456789[]<>/" for prefix in ("", "##")]
        vocabulary = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *pieces])
        return transformers.BertTokenizer({piece: index for index, piece in enumerate(vocabulary)})
    special = ["<s>", "</s>", "<pad>", "<unk>"]
    if name in ("llama", "gemma"):
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=special, initial_alphabet=alphabet)
        template = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 0)])
    else:
        backend = Tokenizer(models.Unigram())
        backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=300, special_tokens=special, unk_token="<unk>")
        template = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 1)])
    trainer.show_progress = False
    backend.train_from_iterator(_texts(), trainer)
    backend.post_processor = template
    pad = {} if name == "llama" else {"pad_token": "<pad>"}  # Llama 3 has none.
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=CHAT, **pad
    )


def save_unusual(kind, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.1, **UNUSUAL[kind])
    config.get_text_config().update({"vocab_size": 600, "initializer_range": 0.1})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    _tokenizer("gemma").save_pretrained(folder)


def save_all(folder):
    import torch
    import transformers

    for name, (kind, settings) in CONFIGS.items():
        torch.manual_seed(0)
        tokenizer = _tokenizer(name)
        config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), initializer_range=0.1, **settings)
        maker = transformers.AutoModelForCausalLM if name in ("llama", "gemma") else transformers.AutoModel
        maker.from_config(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
