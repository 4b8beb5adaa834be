import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from conftest import run_cli
from transformers import AutoConfig, AutoModelForSequenceClassification

from autorel import Annotator
from autorel.data.demo import generate
from autorel.data.pairs import Pairs
from autorel.models.encoding import PairEncoder
from autorel.models.exits import Exit, save_exits
from autorel.models.graphs import float_graph
from autorel.models.graphs.builder import save_graph
from autorel.models.pretrained import load_saved
from autorel.pipeline.stage_spec import StageSpec
from autorel.routing.early_exit import ExitRule
from autorel.routing.exit_margin import ExitSample, certify
from autorel.routing.logistic import softmax
from autorel.routing.target import Target
from autorel.scoring.cpu_exits import OnnxExitBackend
from autorel.scoring.exit_export import save_parts
from autorel.scoring.gpu import TorchBackend
from autorel.scoring.gpu_exits import TorchExitBackend
from autorel.stages.runtime import Runtime
from autorel.store.workdir import Workdir

CPU = torch.device("cpu")
DEMO = generate(600)
PAIRS = Pairs(DEMO["query"].to_pylist()[-300:], DEMO["title"].to_pylist()[-300:])
QUICK = ("stage.lr=3e-3", "stage.head_lr_factor=1", "stage.precision=float32", "device=cpu", "trainer=cpu")


def deepen(source, folder):
    """A tiny model with four layers."""
    shutil.copytree(source, folder)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder, num_hidden_layers=4, num_labels=5)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def default_fit(once, tiny):
    def fit(folder):
        model = deepen(tiny["bert"], folder / "model")
        keys = ("data=demo", "data.queries=500", f"stage.model={model}", "stage.epochs=4", "target.max_drop=0.02")
        run_cli("fit", f"workdir={folder / 'work'}", *keys, "stage.pairs=8000", *QUICK)

    return once("early_exit", fit) / "work"


@pytest.fixture
def work(default_fit, tmp_path):
    return shutil.copytree(default_fit, tmp_path / "work")


def simulated(rng, queries, noise):
    """One exit that knows its own noise, and labels that follow the whole model's probabilities."""
    groups = np.repeat(np.arange(queries), 8)
    logits = rng.normal(0, 1.5, (queries, 3))[groups] + rng.normal(0, 1.5, (len(groups), 3))
    estimates = logits + noise * (rng.normal(size=(queries, 3))[groups] + rng.normal(size=logits.shape))
    outputs = np.dstack([np.stack([estimates, logits]), np.full((2, len(groups), 1), np.log(noise))])
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    return ExitSample(outputs, groups, [(ExitRule(), np.arange(len(groups)))]), labels


@pytest.mark.parametrize("unlabelled_queries", [0, 400])
def test_the_certified_drop_is_exceeded_no_more_often_than_the_risk(unlabelled_queries):
    rng, target = np.random.default_rng(0), Target(max_drop=0.01)
    population, labels = simulated(rng, 10_000, 0.8)
    margins = []
    for _ in range(40):
        unlabelled = simulated(rng, unlabelled_queries, 0.8)[0] if unlabelled_queries else None
        margins.append(certify(*simulated(rng, 120, 0.8), unlabelled, target).margin)
    drops = {m: (population.whole == labels).mean() - (population.grades(m) == labels).mean() for m in {*margins}}
    assert np.mean([drops[margin] > 0.01 for margin in margins]) <= 0.15
    assert drops[min(margins)] > 0.005  # The test is not merely timid.


def test_unlabelled_pairs_certify_what_few_labels_cannot():
    rng = np.random.default_rng(0)
    few, (many, _) = simulated(rng, 20, 0.3), simulated(rng, 2000, 0.3)
    assert certify(*few, None, Target()) is None
    certificate = certify(*few, many, Target())
    assert not certificate.by_labels
    assert 0.002 < (many.grades(certificate.margin) != many.whole).mean() < -certificate.low <= 0.005


def test_a_pair_stays_near_the_boundary_of_the_grades_that_are_served():
    outputs = np.array([[0, 0.5, 0], [0, 2.2, 0], [0, 4, 0], [0, 4, 2]])
    assert ExitRule(1).leaves(outputs).tolist() == [False, True, True, False]
    remapped = ExitRule(1, lambda probabilities: 1 * (probabilities[:, 1] > softmax(np.array([0, 2]))[1]))
    assert remapped.leaves(outputs).tolist() == [True, False, True, False]


