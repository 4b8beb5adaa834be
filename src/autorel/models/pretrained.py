"""transformers models: fetching them, loading a saved stage, and calling one on a batch."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.utils import disable_progress_bars, enable_progress_bars
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForSequenceClassification, PretrainedConfig
from transformers.models.auto import modeling_auto

from autorel.errors import AutorelError
from autorel.models.encoding import Batch
from autorel.models.memory import free_memory

BERT_FAMILY = ("bert", "roberta", "xlm-roberta")
GIB = 2**30
ADAPTER_KEYS = ("task_type", "r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save")
"""The only keys read from a saved adapter's config. Some of PEFT's other keys would import a module."""

transformers.logging.set_verbosity_error()  # It would warn that the classification head is untrained.
transformers.logging.disable_progress_bar()


def import_peft() -> Any:
    """Import PEFT without a network request.

    PEFT imports bitsandbytes, which asks the Hub for an optional CPU kernel if it can import the package ``kernels``.
    """
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
        kernels = sys.modules.get("kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]  # Python then refuses to import it.
        try:
            import_module("bitsandbytes")
        finally:
            del sys.modules["kernels"]
            if kernels:
                sys.modules["kernels"] = kernels
    return import_module("peft")


@contextmanager
def fetching(model: str) -> Iterator[None]:
    """Show the progress of downloads, and turn a failure into advice."""
    enable_progress_bars()
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0][:200]
        advice = (
            "The folder must hold a transformers model with its tokenizer."
            if Path(model).is_dir()
            else f"If it is gated, accept its licence at https://huggingface.co/{model} and run `hf auth login`. "
            "Otherwise check the name and the network, or give a folder with stage.model=."
        )
        raise AutorelError(f"Cannot load {model}: {cause}\n{advice}") from error
    finally:
        disable_progress_bars()


def load_config(source: str, **settings: Any) -> Any:
    """Load a model's config, ignoring any custom classes or Hub attention kernel that it names."""
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **settings)
    config._attn_implementation = None
    return config


def set_padding(config: PretrainedConfig, pad: int) -> None:
    """Make a config ready for padded batches. A model that also reads images keeps these in its ``text_config``."""
    for part in (config, config.get_text_config()):
        part.update({"pad_token_id": pad, "use_cache": False})


def is_decoder(config: PretrainedConfig) -> bool:
    kinds = {config.model_type, config.get_text_config().model_type}
    causal = any(kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES for kind in kinds)
    return causal and not any(kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES for kind in kinds)


def count_parameters(config: PretrainedConfig) -> int:
    with torch.device("meta"):
        return AutoModelForSequenceClassification.from_config(config, trust_remote_code=False).num_parameters()


def has_bf16(device: torch.device) -> bool:
    """Whether the device has native bf16. Emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    abilities = torch.cpu.get_capabilities()
    return bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))


def memory_of(device: torch.device) -> int:
    """The free memory of a device, in bytes."""
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_memory()


def require_memory(needed: float, device: torch.device, activity: str, advice: str) -> None:
    if needed > (free := memory_of(device)):
        where = "the GPU" if device.type == "cuda" else "this machine"
        raise AutorelError(
            f"{activity} needs about {needed / GIB:.0f} GiB, and {where} has {free / GIB:.0f} free. {advice}"
        )


def base_of(folder: Path) -> str | None:
    """The model that a saved LoRA adapter belongs to, or None for a whole model."""
    adapter = folder / "adapter_config.json"
    return json.loads(adapter.read_text("utf-8"))["base_model_name_or_path"] if adapter.exists() else None


def saved_config(folder: Path, grades: int) -> PretrainedConfig:
    source = base_of(folder) or str(folder)
    with fetching(source):
        pad = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).pad_token_id
        config = load_config(source, num_labels=grades)
    set_padding(config, pad)
    return config


def load_saved(folder: Path, grades: int, dtype: torch.dtype, device: torch.device, merge: bool = True) -> Any:
    """A saved stage, ready to score. An adapter's update is computed in float32 and rounded once as it merges."""
    base = base_of(folder)
    with fetching(base or str(folder)):
        model = AutoModelForSequenceClassification.from_pretrained(
            base or folder,
            config=saved_config(folder, grades),
            dtype=dtype,
            device_map={"": device},
            trust_remote_code=False,
        )
    if base:
        stored = json.loads((folder / "adapter_config.json").read_text("utf-8"))
        adapter = import_peft().LoraConfig(**{key: stored[key] for key in ADAPTER_KEYS})
        model = import_peft().PeftModel.from_pretrained(model, folder, config=adapter, torch_device=str(device))
        model = model.merge_and_unload(safe_merge=True) if merge else model
    return model.eval()


def skip_unread_tokens(model: Any) -> None:
    """Make a BERT-like model compute only the first token after its last attention: the head reads no other."""
    if model.config.model_type in BERT_FAMILY:
        last = [module for name, module in model.named_modules() if name.endswith(".attention.output")][-1]
        last.register_forward_pre_hook(lambda _, inputs: tuple(tensor[:, :1] for tensor in inputs))


class Logits(torch.nn.Module):
    """A model as a function from tensors to a tensor, which is what torch can trace or record."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True))).logits


def ready_kernels() -> AbstractContextManager[None]:
    """Turn off cuDNN's attention, which spends more time planning each new batch shape than it saves."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def model_inputs(config: PretrainedConfig, batch: Batch) -> dict[str, torch.Tensor]:
    inputs = {"input_ids": torch.from_numpy(batch.ids)}
    if getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.from_numpy(batch.types)
    # SDPA is fastest without a mask. A decoder needs none, because its tokens never attend to later padding.
    if not is_decoder(config) and not batch.mask.all():
        inputs["attention_mask"] = torch.from_numpy(batch.mask)
    return inputs
