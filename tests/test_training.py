import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny_models
import torch
from peft import AutoPeftModelForSequenceClassification
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, BertForSequenceClassification

from autorel.data.demo import GRADES, generate
from autorel.data.scores import stage_probabilities
from autorel.models.pretrained import import_peft
from autorel.pipeline.stage_spec import StageSpec
from autorel.training import backbone
from autorel.training.batches import epoch_batches
from autorel.training.dropout import WideDropout

ROOT = Path(__file__).parent.parent
DATA = ("data=demo", "data.queries=100")
EXACT = ("stage.precision=float32", "stage.serve=float32", "device=cpu", "trainer.accelerator=cpu", "stage.lr=1e-3")
LORA = "stage=smollm"
STOP_AFTER_VALIDATION = """
import os, signal, time
from autorel.training.module import StageModule

def stop(module, *_):
    if module.global_step == 12:
        if module.global_rank == 0:  # A scheduler sends SIGTERM to the whole job. SIGKILL goes to the command alone.
            (os.kill if "{stop}" == "SIGKILL" else os.killpg)(os.getpgrp(), signal.{stop})
        time.sleep(900)

StageModule.on_train_batch_start = stop
"""
"""A sitecustomize module that stops a command, which must lead its process group, after its first validation."""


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


@pytest.mark.parametrize(
    ("kind", "stage"), [("mistral", "smollm"), ("qwen2", "minilm"), ("gemma3", "smollm"), ("gemma3", "minilm2")]
)
def test_sliding_windows_and_nested_configs_score_as_in_plain_transformers(autorel, kind, stage):
    tiny_models.save_unusual(kind, "base")
    autorel("train", *DATA, *EXACT, f"stage={stage}", "stage.model=base", "trainer.max_steps=3")
    folder = Path("runs/main/stages", stage)
    scores = pq.read_table(folder / "scores.parquet").slice(0, 20)
    served = stage_probabilities(scores, stage, 5)
    np.testing.assert_allclose(served, plain_probabilities(folder / "model", scores.to_pylist()), atol=2e-5)
    assert served.std(0).max() > 1e-3
    assert stage != "smollm" or not any("vision" in name for name in weights("runs/main", stage))


def test_text_that_the_tokenizer_does_not_know_is_refused(refusal, tiny):
    frame = generate(100).to_pandas()
    frame.assign(title=["เก้าอี้ไม้สัก" * 2 + str(row) for row in frame.index]).to_csv("thai.csv", index=False)
    grades = f"grades=[{','.join(GRADES)}]"
    assert "stage=multilingual" in refusal("train", "data.path=thai.csv", grades, f"stage.model={tiny['bert']}")


def test_labels_of_nearly_one_grade_train_and_a_null_kappa_is_recovered_from(autorel, tiny, monkeypatch):
    frame = generate(100).to_pandas()
    frame.assign(label=np.where(frame.index < 3, 0, 1)).to_csv("one.csv", index=False)
    command = ("train", "data.path=one.csv", f"stage.model={tiny['bert']}", *EXACT, "trainer.max_steps=10")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("autorel.training.stage._save_best", lambda *_: 1 / 0)
        autorel(*command)
    path = next(Path("runs/main/training").glob("*/run-*/outcome.json"))
    outcome = json.loads(path.read_text())
    assert (outcome["validation"]["accuracy"], outcome["validation"]["kappa"]) == (1, 0)
    outcome["validation"]["kappa"] = None
    path.write_text(json.dumps(outcome))
    autorel(*command)
    assert json.loads(Path("runs/main/stages/minilm/stage.json").read_text())["validation"]["kappa"] == 0


def test_the_root_script_trains_the_papers_largest_config(tiny):
    command = [sys.executable, ROOT / "train.py", "stage=llama8b", f"stage.model={tiny['llama']}", *DATA]
    subprocess.run([*command, "trainer.max_steps=4"], check=True)
    adapter = json.loads(Path("runs/main/stages/llama8b/model/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"]) == (16, 16)
    assert all(tensor.abs().max() > 0 for tensor in weights("runs/main", "llama8b").values())


def test_an_adapter_keeps_debertas_new_pooler(autorel, tiny):
    assert not any("pooler" in name for name in load_file(tiny["deberta"] / "model.safetensors"))
    autorel("train", *DATA, *EXACT, LORA, f"stage.model={tiny['deberta']}", "trainer.max_steps=3")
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


