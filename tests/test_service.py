"""The HTTP API, on real servers."""
# ruff: noqa: F811

import json
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import cohere
import httpx
import jsonschema
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema
from msgspec import structs
from prometheus_client.parser import text_string_to_metric_families
from service import started
from serving import demo_rows, serve  # noqa: F401
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from test_known import informed  # noqa: F401
from test_prompted_remote import mock  # noqa: F401

import autorel
from autorel.data.demo import GRADES
from autorel.service import batcher, spending
from autorel.service.access import Access
from autorel.store import documents
from autorel.store.workdir import Workdir
from autorel.tables.columns import Columns

PAIR = {"query": "red sofa", "title": "Crimson couch"}
TOKEN = "a-token-of-twenty-five-26"


def records(frame, *columns):
    return frame[["query", "title", *columns]].to_dict("records")


def graded(client, pairs, **keys):
    return client.post("/v1/grade", json={"pairs": pairs, **keys}).raise_for_status().json()


def annotated(workdir, frame, **keys):
    result = autorel.annotate(frame[["query", "title"]], workdir=workdir, **keys)
    return json.loads(result.drop(columns=["query", "title"]).to_json(orient="records", double_precision=15))


def same(results, expected):
    return results == [pytest.approx(each, abs=1e-5) for each in expected]


def metric(client, name, **labels):
    samples = [
        each for family in text_string_to_metric_families(client.get("/metrics").text) for each in family.samples
    ]
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def gate(monkeypatch):
    """Holds the cascade at its first batch until ``open`` is set."""

    def held(*arguments):
        held.entered.set()
        assert held.open.wait(120)
        return answer_pairs(*arguments)

    answer_pairs, held.entered, held.open = batcher.answer_pairs, threading.Event(), threading.Event()
    monkeypatch.setattr(batcher, "answer_pairs", held)
    yield held
    held.open.set()


def test_answers_equal_annotates(serve, fitted):
    rows, client = demo_rows(6), serve(fitted)
    reply = graded(client, records(rows))
    assert same(reply["results"], annotated(fitted, rows))
    assert {result["stage"] for result in reply["results"]} == {"minilm2", "minilm"}
    assert reply["cascade"] == Workdir(fitted).cascade().fingerprint
    health = client.get("/health").json()
    assert health == {"status": "ok", "cascade": reply["cascade"], "grades": list(GRADES), "checked": True}


def test_known_grades_inform_as_they_do_in_annotate(serve, informed):
    rows, client = demo_rows(6), serve(informed)
    known, keys = rows[::3], {"probabilities": True, "min_confidence": 0.6, "decide": "balanced"}
    results = graded(client, records(rows), known=records(known, "label"), **keys)["results"]
    assert same(results, annotated(informed, rows, known=known, **keys))
    assert not same(results[1::3], graded(client, records(rows), **keys)["results"][1::3])
    assert [(each["grade"], each["stage"]) for each in results[::3]] == [(label, "human") for label in known["label"]]
    assert same(graded(serve(informed, known=known), records(rows), **keys)["results"], results)


def test_pairs_may_use_the_columns_that_were_fitted(serve, informed):
    workdir, rows = Workdir(shutil.copytree(informed, Path("work"))), demo_rows(2)
    documents.save(
        structs.replace(workdir.state(), columns=Columns("term", ["brand", "name"], "mark")), workdir.project
    )
    own = pd.DataFrame({"term": rows["query"], "brand": "Acme", "name": rows["title"], "mark": rows["label"]})
    results = graded(serve("work"), own.to_dict("records"), known=own[::4].to_dict("records"))["results"]
    expected = autorel.annotate(own, workdir="work", known=own[::4])[["grade", "confidence", "stage"]]
    assert same(results, expected.to_dict("records"))


def test_a_pair_without_text_gets_a_reason_and_the_others_their_grades(serve, fitted):
    first, second = graded(serve(fitted), [PAIR | {"title": None}, {"Query": "red  sofa", "TITLE": 7}])["results"]
    assert first == {"grade": None, "confidence": None, "stage": None, "reason": "no title"}
    assert second["grade"] in GRADES and "reason" not in second


def test_a_lone_client_never_waits_for_others(serve, fitted, monkeypatch):
    monkeypatch.setattr(batcher, "GATHER_SECONDS", 3600)
    client = serve(fitted)
    for record in records(demo_rows(1)):
        assert len(graded(client, [record])["results"]) == 1