@pytest.mark.parametrize("architecture", ["bert", "xlm"])
def test_both_back_ends_give_what_plain_transformers_gives(tiny, tmp_path, architecture):
    folder, depths = deepen(tiny[architecture], tmp_path / "model"), (1, 2.5)
    encoder, model = PairEncoder.load(folder, 128), load_saved(folder, 5, torch.float32, CPU)
    exits = torch.nn.ModuleList(Exit(32, 5) for _ in depths)
    save_exits(exits, tmp_path / "exits.safetensors")
    save_graph(float_graph(model, encoder), tmp_path / "whole/model.onnx")
    save_parts(tmp_path / "whole/model.onnx", depths, exits, tmp_path)

    pairs, expected, attended = PAIRS.take(slice(0, 60)), [], []
    model.base_model.encoder.layer[2].attention.register_forward_hook(lambda *call: attended.append(call[-1][0]))
    for query, title in pairs:
        batch = encoder.encode([query], [title]).batch(np.arange(1))
        with torch.no_grad():
            ids, types = torch.from_numpy(batch.ids), torch.from_numpy(batch.types)
            first_layer = model(ids, token_type_ids=types, output_hidden_states=True).hidden_states[1]
            expected.append([exits[0](first_layer)[0].numpy(), exits[1](attended[-1])[0].numpy()])
    expected, whole = np.swapaxes(expected, 0, 1), TorchBackend(folder, encoder, 5, "float32", [CPU]).score(pairs)
    gaps = np.diff(np.sort(expected[0, :, :-1])[:, -2:])[:, 0] / np.exp(expected[0, :, -1])
    served, taken = (rule := ExitRule(np.median(gaps))).apply(expected, whole)
    assert (taken == 0).sum() == 30

    on_torch = TorchExitBackend(folder, tmp_path / "exits.safetensors", depths, encoder, 5, "float32", [CPU, CPU])
    for backend in (OnnxExitBackend(tmp_path, 2, encoder, 5), on_torch):
        outputs = backend.outputs(pairs)
        np.testing.assert_allclose(outputs[:-1], expected, atol=1e-4)
        np.testing.assert_allclose(softmax(outputs[-1, :, :-1]), whole, atol=1e-5)
        backend.rule, backend.marks_whole = rule, True
        np.testing.assert_allclose(backend.score(pairs), np.column_stack([served, taken == 2]), atol=1e-4)


def test_the_default_cascade_saves_work_within_its_target(default_fit):
    cascade = Workdir(default_fit).cascade()
    assert cascade.names == ["minilm_early", "minilm"]
    assert cascade.early_exits.drop <= 0.02
    assert cascade.cost < 0.95 * cascade.stages[1].cost


@pytest.mark.parametrize("remapped", [False, True])
def test_early_exits_are_served_as_they_were_evaluated(autorel, work, monkeypatch, remapped):
    outputs = Runtime("cpu").open(Workdir(work).stage("minilm_early")).outputs(PAIRS)[:-1]
    remap = Workdir(work).cascade().routing.combiner.keeping({} if remapped else {(0,): 0})
    # The tiny model is so easy to imitate that at the certified margin, no pair would go through the whole of it.
    rules = (ExitRule.serving(remap, 0, margin) for margin in np.geomspace(0.5, 100, 40))
    margin = next(rule.margin for rule in rules if np.any([*map(rule.leaves, outputs)], 0).mean() < 0.8)
    monkeypatch.setattr("autorel.routing.exit_margin.MARGINS", np.array([margin]))
    monkeypatch.setattr("autorel.routing.crossfit.remap_helps", lambda *_: remapped)
    autorel("cascade", f"workdir={work}")
    autorel("evaluate", f"workdir={work}")
    reported = pq.read_table(work / "report/predictions.parquet")
    answers = Annotator.load(work).annotate(reported["query"].to_pylist(), reported["title"].to_pylist())
    assert {*answers["stage"].to_pylist()} == {"minilm_early", "minilm"}
    for column in ("grade", "stage"):
        assert answers[column].to_pylist() == reported[column].to_pylist()
    np.testing.assert_allclose(answers["confidence"], reported["confidence"], atol=1e-6)


