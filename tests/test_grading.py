"""The grading page's routes: who is asked what, what is shown, and what is stored."""
# ruff: noqa: F811

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from serving import demo_rows, serve  # noqa: F401
from test_known import informed  # noqa: F401

import autorel
from autorel.data.demo import GRADES
from autorel.data.labels import to_labelled
from autorel.data.splits import TRAIN
from autorel.queues.grade_store import with_reviewed
from autorel.service import worklist
from autorel.store.workdir import Workdir
from autorel.tables.columns import Columns
from autorel.tables.frames import as_arrow


def new_rows(queries):
    """Pairs of queries that the fitted work directory has no grades for."""
    rows = demo_rows(queries)
    return rows.assign(query=rows["query"] + " sale")


class Rater:
    def __init__(self, client, name, queue=None):
        self.client, self.name = client, name
        self.queue = queue or client.get("/queues").json()["queues"][0]["name"]

    def post(self, action, **body):
        reply = self.client.post(f"/queues/{self.queue}/{action}", json={"rater": self.name, **body})
        self.state = reply.raise_for_status().json()
        return self.state["query"]

    def open(self):
        return self.post("open")

    def mark(self, row, mark):
        return self.post("mark", row=row, mark=mark)

    def finish(self, grade=lambda query, product: 2):
        """Grade all that is asked, and return the rows."""
        rows = []
        while query := self.open():
            while (row := query["next"]) is not None:
                rows.append(row)
                query = self.mark(row, grade(query, next(each for each in query["products"] if each["row"] == row)))
        return rows


def stored(workdir):
    paths = list((Path(workdir) / "reviewed").glob("*.parquet"))
    return pd.concat(map(pd.read_parquet, paths)) if paths else pd.DataFrame()


def test_suggestions_equal_annotates_and_are_never_stored(serve, informed):
    rows, workdir = new_rows(2), shutil.copytree(informed, "work")
    ann = Rater(serve(workdir, input=rows, settle=1), "ann")
    query = ann.open()
    assert all("suggestion" in product for product in query["products"]) and stored(workdir).empty
    query = ann.mark(query["next"], 0)
    assert {product.get("suggestion", 0) for product in query["products"]} == {0}
    known = stored(workdir)
    assert list(known["label"]) == [GRADES[0]] and list(known["raters"][0]) == ["ann"]
    pairs = pd.DataFrame({"query": query["text"], "title": [product["title"] for product in query["products"]]})
    expected = autorel.annotate(pairs, workdir=workdir, known=known[["query", "title", "label"]])
    for product, answer in zip(query["products"], expected.itertuples(), strict=True):
        assert GRADES[product.get("mark", product.get("suggestion"))] == answer.grade
        assert product.get("confidence", 1) == pytest.approx(answer.confidence, abs=1e-3)


def test_a_settled_query_is_left_and_undo_opens_it_again(serve, workdir):
    client = serve(workdir, input=new_rows(3), settle=0, overlap=0)
    ann = Rater(client, "ann")
    rows = ann.finish()
    assert len(rows) == len(stored(workdir)) == 6
    assert ann.state["progress"] == {"pairs": 18, "graded": 6, "settled": 12, "left": 0, "second": 0, "queries_left": 0}
    client.stop()

    ann = Rater(serve(workdir, input=new_rows(3), settle=0, overlap=0), "ANN ")
    assert ann.open() is None
    query = ann.mark(rows[-1], None)
    assert not query["settled"] and query["next"] is not None and ann.state["raters"] == {"ann": 5}
    assert sum("known" in product for product in query["products"]) == 1
    for row in rows:
        ann.mark(row, None)
    assert stored(workdir).empty and ann.state["progress"]["left"] == 18


def test_pairs_that_people_have_graded_already_are_not_asked_again(serve, workdir):
    rows = demo_rows(400)[:6]
    ann = Rater(
        serve(workdir, input=pd.concat([rows, rows[:1].assign(title="A new lamp", product_id="n")]), settle=1), "ann"
    )
    assert len(ann.finish()) == 1 and list(stored(workdir)["title"]) == ["A new lamp"]