def test_waiting_requests_share_a_batch_but_never_their_known_grades(serve, informed, gate):
    rows, client = demo_rows(8), serve(informed)
    parts = [part for _, part in rows.groupby("query")]
    bodies = [{"pairs": records(part)} for part in parts]
    bodies[1]["known"] = records(parts[1][:2], "label")
    bodies[4]["probabilities"] = bodies[5]["probabilities"] = True
    bodies[6]["min_confidence"] = 0.7
    bodies.append({"pairs": records(parts[1])})
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies, sent = [], 0
        for body in bodies:
            replies.append(pool.submit(graded, client, **body))
            sent += len(body["pairs"])
            wait_until(lambda: gate.entered.is_set() and metric(client, "autorel_waiting_pairs") == sent)  # noqa: B023
        gate.open.set()
    assert metric(client, "autorel_batch_pairs_count") == 3  # The first, the next seven, and the one that differs.
    assert metric(client, "autorel_pairs_total", stage="human") == 2
    for body, reply in zip(bodies, replies, strict=True):
        assert same(reply.result()["results"], graded(client, **body)["results"])


def test_limits_refuse_at_once(serve, fitted, gate):
    client = serve(fitted, max_bytes=1000, max_pairs=3, max_waiting=4)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(graded, client, [PAIR] * 3)
        assert gate.entered.wait(120)
        busy = client.post("/v1/grade", json={"pairs": [PAIR] * 2})
        assert (busy.status_code, busy.headers["Retry-After"]) == (429, "1")
        assert client.post("/v1/grade", json={"pairs": [PAIR] * 4}).status_code == 422
        assert client.post("/rerank", json={"query": "a", "documents": ["b"] * 4}).status_code == 422
        assert client.post("/v1/grade", content=b" " * 1001).status_code == 413
        assert client.post("/v1/grade", content=iter([b" " * 600] * 2)).status_code == 413
        gate.open.set()
    assert len(first.result()["results"]) == len(graded(client, [PAIR] * 3)["results"]) == 3
    assert metric(client, "autorel_requests_total", route="/v1/grade", status="413") == 2


def test_a_bad_body_is_told_its_fault(serve, fitted):
    client = serve(fitted)
    faults = {
        b"": "truncated",
        b'{"pairs": [{"query": "a"}]}': "pairs[0] has no 'title'",
        b'{"pairs": [], "probabilites": true}': "probabilites",
        b'{"pairs": [{"query": "\\ud800", "title": "a"}]}': "surrogate",
        b'{"pairs": [{"query": "\xff", "title": "a"}]}': "UTF-8",
        b'{"pairs": [{"query": ' + b"[" * 100_000: "nested too deeply",
        json.dumps({"pairs": [], "known": [PAIR | {"label": "Great"}]}).encode(): "known[0]: 'Great' is not one of",
    }
    for body, fault in faults.items():
        reply = client.post("/v1/grade", content=body)
        assert reply.status_code == 422 and fault in reply.json()["detail"]


@pytest.mark.parametrize("path", ["/v1/grade", "/v1/rerank"])
def test_requests_generated_from_the_schema_get_the_replies_that_it_describes(serve, fitted, path):
    client = serve(fitted)
    schema = client.get("/openapi.json").json()
    operation = schema["paths"][path]["post"]

    def schema_of(part):
        return part["content"]["application/json"]["schema"] | {"components": schema["components"]}

    @settings(max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.one_of(from_schema(schema_of(operation["requestBody"])), from_schema({"type": "object"})))
    def check(body):
        reply = client.post(path, content=json.dumps(body))
        assert reply.status_code in (200, 422)
        jsonschema.validate(reply.json(), schema_of(operation["responses"][str(reply.status_code)]))

    check()
    assert metric(client, "autorel_requests_total", route=path, status="200")


def test_coheres_own_clients_get_documents_in_order_of_expected_grade(serve, fitted):
    client, rows = serve(fitted), demo_rows(1)
    query, titles = rows["query"][0], list(rows["title"])
    expected = pd.DataFrame(annotated(fitted, rows, probabilities=True))["expected_grade"] / (len(GRADES) - 1)
    best = expected.sort_values(ascending=False, kind="stable")[:3]
    options = {"api_key": "unused", "base_url": str(client.base_url), "httpx_client": client}
    objects = [{"name": title, "sku": "1"} for title in titles]
    for reply in (
        cohere.ClientV2(**options).rerank(model="any", query=query, documents=titles, top_n=3),
        cohere.Client(**options).rerank(query=query, documents=objects, rank_fields=["name"], top_n=3),
    ):
        assert [result.index for result in reply.results] == list(best.index)
        assert [result.relevance_score for result in reply.results] == pytest.approx(list(best), abs=1e-5)

    # vLLM's top_n=0 means all, and Jina's documents may be objects.
    body = {"query": query, "documents": ["", {"text": titles[0]}], "top_n": 0}
    reply = client.post("/rerank", json=body).json()
    assert set(reply) == {"id", "model", "usage", "results"}
    assert [result["document"] for result in reply["results"]] == [{"text": titles[0]}, {"text": ""}]
    assert reply["results"][1]["reason"] == "no title"
    assert "document" not in client.post("/rerank", json=body | {"return_documents": False}).json()["results"][0]


