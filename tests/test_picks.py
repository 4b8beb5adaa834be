"""Informative, suspect and disputed picks, and what their grades do to the labels."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import autorel
from autorel.data.grades import Scale
from autorel.data.labels import to_labelled
from autorel.data.pairs import Pairs
from autorel.data.splits import SPLITS, assign_splits
from autorel.errors import AutorelError
from autorel.inference.known_files import KnownFiles
from autorel.queues.agreement import ordinal_alpha
from autorel.queues.grade_store import with_reviewed
from autorel.routing.episodes import LabelledQuery
from autorel.routing.evidence import KnownQuery
from autorel.routing.informative import OpenQuery, most_informative, most_informative_across
from autorel.routing.similarity import QueryPairs
from autorel.routing.suspects import _left_out, unseen_distributions
from autorel.store.workdir import Workdir
from autorel.tables.columns import Columns

SCALE = Scale(("bad", "fair", "good"))
KERNEL = np.array([1.0, 0.3, 0.2, 2.0, 0.4, 0.8])


def catalogue(queries=30):
    """Each query has six products that match it and are good, and six that do not and are bad."""
    return [
        {"query": f"q{query}", "title": f"{word} n{number}", "label": label, "split": SPLITS[query % 3]}
        for query in range(queries)
        for word, label in ((f"q{query}", "good"), ("other", "bad"))
        for number in range(6)
    ]


def keep_labels(rows, without=()):
    """Makes the work directory `work`, with labels and nothing else."""
    labelled = to_labelled(pa.Table.from_pylist(rows), Columns(), SCALE, [], "labels")
    about = {"autorel": json.dumps({"grades": SCALE.names, "generated": False})}
    Path("work").mkdir()
    Path("work/project.json").write_text(json.dumps({"format": 1, "grades": SCALE.names}))
    pq.write_table(labelled.table.drop_columns(list(without)).replace_schema_metadata(about), "work/labels.parquet")
    return labelled


def send(output, *arguments, **keys):
    autorel.review(*arguments, output=output, **{"workdir": "work"} | keys)
    return pq.read_table(output).to_pylist()


def take_back(rows, labels, rater, workdir="work"):
    filled = [{"review_id": row["review_id"], "label": label} for row, label in zip(rows, labels, strict=True)]
    return autorel.review(filled=pa.Table.from_pylist(filled), rater=rater, workdir=workdir)


def pairs_of(rows):
    return [(row["query"], row["title"]) for row in rows]


def in_fit(labelled, rows):
    table = with_reviewed(labelled, Workdir.at("work")).table.to_pylist()
    labels = dict(zip(pairs_of(table), (SCALE.names[row["label"]] for row in table), strict=True))
    return [labels.get(pair) for pair in pairs_of(rows)]


def in_known(rows):
    known = KnownFiles("work", Columns(), [], "utf-8").read(SCALE)
    return [SCALE.names[grade] for grade in known.grades(Pairs(*zip(*pairs_of(rows), strict=True)))]


def open_query(name, size, confidence, known=0):
    titles = [f"{name} n{number}" for number in range(size + known)]
    return OpenQuery(
        QueryPairs(name, titles[:size]), QueryPairs(name, titles[size:]), np.broadcast_to(confidence, size)
    )


def test_a_grade_that_informs_many_pairs_comes_before_a_lone_doubtful_one():
    queries = [open_query("lone", 1, 0.4), open_query("seen", 20, 0.7, known=20), open_query("new", 20, 0.7)]
    queries.append(open_query("other", 18, 0.7))
    assert [query for query, _ in most_informative_across(KERNEL, queries, 2)] == [2, 3]
    assert most_informative_across(None, queries, 1) == [(0, 0)]


@pytest.mark.parametrize("seed", range(3))
def test_fewer_picks_are_the_first_of_more_and_follow_each_query_s_own_order(seed):
    rng = np.random.default_rng(seed)
    queries = [open_query(f"q{size}", size, rng.random(size), known=size % 3) for size in (0, 1, 2, 9, 30, 210)]
    every = most_informative_across(KERNEL, queries, 1000)
    assert len(set(every)) == len(every) == 252
    for count in (1, 7, 100):
        assert most_informative_across(KERNEL, queries, count) == every[:count]
    assert [index for query, index in every if query == 4] == most_informative(KERNEL, *queries[4], 30).tolist()


def test_informative_picks_skip_graded_pairs_and_never_join_held_out_rows():
    labelled = keep_labels(rows := catalogue())
    new = [{"query": f"new {query}", "title": f"thing n{number}"} for query in range(20) for number in range(5)]
    offered = [{"query": row["query"].upper(), "title": row["title"]} for row in rows]
    offered += [{"query": "q0", "title": f"q0 more{number}"} for number in range(5)]
    table = pa.Table.from_pylist([row | {"grade": "fair", "confidence": 0.6} for row in offered + new + new])
    queue = send("first.parquet", table, pick="informative", size=20)
    assert sorted(row["query"] for row in queue) == sorted({row["query"] for row in new})

    take_back(queue, ["good"] * 20, "ann")
    splits = assign_splits([row["query"] for row in queue], None)
    assert set(splits) == {0, 1, 2}
    assert in_fit(labelled, queue) == ["good" if split == 0 else None for split in splits]
    assert in_known(queue) == ["good"] * 20
    rest = send("rest.parquet", table, pick="informative", size=1000)
    assert len(rest) == 85 and not set(pairs_of(rest)) & set(pairs_of(queue))
    take_back(rest, ["good"] * 85, "ann")
    with pytest.raises(AutorelError, match="no pair left"):
        send("none.parquet", table, pick="informative")


@pytest.mark.parametrize("pick", ["informative", "random", "queries"])
def test_a_first_queue_needs_no_cascade_and_no_grades(pick):
    table = pa.Table.from_pylist(catalogue()).select(["query", "title"])
    queue = send("queue.parquet", table, pick=pick, size=4, grades=SCALE.names)
    assert len(queue) == (48 if pick == "queries" else 4)
    assert "cascade has changed" not in str(take_back(queue, ["good"] * len(queue), "ann"))


def test_a_cascade_that_nobody_has_checked_gives_random_pairs_and_no_verdict(unused_port):
    judge = {"preset": "prompted", "url": f"http://127.0.0.1:{unused_port}/v1", "model": "m"}
    autorel.fit("none", grades=SCALE.names, stage=judge | {"price_input": 1, "price_output": 1}, workdir="work")
    table = pa.Table.from_pylist([row | {"grade": "good", "confidence": None} for row in catalogue()])
    queue = send("queue.parquet", table, size=100, grades=SCALE.names)
    assert "grade" not in queue[0] and set(assign_splits([row["query"] for row in queue], None)) == {0, 1, 2}
    audit = send("audit.parquet", table, pick="random", size=40)
    summary = str(take_back(audit, ["good", "bad"] * 20, "ann"))
    assert "The accuracy is 0.500" in summary and "holds" not in summary


def test_leaving_each_out_equals_conditioning_on_the_others():
    rng = np.random.default_rng(0)
    words = ["red", "oak", "desk", "lamp", "chair"]
    pairs = QueryPairs("oak desk", [f"{' '.join(rng.choice(words, 3))} n{number}" for number in range(12)])
    grades = np.eye(3)[rng.integers(3, size=12)]
    features, _ = _left_out(KERNEL, pairs, grades)
    for row in range(12):
        others = np.delete(np.arange(12), row)
        evidence = KnownQuery(KERNEL, pairs.take(others), grades[others]).evidence(pairs.take(np.array([row])))
        np.testing.assert_allclose(features[row, :, 1], evidence[0, :, 0], atol=1e-9)


def test_a_prediction_never_sees_its_label_and_uses_held_out_scores():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=160)
    scores = np.where(np.arange(160)[:, None] < 100, 0.1 + 0.7 * np.eye(3)[labels], np.nan)[None]

    def predicted(labels):
        pairs, rows = QueryPairs("q", ["a", "b", "c", "d"]), np.arange(160).reshape(40, 4)
        queries = [LabelledQuery(pairs, np.eye(3)[labels[own]], own) for own in rows]
        return unseen_distributions(queries, scores, np.random.default_rng(1))

    before = predicted(labels)
    right = before.argmax(1) == labels
    assert right[:100].all() and right[100:].mean() < 0.55
    for row in (3, 150):
        changed = np.where(np.arange(160) == row, (labels + 1) % 3, labels)
        np.testing.assert_allclose(predicted(changed)[row], before[row], atol=1e-6)


def test_suspects_are_found_and_corrected_but_held_out_rows_keep_their_measure():
    rows = catalogue()
    wrong = [rows[12 * query] for query in range(6)]
    for row in wrong:
        row["label"] = "bad"
    labelled = keep_labels(rows)
    queue = send("queue.parquet", pick="suspect", size=6)
    assert sorted(pairs_of(queue)) == pairs_of(wrong)
    assert list(queue[0]) == ["review_id", "query", "title", "label"] and not queue[0]["label"]

    assert "changed 6 of these 6" in str(take_back(queue, ["good"] * 6, "ann"))
    assert in_fit(labelled, wrong) == ["good", "bad", "bad"] * 2
    assert in_known(wrong) == ["good"] * 6
    targets = with_reviewed(labelled, Workdir.at("work")).targets(np.arange(0, 72, 12))
    assert targets.tolist() == [[0, 0, 1]] * 6
    assert not set(pairs_of(send("more.parquet", pick="suspect", size=1000))) & set(pairs_of(wrong))

    # Nor can a held-out suspect change its label by way of a dispute.
    take_back(queue, ["fair"] * 6, "bo")
    take_back(send("disputes.parquet", pick="disputed"), ["good"] * 6, "cy")
    assert in_fit(labelled, wrong) == ["good", "bad", "bad"] * 2
    assert in_fit(replace(labelled, pooled=True), wrong) == ["bad"] * 6


def test_a_correction_retrains_the_stage_and_leaves_its_held_out_labels(workdir):
    home = Workdir(workdir)
    stage, labels = home.stage("minilm2").info.fingerprint, home.held_out(home.cascade()).labels
    queue = send("queue.parquet", pick="suspect", size=60, workdir=workdir)
    assert set(pairs_of(queue)) & set(pairs_of(home.held_out(home.cascade()).table.to_pylist()))
    take_back(queue, [home.cascade().grades[-1]] * 60, "ann", workdir)
    autorel.fit(workdir=workdir, stages=["minilm2"], device="cpu", force=True, thresholds="sweep")
    assert home.stage("minilm2").info.fingerprint != stage
    assert home.held_out(home.cascade()).labels.tolist() == labels.tolist()


def test_alpha_matches_the_krippendorff_package():
    """Four raters with gaps. The value is that of `krippendorff.alpha(…, level_of_measurement="ordinal")`."""
    raters = ["123321412...", "1233224125.3", ".3332342251.", "12332441251."]
    votes = np.array([[unit.count(grade) for grade in "12345"] for unit in zip(*raters, strict=True)])
    assert ordinal_alpha(votes[votes.sum(1) > 1]) == pytest.approx(0.8153875037548814)
    assert ordinal_alpha(np.array([[2, 0], [3, 0]])) is None


def test_raters_disputes_are_reported_queued_and_settled():
    from sklearn.metrics import accuracy_score

    labelled = keep_labels(catalogue())
    table = pa.Table.from_pylist([{"query": "q2", "title": f"new n{number}"} for number in range(4)])
    queue, ann, bo = send("queue.parquet", table), ["bad", "bad", "good", "fair"], ["fair", "good", "good", "fair"]
    assert take_back(queue, ann, "ann")["agreement"][0]["pairs"] == 0
    result = take_back(queue, bo, "bo")
    assert result["agreement"][0]["share"] == accuracy_score(ann, bo)
    assert "agree 50.0% of the time" in str(result) and "On 2 pairs no grade has a majority" in str(result)
    assert in_fit(labelled, queue) == ["bad", "bad", "good", "fair"]
    assert autorel.review(filled=result["files"], workdir="work") == result  # Stored grades are no further rater's.

    disputed = send("disputes.parquet", pick="disputed")
    assert pairs_of(disputed) == pairs_of(queue)[1::-1]
    take_back(disputed, ["good", "good"], "cy")
    assert in_fit(labelled, queue) == in_known(queue) == ["good", "good", "good", "fair"]
    with pytest.raises(AutorelError, match="no disputed label"):
        send("none.parquet", pick="disputed")
    by_rater = take_back(queue, ann, "dee")["agreement"][0]["by_rater"]
    assert by_rater == {"ann": 0.75, "bo": 0.5, "dee": 0.75}


@pytest.mark.parametrize("without", [(), ("target",)], ids=["now", "format 1"])
def test_disputes_in_labelled_data_are_settled_in_every_split(without):
    rows = catalogue()
    tie, three_ways, majority = rows[24], rows[0], rows[12]
    more = [(tie, "bad"), (three_ways, "bad"), (three_ways, "fair"), (majority, "good"), (majority, "bad")]
    labelled = keep_labels(rows + [row | {"label": label} for row, label in more], without)
    queue = send("queue.parquet", pick="disputed")
    assert sorted(pairs_of(queue)) == pairs_of([three_ways, tie])
    assert in_fit(labelled, [tie, three_ways]) == ["bad", "fair"]
    take_back(queue, ["good", "good"], "cy")
    assert in_fit(labelled, queue) == in_known(queue) == ["good", "good"]


def test_picks_of_labels_say_what_they_lack():
    with pytest.raises(AutorelError, match="holds no labels"):
        send("queue.parquet", pick="suspect")
    keep_labels(catalogue(3))
    with pytest.raises(AutorelError, match="10 queries or more"):
        send("queue.parquet", pick="suspect")
    with pytest.raises(AutorelError, match="input would have no effect with pick=suspect"):
        send("queue.parquet", "work/labels.parquet", pick="suspect")


def test_a_pair_that_only_a_model_labelled_can_go_to_people():
    rows = [row for row in catalogue() if row["split"] == "train"]
    labelled = keep_labels(catalogue())
    by_model = pa.array(np.array(labelled.table["query"].to_pylist()) == "q0")
    stored = pq.read_table("work/labels.parquet")
    pq.write_table(stored.append_column("by_model", by_model), "work/labels.parquet")
    table = pa.Table.from_pylist([row | {"grade": "fair", "confidence": 0.6} for row in rows]).drop_columns("label")
    for pick in ("uncertain", "informative"):
        assert sorted(pairs_of(send(f"{pick}.parquet", table, pick=pick))) == sorted(pairs_of(rows[:12]))


def test_an_audit_of_decisive_pairs_knows_the_grades_that_fit_would_use():
    labelled = keep_labels(catalogue())
    rows = [{"query": "lamp", "title": title, "score": score} for score, title in enumerate("abc")]
    for seed, (majority, minority) in enumerate(("ab", "ba")):
        queue = send(f"{seed}.parquet", pa.Table.from_pylist(rows[: 2 + seed]), pick="random")
        by_title = {row["title"]: row for row in queue}
        take_back([by_title[majority], by_title[minority]], ["good", "bad"], "ann")
        take_back([by_title[majority]], ["good"], "bo")
    assert in_fit(labelled, rows[:2]) == ["good", "good"]
    send("audit.parquet", runs=pa.Table.from_pylist(rows))
    plan = pq.read_table(next(Path("work/queues/plans").iterdir())).to_pylist()
    assert {row["title"]: row["known"] for row in plan} == {"a": 2, "b": 2, "c": -1}


def test_uncertain_pairs_are_no_audit():
    keep_labels(catalogue())
    rows = [{"query": f"new {number}", "title": "lamp", "score": 1} for number in range(100)]
    graded = pa.Table.from_pylist([row | {"grade": "good", "confidence": n / 100} for n, row in enumerate(rows)])
    queue = send("hard.parquet", graded, size=30)
    (filled,) = take_back(queue, ["bad"] * 30, "ann")["files"]
    with pytest.raises(AutorelError, match="not drawn at random"):
        autorel.compare(runs=pa.Table.from_pylist(rows), labels=graded, human=filled, k=1, workdir="work")
