"""The weekly job: ``review pick=decisive``, then ``compare human=``, and the gate."""

import csv
import json
import shutil
import subprocess
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from coverage_of_intervals import CANDIDATES, ndcg, simulate
from test_compare import NAMES, metrics, pairs, save, save_runs, top_ten

import autorel as library
from autorel.cli.commands import run_command
from autorel.comparison.expected_ndcg import Pool
from autorel.comparison.intervals import Interval
from autorel.comparison.pair_audit import PairAudit, chances, draw_priorities, importances
from autorel.comparison.verdict import outcome_of
from autorel.settings.values import parse_arguments

QUERIES = 100
INPUTS = ("runs=[old.run,new.run]", "labels=[people.csv,model.csv]")
REVIEW, COMPARE = ("review", "pick=decisive", *INPUTS), ("compare", *INPUTS, "output=out")


@pytest.fixture
def week():
    """People graded the old top ten. The new ranker is worse, but a model finds all its new products exact."""
    rng = np.random.default_rng(0)
    human = simulate(rng, QUERIES)[0]
    scores = {name: skill * human + rng.normal(size=human.shape) for name, skill in (("old", 0.5), ("new", 0.25))}
    save_runs(**scores)
    known = top_ten(scores["old"])
    save("people.csv", QUERIES, label=np.where(known, NAMES[human], ""))
    model = np.where(top_ten(scores["new"]), "Exact", "Irrelevant")
    save("model.csv", QUERIES, grade=np.where(known, "", model), confidence=[0.9] * QUERIES)
    return human, scores


def read(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def fill(path, human, rows=slice(None)):
    queue = read(path)
    for row in queue[rows]:
        row["label"] = NAMES[human[int(row["query_id"]), int(row["product_id"])]]
    with Path(path).open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(queue[0]))
        writer.writeheader()
        writer.writerows({**row, "query_id": int(row["query_id"])} for row in reversed(queue))  # A spreadsheet's work.
    return [(int(row["query_id"]), int(row["product_id"])) for row in queue]


def lead():
    return metrics()["differences"]["new"]


def truth(human, scores):
    return (ndcg(human, scores["new"]) - ndcg(human, scores["old"])).mean()


def test_an_audit_overturns_a_biased_model(week, autorel):
    human, scores = week
    autorel(*REVIEW, "output=q.csv")
    asked = fill("q.csv", human)
    assert len(set(asked)) == 300
    assert not any(top_ten(scores["old"])[pair] for pair in asked)
    assert list(read("q.csv")[0]) == ["review_id", "query_id", "product_id", "query", "title", "label"]
    stored = pq.read_table(next(Path("runs/main/queues").glob("*.parquet")))["chance"].to_numpy()
    assert 0 < stored.min() < stored.max() <= 1

    assert "new is worse than old" in autorel(*COMPARE, "human=q.csv")
    corrected, audit = lead()["corrected"], lead()["audit"]
    assert corrected["low"] < audit["low"] < truth(*week) < audit["high"] < corrected["high"] < 0
    assert metrics()["human"] == {"queries": QUERIES, "labels": 300, "known": 1000}
    before = lead()["corrected"]
    autorel(*COMPARE, "labels=[model.csv,q.csv,people.csv]", "human=q.csv")
    assert lead()["corrected"] == pytest.approx(before)


def test_with_every_pair_graded_the_estimate_is_exact(week, autorel, refusal):
    assert "no more" in autorel(*REVIEW, "output=q.csv", "size=5000")
    fill("q.csv", week[0])
    autorel(*COMPARE, "human=q.csv")
    assert list(lead()["audit"].values()) == pytest.approx([truth(*week)] * 3)
    assert lead()["corrected"] == pytest.approx(lead()["ndcg"])
    assert metrics()["runs"]["new"]["corrected"] == pytest.approx(ndcg(week[0], week[1]["new"]).mean())
    assert "every pair" in refusal(*REVIEW, "output=more.csv", "human=q.csv")