def test_a_new_cascade_is_taken_up_and_a_damaged_one_is_not(serve, workdir, gate):
    client, rows = serve(workdir), demo_rows(3)
    before, old = annotated(workdir, rows), client.get("/health").json()["cascade"]
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(graded, client, records(rows))
        assert gate.entered.wait(120)
        autorel.cascade(workdir=workdir, stages=["minilm2"], costs=[1], thresholds="sweep", force=True)
        new = Workdir(workdir).cascade().fingerprint
        wait_until(lambda: client.get("/health").json()["cascade"] == new != old)
        gate.open.set()
    assert in_flight.result()["cascade"] == old and same(in_flight.result()["results"], before)
    after = annotated(workdir, rows)
    assert not same(after, before)

    (workdir / "cascade.json").write_text("{")
    wait_until(lambda: client.get("/health").json()["status"] == "stale")
    reply = graded(client, records(rows))
    assert reply["cascade"] == new and same(reply["results"], after)


def test_sigterm_finishes_the_request_in_flight_and_nothing_imports_torch(fitted):
    program = "import sys; sys.modules['torch'] = None; from autorel.cli import main; main()"
    with started(sys.executable, "-c", program, "serve", f"workdir={fitted}", "port=0") as (process, url):
        address, body = ("127.0.0.1", httpx.URL(url).port), json.dumps({"pairs": [PAIR]}).encode()

        def refuses():
            with socket.socket() as probe:
                return probe.connect_ex(address) != 0

        with socket.create_connection(address) as connection:
            head = f"POST /v1/grade HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\nExpect: 100-continue"
            connection.sendall(f"{head}\r\n\r\n".encode())
            assert b"100 Continue" in connection.recv(1000)
            process.send_signal(signal.SIGTERM)
            wait_until(refuses)
            connection.sendall(body)
            reply = connection.makefile("rb").read()
        assert reply.startswith(b"HTTP/1.1 200") and b'"confidence"' in reply
        assert process.wait() == 128 + signal.SIGTERM


