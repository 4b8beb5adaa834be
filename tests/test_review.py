"""Queues out to people, and their grades back."""

import csv
import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from autorel.data.demo import GRADES
from autorel.data.grades import Scale
from autorel.data.labels import Labelled
from autorel.data.splits import SPLITS, assign_splits
from autorel.queues.audit import measure
from autorel.queues.grade_store import with_reviewed
from autorel.queues.queue_files import config_of
from autorel.routing.target import Target
from autorel.store.workdir import Workdir
from autorel.tables import reading

AWKWARD = ["=1+1", "+49 30", "-2+3", "@SUM(1;2)", "007", "1/2/2024", "1E5", "a;=2+2", "'tis", '27" Écran, 日本', "TRUE"]


def graded(queries=60, each=5, **replaced):
    """Writes graded.parquet, and gives its rows by title."""
    count, rng = queries * each, np.random.default_rng(0)
    columns = {
        "query_id": [f"{n // each:03}" for n in range(count)],
        "product_id": [f"{n:05}" for n in range(count)],
        "query": [f"need {n // each}" for n in range(count)],
        "title": [f"thing {n}" for n in range(count)],
        "grade": rng.choice(GRADES, count).tolist(),
        "confidence": (0.2 + 0.8 * rng.random(count)).tolist(),
        "stage": ["minilm"] * count,
    }
    for name, values in replaced.items():
        columns[name][: len(values)] = values
    pq.write_table(table := pa.table(columns), "graded.parquet")
    return {row["title"]: row for row in table.to_pylist()}