def test_rounds_add_up_and_a_queue_may_be_left_unfinished(week, autorel):
    human, _ = week
    autorel(*REVIEW, "output=whole.csv", "size=400")
    whole = fill("whole.csv", human, slice(200))
    autorel(*COMPARE, "human=whole.csv")
    expected = lead()["audit"]

    autorel(*REVIEW, "output=one.csv", "budget=24", "price.label=0.2")
    first = fill("one.csv", human)
    autorel(*REVIEW, "output=two.csv", "size=80", "human=one.csv", "seed=7")
    assert first + fill("two.csv", human) == whole[:200]
    autorel(*COMPARE, "human=[two.csv,one.csv]")
    assert lead()["audit"] == pytest.approx(expected)

    autorel("review", "filled=one.csv")  # Now the work directory knows the first round.
    autorel(*COMPARE, "human=two.csv")
    assert lead()["audit"] == pytest.approx(expected)
    autorel(*REVIEW, "output=again.csv", "size=80")
    assert fill("again.csv", human) == whole[120:200]


def test_queues_drawn_with_two_seeds_add_up(week, autorel):
    widths = []
    for seed in (0, 1):
        autorel(*REVIEW, f"output=q{seed}.csv", "size=150", f"seed={seed}")
        fill(f"q{seed}.csv", week[0])
        autorel(*COMPARE, "human=q*.csv")
        widths.append(lead()["audit"]["high"] - lead()["audit"]["low"])
    assert widths[1] < 0.8 * widths[0]
    assert lead()["audit"]["low"] < truth(*week) < lead()["audit"]["high"]


def test_an_unclear_result_says_what_would_settle_it(week, autorel):
    human, scores = week
    autorel(*REVIEW, "output=q.csv", "size=25")
    fill("q.csv", human)
    printed = autorel(*COMPARE, "human=q.csv", "price.label=2", "level=0.999999")
    assert lead()["outcome"] == "unclear"
    more = lead()["more_labels"]
    assert f"about {more} more grades would settle it, for ${2 * more:,.2f}" in printed

    save_runs(new=scores["old"] + 0.01 * scores["new"])
    autorel(*REVIEW, "output=close.csv")
    fill("close.csv", human)
    assert "only more queries" in autorel(*COMPARE, "human=close.csv", "level=0.99")
    assert "more_labels" not in lead()


def test_an_audit_that_cannot_show_the_difference_gives_no_verdict(week, autorel, refusal):
    human, _ = week
    autorel(*REVIEW, "output=q.csv", "size=700")
    assert "has no grades yet" in refusal(*COMPARE, "human=q.csv")
    blank = Path("q.csv").read_bytes()
    for rows, words in ((slice(5), "needs 20"), (slice(600, None), "first rows are blank")):
        Path("q.csv").write_bytes(blank)
        fill("q.csv", human, rows)
        assert words in autorel(*COMPARE, "human=q.csv")
        assert lead()["outcome"] == "withheld"
    assert "workdir=" in refusal(*COMPARE, "human=q.csv", "workdir=elsewhere")


def test_no_model_or_earlier_grade_is_needed_and_there_may_be_several_runs(week, refusal):
    human, scores = week
    scores["random"] = np.random.default_rng(1).random(human.shape)
    runs = {name: pa.table(pairs(QUERIES) | {"score": each.ravel()}) for name, each in scores.items()}
    queue = library.review(pick="decisive", runs=runs, grades=list(NAMES), size=600, output="q.csv").tables["queue"]
    grades = human[
        [int(each) for each in queue["query_id"].to_pylist()], [int(each) for each in queue["product_id"].to_pylist()]
    ]
    filled = queue.drop_columns("label").append_column("label", pa.array(NAMES[grades]))
    result = library.compare(runs=runs, human=filled)
    pooled = np.where(np.any([top_ten(each) for each in scores.values()], axis=0), human, 0)
    for name, each in result["differences"].items():
        true = (ndcg(pooled, scores[name]) - ndcg(pooled, scores["old"])).mean()
        assert each["audit"]["low"] < true < each["audit"]["high"]
    assert result["differences"]["random"]["outcome"] == "worse"

    save_runs(new=-scores["old"])
    pq.write_table(filled, "filled.parquet")
    assert "drawn for other runs" in refusal("compare", "runs=[old.run,new.run]", "human=filled.parquet", "output=out")


