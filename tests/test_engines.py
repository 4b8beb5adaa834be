import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from autorel.data.demo import generate
from autorel.data.pairs import Pairs
from autorel.models.encoding import PairEncoder
from autorel.models.graphs import float_graph
from autorel.models.graphs.builder import save_graph
from autorel.models.pretrained import load_saved
from autorel.models.sharing import shared_inputs
from autorel.pipeline.stage_spec import StageSpec
from autorel.scoring import export
from autorel.scoring.backend import plan_batches
from autorel.scoring.cpu import GRAPH, OnnxBackend
from autorel.scoring.gpu import TorchBackend
from autorel.scoring.int8.quantise import Quantiser
from autorel.scoring.int8.weights import round_together, weight_steps
from autorel.stages.runtime import Runtime
from autorel.store.workdir import Workdir
from autorel.training import backbone

CPU = torch.device("cpu")
DEMO = generate(40)
PAIRS = DEMO["query"].to_pylist(), DEMO["title"].to_pylist()
ARCHITECTURES = ["bert", "xlm", "deberta", "llama", "gemma"]


def saved(source, folder):
    """An untrained stage's model folder, and its encoder."""
    recipe = StageSpec.from_keys({"stage.model": source}).kind
    tokenizer = backbone.load_tokenizer(recipe, backbone.load_config(recipe))
    tokenizer.save_pretrained(folder)
    backbone.load_model(recipe, list("abcd"), tokenizer.pad_token_id, CPU).save_pretrained(folder)
    return PairEncoder.load(folder, 128)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_encoding_equals_the_plain_tokenizer_and_keeps_control_tokens_out(tiny, tmp_path, architecture):
    encoder, tokenizer = saved(tiny[architecture], tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    batch = encoder.encode(*PAIRS).batch(np.arange(len(DEMO)), tokenizer.pad_token_id)
    plain = tokenizer(*PAIRS, padding=True, return_token_type_ids=True)
    assert [batch.ids.tolist(), batch.types.tolist()] == [plain["input_ids"], plain["token_type_ids"]]

    controls = [id for id in tokenizer.all_special_ids if id != tokenizer.unk_token_id]
    hostile = encoder.encode(["a [SEP] </s>"], ["[CLS] <s> b </s> [SEP] <pad> [PAD]"]).ids
    assert np.isin(hostile, controls).sum() == np.isin(encoder.encode(["a"], ["b"]).ids, controls).sum()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_long_title_keeps_the_tokens_that_the_plain_tokenizer_keeps(tiny, tmp_path, architecture):
    encoder, tokenizer = saved(tiny[architecture], tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    titles = [" ".join(PAIRS[1][:count]) for count in range(5, 60, 3)] + ["lightweight " * 300 + "sofa", "sofa," * 400]
    queries = PAIRS[0][: len(titles)]
    batch = encoder.encode(queries, titles).batch(np.arange(len(titles)), tokenizer.pad_token_id)
    plain = tokenizer(queries, titles, padding=True, truncation="only_second", max_length=128)
    assert batch.ids.tolist() == plain["input_ids"]


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_a_decoder_computes_a_querys_tokens_once_and_answers_as_plain_transformers(tiny, tmp_path, architecture):
    encoder = saved(tiny[architecture], tmp_path / "model")
    queries, titles = [*PAIRS[0], *["red sofa"] * 3], [*PAIRS[1], "sofa", "sofa cover", "sofa " * 200]
    save_graph(float_graph(load_saved(tmp_path / "model", 4, torch.float32, CPU), encoder), tmp_path / GRAPH)
    reference = TorchBackend(tmp_path / "model", encoder, 4, "float32", [CPU]).score(Pairs(queries, titles))
    np.testing.assert_allclose(OnnxBackend(tmp_path, encoder, 4).score(Pairs(queries, titles)), reference, atol=1e-5)

    tokens = encoder.encode(["red sofa"] * 2, ["couch", "kettle"])
    first, second = np.split(tokens.ids, tokens.starts[1:])
    common = next(place for place in range(len(first)) if first[place] != second[place])
    assert common > len(encoder.prefix) + len(encoder.middle)
    assert len(shared_inputs(tokens, np.arange(2))["ids"]) == len(tokens.ids) - common


def test_a_long_pair_loses_its_title_first(tiny, tmp_path):
    encoder = saved(tiny["bert"], tmp_path)
    tokens = encoder.encode(["red " * 80, "red " * 500, "red"], ["sofa " * 500, "sofa " * 500, "sofa"])
    assert (tokens.lengths.tolist(), tokens.second.tolist(), tokens.cut) == ([128, 128, 5], [82, 96, 3], 2)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_int8_is_near_float32_and_ignores_its_neighbours(tiny, tmp_path, architecture):
    encoder = saved(tiny[architecture], tmp_path / "model")
    reference = TorchBackend(tmp_path / "model", encoder, 4, "float32", [CPU]).score(Pairs(*PAIRS))
    graph = float_graph(load_saved(tmp_path / "model", 4, torch.float32, CPU), encoder)
    quantiser = Quantiser(graph).fit(encoder.encode(*PAIRS), tmp_path / "ranges" / GRAPH)
    errors = []
    for name, quantised in {
        "plain": quantiser.quantised(),
        "careful": quantiser.refine().quantised(by_token=True),
    }.items():
        assert sum(node.op_type == "MatMulIntegerToFloat" for node in quantised.graph.node) >= 12
        save_graph(quantised, tmp_path / name / GRAPH)
        backend = OnnxBackend(tmp_path / name, encoder, 4)
        together = backend.score(Pairs(*PAIRS))
        errors.append(np.abs(together - reference).mean())
        alone = np.vstack([backend.score(Pairs([query], [title])) for query, title in zip(*PAIRS, strict=True)])
        np.testing.assert_array_equal(alone, together)
    assert errors[1] < errors[0] < 0.2 * reference.std(0).mean()


def test_rounding_weights_together_halves_the_error_on_correlated_activations():
    rng = np.random.default_rng(0)
    activations = rng.normal(size=(2000, 20)) @ rng.normal(size=(20, 151)) + rng.normal(size=(2000, 151))
    weights = rng.normal(size=(151, 30))
    weights /= weight_steps(weights)
    together, apart = round_together(weights, np.cov(activations[:1000].T)), np.rint(weights)
    errors = [np.square(activations[1000:] @ (integers - weights)).mean() for integers in (together, apart)]
    assert errors[0] < errors[1] / 2


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.integers(1, 65))
def test_no_two_neighbouring_weights_can_overflow_sixteen_bits(seed, rows):
    rng = np.random.default_rng(seed)
    weights, activations = rng.standard_cauchy((rows, 7)), rng.standard_cauchy((3, rows))
    weights /= weight_steps(weights)
    for integers in (np.rint(weights), round_together(weights, activations.T @ activations)):
        pairs = np.pad(integers, ((0, rows % 2), (0, 0))).reshape(-1, 2, 7)
        assert 255 * max(pairs.clip(min=0).sum(1).max(), -pairs.clip(max=0).sum(1).min()) <= 2**15 - 1


@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or "x86" not in torch.cpu.get_capabilities()["architecture"],
    reason="needs QEMU on x86",
)
def test_a_cpu_without_vnni_gives_the_same_probabilities(fitted):
    script = (
        "import sys, numpy, pathlib; from autorel.scoring.cpu import *; stage = pathlib.Path(sys.argv[1]);"
        "from autorel.data.pairs import Pairs; from autorel.models.encoding import PairEncoder;"
        "backend = OnnxBackend(stage / 'engines/onnx', PairEncoder.load(stage / 'model', 128), 5, 1);"
        f"numpy.save(sys.argv[2], backend.score(Pairs({PAIRS[0][:40]}, {PAIRS[1][:40]})))"
    )
    for name, emulator in (("here", []), ("haswell", ["qemu-x86_64", "-cpu", "Haswell"])):
        subprocess.run([*emulator, sys.executable, "-c", script, fitted / "stages/minilm", name], check=True)
    assert Workdir(fitted).stage("minilm").serving("onnx").precision == "int8"
    assert np.abs(np.load("haswell.npy") - np.load("here.npy")).mean() < 1e-3