def read(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def write(rows, path):
    with Path(path).open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def fill(path, label):
    write([row | {"label": label(row)} for row in reversed(read(path))], path)


def other(grade):
    return GRADES[GRADES.index(grade) - 1]


def returned(workdir):
    return [row for path in workdir.glob("reviewed/*.parquet") for row in pq.read_table(path).to_pylist()]


def own_labels(workdir):
    return Labelled(pq.read_table(workdir / "labels.parquet"), Scale(GRADES))


def set_target(workdir, target):
    home = Workdir(workdir)
    home.install_cascade(msgspec.structs.replace(home.cascade(), target=target))


@pytest.fixture
def review(autorel, workdir):
    return lambda *arguments: autorel("review", f"workdir={workdir}", *arguments)


@pytest.fixture
def send(review):
    return lambda output, *arguments: review("input=graded.parquet", f"output={output}", *arguments)


def test_the_least_confident_pairs_that_no_person_graded_come_first(send, workdir):
    known = own_labels(workdir).rows("train").slice(0, 1).to_pylist()[0]
    rows = graded(
        query=[known["query"]] * 6,
        title=["failed", "twice", "twice", "by a person", "", known["title"]],
        grade=[None, "Exact", "Exact", "Exact", None, "Exact"],
        confidence=[None, 0.1, 0.1, 0.0, None, 0.0],
        stage=[None, "minilm", "minilm", "human", None, "minilm"],
    )
    send("queue.csv", "size=10")
    things = sorted((title for title in rows if title.startswith("thing")), key=lambda title: rows[title]["confidence"])
    things = [title for title in things if assign_splits([rows[title]["query"]], None)[0] == 0]
    assert [row["title"] for row in read("queue.csv")] == ["failed", "twice", *things[:8]]
    assert [row["grade"] for row in read("queue.csv")] == ["", "Exact", *(rows[title]["grade"] for title in things[:8])]


def test_pairs_that_came_back_are_not_sent_again(send, review):
    graded()
    send("first.csv", "size=10")
    fill("first.csv", lambda row: "Exact")
    review("filled=first.csv")
    send("second.csv", "size=10")
    assert len({row["title"] for row in read("first.csv") + read("second.csv")}) == 20


@pytest.mark.parametrize("pick", ["uncertain", "random", "queries"])
def test_the_picks_owe_nothing_to_the_batches(send, monkeypatch, pick):
    graded()
    send("whole.csv", f"pick={pick}", "size=12")
    monkeypatch.setattr(reading, "BATCH_ROWS", 7)
    send("pieces.csv", f"pick={pick}", "size=12")
    assert read("whole.csv") == read("pieces.csv")


@pytest.mark.parametrize(("pick", "size"), [("random", 150), ("queries", 30)])
def test_an_audit_is_random_and_hides_the_models_grade(send, pick, size):
    rows = graded()
    for seed in (0, 1):
        send(f"{seed}.csv", f"pick={pick}", f"size={size}", f"seed={seed}")
    first, second = ({row["title"] for row in read(f"{seed}.csv")} for seed in (0, 1))
    assert len(first) == 150
    assert 45 <= len(first & second) <= 105
    assert np.mean([rows[title]["confidence"] for title in first]) == pytest.approx(0.6, abs=0.05)
    assert list(read("0.csv")[0]) == ["review_id", "query_id", "product_id", "query", "title", "label"]
    send("tasks.json", f"pick={pick}")
    assert not re.search("|".join([*GRADES, "predictions"]), Path("tasks.json").read_text())


def test_whole_queries_are_ones_that_no_stage_trained_on(send, workdir):
    seen = own_labels(workdir).rows("train")["query"][0].as_py()
    graded(queries=8, query=[seen] * 5)
    assert "no more" in send("queue.csv", "pick=queries")
    assert sorted(row["query"] for row in read("queue.csv")) == [f"need {n // 5}" for n in range(5, 40)]


def test_whole_queries_correct_a_comparison_though_their_ids_were_mangled(send, review, autorel, workdir):
    rows = graded()
    lines = [f"{row['query_id']} Q0 {row['product_id']} 0 {row['confidence']} a\n" for row in rows.values()]
    Path("a.run").write_text("".join(lines))
    send("queue.csv", "pick=queries", "size=20")
    write([row | {"query_id": int(row["query_id"]), "product_id": "1E+5"} for row in read("queue.csv")], "queue.csv")
    fill("queue.csv", lambda row: "Exact")
    stored = re.search(r"human=(\S+)", review("filled=queue.csv"))[1]
    for human in ("queue.csv", stored):
        autorel("compare", f"workdir={workdir}", "runs=a.run", "labels=graded.parquet", f"human={human}", "output=ndcg")
        figures = json.loads(Path("ndcg/metrics.json").read_text())["runs"]["a"]
        assert figures["corrected"] == pytest.approx(1)  # People found everything exact.
        assert figures["ndcg"] < 0.9


@pytest.mark.parametrize(
    ("goal", "verdict"), [(0.7, "target still holds"), (0.9, "target no longer holds"), (0.79, "cannot tell")]
)
def test_an_audit_says_whether_the_target_holds(send, review, workdir, goal, verdict):
    rows = graded()
    set_target(workdir, Target(accuracy=goal))
    send("audit.csv", "pick=random", "size=300")
    set_target(workdir, Target(accuracy=0.01))  # The queue's own target counts, not a later one.
    wrong = set(np.random.default_rng(0).permutation(list(rows))[:60])
    fill("audit.csv", lambda row: (other if row["title"] in wrong else str)(rows[row["title"]]["grade"]))
    printed = review("filled=audit.csv")
    assert "The accuracy is 0.800" in printed
    assert verdict in printed


@pytest.mark.parametrize(("kept", "verdict"), [(slice(0, 150), "still holds"), (slice(0, 300, 2), "cannot tell")])
def test_an_audit_may_stop_early_but_not_skip_its_way_to_a_pass(send, review, workdir, kept, verdict):
    rows = graded()
    set_target(workdir, Target(accuracy=0.8))
    send("audit.csv", "pick=random", "size=300")
    write([row | {"label": rows[row["title"]]["grade"]} for row in read("audit.csv")[kept]], "audit.csv")
    assert verdict in review("filled=audit.csv")


def test_a_drop_is_counted_from_the_best_single_stage(send, review, workdir):
    graded()
    set_target(workdir, Target(max_drop=0.05))
    send("audit.csv", "pick=random")
    fill("audit.csv", lambda row: "Exact")
    accuracies = []
    for path in workdir.glob("stages/*/scores.parquet"):
        rows = pq.read_table(path).to_pandas().query("split == 'calibration'")
        accuracies.append((rows.filter(regex=r"\.p\d").to_numpy().argmax(1) == rows["label"]).mean())
    assert f"{max(accuracies) - 0.05:.3f}" in review("filled=audit.csv")


def test_a_pair_that_is_common_in_the_traffic_is_asked_once_and_weighs_more(send, review):
    common = {"query_id": "1", "product_id": "1", "query": "a", "title": "common", "grade": "Exact", "confidence": 0.5}
    rows = graded(queries=20, **{name: [value] * 75 for name, value in common.items()})
    send("audit.csv", "pick=random")
    assert len(read("audit.csv")) == 26
    fill("audit.csv", lambda row: "Related" if row["title"] == "common" else rows[row["title"]]["grade"])
    assert "The accuracy is 0.250" in review("filled=audit.csv")


def test_the_interval_covers_when_a_querys_pairs_err_together():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(30), 10)
    audits = [measure(1.0 * (rng.random(300) < rng.beta(1.6, 0.4, 30)[groups]), groups, 0.8) for _ in range(300)]
    assert 0.87 <= np.mean([audit.accuracy.low <= 0.8 <= audit.accuracy.high for audit in audits]) <= 0.97