def test_last_weeks_audit_is_known_this_week(week, autorel):
    human, scores = week
    autorel(*REVIEW, "output=last.csv")
    last = fill("last.csv", human)
    autorel("review", "filled=last.csv")
    save_runs(new=(new := scores["new"] + np.random.default_rng(1).normal(size=human.shape)))
    autorel(*REVIEW, "output=this.csv")
    assert not set(last) & set(fill("this.csv", human))
    for given in ("this.csv", "[last.csv,this.csv]"):
        autorel(*COMPARE, f"human={given}")
        assert metrics()["human"] == {"queries": QUERIES, "labels": 300, "known": 1300}
        assert lead()["audit"]["low"] < truth(human, scores | {"new": new}) < lead()["audit"]["high"]


@pytest.mark.parametrize("blank", [0, 0.5])
def test_a_pairs_chance_is_how_often_it_is_graded(blank):
    importance, rng = np.geomspace(0.05, 20, 400), np.random.default_rng(0)
    weights = np.zeros((300, 400))
    for seed, row in enumerate(weights):
        order = np.argsort(priorities := draw_priorities(importance, seed))
        graded = (np.arange(400) < 150) & (rng.random(400) >= blank)
        row[order[graded]] = 1 / chances(importance[order], priorities[order], graded)[graded]
    assert weights.reshape(300, 4, 100).mean((0, 2)) == pytest.approx(1, abs=0.08)


def test_the_audit_interval_covers_under_a_model_that_is_sure_and_wrong():
    human, _, scores = simulate(np.random.default_rng(0), 60)
    ranks = np.stack([(-each).argsort(1).argsort(1).ravel() for each in scores.values()])
    discounts = (ranks < 10) / np.log2(ranks + 2)
    biased = np.eye(4)[np.where(discounts[1] > discounts[0], 3, 0)]
    pool = Pool(np.arange(human.size) // CANDIDATES, discounts, np.full(human.size, -1), biased, np.arange(4.0), 10)
    importance, found = importances(pool), []
    for seed in range(150):
        order = np.argsort(priorities := draw_priorities(importance, seed))
        graded, back = np.arange(human.size) < 200, np.argsort(order)
        chance = chances(importance[order], priorities[order], graded)[back]
        found.append(PairAudit(pool, np.where(graded[back], human.ravel(), -1), chance).mean(1, 0).interval(0.9, False))
    true, values = truth(human, scores), np.array([each.value for each in found])
    assert 0.88 <= np.mean([each.low < true < each.high for each in found]) < 0.99
    assert abs(values.mean() - true) < 0.3 * values.std()


@pytest.mark.parametrize(
    ("interval", "margin", "outcome"),
    [
        ((-0.005, -0.008, -0.002), 0, "worse"),
        ((-0.005, -0.008, -0.002), 0.01, "same"),
        ((-0.007, -0.012, -0.002), 0.01, "unclear"),
        ((-0.03, -0.055, -0.005), 0.01, "worse"),
        ((0.02, -0.005, 0.045), 0.01, "same"),
        ((0.02, -0.005, 0.045), 0, "unclear"),
        ((0.005, 0.002, 0.008), 0.01, "better"),
    ],
)
def test_a_margin_is_a_loss_that_does_not_matter(interval, margin, outcome):
    assert outcome_of(Interval(*interval), margin) == outcome


def test_the_gate_gives_status_3_and_a_summary(week):
    def status(*keys):
        return run_command("compare", parse_arguments([*COMPARE[1:], *keys])).exit_status

    assert [status(), status("fail_on=[worse]"), status("fail_on=[worse,withheld]")] == [0, 0, 3]
    assert "The gate fails" in Path("out/summary.md").read_text()
    save("all.csv", QUERIES, label=NAMES[week[0]])
    assert status("labels=all.csv", "fail_on=worse") == 3
    assert "## Do not ship new" in Path("out/summary.md").read_text()
    assert status("labels=all.csv", "fail_on=[worse,unclear]", "margin=0.3") == 0
    assert status("labels=people.csv", "fail_on=withheld") == 3
    assert status("labels=people.csv", "fail_on=withheld", "max_unjudged=0.6") == 0


def test_the_summary_keeps_users_text_as_text(week):
    from markdown_it import MarkdownIt

    name = "<b>[x](http://example.com) | `a` *b* @octocat #1"
    runs = {
        each: pa.table(pairs(QUERIES) | {"score": scores.ravel()})
        for each, scores in zip(("old", name), week[1].values(), strict=True)
    }
    library.compare(runs=runs, labels=pa.table(pairs(QUERIES) | {"label": week[0].ravel()}), output="out")
    text = Path("out/summary.md").read_text()
    tokens = [each for token in MarkdownIt().enable("table").parse(text) for each in token.children or []]
    assert {token.type for token in tokens} == {"text"}
    assert name in [token.content.replace("\u200b", "") for token in tokens]
    assert not any(link in text for link in ("@octocat", "#1", "http://"))


def test_the_headline_says_what_the_decision_rests_on(week, autorel, page_of):
    human, scores = week
    save("alone.csv", QUERIES, grade=np.where(top_ten(scores["new"]), "Exact", "Irrelevant"), stage=["llm"] * QUERIES)
    autorel(*COMPARE, "labels=alone.csv")
    headline = page_of(Path("out/report.html")).inner_text("h1")
    assert headline.startswith("Unconfirmed: new is better than old, by a model's grades alone.")
    assert "no measured accuracy" in headline

    autorel(*REVIEW, "output=q.csv", "size=150")
    asked = fill("q.csv", human)
    autorel(*COMPARE, "human=q.csv")
    page, day = page_of(Path("out/report.html")), date.fromisoformat(metrics()["date"])
    assert page.inner_text("h1").split("\n") == [
        "Do not ship new: it is worse than old.",
        f"{day.day} {day:%B %Y}. It rests on people's audit of 150 pairs, and 1,000 earlier grades, for 100 queries.",
    ]
    example = page.locator("details[open]").last
    query = int(example.locator("summary .id").inner_text())
    looks = {True: set(), False: set()}
    for result in example.locator("ol").last.locator("li").all():
        pair, grade = (query, int(result.locator(".id").inner_text())), result.locator(".grade")
        by_person = bool(top_ten(scores["old"])[pair]) or pair in asked
        assert ("(model)" in grade.inner_text()) != by_person
        looks[by_person].add(grade.evaluate("each => getComputedStyle(each).backgroundColor"))
    assert looks[False] == {"rgba(0, 0, 0, 0)"}
    assert looks[True] - looks[False] == looks[True] != set()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["runs=null"], "needs runs="),
        (["input=model.csv"], "no effect"),
        (["pick=random", "input=model.csv"], "without pick=decisive"),
        (["budget=0.1"], "buys no label"),
        (["labels=null"], "grades=["),
        (["labels=null", "grades=[0,1]"], "queries=FILE"),
        (["labels=all.csv"], "nothing to audit"),
    ],
)
def test_review_refuses_what_it_cannot_draw(week, refusal, keys, words):
    save("all.csv", QUERIES, label=NAMES[week[0]])
    assert words in refusal(*REVIEW, "output=q.csv", *keys)
    assert not Path("q.csv").exists()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on the PATH")