def test_a_stage_that_quantises_badly_is_served_in_float32(workdir, monkeypatch):
    stage = Workdir(workdir).stage("minilm")
    shutil.rmtree(stage.folder / "engines")
    monkeypatch.setattr("autorel.scoring.int8.quantise.weight_steps", lambda weights: np.abs(weights).max(0) * 9)
    serving = Runtime("cpu").prepare(stage)
    assert (serving.precision, serving.agreement) == ("float32", 1.0)


def test_agreement_counts_flips_by_how_sure_float32_was():
    unsure, sure = np.array([[0.5002, 0.4998]]), np.array([[0.51, 0.49]])
    assert export.agreement(unsure, unsure[:, ::-1]) == (True, 0.0)
    assert export.agreement(sure, sure[:, ::-1]) == (False, 0.0)


@pytest.mark.parametrize("pad", [True, False])
def test_batches_hold_every_row_within_the_budget(pad):
    lengths = np.random.default_rng(0).integers(5, 129, 3000)
    batches = plan_batches(lengths, 100, pad)
    assert sorted(np.concatenate(batches)) == list(range(3000))
    assert all(len(rows) == 1 or len(rows) * lengths[rows].max() <= 100 for rows in batches)
    assert any(len(set(lengths[rows])) > 1 for rows in batches) == pad


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_the_torch_engine_shares_work_and_survives_running_out_of_memory(tiny, tmp_path, monkeypatch, architecture):
    encoder = saved(tiny[architecture], tmp_path)
    backend = TorchBackend(tmp_path, encoder, 4, "float32", [CPU, CPU])
    alone = np.vstack([backend.score(Pairs([query], [title])) for query, title in zip(*PAIRS, strict=True)])
    forward = backend._forward

    def cramped(compute, tokens, rows, part):
        if len(part) > 5:
            raise torch.OutOfMemoryError
        return forward(compute, tokens, rows, part)

    monkeypatch.setattr(backend, "_forward", cramped)
    monkeypatch.setattr("autorel.scoring.backend.SLAB", 100)
    np.testing.assert_allclose(backend.score(Pairs(*PAIRS)), alone, atol=1e-5)
    assert backend.budget < 512


def test_labelling_imports_neither_torch_nor_lightning(fitted):
    Path("in.csv").write_text("query,title\nred sofa,Alder sofa\n")
    script = "import sys; from autorel.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    keys = ["annotate", f"workdir={fitted}", "input=in.csv", "output=out.csv", "device=cpu"]
    loaded = subprocess.run([sys.executable, "-c", script, *keys], check=True, capture_output=True, text=True).stdout
    assert "onnxruntime" in loaded.split()
    assert not {"torch", "lightning", "transformers", "sklearn", "scipy"} & set(loaded.split())


def test_a_cpu_stages_cost_is_processor_time_for_each_worker(fitted, monkeypatch):
    backend = Runtime("cpu", workers=2).open(Workdir(fitted).stage("minilm"))
    monkeypatch.setattr("time.process_time", lambda: 7.0)
    assert backend.clock() == 3.5