@pytest.mark.parametrize("queries", [1, 6])
def test_a_few_right_answers_prove_nothing(queries):
    assert measure(np.ones(6), np.arange(6) % queries, 0.9).holds(0.9) is None


def test_a_file_counts_once_and_a_correction_replaces_its_grade(send, review, workdir):
    graded()
    send("audit.csv", "pick=random", "size=10")
    rows = read("audit.csv")
    write([row | {"label": "Exact"} for row in rows[:6]], "audit.csv")
    shutil.copy("audit.csv", "copy.csv")
    printed = review("filled=[audit.csv,copy.csv]")
    assert "4 pairs have no grade yet" in printed and "Left out copy.csv, a copy of audit.csv" in printed
    assert "0 new, 0 changed" in review("filled=audit.csv")
    write([row | {"label": " close "} for row in rows[5:]], "rest.csv")
    assert "4 new, 1 changed" in review("filled=rest.csv", "rater=audit")
    assert [(row["label"], len(row["ratings"])) for row in returned(workdir)] == [("Exact", 1)] * 5 + [("Close", 1)] * 5


@pytest.mark.parametrize("pick", ["uncertain", "random"])
def test_only_an_audit_joins_the_held_out_rows(send, review, workdir, pick):
    own = own_labels(workdir)
    held_out = own.rows("test")["query"][0].as_py()
    rows = graded(query=[held_out])
    send("queue.csv", f"pick={pick}", "size=300")
    fill("queue.csv", lambda row: "Close")
    review("filled=queue.csv")
    added = with_reviewed(own, Workdir(workdir)).table.slice(len(own.table)).to_pylist()
    splits = dict(zip(rows, assign_splits([row["query"] for row in rows.values()], None), strict=True))
    expected = {title: SPLITS[split] for title, split in splits.items() if pick == "random" or split == 0}
    assert {row["title"]: row["split"] for row in added} == expected
    assert len(added) == len(read("queue.csv"))  # No grade was asked for in vain.
    assert len(added) == len(expected) and {row["label"] for row in added} == {GRADES.index("Close")}


def test_a_stated_split_keeps_uncertain_picks_out_of_training(send, review, workdir):
    graded(queries=20)
    send("queue.csv")
    fill("queue.csv", lambda row: "Close")
    review("filled=queue.csv")
    row = own_labels(workdir).table.slice(0, 1).to_pylist()[0]
    stated = pa.Table.from_pylist([row | {"query": f"NEED {n}", "split": "test"} for n in range(20)])
    assert len(with_reviewed(Labelled(stated, Scale(GRADES)), Workdir(workdir)).table) == 20


def test_an_audit_counts_in_the_next_cascade_but_never_replaces_the_datas_label(send, review, autorel, workdir):
    before = own_labels(workdir).rows("calibration", "test")
    known = before.slice(0, 1).to_pylist()[0]
    graded(query=[known["query"]], title=[known["title"]])
    send("audit.csv", "pick=random", "size=300")
    fill("audit.csv", lambda row: other(GRADES[known["label"]]))
    review("filled=audit.csv")
    printed = autorel("cascade", f"workdir={workdir}", "device=cpu", "router=paper", "force=true")
    assert "Added 299 pairs from review. Left out 1 that are in the data already." in printed
    scored = pq.read_table(workdir / "stages/minilm/scores.parquet")
    assert scored["label"][: len(before)] == before["label"]
    assert 40 < len(scored) - len(before) < 150


