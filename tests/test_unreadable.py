"""Text that a stage's tokenizer does not know gets no grade from it."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_jobs import interrupt

from autorel import Annotator
from autorel.data.labels import Labelled
from autorel.data.pairs import Pairs
from autorel.errors import AutorelError
from autorel.models.encoding import PairEncoder
from autorel.stages import heldout
from autorel.stages.runtime import Runtime
from autorel.store.workdir import Workdir

THAI = "โซฟาสีแดงสามที่นั่ง"


@pytest.mark.parametrize(
    ("text", "unreadable"),
    [
        (THAI, True),
        ("沙發", True),
        (f"2 in 1 {THAI}", True),
        ("🔥🔥", True),
        ("sofa 🔥 🔥 🔥", False),
        ("red sofa 沙發", False),
    ],
)
def test_a_text_is_unreadable_when_most_of_its_letters_are_unknown(tiny, text, unreadable):
    tokens = PairEncoder.load(tiny["bert"], 64).encode([text, "", "sofa", "sofa"], ["sofa", "sofa", text, "lamp"])
    assert tokens.unreadable.tolist() == [unreadable, False, unreadable, False]


def test_the_annotator_leaves_it_ungraded_and_the_rest_unchanged(fitted):
    annotator = Annotator.load(fitted, device="cpu")
    graded = annotator.annotate([THAI, "sofa", "sofa"], ["sofa", "Alder sofa", "貓糧"]).to_pylist()
    assert [(row["grade"], row["confidence"], row["stage"]) for row in graded[::2]] == [(None, None, None)] * 2
    assert all("minilm cannot read it" in row["reason"] for row in graded[::2])
    alone = Annotator.load(fitted, device="cpu").annotate(["sofa"], ["Alder sofa"]).to_pylist()
    assert graded[1] == alone[0] | {"reason": None}
    assert annotator.annotate([THAI], [THAI])["grade"].to_pylist() == [None]


def test_a_later_stage_that_can_read_it_answers(fitted):
    annotator = Annotator.load(fitted, device="cpu")
    second = annotator.current().labeller.scorer(1)
    second.encoder._unknown = []  # It now takes any text as readable.
    (graded,) = annotator.annotate([THAI], ["Alder sofa"]).to_pylist()
    assert (graded["stage"], graded["grade"]) == (
        "minilm",
        annotator.grades[second.score(Pairs([THAI], ["Alder sofa"])).argmax()],
    )
    assert 0 < graded["confidence"] <= 1


def test_a_job_exits_0_and_a_resumed_one_gives_the_same_reasons(autorel, refusal, fitted, monkeypatch):
    Path("in.csv").write_text("query,title\n" + "".join(f"sofa,Alder sofa\n{THAI},{n}\n" for n in range(4)), "utf-8")
    job = ["annotate", f"workdir={fitted}", "input=in.csv", "device=cpu", "chunk_rows=2"]
    assert "About 4 pairs would stay ungraded" in autorel(*job, "dry_run=true")
    assert "stage=multilingual" in autorel(*job, "output=calm.csv")
    assert Path("calm.csv").read_text("utf-8").count("cannot read it") == 4
    interrupt(autorel, monkeypatch, *job, "output=out.csv")
    autorel(*job, "output=out.csv")
    assert Path("out.csv").read_bytes() == Path("calm.csv").read_bytes()
    assert not list(Path().glob(".*.job"))

    Path("in.csv").write_text(f"query,title\n{THAI},{THAI}\n", "utf-8")
    assert "No row was graded" in refusal(*job, "output=none.csv")


def test_compare_leaves_it_unjudged(autorel, fitted):
    rows = ["cheap sofa,1,Alder sofa,1", f"cheap sofa,2,{THAI},2", "cheap lamp,3,Alder lamp,1"]
    Path("run.csv").write_text("\n".join(["query,product_id,title,rank", *rows]), "utf-8")
    assert "cannot read it" in autorel("compare", f"workdir={fitted}", "runs=run.csv", "output=out", "device=cpu")
    assert pq.read_table("out/unjudged.parquet")["title"].to_pylist() == [THAI]


def test_held_out_scoring_leaves_out_some_unreadable_rows_and_refuses_most(workdir):
    stage = Workdir(workdir).stage("minilm")
    rows = pq.read_table(stage.scores)

    def score(share):
        unreadable = np.arange(len(rows)) < share * len(rows)
        titles = pa.array(np.where(unreadable, THAI, rows["title"].to_pylist()).tolist())
        table = rows.set_column(rows.column_names.index("title"), "title", titles)
        labelled = Labelled(table, stage.scale)
        return np.isnan(heldout.score_held_out(stage, labelled, Runtime("cpu"))[0]).any(1), unreadable

    np.testing.assert_array_equal(*score(0.2))
    with pytest.raises(AutorelError, match="stage=multilingual"):
        score(0.8)
