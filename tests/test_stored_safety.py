"""A work directory that is damaged, or comes from someone else, gives no wrong grade and runs no code."""

import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from autorel.errors import AutorelError
from autorel.models.pretrained import load_saved
from autorel.routing.calibrators import Calibrator
from autorel.stages.runtime import Runtime
from autorel.store import documents
from autorel.store.workdir import Workdir
from autorel.training.run import read_checkpoint

MODULE = """
open('ran', 'w').close()
from autorel.routing.calibrators import Uncalibrated
class Own(Uncalibrated): pass
"""


class Holder(documents.Document):
    calibrator: Calibrator


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("registry", ["conf", "entry_point"])
def test_a_calibrator_is_imported_only_once_it_is_registered(monkeypatch, tmp_path, registry):
    module = f"own_{registry}"
    Path(f"{module}.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    path = Path("held.json")
    path.write_text(json.dumps({"calibrator": {"class": f"{module}.Own", "state": {"rate_": 1}}}))
    with pytest.raises(AutorelError, match="conf/calibrator"):
        documents.load(Holder, path)
    assert not Path("ran").exists()
    name, text = {
        "conf": ("conf/calibrator/own.yaml", f"_target_: {module}.Own"),
        "entry_point": ("own-1.dist-info/entry_points.txt", f"[autorel.calibrators]\nown = {module}:Own"),
    }[registry]
    Path(name).parent.mkdir(parents=True)
    Path(name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)  # Python lists the folder again.
    assert documents.load(Holder, path).calibrator.rate_ == 1


@pytest.mark.parametrize("value", [math.nan, math.inf, np.array([[0, -np.inf]]), np.float32("nan")])
def test_no_document_is_stored_with_a_number_that_json_lacks(value):
    with pytest.raises(AutorelError, match="slope"):
        documents.save({"lines": [{"slope": value}]}, Path("out.json"))
    assert not Path("out.json").exists()


@pytest.mark.parametrize("argument", ["stage.lr=${oc.env:SECRET}", "seed=${oc.env:SECRET}", "workdir=elsewhere"])
def test_a_stored_origin_reads_no_variable_and_sets_no_other_key(autorel, refusal, workdir, monkeypatch, argument):
    monkeypatch.setenv("SECRET", "hunter2")
    origin = Workdir(workdir).stage("minilm").info.origin
    change(workdir / "stages/minilm/stage.json", origin=[*origin, argument])
    command = ("fit", f"workdir={workdir}", "device=cpu", "force=true")
    if argument.startswith("stage."):
        assert "minilm is up to date" in autorel(*command)
    else:
        assert "its origin cannot set" in refusal(*command)


@pytest.mark.parametrize(("name", "key"), [("stage.json", "fingerprint"), ("engines/onnx/serving.json", "engine")])
def test_a_stored_name_cannot_be_a_path(workdir, name, key):
    change(workdir / "stages/minilm" / name, **{key: "../../x"})
    with pytest.raises(AutorelError, match=key):
        Runtime("cpu").prepare(Workdir(workdir).stage("minilm"))


def test_a_checkpoint_runs_no_code_and_is_checked(monkeypatch):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"state_dict": Payload()}, "code.ckpt")
    torch.save({"state_dict": torch.full([999], 7, dtype=torch.uint8)}, "zeroed.ckpt")
    Path("zeroed.ckpt").write_bytes(Path("zeroed.ckpt").read_bytes().replace(b"\7" * 500, bytes(500)))
    for name in ("code.ckpt", "zeroed.ckpt"):
        with pytest.raises(AutorelError, match="damaged"):
            read_checkpoint(Path(name))
    assert not Path("ran").exists()


def test_an_adapter_brings_no_code_and_needs_its_own_base(autorel, tiny, monkeypatch, tmp_path):
    base = Path(shutil.copytree(tiny["llama"], "base"))
    quick = ("data=demo", "data.queries=100", "trainer.max_steps=1", "stage.serve=float32")
    autorel("train", *quick, "stage=smollm", "stage.model=base")
    weights = base / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-40] + bytes(40))
    with pytest.raises(AutorelError, match="have changed since smollm was trained"):
        Workdir.at("runs/main").stage("smollm").check_model()

    folder = Path("runs/main/stages/smollm/model")
    for path in (Path("own_adapter.py"), base / "own.py"):
        path.write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("builtins.input", lambda _: "y")
    change(folder / "adapter_config.json", megatron_config={"a": 1}, megatron_core="own_adapter")
    change(base / "config.json", attn_implementation="someone/kernel")
    assert load_saved(folder, 5, torch.float32, torch.device("cpu")).config._attn_implementation == "sdpa"
    change(base / "config.json", model_type="own", auto_map={"AutoConfig": "own.Own"})
    with pytest.raises(AutorelError, match="custom code"):
        load_saved(folder, 5, torch.float32, torch.device("cpu"))
    assert not Path("ran").exists()


@pytest.mark.parametrize("engine", ["onnx", "torch"])
@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_a_changed_model_file_is_refused_wherever_it_is_read(workdir, monkeypatch, engine, name):
    stage = Workdir(workdir).stage("minilm")
    path = stage.model / name
    content = path.read_bytes()
    path.write_bytes(content.replace(b'"red"', b'"rod"') if name == "tokenizer.json" else content[:-40] + bytes(40))
    if name == "model.safetensors":
        shutil.rmtree(stage.folder / "engines")
    monkeypatch.setattr(Runtime, "on_gpu", lambda _: engine == "torch")
    with pytest.raises(AutorelError, match="model is damaged"):
        Runtime("cpu").open(stage)


@pytest.mark.parametrize("folder", ["history/stages", "heldout"])
def test_clearing_old_cascades_spares_a_linked_folders_other_files(autorel, workdir, folder):
    (link := workdir / folder).mkdir(parents=True, exist_ok=True)
    link.symlink_to(own := link.rename(workdir.parent / "own"))
    (own / "sales.parquet").write_text("mine")
    autorel("cascade", f"workdir={workdir}", "force=true")
    assert (own / "sales.parquet").exists()


def test_a_stored_stages_name_cannot_replace_a_folder_outside(refusal, workdir):
    (own := workdir.parent / "own" / "notes.txt").parent.mkdir()
    own.write_text("mine")
    change(workdir / "stages/minilm2/stage.json", name="../../own")
    (workdir / "stages/minilm2/scores.parquet").unlink()
    assert "is not a file name" in refusal("fit", f"workdir={workdir}", "stage.serve=float32", "force=true")
    assert own.read_text() == "mine"