def test_foreign_hosts_and_origins_are_refused(serve, fitted):
    client = serve(fitted)
    own = str(client.base_url)
    for headers, status in [
        ({"Host": "localhost:1234"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": own}, 200),
        ({"Host": "shop.example"}, 403),
        ({"Host": "127.0.0.1.shop.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://shop.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ]:
        assert client.post("/v1/grade", json={"pairs": []}, headers=headers).status_code == status, headers
        assert client.get("/", headers=headers).status_code == status


def test_another_address_needs_a_token(refusal, fitted, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It must refuse before it listens."))
    monkeypatch.delenv("AUTOREL_TOKEN", raising=False)
    for key in ("host=0.0.0.0", "host=::", "host=shop.example", "proxy_hosts=[shop.example]"):
        assert "AUTOREL_TOKEN" in refusal("serve", f"workdir={fitted}", key)
    monkeypatch.setenv("AUTOREL_TOKEN", "short")
    assert "16 characters" in refusal("serve", f"workdir={fitted}", "host=0.0.0.0")

    access = Access("0.0.0.0", TOKEN)
    access.check("/v1/grade", Headers({"host": "shop.example", "authorization": f"Bearer {TOKEN}"}))
    with pytest.raises(HTTPException, match="401"):
        access.check("/v1/grade", Headers({"host": "localhost"}))


def test_a_token_guards_all_but_health(serve, fitted, monkeypatch):
    monkeypatch.setenv("AUTOREL_TOKEN", TOKEN)
    client = serve(fitted, proxy_hosts=["grades.example"])
    assert client.get("/health").status_code == 200
    for path in ("/", "/queues", "/metrics", "/docs", "/openapi.json", "/reports/report/report.html"):
        for wrong in ("", f"Bearer {TOKEN}x", "Basic !", f"Other {TOKEN}"):
            assert client.get(path, headers={"Authorization": wrong}).status_code == 401
        assert client.get(path, auth=("anyone", TOKEN)).status_code == 200
    proxied = {"Authorization": f"Bearer {TOKEN}", "Host": "grades.example", "Origin": "https://grades.example"}
    assert client.post("/v1/grade", json={"pairs": []}, headers=proxied).status_code == 200


def test_a_taken_port_and_an_empty_folder_are_named(serve, refusal, fitted):
    assert "Choose another host= or port=" in refusal(
        "serve", f"workdir={fitted}", f"port={serve(fitted).base_url.port}"
    )
    assert "has no cascade" in refusal("serve", "port=0")


def test_a_paid_stages_cap_is_for_a_period_and_outlasts_a_restart(serve, mock, monkeypatch):
    stage = {"preset": "prompted", "url": mock.url, "price_input": 2, "price_output": 10}
    autorel.fit("none", workdir="paid", grades=list(GRADES), stage=stage)
    monkeypatch.setattr(spending, "now", lambda: datetime(2030, 1, 31, 23, 59, tzinfo=UTC))

    def ask(client, number):
        return client.post("/v1/grade", json={"pairs": [PAIR | {"title": f"couch {number}"}]})

    client = serve("paid", max_dollars=0.005)
    replies = [ask(client, number) for number in range(20)]
    assert (replies[0].status_code, replies[-1].status_code, replies[-1].headers["Retry-After"]) == (200, 429, "61")
    spent = len(mock.seen) * (200 * 2 + 10) / 1e6
    assert 0 < spent <= 0.005 and metric(client, "autorel_spent_dollars") == pytest.approx(spent)
    assert ask(client, 0).status_code == 200  # It is paid for.
    with pytest.raises(autorel.AutorelError, match="serving a paid stage"):
        serve("paid")
    client.stop()

    client = serve("paid", max_dollars=0.005)
    assert ask(client, 19).status_code == 429
    monkeypatch.setattr(spending, "now", lambda: datetime(2030, 2, 1, tzinfo=UTC))
    assert ask(client, 19).status_code == 200
    mock.respond = 400, {"error": {"message": "Refused."}}
    assert "failed" in ask(client, 20).json()["results"][0]["reason"]
    assert client.post("/rerank", json={"query": "sofa", "documents": ["couch"]}).status_code == 503


def test_a_cascade_that_no_grades_have_checked_says_so(serve, mock):
    stage = {"preset": "prompted", "url": mock.url, "price_input": 2, "price_output": 10}
    autorel.fit("none", workdir="new", grades=list(GRADES), stage=stage)
    client = serve("new", input=demo_rows(1))
    assert client.post("/v1/grade", json={"pairs": [PAIR], "probabilities": True}).status_code == 422 and not mock.seen
    assert graded(client, [PAIR])["results"] == [
        {"grade": GRADES[2], "confidence": None, "stage": "prompted", "checked": False}
    ]
    assert client.post("/rerank", json={"query": "a", "documents": ["b"]}).json()["results"][0][
        "relevance_score"
    ] == pytest.approx(0.5, abs=0.01)
    assert client.get("/queues").json()["queues"][0]["blind"]


def test_one_requests_error_spares_the_rest_of_its_batch(serve, fitted, gate, monkeypatch):
    def failing(labeller, pairs, known):
        if "bad" in pairs.titles:
            raise autorel.AutorelError("The stage is down.")
        return gate(labeller, pairs, known)

    monkeypatch.setattr(batcher, "answer_pairs", failing)
    client = serve(fitted)
    with ThreadPoolExecutor() as pool:
        replies = []
        for title in ("first", "bad", "good"):
            replies.append(pool.submit(client.post, "/v1/grade", json={"pairs": [PAIR | {"title": title}]}))
            wait_until(lambda: gate.entered.is_set() and metric(client, "autorel_waiting_pairs") == len(replies))
        gate.open.set()
    assert [reply.result().status_code for reply in replies] == [200, 503, 200]
    assert metric(client, "autorel_waiting_pairs") == 0


@pytest.mark.parametrize(
    ("period", "start", "end"),
    [
        ("hour", "2031-12-31T23", "2032-01-01"),
        ("day", "2031-12-31", "2032-01-01"),
        ("month", "2031-12-01", "2032-01-01"),
    ],
)
def test_periods_follow_the_calendar(period, start, end):
    moment = datetime(2031, 12, 31, 23, 30)
    assert spending.period_around(moment, period) == (datetime.fromisoformat(start), datetime.fromisoformat(end))