def test_the_documented_workflow_passes_actionlint():
    page = (Path(__file__).parents[1] / "docs/shipping.md").read_text()
    subprocess.run(["actionlint", "-"], input=page.split("```yaml\n")[1].split("```")[0], text=True, check=True)


def test_a_queue_may_come_back_through_label_studio_or_excel(week, autorel):
    human, _ = week
    autorel(*REVIEW, "output=q.csv", "size=60")
    fill("q.csv", human)
    autorel(*COMPARE, "human=q.csv")
    expected = lead()["corrected"]
    rows = read("q.csv")
    Path("excel.csv").write_text("\r\n".join(";".join(row) for row in (rows[0], *map(dict.values, rows))), "utf-8-sig")
    autorel(*COMPARE, "human=excel.csv")
    assert lead()["corrected"] == pytest.approx(expected)

    autorel(*REVIEW, "output=tasks.json", "size=60")
    tasks, labels = json.loads(Path("tasks.json").read_text()), {row["review_id"]: row["label"] for row in rows}
    for task in tasks:
        result = {"from_name": "label", "type": "choices", "value": {"choices": [labels[task["data"]["review_id"]]]}}
        task["annotations"] = [{"result": [result], "completed_by": 1}]
    Path("export.json").write_text(json.dumps(tasks))
    autorel("review", "filled=export.json")
    for given in ("export.json", "runs/main/reviewed"):
        autorel(*COMPARE, f"human={given}")
        assert lead()["corrected"] == pytest.approx(expected)