@pytest.mark.parametrize("suggest", [True, False])
def test_only_grades_given_without_suggestions_may_calibrate_or_test(serve, workdir, suggest):
    rows = new_rows(12).groupby("query").head(2)
    assert len(Rater(serve(workdir, input=rows, suggest=suggest, overlap=0), "ann").finish()) == len(rows)
    labelled = to_labelled(as_arrow(demo_rows(400)), Columns(), Workdir(workdir).cascade().scale, [], "demo")
    added = with_reviewed(labelled, Workdir(workdir)).table[len(labelled.table) :].to_pandas()
    trains = labelled.splits_of(list(rows["query"])) == TRAIN
    assert 0 < trains.sum() < len(rows)
    assert sorted(added["title"]) == sorted(rows["title"][trains] if suggest else rows["title"])


def test_an_audit_hides_the_models_grades_and_keeps_its_order(serve, workdir):
    graded = autorel.annotate(new_rows(4), workdir=workdir)
    autorel.review(graded, workdir=workdir, output="audit.csv", pick="random", size=12)
    client = serve(
        workdir, input="audit.csv", products=graded.assign(brand="Acme", judge=graded["grade"]), settle=0, overlap=0
    )

    def blind(query, product):
        assert product["fields"] == {"brand": "Acme"} and query["accuracy"] is None and not query["settled"]
        assert all(set(each) <= {"row", "title", "fields", "mark"} for each in query["products"])
        return 1

    ann = Rater(client, "ann")
    assert ann.finish(blind) == list(range(12)) and ann.state["findings"][0].startswith("The accuracy is")
    # A spreadsheet's grades join the page's while the server runs.
    pd.read_csv("audit.csv").assign(label=GRADES[1])[:5].to_csv("bob.csv", index=False)
    assert "The accuracy is" in str(autorel.review(filled="bob.csv", workdir=workdir))
    assert client.get("/queues").json()["queues"][0]["raters"] == {"ann": 12, "bob": 5}


def test_raters_share_the_work_with_a_set_overlap_and_settle_disputes(serve, workdir):
    client = serve(workdir, input=new_rows(4), settle=0, overlap=0.5)
    ann, bob, cy = (Rater(client, name) for name in ("ann", "bob", "cy"))
    assert ann.open()["text"] != bob.open()["text"] == bob.open()["text"]
    first = ann.finish(lambda *_: 4)
    assert len(first) == 6 and ann.state["progress"]["second"] == 4

    def independent(query, product):
        if query["second_opinion"]:
            assert not any({"known", "suggestion"} & set(each) for each in query["products"])
        return 0 if product["row"] == first[0] else 4

    assert len(bob.finish(independent)) == 6
    assert (bob.state["agreement"]["pairs"], bob.state["agreement"]["share"], bob.state["disputes"]) == (4, 0.75, 1)
    (dispute,) = client.get(f"/queues/{ann.queue}/disputes").json()["listed"]
    assert dispute["grades"] == {"ann": [4], "bob": [0]}
    cy.mark(dispute["product"]["row"], 4)
    assert cy.state["disputes"] == 0 and set(stored(workdir)["label"]) == {GRADES[4]}


def test_a_skipped_pair_and_an_abandoned_query_go_to_others(serve, workdir, monkeypatch):
    client = serve(workdir, input=new_rows(1), suggest=False, overlap=0)
    ann, bob = Rater(client, "ann"), Rater(client, "bob")
    assert ann.mark(0, "skip")["next"] == 1 and stored(workdir).empty
    assert bob.open() is None
    monkeypatch.setattr(worklist, "CLAIM_SECONDS", -1)
    assert bob.open()["next"] == 0
    assert ann.finish() == [1, 2, 3, 4, 5] and bob.finish() == [0]


def test_runs_are_graded_with_no_cascade_and_compare_reads_the_grades(serve):
    rows = new_rows(25).groupby("query").head(3)
    ids, scores = rows[["query_id", "product_id"]], rows["label"].map(GRADES.index)
    runs = {"old": ids.assign(score=-scores + rows.index / 1e3), "new": ids.assign(score=scores + rows.index / 1e3)}
    texts = {"queries": rows[["query_id", "query"]].drop_duplicates(), "products": rows[["product_id", "title"]]}
    truth = {(row.query, row.title): GRADES.index(row.label) for row in rows.itertuples()}
    client = serve("fresh", runs=runs, k=2, grades=list(GRADES), overlap=0, **texts)
    assert client.post("/v1/grade", json={"pairs": []}).status_code == 503
    ann = Rater(client, "ann")
    assert len(ann.finish(lambda query, product: truth[query["text"], product["title"]])) == len(rows)
    file, keys = client.get(f"/queues/{ann.queue}").json()["file"], {"runs": runs, "k": 2, "grades": list(GRADES)}
    assert (
        autorel.compare(labels=file, workdir="fresh", **keys)["differences"]
        == autorel.compare(labels=rows, **keys)["differences"]
    )


