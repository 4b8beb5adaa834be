import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from autorel import Annotator
from autorel.data.demo import generate
from autorel.inference.cache import Cache
from autorel.jobs.folder import JobFolder
from autorel.store import documents
from autorel.store.stages import Stage
from autorel.store.workdir import Workdir, exclusively
from autorel.tables.writing import write_table


def many_pairs(count):
    demo = generate(count // 6)
    write_table(demo.select(["query", "title"]), "in.csv")
    return demo


@pytest.fixture
def job(fitted):
    return ["annotate", f"workdir={fitted}", "input=in.csv", "device=cpu", "chunk_rows=500"]


def interrupt(autorel, monkeypatch, *words):
    """Stop a job when the scores of its third chunk are saved."""
    finish = JobFolder.finish_chunk

    def stopping(self, chunk, answers):
        if chunk == 2:
            raise KeyboardInterrupt
        finish(self, chunk, answers)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(JobFolder, "finish_chunk", stopping)
        autorel(*words)


def test_every_row_and_column_comes_back(autorel, job):
    Path("in.csv").write_text(
        'id;Query;title;Grade\n007;null;"27"" tv\nwide";A\n008;;sofa;B\n009;red  sofa;Alder sofa;\n'
    )
    Path("known.csv").write_text("query,title,label\nred sofa, Alder sofa,close\n")
    said = autorel(*job, "output=out.parquet", "known=known.csv", "min_confidence=0.99")
    out = pq.read_table("out.parquet").to_pydict()
    assert (out["id"], out["Query"], out["title"][0]) == (
        ["007", "008", "009"],
        ["null", "", "red  sofa"],
        '27" tv\nwide',
    )
    assert (out["input_Grade"], out["grade"][1:], out["stage"][1:]) == (
        ["A", "B", ""],
        [None, "Close"],
        [None, "human"],
    )
    assert (out["reason"], out["needs_review"]) == ([None, "no query", None], [True, True, False])
    assert "1 rows are ungraded: no query" in said
    assert "kept as 'input_Grade'" in said


def test_a_repeated_pair_is_scored_once_across_chunks(autorel, job, scored):
    demo = generate(100).select(["query", "title"])
    write_table(demo, "in.csv")
    autorel(*job, "output=once.csv")
    once = sum(scored)
    write_table(pa.concat_tables([demo] * 4), "in.csv")
    autorel(*job, "output=often.csv")
    assert sum(scored) == 2 * once
    assert pd.read_csv("often.csv").tail(600).reset_index(drop=True).equals(pd.read_csv("once.csv"))


def test_the_cache_forgets_the_least_used():
    cache = Cache(1, capacity=2)
    cache.put([b"a", b"b"], np.array([[1.0], [2.0]]))
    cache.get([b"a"])
    cache.put([b"c"], np.array([[3.0]]))
    found, values = cache.get([b"a", b"b", b"c"])
    assert (found.tolist(), values.tolist()) == ([0, 2], [[1.0], [3.0]])


KILLED_AT = """
import os, signal, sys
from autorel.cli import main

rename, left = os.replace, int(sys.argv[2])

def replace(source, target):
    global left
    left -= sys.argv[1] in os.path.basename(target)
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)
    rename(source, target)

os.replace = replace
main(sys.argv[3:])
"""


def test_kills_and_a_full_disk_end_in_the_same_output(autorel, job):
    many_pairs(6000)
    autorel(*job, "output=calm.csv")
    command, calm = [sys.executable, "-m", "autorel", *job], Path("calm.csv").read_bytes()
    # Each run dies with one more kind of file written but not yet renamed.
    for name, count in (("rows-", "3"), (".npz", "4"), ("answers-", "3"), ("out.csv", "1")):
        killed = subprocess.run([sys.executable, "-c", KILLED_AT, name, count, *job, "output=out.csv"])
        assert (killed.returncode, Path("out.csv").exists()) == (-signal.SIGKILL, False)

    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(calm) // 2, len(calm) // 2))

    full = subprocess.run([*command, "output=out.csv"], preexec_fn=cramped, capture_output=True, text=True)
    assert "Free some space" in full.stderr
    assert not Path("out.csv").exists()
    assert (
        "Carrying on" in subprocess.run([*command, "output=out.csv"], check=True, capture_output=True, text=True).stdout
    )
    assert Path("out.csv").read_bytes() == calm
    assert sorted(path.name for path in Path().iterdir()) == ["calm.csv", "in.csv", "out.csv"]


def test_a_stopped_job_repeats_no_saved_work(autorel, job, monkeypatch, scored):
    many_pairs(1500)
    interrupt(autorel, monkeypatch, *job, "output=out.csv")
    scored.clear()
    autorel(*job, "output=out.csv")
    assert (scored, len(pd.read_csv("out.csv").dropna())) == ([], 1500)


def test_a_changed_input_or_cascade_is_never_mixed_in(autorel, refusal, job, workdir, monkeypatch):
    many_pairs(1500)
    words = [*job, f"workdir={workdir}", "output=out.csv"]
    interrupt(autorel, monkeypatch, *words)
    autorel("cascade", f"workdir={workdir}", "device=cpu", "thresholds=sweep")
    assert "cascade has changed" in refusal(*words)
    many_pairs(1200)
    assert "input has changed" in refusal(*words)
    autorel(*words, "restart=true")
    assert len(pd.read_csv("out.csv")) == 1200


def test_a_second_job_on_one_output_is_refused(refusal, job):
    many_pairs(6)
    with exclusively(Path(".out.csv.job/lock"), ""):
        assert "Another job" in refusal(*job, "output=out.csv")


def test_stages_take_turns_when_memory_is_short(fitted, monkeypatch):
    demo = generate(50)
    roomy = Annotator.load(fitted, device="cpu").annotate(demo)
    monkeypatch.setattr("autorel.stages.finetuned.free_memory", lambda: 0)
    annotator = Annotator.load(fitted, device="cpu")
    assert annotator.annotate(demo) == roomy
    assert list(annotator.current().labeller.scorers) == [1]


def test_a_stage_is_loaded_only_if_a_pair_reaches_it(workdir):
    easy = pq.read_table(workdir / "report/predictions.parquet").to_pandas().query("stage == 'minilm2'")
    annotator = Annotator.load(workdir, device="cpu")
    assert annotator.annotate(easy)["grade"].tolist() == easy["grade"].tolist()
    assert list(annotator.current().labeller.scorers) == [0]


def test_other_file_systems_globs_and_gzip(autorel, job, workdir):
    demo = many_pairs(60).select(["query", "title"])
    write_table(demo[:20], "memory://in/a.jsonl.gz")
    write_table(demo[20:], "memory://in/b.parquet")
    autorel(*job, f"workdir={workdir}", "input=memory://in/*", "output=memory://out/graded.csv")
    autorel(*job, "output=out.csv")
    assert fsspec.filesystem("memory").cat("out/graded.csv") == Path("out.csv").read_bytes()


def test_a_dry_run_predicts_the_cost_and_writes_nothing(autorel, job):
    many_pairs(6000)
    predicted = float(
        autorel(*job, "output=out.csv", "dry_run=true").split("and cost ")[1].split(";")[0].replace(",", "")
    )
    assert not Path("out.csv").exists()
    autorel(*job, "output=out.csv")
    assert predicted == pytest.approx(np.where(pd.read_csv("out.csv")["stage"] == "minilm2", 1, 4).sum(), rel=0.05)


def test_drift_is_told_apart_from_the_usual_traffic(autorel, job):
    demo = many_pairs(6000).to_pandas()
    assert "like those of the calibration rows" in autorel(*job, "output=out.csv")
    demo[demo["label"] == "Related"].to_csv("in.csv", index=False)
    assert "has drifted" in autorel(*job, "output=out.csv")


def test_the_annotator_returns_the_kind_of_table_that_it_was_given(fitted):
    annotator, demo = Annotator.load(fitted, device="cpu"), generate(5)
    expected = annotator.annotate(demo["query"].to_pylist(), demo["title"].to_pylist())["grade"].to_pylist()
    for table in (demo, demo.to_pandas().set_axis(range(30, 0, -1)), pl.from_arrow(demo)):
        graded = annotator.annotate(table)
        assert type(graded) is type(table)
        assert pa.table(graded)["grade"].to_pylist() == expected
    assert annotator.annotate("sofa", ["", None, pd.NA, np.nan])["reason"].to_pylist() == ["no title"] * 4
    assert len(annotator.annotate([], [])) == 0


def test_a_job_that_grades_no_row_exits_1(refusal, job):
    Path("in.csv").write_text("query,title\nsofa,\n")
    assert "No row was graded: no title" in refusal(*job, "output=out.csv")
    assert pd.read_csv("out.csv")["reason"].tolist() == ["no title"]
    Path("in.csv").write_text("query,title\n")
    assert "No row was graded" in refusal(*job, "output=out.csv")


def test_a_bad_output_is_refused_before_any_labelling(refusal, job, workdir, scored):
    many_pairs(6)
    labels = (workdir / "labels.parquet").read_bytes()
    Path("folder.csv").mkdir()
    assert "is a folder" in refusal(*job, "output=folder.csv")
    assert "for itself" in refusal(*job, f"output={workdir}/labels.parquet")
    assert (scored, (workdir / "labels.parquet").read_bytes()) == ([], labels)


def test_formulas_are_guarded_unless_verbatim(autorel, job):
    Path("in.csv").write_text("query,title,note,price\nsofa,Alder sofa,=1+1,-5\n")
    assert "Guarded 1 cells" in autorel(*job, "output=out.csv")
    assert pd.read_csv("out.csv").loc[0, ["note", "price"]].tolist() == ["'=1+1", -5]
    autorel(*job, "input=out.csv", "output=exact.csv", "verbatim=true")
    assert "Alder sofa,=1+1,-5," in Path("exact.csv").read_text()


def test_an_empty_row_keeps_its_place(autorel, job):
    Path("in.csv").write_text("query,title\nsofa,Alder sofa\n,\nlamp,Alder lamp\n")
    autorel(*job, "output=out.parquet")
    assert pq.read_table("out.parquet")["reason"].to_pylist() == [None, "no query or title", None]


def test_a_loaded_annotator_keeps_its_stages_through_refits(workdir):
    demo, home = generate(50), Workdir(workdir)
    expected = Annotator.load(workdir, device="cpu").annotate(demo)
    annotator, cascade = Annotator.load(workdir, device="cpu"), home.cascade()

    def refit(version):
        made = shutil.copytree(workdir / "stages/minilm", workdir / "training/made")
        documents.save(replace(Stage(made).info, fingerprint=version), made / "stage.json")
        home.install_stage(Stage(made))
        stages = [cascade.stages[0], replace(cascade.stages[1], fingerprint=version)]
        home.install_cascade(replace(cascade, stages=stages, rows=version))

    refit("2" * 16)
    refit("3" * 16)
    assert annotator.annotate(demo) == expected
    assert "minilm" in expected["stage"].to_pylist()
    assert len(home.held_out(cascade))  # A running job reads these last, to look for drift.
    annotator.close()
    refit("4" * 16)
    assert [path.name for path in workdir.glob("history/stages/*")] == ["minilm-" + "3" * 16]
