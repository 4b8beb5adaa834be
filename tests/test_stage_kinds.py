"""A new kind of stage takes one module and one config."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import autorel as package
from autorel.errors import AutorelError

MODULE = """
from dataclasses import dataclass

import numpy as np

from autorel.scoring.scorer import Scorer
from autorel.stages.kind import StageKind

SCORED = []


class HintScorer(Scorer):
    def __init__(self, column):
        self.column = column

    def score(self, pairs):
        SCORED.extend(pairs)
        rows = zip(pairs.fields[self.column], pairs.fields["product_id"])
        return 0.1 + 0.7 * np.eye(3)[[0 if id.startswith("recalled") else int(hint) for hint, id in rows]]


@dataclass(frozen=True)
class HintStage(StageKind):
    name: str
    column: str

    @property
    def reads(self):
        return (self.column, "product_id")

    def open(self, stage, runtime):
        return HintScorer(self.column)
"""
NEW = pd.DataFrame(
    {"query": "sofa", "title": "Alder sofa", "hint": [2, 1, 2, 2], "sku": ["a", "a", "recalled", "a"], "x": range(4)}
)
EXPECTED = [2, 1, 0, 2]


@pytest.fixture
def hinted(autorel, monkeypatch, tmp_path):
    """Fit the new kind in runs/main, and give the list of pairs that it scores from then on."""
    Path("conf/stage").mkdir(parents=True)
    Path("conf/stage/hint.yaml").write_text("_target_: hint_stage.HintStage\nname: hint\ncolumn: hint\n")
    Path("hint_stage.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    rows = np.arange(900)
    hints, recalled = np.random.default_rng(0).integers(3, size=len(rows)), rows % 5 == 0
    labels = {"query": [f"query {row // 6}" for row in rows], "title": [f"item {row}" for row in rows], "Hint": hints}
    labels |= {"sku": np.char.add(np.where(recalled, "recalled", "p"), rows.astype(str)), "label": hints * ~recalled}
    pd.DataFrame(labels).to_csv("labels.csv", index=False)
    autorel("fit", "stage=hint", "data.path=labels.csv", "columns.product_id=sku")
    sys.modules["hint_stage"].SCORED.clear()
    yield sys.modules["hint_stage"].SCORED
    sys.modules.pop("hint_stage", None)


def test_it_is_fitted_and_labels_by_its_fields(autorel, refusal, hinted):
    assert json.loads(Path("runs/main/report/metrics.json").read_text())["cascade"]["accuracy"] == 1
    annotator = package.Annotator.load()
    for _ in range(2):
        assert annotator.annotate(NEW)["grade"].tolist() == EXPECTED
    assert len(hinted) == 3  # Rows that differ only in a column that it does not read are one pair.
    NEW.to_csv("in.csv", index=False)
    assert "4 rows would take" in autorel("annotate", "input=in.csv", "dry_run=true")
    autorel("annotate", "input=in.csv", "output=out.csv", "chunk_rows=2")
    assert pd.read_csv("out.csv")["grade"].tolist() == EXPECTED
    NEW.drop(columns="hint").to_csv("in.csv", index=False)
    assert "reads the column 'hint'" in refusal("annotate", "input=in.csv", "output=out.csv")


def test_the_copy_of_the_labels_keeps_its_fields(autorel, hinted):
    Path("labels.csv").unlink()
    assert "hint is up to date" in autorel("fit")
    assert not hinted
    autorel("train", "stage=hint", "stage.name=second")
    assert {hint for _, _, hint, _ in hinted} == {"0", "1", "2"}


def test_a_stored_kind_is_imported_only_if_it_is_registered(hinted):
    shutil.rmtree("conf")
    del sys.modules["hint_stage"]
    with pytest.raises(AutorelError, match="conf/stage"):
        package.Annotator.load()
    assert "hint_stage" not in sys.modules