def test_a_pair_that_takes_no_exit_gets_exactly_the_teachers_scores_in_any_batch(default_fit):
    early, whole = (Runtime("cpu").open(Workdir(default_fit).stage(name)) for name in ("minilm_early", "minilm"))
    together = early.score(PAIRS)
    np.testing.assert_array_equal(np.vstack([early.score(PAIRS.take([row])) for row in range(40)]), together[:40])
    early.rule = ExitRule(1e6)
    np.testing.assert_array_equal(early.score(PAIRS), whole.score(PAIRS))


def test_a_job_checks_the_same_sample_in_any_chunks_and_needs_no_torch(autorel, work):
    pq.write_table(DEMO.drop_columns("label"), "pairs.parquet")
    keys = ["annotate", f"workdir={work}", "input=pairs.parquet"]
    checked = re.search(r"On a sample of (\d+) pairs, minilm_early changed .*", autorel(*keys, "output=a.csv"))
    assert 40 < int(checked[1]) < 110
    program = "import sys; sys.modules.update(torch=None, onnx=None); from autorel.cli import main; main()"
    command = [sys.executable, "-c", program, *keys, "output=b.csv", "chunk_rows=700"]
    assert checked[0] in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert pd.read_csv("a.csv").equals(pd.read_csv("b.csv"))


def test_a_target_that_no_margin_meets_leaves_the_whole_model_alone(autorel, work, scored):
    assert "minilm_early is not used" in autorel("cascade", f"workdir={work}", "target.max_drop=0")
    assert Workdir(work).cascade().description == "minilm alone"
    assert not scored


def test_unlabelled_pairs_teach_or_certify_by_their_querys_split(autorel, work):
    pq.write_table(DEMO.drop_columns("label"), "pairs.parquet")
    autorel("train", f"workdir={work}", "stage=minilm_early", "unlabelled=pairs.parquet", "stage.pairs=500")
    labels = pq.read_table(work / "labels.parquet").to_pandas()
    kept = {*pq.read_table(work / "stages/minilm_early/unseen.parquet")["query"].to_pylist()}
    assert kept - {*labels["query"]}
    assert {*labels[labels["query"].isin(kept)]["split"]} == {"calibration"}
    autorel("cascade", f"workdir={work}")  # It would refuse a stage that learnt from held-out queries.
    assert (work / "stages/minilm_early/engines/onnx/unseen.parquet").exists()


def test_fit_teaches_the_exits_again_only_after_their_teacher(autorel, work):
    assert "Teaching" not in autorel("fit", f"workdir={work}", "device=cpu")
    autorel("fit", f"workdir={work}", "stage.epochs=0.1", "stage.pairs=200", "force=true", "device=cpu")
    stages = Workdir(work)
    assert stages.stage("minilm_early").info.teachers == {"minilm": stages.stage("minilm").info.version}


def test_fit_teaches_no_exits_that_too_few_rows_could_not_certify(autorel, tiny, tmp_path):
    model = deepen(tiny["bert"], tmp_path / "model")
    autorel("fit", "data=demo", "data.queries=200", f"stage.model={model}", "stage.epochs=0.1", "force=true", *QUICK)
    assert [stage["name"] for stage in json.loads((tmp_path / "runs/main/cascade.json").read_text())["stages"]] == [
        "minilm"
    ]


def test_an_experiments_keys_for_fine_tuning_leave_the_exits_alone():
    plain, usual = (StageSpec.from_keys({"stage": "minilm_early", **keys}) for keys in ({"experiment": "plain"}, {}))
    assert plain.kind == usual.kind


def test_a_damaged_part_is_refused_and_can_be_exported_again(autorel, refusal, work):
    pq.write_table(DEMO.slice(0, 50).drop_columns("label"), "pairs.parquet")
    keys, export = ("annotate", f"workdir={work}", "input=pairs.parquet"), work / "stages/minilm_early/engines/onnx"
    autorel(*keys, "output=before.csv")
    (export / "part1.onnx").write_bytes((export / "part2.onnx").read_bytes())
    assert "is damaged" in refusal(*keys, "output=after.csv")
    shutil.rmtree(export)
    autorel(*keys, "output=after.csv")
    assert pd.read_csv("before.csv").equals(pd.read_csv("after.csv"))
