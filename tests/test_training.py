import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, BertForSequenceClassification

from autorel.commands.settings import load_settings
from autorel.data.scores import stage_probabilities
from autorel.training import backbone
from autorel.training.batches import epoch_batches
from autorel.training.dropout import WideDropout
from autorel.training.recipe import Recipe

ROOT = Path(__file__).parent.parent
DATA = ("data=demo", "data.queries=100")
EXACT = ("stage.precision=float32", "stage.serve=float32", "device=cpu", "trainer.accelerator=cpu", "stage.lr=1e-3")
LORA = "stage=smollm"


def weights(workdir, stage):
    return load_file(next(Path(workdir, "stages", stage, "model").glob("*.safetensors")))


def assert_same_weights(first, second, tolerance):
    assert first.keys() == second.keys()
    for name in first:
        if not name.endswith("key.bias"):  # Its true gradient is zero, so Adam moves it by rounding noise alone.
            torch.testing.assert_close(first[name], second[name], atol=tolerance, rtol=0)


def plain_probabilities(folder, rows):
    """What a user gets from transformers or PEFT alone, one pair at a time."""
    loader = AutoPeftModelForSequenceClassification if (folder / "adapter_config.json").exists() else None
    model = (loader or AutoModelForSequenceClassification).from_pretrained(folder, num_labels=5, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        logits = [model(**tokenizer(row["query"], row["title"], return_tensors="pt")).logits for row in rows]
    return torch.cat(logits).softmax(1).numpy()


@pytest.mark.parametrize(
    ("stage", "model"),
    [("minilm", "bert"), ("multilingual", "xlm"), ("deberta", "deberta"), ("gemma2b", "gemma"), ("llama8b", "llama")],
)
def test_a_saved_stage_scores_the_same_in_plain_transformers(autorel, tiny, stage, model):
    options = ("stage.serve=float32", "device=cpu", "stage.lr=2e-3", "trainer.max_steps=6")
    autorel("train", *DATA, f"stage={stage}", f"stage.model={tiny[model]}", *options)
    folder = Path("runs/main/stages", stage)
    scores = pq.read_table(folder / "scores.parquet").slice(0, 40)
    served = stage_probabilities(scores, stage, 5)
    np.testing.assert_allclose(served, plain_probabilities(folder / "model", scores.to_pylist()), atol=2e-5)
    assert served.std(0).max() > 1e-3


def test_the_root_script_trains_the_papers_largest_config(tiny):
    command = [sys.executable, ROOT / "train.py", "stage=llama8b", f"stage.model={tiny['llama']}", *DATA]
    subprocess.run([*command, "trainer.max_steps=4"], check=True)
    adapter = json.loads(Path("runs/main/stages/llama8b/model/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"]) == (16, 16)
    assert all(tensor.abs().max() > 0 for tensor in weights("runs/main", "llama8b").values())


def test_an_adapter_keeps_debertas_new_pooler(autorel, tiny):
    autorel("train", *DATA, *EXACT, LORA, f"stage.model={tiny['bert']}", "trainer.max_steps=3")
    assert any("pooler" in name for name in weights("runs/main", "smollm"))
    scores = pq.read_table("runs/main/stages/smollm/scores.parquet").slice(0, 10)
    plain = plain_probabilities(Path("runs/main/stages/smollm/model"), scores.to_pylist())
    np.testing.assert_allclose(stage_probabilities(scores, "smollm", 5), plain, atol=2e-5)


@pytest.mark.parametrize(
    ("stage", "model", "trainer"), [("minilm", "bert", "ddp"), ("smollm", "llama", "ddp"), ("smollm", "llama", "fsdp")]
)
def test_two_processes_with_accumulation_match_one(autorel, tiny, stage, model, trainer):
    shared = (*DATA, *EXACT, f"stage={stage}", f"stage.model={tiny[model]}", "stage.dropout=0", "stage.epochs=1")
    autorel("train", *shared, "workdir=one")
    autorel("train", *shared, "workdir=two", f"trainer={trainer}", "trainer.accumulate_grad_batches=2")
    assert_same_weights(weights("one", stage), weights("two", stage), 2e-4)
    one, two = (json.loads(Path(name, "stages", stage, "stage.json").read_text()) for name in ("one", "two"))
    assert two["validation"] == pytest.approx(one["validation"], abs=1e-4)  # Each row is judged exactly once.
    assert len(pq.read_table(f"two/stages/{stage}/scores.parquet")) == len(
        pq.read_table(f"one/stages/{stage}/scores.parquet")
    )


@pytest.mark.parametrize(("stage", "model", "trainer"), [("minilm", "bert", "ddp"), ("smollm", "llama", "cpu")])
def test_a_killed_run_resumes_to_the_same_weights(autorel, tiny, stage, model, trainer):
    shared = [*DATA, *EXACT, f"stage={stage}", f"stage.model={tiny[model]}", "stage.epochs=4", f"trainer={trainer}"]
    shared += ["trainer.accumulate_grad_batches=2"]
    autorel("train", *shared, "workdir=whole")
    command = [sys.executable, "-m", "autorel", "train", *shared, "workdir=killed", "trainer.checkpoint_seconds=0"]
    with subprocess.Popen(command) as process:
        while not list(Path("killed").glob("training/*/run-*/best.ckpt")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    time.sleep(0.5)
    assert not list(Path("killed").glob("training/*/run-*/outcome.json"))
    checkpoint = torch.load(next(Path("killed").glob("training/*/run-*/latest.ckpt")), weights_only=True)
    assert checkpoint["global_step"] % 12  # Twelve steps lie between validations, and none may be skipped.
    assert not any("word_embeddings" in name or "base_layer" in name for name in checkpoint["state_dict"])
    assert "Resuming" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert_same_weights(weights("whole", stage), weights("killed", stage), 1e-6)


def test_qlora_trains_on_four_bit_weights(autorel, tiny):
    autorel("train", *DATA, LORA, f"stage.model={tiny['llama']}", "stage.lora.qlora=true", "trainer.max_steps=3")
    assert all(tensor.abs().max() > 0 for tensor in weights("runs/main", "smollm").values())
    model = backbone.load_model(recipe_of("smollm", tiny["llama"], qlora=True), list("abc"), 1, torch.device("cpu"))
    assert any(parameter.dtype == torch.uint8 for parameter in model.parameters())


def recipe_of(stage, model, qlora=False):
    given = {"stage": stage, "stage.model": str(model)} | ({"stage.lora.qlora": "true"} if qlora else {})
    return load_settings("train", given).typed("stage", Recipe)


def test_a_rerankers_score_becomes_the_head(tiny, tmp_path):
    reranker = BertForSequenceClassification(AutoConfig.from_pretrained(tiny["bert"], num_labels=1)).eval()
    reranker.save_pretrained(tmp_path / "reranker")
    model = backbone.load_model(recipe_of("minilm", tmp_path / "reranker"), list("abc"), 0, torch.device("cpu"))
    assert model.training
    ids = torch.tensor([[2, 90, 3, 95, 3]])
    torch.testing.assert_close(model.eval()(ids).logits, reranker(ids).logits * torch.tensor([-1, 0, 1]))


def test_a_model_too_large_is_refused_before_its_weights_are_sought(refusal, tiny, tmp_path):
    huge = {"hidden_size": 16384, "intermediate_size": 65536, "num_hidden_layers": 100}
    AutoConfig.from_pretrained(tiny["llama"], **huge).save_pretrained(tmp_path / "huge")
    assert "GiB" in refusal("train", *DATA, "stage=llama8b", "stage.model=huge")


def test_a_model_that_cannot_be_fetched_says_what_to_do(refusal):
    assert "hf auth login" in refusal("train", *DATA, "stage=gemma2b")


def test_an_epoch_holds_every_row_once_with_little_padding():
    lengths = np.random.default_rng(0).integers(10, 100, 5003)
    batches = epoch_batches(lengths, 32, np.random.default_rng(1))
    assert sorted(np.concatenate(batches)) == list(range(5003))
    assert sum(lengths[rows].max() * len(rows) for rows in batches) < 1.07 * lengths.sum()


def test_wide_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = WideDropout(0.1)(torch.ones(1001, 333))
    for phase in range(4):
        assert (dropped.flatten()[phase::4] == 0).float().mean().item() == pytest.approx(0.1, abs=0.005)
    assert dropped.mean().item() == pytest.approx(1, abs=0.005)