def test_a_title_of_several_columns_is_shown_apart(serve, workdir):
    rows = pd.DataFrame({"query": "lamp", "brand": ["Acme", "Zed"], "name": ["Desk lamp", "Rug"], "rank": [7, 8]})
    products = Rater(serve(workdir, input=rows, columns={"title": ["brand", "name"]}), "ann").open()["products"]
    assert {each["title"]: each["fields"] for each in products} == {
        "Desk lamp": {"brand": "Acme"},
        "Rug": {"brand": "Zed"},
    }


def test_bad_marks_and_paths_are_refused(serve, workdir):
    client = serve(workdir, input=new_rows(1))
    queue, mark = Rater(client, "ann").queue, {"rater": "ann", "row": 0, "mark": 0}
    for change in ({"row": 6}, {"row": -1}, {"mark": 5}, {"mark": -1}, {"mark": "Exact"}, {"rater": " "}):
        assert client.post(f"/queues/{queue}/mark", json=mark | change).status_code == 422
    assert client.post(f"/queues/{queue}/open", json={"rater": "ann", "group": 1}).status_code == 422
    assert stored(workdir).empty
    assert client.get("/queues").json()["reports"] == ["report/report.html"]
    assert client.get("/reports/report/report.html").content == (workdir / "report/report.html").read_bytes()
    for path in ("/queues/r0", "/queues/%00", "/reports/project.json", "/reports/report/%2e%2e/project.json"):
        assert client.get(path).status_code == 404


def test_a_grade_that_cannot_be_stored_is_not_called_saved(serve, workdir):
    ann = Rater(serve(workdir, input=new_rows(1)), "ann")
    with Workdir(workdir).lock("review", "taking grades back"):
        reply = ann.client.post(f"/queues/{ann.queue}/mark", json={"rater": "ann", "row": 0, "mark": 0})
    assert reply.status_code == 503 and not any("mark" in product for product in ann.open()["products"])


def test_idle_and_wrong_keys_are_refused(refusal, workdir):
    new_rows(1).to_csv("pairs.csv", index=False)
    shared = "serve", f"workdir={workdir}", "port=0"
    assert "without runs=" in refusal(*shared, "input=pairs.csv", "k=5")
    assert "'colour'" in refusal(*shared, "input=pairs.csv", "show=[colour]")
    assert "rubric=none.txt" in refusal(*shared, "rubric=none.txt")
    assert not (workdir / "queues").exists()


def test_a_higher_settle_opens_settled_queries_again(serve, workdir):
    client = serve(workdir, input=new_rows(2), settle=0, overlap=0)
    assert len(Rater(client, "ann").finish()) == 4
    client.stop()
    assert len(Rater(serve(workdir, input=new_rows(2), settle=1, overlap=0), "ann").finish()) == 8


def test_a_queue_that_is_graded_in_full_is_never_called_settled(serve, workdir):
    rows = demo_rows(400)[:60].assign(title=lambda rows: rows["title"] + " new")
    autorel.review(autorel.annotate(rows, workdir=workdir), workdir=workdir, output="hard.csv")
    query = Rater(serve(workdir, settle=0), "ann").open()
    assert query["next"] is not None and query["accuracy"] is not None and not query["settled"]


@pytest.mark.parametrize(
    "grades, keys",
    [([1, 2, 3], "123"), ([-1, 0, 1], "a01"), ([0, 0.5, 1], "0a1"), (range(11), "0123456789a"), (["no", "yes"], "01")],
)
def test_a_digit_never_gives_another_number(serve, grades, keys):
    client = serve("fresh", input=new_rows(1), grades=list(grades))
    assert client.get(f"/queues/{Rater(client, 'ann').queue}").json()["keys"] == list(keys)


def test_raters_of_different_queues_never_refuse_each_other(serve):
    for count in (2, 3):
        autorel.review(new_rows(count), pick="random", grades=list(GRADES), workdir="fresh", output=f"{count}.csv")
    client = serve("fresh", overlap=0)
    raters = [Rater(client, "ann", queue["name"]) for queue in client.get("/queues").json()["queues"]]
    with ThreadPoolExecutor() as threads:
        assert sorted(map(len, threads.map(Rater.finish, raters))) == [12, 18]
