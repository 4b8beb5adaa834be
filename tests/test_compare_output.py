"""What ``compare`` may replace in its output folder. `stored/format1-review` was written by format 1."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

COMPARE = ("compare", "runs=a.run", "labels=l.qrels")


@pytest.fixture(autouse=True)
def stored(in_a_scratch_folder):
    shutil.copytree(Path(__file__).parent / "stored/format1-review", ".", dirs_exist_ok=True)


def test_a_folder_of_format_1_can_be_used_again(autorel):
    autorel(*COMPARE, "output=ndcg", "k=2")
    assert json.loads(Path("ndcg/metrics.json").read_text())["k"] == 2
    assert not Path("ndcg/unjudged.parquet").exists()


@pytest.mark.parametrize("folder", ["ndcg", "mine"])
@pytest.mark.parametrize(
    "name",
    [
        "report.html",
        "metrics.json",
        "causes.csv",
        *(f"{each}.parquet" for each in ("queries", "irrelevant", "unjudged")),
    ],
)
def test_a_file_that_compare_never_wrote_is_not_overwritten(refusal, folder, name):
    Path(folder).mkdir(exist_ok=True)
    pq.write_table(pa.table({"query_id": ["1"], "notes": ["mine"]}), path := Path(folder, name))
    before = path.read_bytes()
    assert "would be lost" in refusal(*COMPARE, f"output={folder}")
    assert path.read_bytes() == before


def test_an_input_is_not_overwritten(refusal):
    assert "overwrite an input" in refusal(*COMPARE, "queries=ndcg/queries.parquet", "output=ndcg")


def test_the_users_own_labelled_file_stays(autorel):
    pq.write_table(mine := pa.table({"query": ["sofa"], "label": [1]}), "ndcg/labelled.parquet")
    autorel(*COMPARE, "output=ndcg")
    assert pq.read_table("ndcg/labelled.parquet") == mine


def test_unjudged_pairs_that_someone_graded_in_place_stay(autorel, refusal):
    autorel(*COMPARE, "output=out")
    pq.write_table(pq.read_table(path := "out/unjudged.parquet").append_column("label", [[1]]), path)
    assert "would be lost" in refusal(*COMPARE, "output=out")


def test_formulas_among_the_causes_are_guarded_and_counted(autorel):
    Path("q.csv").write_text("query_id,shelf\n1,=1+1\n")
    keys = (*COMPARE, "output=out", "queries=q.csv", "by=shelf", "k=2")
    assert "Guarded 1 cells" in autorel(*keys)
    assert '"\'=1+1"' in Path("out/causes.csv").read_text()
    assert "Guarded" not in autorel(*keys, "verbatim=true")
    assert ",=1+1," in Path("out/causes.csv").read_text()


def test_review_says_how_to_get_the_text_of_unjudged_pairs(refusal):
    assert "give compare queries=" in refusal("review", "input=ndcg/unjudged.parquet", "output=q.csv", "grades=[0,1]")