def test_label_studio_tasks_go_out_and_annotations_come_back(send, review, refusal, workdir):
    rows = graded()
    send("tasks.json", "size=4")
    tasks, view = json.loads(Path("tasks.json").read_text()), ElementTree.parse("tasks.labelling.xml")
    (predicted,) = tasks[0]["predictions"][0]["result"]
    assert predicted["value"]["choices"] == [rows[tasks[0]["data"]["title"]]["grade"]]
    assert view.find("Choices").get("name") == predicted["from_name"]
    assert view.find("Choices").get("toName") == predicted["to_name"]
    assert [choice.get("value") for choice in view.iter("Choice")] == list(GRADES)
    assert {text.get("value")[1:] for text in view.iter("Text")} <= set(tasks[0]["data"])
    assert "no grades yet" in refusal("review", f"workdir={workdir}", "filled=tasks.json")

    def annotation(grade, cancelled=False):
        return {"result": [predicted | {"value": {"choices": [grade]}}], "was_cancelled": cancelled}

    given = [
        [*map(annotation, ["Exact", "Related", "Close"])],
        [annotation("Exact", True)],
        [],
        [annotation("Related")],
    ]
    export = [task | {"id": 90 - n, "annotations": given[n]} for n, task in enumerate(tasks)]
    Path("export.json").write_text(json.dumps(export[::-1]))
    review("filled=export.json")
    expected = [(tasks[0]["data"]["title"], "Close"), (tasks[3]["data"]["title"], "Related")]
    assert [(row["title"], row["label"]) for row in returned(workdir)] == expected


@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_a_queue_survives_libreoffice(send, review, workdir, tmp_path):
    def convert(target, folder, *files, options=()):
        command = ["soffice", f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}", "--headless", *options]
        subprocess.run([*command, "--convert-to", target, "--outdir", folder, *files], check=True, capture_output=True)

    count = len(AWKWARD)
    rows = graded(count, 1, query=AWKWARD[::-1], title=AWKWARD, product_id=AWKWARD)
    send("text.csv", "pick=random")
    send("book.xlsx", "pick=random")
    Path("unguarded.csv").write_text("title\n=1+1\n")
    # As the import dialog has it at its worst: commas and semicolons both separate, and dates and formulas are read.
    eager = ["--infilter=Text - txt - csv (StarCalc):44/59,34,76,1,,1033,false,true,false,false,false,0,true"]
    convert("xlsx", "opened", "text.csv", "unguarded.csv", options=eager)
    assert openpyxl.load_workbook("opened/unguarded.xlsx").active["A2"].data_type == "f"
    shutil.copy("book.xlsx", "opened")

    labels = {row["review_id"]: GRADES[n % 5] for n, row in enumerate(read("text.csv"))}
    expected = {(row["query"], title, title, row["query_id"]) for title, row in rows.items()}
    for name in ("text", "book"):
        book = openpyxl.load_workbook(f"opened/{name}.xlsx")
        assert all(cell.data_type != "f" for row in book.active for cell in row)
        assert ("007" in [cell.value for cell in book.active["E"]]) == (name == "book")  # The CSV's is mangled.
        for row in book.active.iter_rows(min_row=2):
            row[5].value = labels[row[0].value]
        book.save(f"opened/{name}.xlsx")
    convert("csv:Text - txt - csv (StarCalc):59,34,76", "saved", "opened/text.xlsx")
    convert("xlsx", "saved", "opened/book.xlsx")
    for name in ("saved/text.csv", "saved/book.xlsx"):
        shutil.rmtree(workdir / "reviewed", ignore_errors=True)
        review(f"filled={name}")
        back = returned(workdir)
        assert {row["review_id"]: row["label"] for row in back} == labels
        assert {(row["query"], row["title"], row["product_id"], row["query_id"]) for row in back} == expected


@pytest.mark.parametrize(
    ("grades", "keys"),
    [("0,1,2,3", "0123"), ("1,2,3", "123"), ("-1,0,0.5,1,10", "q0w1e"), ("Bad,Good", [None, None])],
)
def test_a_digit_in_label_studio_gives_the_grade_of_that_number(autorel, grades, keys):
    write([{"query": "sofa", "title": "Red sofa"}], "pairs.csv")
    autorel("review", "input=pairs.csv", "output=tasks.json", f"grades=[{grades}]")
    assert [each.get("hotkey") for each in ElementTree.parse("tasks.labelling.xml").iter("Choice")] == list(keys)