@pytest.mark.parametrize(
    ("stage", "model", "trainer", "stop"),
    [("minilm", "bert", "ddp", "SIGKILL"), ("smollm", "llama", "cpu", "SIGTERM"), ("minilm", "bert", "ddp", "SIGTERM")],
)
def test_a_stopped_run_on_a_cluster_resumes_to_the_same_weights(autorel, tiny, stage, model, trainer, stop):
    shared = [*DATA, *EXACT, f"stage={stage}", f"stage.model={tiny[model]}", "stage.epochs=2", f"trainer={trainer}"]
    shared += ["trainer.accumulate_grad_batches=2"]
    command = [sys.executable, "-m", "autorel", "train", *shared, "workdir=killed", "trainer.checkpoint_seconds=0"]
    cluster = dict.fromkeys(["SLURM_PROCID", "RANK", "LOCAL_RANK", "GROUP_RANK"], "1") | {"WORLD_SIZE": "4"}
    options = {"env": os.environ | cluster | {"SLURM_NTASKS": "4"}, "text": True}
    Path("hook").mkdir()
    Path("hook/sitecustomize.py").write_text(STOP_AFTER_VALIDATION.format(stop=stop))
    path = os.pathsep.join([str(Path("hook").resolve()), *filter(None, [os.environ.get("PYTHONPATH")])])
    hooked = options | {"env": options["env"] | {"PYTHONPATH": path}}
    # This returns once every rank has closed its output, so none may outlive the command.
    stopped = subprocess.run(command, capture_output=True, start_new_session=True, timeout=600, **hooked)
    assert stopped.returncode == (143 if stop == "SIGTERM" else -signal.SIGKILL), stopped.stderr
    assert stop == "SIGKILL" or "Stopped by SIGTERM" in stopped.stderr
    assert not list(Path("killed").glob("training/*/run-*/outcome.json"))
    checkpoint = torch.load(next(Path("killed").glob("training/*/run-*/latest.ckpt")), weights_only=True)
    assert checkpoint["global_step"] == 11  # Step 12 is repeated, so that its validation cannot be skipped.
    assert not any("word_embeddings" in name or "base_layer" in name for name in checkpoint["state_dict"])
    if (trainer, stop) == ("ddp", "SIGTERM"):
        return  # The SIGKILL case covers resuming several ranks, which is slow.
    autorel("train", *shared, "workdir=whole")
    assert "Resuming" in subprocess.run(command, check=True, capture_output=True, **options).stdout
    assert_same_weights(weights("whole", stage), weights("killed", stage), 1e-6)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP, signal.SIGTERM])
def test_a_signal_during_training_gives_its_status_and_a_message(autorel, tiny, monkeypatch, capsys, stop):
    monkeypatch.setattr("autorel.training.module.StageModule.training_step", lambda *_: signal.raise_signal(stop))
    outer = signal.signal(stop, signal.SIG_DFL)  # Tests that run in the background ignore some signals.
    try:
        with pytest.raises(SystemExit) as ended:
            autorel("train", *DATA, f"stage.model={tiny['bert']}")
        assert signal.getsignal(stop) == signal.SIG_DFL
    finally:
        signal.signal(stop, outer)
    assert ended.value.code == 128 + stop
    assert f"Stopped by {stop.name}" in capsys.readouterr().err


def test_torchrun_is_refused(refusal, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert "no torchrun" in refusal("train", *DATA)


def test_qlora_trains_on_four_bit_weights(autorel, tiny):
    autorel("train", *DATA, LORA, f"stage.model={tiny['llama']}", "stage.lora.qlora=true", "trainer.max_steps=3")
    assert all(tensor.abs().max() > 0 for tensor in weights("runs/main", "smollm").values())
    model = backbone.load_model(recipe_of("smollm", tiny["llama"], qlora=True), list("abc"), 1, torch.device("cpu"))
    assert any(parameter.dtype == torch.uint8 for parameter in model.parameters())


def test_bitsandbytes_cannot_fetch_a_kernel_as_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text("try:\n    import kernels\nexcept ImportError:\n    kernels = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "kernels", json)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # So that the real entry, or none, comes back afterwards.
    del sys.modules["bitsandbytes"]
    import_peft()
    assert sys.modules["bitsandbytes"].kernels is None
    assert sys.modules["kernels"] is json


def recipe_of(stage, model, qlora=False):
    given = {"stage": stage, "stage.model": str(model)} | ({"stage.lora.qlora": "true"} if qlora else {})
    return StageSpec.from_keys(given).kind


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


@pytest.mark.parametrize(("stage", "model"), [("minilm", "bert"), ("smollm", "llama")])
def test_recomputing_long_batches_changes_no_weight(autorel, tiny, monkeypatch, stage, model):
    keys = (*DATA, *EXACT, f"stage={stage}", f"stage.model={tiny[model]}", "stage.epochs=1")
    checkpoint, calls = torch.utils.checkpoint.checkpoint, []

    def counted(*arguments, **options):
        calls.append(None)
        return checkpoint(*arguments, **options)

    monkeypatch.setattr("transformers.modeling_utils.checkpoint", counted)
    for workdir, length in (("none", 100), ("some", 1)):
        monkeypatch.setattr("autorel.training.batches.LONG_BATCH", length)
        autorel("train", *keys, f"workdir={workdir}")
        assert bool(calls) == (workdir == "some")
    assert_same_weights(weights("none", stage), weights("some", stage), 0)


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
