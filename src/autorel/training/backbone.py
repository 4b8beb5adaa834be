"""Loading a pretrained model and its tokenizer for fine-tuning on grades."""

import warnings
from typing import Any

import torch
from tokenizers import Tokenizer, processors
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerFast

from autorel.errors import AutorelError, require
from autorel.models import pretrained as models
from autorel.models.pretrained import count_parameters, fetching, has_bf16, import_peft, is_decoder, require_memory
from autorel.settings.values import user_path
from autorel.training.recipe import Recipe

PROMPT = ("Query:\n", "\nProduct:\n", "\nRelevance:")
"""A decoder's prompt: the text before the query, between query and title, and after the title."""
HEADS = ("classifier", "pre_classifier", "score", "pooler")
DROPOUTS = {
    "dropout": ("hidden_dropout_prob", "dropout", "pooler_dropout", "seq_classif_dropout"),
    "attention_dropout": ("attention_probs_dropout_prob", "attention_dropout"),
}
"""The config keys that different architectures use for each of a recipe's dropout rates."""


def source_of(recipe: Recipe) -> str:
    """The model's Hub name or folder. A folder is made absolute, because a saved adapter stores this path."""
    folder = user_path(recipe.model)
    return str(folder.resolve()) if folder.is_dir() else recipe.model


def load_config(recipe: Recipe) -> Any:
    with fetching(recipe.model):
        config = models.load_config(source_of(recipe))
    text = config.get_text_config()
    if recipe.layers:
        if recipe.lora:
            raise AutorelError("stage.layers cannot be used with LoRA. Set stage.layers=null or stage.lora=null.")
        text.num_hidden_layers = min(recipe.layers, text.num_hidden_layers)
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[: recipe.layers]
    if recipe.max_length > (longest := getattr(text, "max_position_embeddings", recipe.max_length)):
        raise AutorelError(f"{recipe.model} reads {longest} tokens at most. Set stage.max_length={longest} or less.")
    return config


def load_tokenizer(recipe: Recipe, config: Any) -> Any:
    """A tokenizer for which ``tokenizer(query, title)`` gives the complete input, a decoder's prompt included."""
    with fetching(recipe.model):
        tokenizer: Any = AutoTokenizer.from_pretrained(source_of(recipe), trust_remote_code=False)
    if is_decoder(config):
        tokenizer = _with_prompt(tokenizer)
    tokenizer.model_max_length, tokenizer.padding_side = recipe.max_length, "right"
    tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = True
    return tokenizer


