"""These run wherever there is a CUDA device."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from test_early_exit import PAIRS, default_fit, work  # noqa: F401
from test_prompted import DEFAULT, QUERIES, SCALE, TITLES, by_plain_transformers, save_chat_model
from test_training import DATA, assert_same_weights, plain_probabilities, weights

from autorel import Annotator
from autorel.data.pairs import Pairs
from autorel.data.scores import stage_probabilities
from autorel.routing.logistic import softmax
from autorel.scoring.prompted.local import LocalPromptScorer
from autorel.stages.runtime import Runtime
from autorel.store.workdir import Workdir

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("stage", "model", "keys"),
    [
        ("minilm", "bert", ["trainer=gpu"]),
        ("deberta", "deberta", ["trainer=gpu"]),
        ("gemma2b", "gemma", ["trainer=gpu"]),
        ("llama8b", "llama", ["trainer=ddp"]),
        ("llama8b", "llama", ["trainer=gpu", "stage.lora.qlora=true"]),
        ("llama8b", "llama", ["trainer=fsdp", "trainer.accumulate_grad_batches=2"]),
        ("minilm", "bert", ["trainer=fsdp"]),
    ],
)
def test_a_stage_learns_and_is_served_as_plain_transformers_would(autorel, tiny, stage, model, keys):
    autorel("train", *DATA, f"stage={stage}", f"stage.model={tiny[model]}", "stage.lr=1e-3", "stage.epochs=4", *keys)
    stored = Workdir(Path("runs/main")).stage(stage)
    assert stored.info.validation["loss"] < 1.65
    assert stored.serving("torch").gpu
    scores = pq.read_table(stored.scores).slice(0, 40)
    served = stage_probabilities(scores, stage, 5)
    np.testing.assert_allclose(served, plain_probabilities(stored.model, scores.to_pylist()), atol=0.03)
    assert served.std(0).max() > 1e-3


def test_fsdp_matches_one_device(autorel, tiny):
    shared = (*DATA, f"stage.model={tiny['bert']}", "stage.precision=float32", "stage.dropout=0", "stage.epochs=1")
    autorel("train", *shared, "stage.lr=1e-3", "workdir=one", "trainer=gpu")
    autorel("train", *shared, "stage.lr=1e-3", "workdir=sharded", "trainer=fsdp")
    assert_same_weights(weights("one", "minilm"), weights("sharded", "minilm"), 5e-4)


def test_recorded_steps_match_plain_ones(autorel, tiny, monkeypatch):
    shared = (*DATA, f"stage.model={tiny['bert']}", "stage.precision=float32", "stage.dropout=0", "stage.epochs=1")
    shapes, record = [], torch.cuda.make_graphed_callables
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", lambda *a, **k: shapes.append(a) or record(*a, **k))
    autorel("train", *shared, "stage.lr=1e-3", "workdir=recorded", "trainer=gpu")
    assert 0 < len(shapes) <= 4
    monkeypatch.setattr("autorel.training.cuda_graphs.MAX_VALUES", 0)
    autorel("train", *shared, "stage.lr=1e-3", "workdir=plain", "trainer=gpu")
    assert_same_weights(weights("recorded", "minilm"), weights("plain", "minilm"), 5e-4)


def test_a_cascade_from_a_cpu_is_rechecked_and_answers_alike(workdir, capsys):
    reported = pq.read_table(workdir / "report/predictions.parquet")
    answers = Annotator.load(workdir, device="gpu").annotate(reported["query"], reported["title"])
    assert "Rechecking it on torch" in capsys.readouterr().out
    assert np.mean(answers["grade"].to_numpy() == reported["grade"].to_numpy()) > 0.9
    assert json.loads((workdir / "stages/minilm/engines/torch/serving.json").read_text())["agreement"] > 0.9


def test_early_exits_give_the_outputs_that_they_give_on_a_cpu(autorel, work):  # noqa: F811
    stage = Workdir(work).stage("minilm_early")
    on_cpu, on_gpu = (softmax(Runtime(device).open(stage).outputs(PAIRS)[..., :-1]) for device in ("cpu", "gpu"))
    assert np.abs(on_gpu - on_cpu).mean((1, 2)).max() < 0.01
    autorel("fit", f"workdir={work}", "device=gpu")
    assert Workdir(work).cascade().early_exits
    reported = pq.read_table(work / "report/predictions.parquet")
    answers = Annotator.load(work, device="gpu").annotate(reported["query"], reported["title"])
    assert np.mean(answers["grade"].to_numpy() == reported["grade"].to_numpy()) > 0.99


def test_a_local_judge_answers_as_plain_transformers_would(tmp_path):
    recipe = replace(DEFAULT, model=save_chat_model(tmp_path / "judge"))
    prompt, pairs = recipe.prompt(SCALE), Pairs(QUERIES[::2], TITLES[::2])
    expected = [by_plain_transformers(recipe.model, prompt, *pair) for pair in pairs]
    np.testing.assert_allclose(LocalPromptScorer(recipe, prompt, on_gpu=True).score(pairs), expected, atol=0.03)


def test_batches_shrink_when_the_card_is_full(workdir):
    backend = Runtime("gpu").open(Workdir(workdir).stage("minilm"))
    pairs = Pairs([f"red sofa {number}" for number in range(8000)], ["Alder classic sofa, red " * 20] * 8000)
    roomy, budget = backend.score(pairs), backend.budget
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**27) / torch.cuda.mem_get_info()[1])
    try:
        np.testing.assert_allclose(backend.score(pairs), roomy, atol=0.03)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert backend.budget < budget