def test_an_edited_labelling_config_is_not_overwritten(refusal, workdir):
    graded()
    Path("tasks.labelling.xml").write_text("<View/>")
    assert "another labelling config" in refusal(
        "review", f"workdir={workdir}", "input=graded.parquet", "output=tasks.json"
    )
    assert Path("tasks.labelling.xml").read_text() == "<View/>"


def test_formulas_in_a_queue_are_guarded_and_counted(send):
    graded(3, 1, title=["=1+1", "a;=2", "-5"])
    assert "Guarded 2 cells" in send("queue.csv", "pick=random")
    assert {row["title"] for row in read("queue.csv")} == {"'=1+1", "a;'=2", "-5"}
    send("exact.csv", "pick=random", "verbatim=true")
    assert {row["title"] for row in read("exact.csv")} == {"=1+1", "a;=2", "-5"}


def test_a_queue_is_never_overwritten(send, refusal, workdir):
    graded()
    send("queue.csv")
    fill("queue.csv", lambda row: "Exact")
    assert "may have filled it in" in refusal(
        "review", f"workdir={workdir}", "input=graded.parquet", "output=queue.csv"
    )
    assert {row["label"] for row in read("queue.csv")} == {"Exact"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: {"label": "Great"}, "-1: 'Great' is not one of the grades"),
        (lambda rows: {"review_id": "r0123456789-1"}, "no queue in"),
        (lambda rows: {"review_id": rows[0]["review_id"] + "99"}, "no queue in"),
        (lambda rows: {"review_id": ""}, "a label with no review_id"),
        (lambda rows: {"title": rows[1]["title"]}, "sorted without the rest"),
    ],
)
def test_a_faulty_file_is_refused_whole(send, refusal, workdir, change, message):
    graded()
    send("queue.csv", "size=5")
    rows = [row | {"label": "Exact"} for row in read("queue.csv")]
    write([*rows[1:], rows[0] | change(rows)], "queue.csv")
    assert message in refusal("review", f"workdir={workdir}", "filled=queue.csv")
    assert not returned(workdir)


def test_ignored_labels_are_left_out(send, review, workdir):
    graded()
    send("queue.csv", "size=5")
    fill("queue.csv", lambda row: "Exact" if row["review_id"].endswith("-2") else "unsure")
    review("filled=queue.csv", "ignore=[Unsure]")
    assert len(returned(workdir)) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs input="),
        ("input=graded.parquet", "needs output="),
        ("input=graded.parquet output=q.txt", "must end in"),
        ("input=graded.parquet output=q.csv pick=best", "pick=best is not valid"),
        ("input=graded.parquet output=q.csv size=0", "size=0 is not valid"),
        ("input=graded.parquet output=q.csv ignore=[a]", "no effect"),
        ("input=graded.parquet output=q.csv encoding=cp1252", "no effect"),
        ("input=graded.parquet output=q.csv columns.product_id=sku", "no effect"),
        ("input=graded.parquet output=q.csv size=300", "'Superb' is not one of the grades"),
        ("input=graded.parquet output=q.csv rater=ann", "no effect"),
        ("input=graded.parquet output=q.xlsx verbatim=true", "no effect"),
        ("input=graded.parquet output=work/reviewed/q.parquet", "keeps reviewed for itself"),
        ("filled=graded.parquet size=5", "no effect"),
        ("filled=graded.parquet", "no column 'review_id'"),
    ],
)
def test_bad_arguments_are_refused(refusal, workdir, arguments, message):
    graded(grade=["Superb" if "Superb" in message else "Exact"] * 300)
    assert message in refusal("review", f"workdir={workdir}", *arguments.split())
    assert not Path("q.csv").exists()


def test_label_studios_config_goes_beside_tasks_whose_url_has_options(monkeypatch):
    monkeypatch.setattr("autorel.tables.files._arrow_place", lambda name: (None, "bucket/tasks.json"))
    assert config_of("s3://bucket/tasks.json?region=x") == "s3://bucket/tasks.labelling.xml?region=x"