def _with_prompt(tokenizer: Any) -> Any:
    """Build ``PROMPT`` into a tokenizer. It ends in plain words, since the head could take a final EOS for padding."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    parts = [backend.encode(text, add_special_tokens=False).ids for text in PROMPT]
    if tokenizer.bos_token_id in tokenizer("a")["input_ids"][:1]:
        parts[0].insert(0, tokenizer.bos_token_id)
    backend.post_processor = processors.TemplateProcessing(
        single="before $A after",
        pair="before $A between $B:0 after",
        special_tokens=[
            {"id": name, "ids": ids, "tokens": [backend.id_to_token(id) for id in ids]}
            for name, ids in zip(("before", "between", "after"), parts, strict=True)
        ],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=tokenizer.pad_token or tokenizer.eos_token or backend.id_to_token(0),
        model_input_names=["input_ids", "attention_mask"],
    )


def uses_bf16(recipe: Recipe, device: torch.device) -> bool:
    return has_bf16(device) if recipe.precision == "auto" else recipe.precision == "bf16"


def check_memory(recipe: Recipe, config: Any, device: torch.device, shards: int) -> None:
    """Refuse a model that will not fit in memory, before its weights are downloaded."""
    weight_bytes = 16.0  # The weight, its gradient and Adam's two moments, in float32.
    if recipe.lora:
        weight_bytes = 0.8 if recipe.lora.qlora else 2 if uses_bf16(recipe, device) else 4
    advice = "Try stage.lora.qlora=true, trainer=fsdp on several GPUs, or a smaller stage."
    if device.type == "cpu":
        weight_bytes = max(weight_bytes, 12)  # The export that follows training needs this much.
        advice = "Use a GPU, or a smaller stage such as minilm or smollm."
    size = count_parameters(config)
    activity = f"Training {recipe.name} ({size / 1e9:.1f}B parameters)"
    require_memory(1.1 * weight_bytes * size / shards, device, activity, advice)


def load_model(recipe: Recipe, grades: list[str], pad: int, device: torch.device, to_save: bool = False) -> Any:
    """The model in training mode, with its trainable weights in float32. ``to_save`` skips QLoRA's quantisation."""
    config = load_config(recipe)
    reranker = config.num_labels == 1 and any("ForSequenceClass" in name for name in config.architectures or [])
    keeps_head = recipe.keep_head and reranker
    if not keeps_head:
        config.num_labels = len(grades)
    models.set_padding(config, pad)
    text = config.get_text_config()
    for key, names in DROPOUTS.items():
        if (rate := getattr(recipe, key)) is not None:
            text.update({name: rate for name in names if hasattr(text, name)})
    frozen_bf16 = recipe.lora and (to_save or uses_bf16(recipe, device))
    options: dict[str, Any] = {"dtype": torch.bfloat16 if frozen_bf16 else torch.float32}
    if device.type == "cpu":  # On a CPU, SDPA's backward pass is far slower for texts this short.
        options["attn_implementation"] = "eager"
    if recipe.lora and recipe.lora.qlora and not to_save:
        require("bitsandbytes", "qlora", "stage.lora.qlora=true")
        import_peft()
        from transformers import BitsAndBytesConfig

        options["device_map"] = {"": device}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=options["dtype"],
            llm_int8_skip_modules=list(HEADS),
        )
    with fetching(recipe.model):
        model = AutoModelForSequenceClassification.from_pretrained(
            source_of(recipe), config=config, ignore_mismatched_sizes=True, trust_remote_code=False, **options
        )
    if keeps_head:
        _spread_head(output_layer(model), len(grades))
    model.num_labels = len(grades)
    model.config.update({"id2label": dict(enumerate(grades)), "problem_type": "single_label_classification"})
    model.config.label2id = {name: index for index, name in enumerate(grades)}
    if recipe.gradient_checkpointing or (device.type == "cpu" and model.supports_gradient_checkpointing):
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # transformers 5.17 has no other way.
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        recompute_activations(model, recipe.gradient_checkpointing)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # Validation would leave 4-bit weights untrainable.
            module.support_avx512bf16_for_cpu = False
    for part in _unused_parts(model):
        part.requires_grad_(False)
    if recipe.lora:
        model = _with_adapter(model, recipe)
    elif recipe.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model.train()  # from_pretrained leaves dropout off, and Lightning would not turn it on.


def recompute_activations(model: Any, wanted: bool) -> None:
    """Switch gradient checkpointing, in the layers that `load_model` prepared for it. The gradients stay the same."""
    for module in model.modules():
        if hasattr(module, "_gradient_checkpointing_func"):
            module.gradient_checkpointing = wanted


def _unused_parts(model: Any) -> list[torch.nn.Module]:
    """The modules that text skips, such as a vision tower. DDP fails if a trainable weight gets no gradient."""
    text = getattr(model.base_model, "language_model", None)
    return [part for part in model.base_model.children() if text is not None and part is not text]


def output_layer(model: torch.nn.Module) -> torch.nn.Linear:
    """The layer that gives the logits."""
    head = [layer for name, layer in model.named_modules() if {"classifier", "score"} & set(name.split("."))]
    return [layer for layer in head if isinstance(layer, torch.nn.Linear)][-1]


def _spread_head(layer: torch.nn.Linear, grades: int) -> None:
    """Turn a reranker's one score into a logit for each grade: minus the score for the worst, plus it for the best."""
    slopes = torch.linspace(-1, 1, grades, device=layer.weight.device, dtype=layer.weight.dtype)
    layer.weight, layer.out_features = torch.nn.Parameter(slopes[:, None] * layer.weight.detach()), grades
    if layer.bias is not None:
        layer.bias = torch.nn.Parameter(slopes * layer.bias.detach())


def _with_adapter(model: Any, recipe: Recipe) -> Any:
    assert recipe.lora
    unused = {module for part in _unused_parts(model) for module in part.modules()}
    used = {name: module for name, module in model.named_modules() if module not in unused}
    # A new pooler must be saved with the head, or every reload would score differently.
    heads = [name for name in used if name.split(".")[-1] in HEADS]
    linear = [name for name, module in used.items() if isinstance(module, torch.nn.Linear)]
    adapter = import_peft().LoraConfig(
        task_type="SEQ_CLS",
        r=recipe.lora.r,
        lora_alpha=recipe.lora.alpha,
        lora_dropout=recipe.lora.dropout,
        target_modules=[name for name in linear if not name.startswith(tuple(heads))],
        modules_to_save=heads,
    )
    return import_peft().get_peft_model(model, adapter)
