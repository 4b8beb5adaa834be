"""Whether `llama8b` trains and is served within a card's memory, on random weights of Llama-3-8B's exact shape.

python benchmarks/large_model.py DATA/esci_us.parquet FOLDER --gib 24

The rest of a larger card is filled, so that only so much is free. FOLDER takes 16 GB, and is reused.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer, LlamaConfig

from autorel.cli.commands import run_command
from autorel.console import say
from autorel.settings.values import parse_arguments

SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data")
parser.add_argument("folder", type=Path)
parser.add_argument("--gib", type=float, default=24)
parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--only-make", action="store_true")
arguments = parser.parse_args()

model = arguments.folder / "model"
if not (model / "tokenizer.json").exists():
    with torch.device("cuda"):
        AutoModel.from_config(LlamaConfig(vocab_size=128_256, **SHAPE), dtype=torch.bfloat16).save_pretrained(model)
    AutoTokenizer.from_pretrained(arguments.tokenizer).save_pretrained(model)
    torch.cuda.empty_cache()
if not arguments.only_make:
    spare = max(0, torch.cuda.mem_get_info()[1] - int(arguments.gib * 2**30))
    ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    keys = [f"data.path={arguments.data}", f"workdir={arguments.folder / 'work'}", f"stage.model={model}"]
    run_command("train", parse_arguments([*keys, "stage=llama8b", "stage.lora.qlora=true", "trainer.max_steps=10"]))
    say(f"At most {(torch.cuda.max_memory_allocated() - spare) / 2**30:.1f} GiB were in use, of {arguments.gib:g}.")
