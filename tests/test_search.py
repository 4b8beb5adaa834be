"""``search`` against a small server that can be told to misbehave."""

import base64
import csv
import json
import logging
import shutil
import signal
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

import autorel as package
from autorel import retries
from autorel.qrels.engines import syntax
from autorel.qrels.engines.template import Template, fill_url

TEMPLATE = {"query": {"match": {"title": "{{query}}"}}}
QUERIES = [f"query {number}" for number in range(30)]
SECRET = 'ann:s3/cr"et+&'


def ranking(query):
    hits = [{"_id": f"{query}/{n}", "_score": 9.5 - n, "_source": {"title": f"{query} title {n}"}} for n in range(3)]
    return {"timed_out": False, "_shards": {"total": 2, "successful": 2, "failed": 0}, "hits": {"hits": hits}}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        engine, body = self.server.engine, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        engine.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        if engine.whole and (reply := engine.whole(engine.requests[-1])):
            return self.reply(*reply)
        lines = body.splitlines()[1::2] if "_msearch" in self.path else [body]
        queries = [json.loads(line)["query"]["match"]["title"] for line in lines]
        engine.asked += queries
        replies = list(map(engine.answer, queries))
        if "_msearch" in self.path:
            return self.reply(200, {"responses": replies})
        self.reply(replies[0].get("status", 200), replies[0])

    do_GET = do_POST

    def reply(self, status, content, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content), "Set-Cookie": "seen=1"} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def engine(monkeypatch):
    """``answer`` gives one query's reply. ``whole`` can answer a request instead, with a status, body and headers."""
    monkeypatch.setattr(retries, "BACKOFF_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.engine = SimpleNamespace(server=server, url=url, requests=[], asked=[], answer=ranking, whole=None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.engine
        server.shutdown()


@pytest.fixture
def search(engine):
    def run(queries=QUERIES, **keys):
        preset = {} if keys.get("service") == "http" else {"index": "shop", "template": TEMPLATE}
        queries = pa.table({"query": queries}) if isinstance(queries, list) else queries
        return package.search(queries, **{"url": engine.url} | preset | keys)

    return run


def failure(search, *arguments, **keys):
    with pytest.raises(package.AutorelError) as raised:
        search(*arguments, **keys)
    return str(raised.value)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(["{{query}}", "{{k}}", '"', "\\", "\\g<0>", "..", "%2F"]) | st.text()).map("".join))
def test_any_query_stays_text_in_json_and_in_a_url(query):
    template = Template({"a": ["{{query}}", {"b": '"{{ query }}" {{k}}'}], "size": "{{k}}", "c": None}, 7, syntax.plain)
    assert json.loads(template.fill(query)) == {"a": [query, {"b": f'"{query}" 7'}], "size": 7, "c": None}
    url = urlsplit(fill_url("http://shop.test/find/{{query}}/all?q={{query}}&n={{k}}", query, 7))
    assert list(map(unquote, url.path.split("/"))) == ["", "find", query, "all"]
    assert parse_qs(url.query, keep_blank_values=True) == {"q": [query], "n": ["7"]}


def test_the_command_writes_a_guarded_run_with_each_query_once(engine, autorel):
    engine.answer = lambda query: {"hits": {"hits": []}} if query == "none" else ranking(query)
    Path("q.csv").write_text("query_id,query,label\n007,=1+1,2\n007,=1+1,0\n8,none,1\n9,=1+1,1\n")
    Path("t.json").write_text(json.dumps(TEMPLATE), "utf-8-sig")
    keys = ("search", f"url={engine.url}", "index=shop", "template=t.json", "queries=q.csv", "k=1", "output=run.csv")
    assert "Queries with no results: 1." in autorel(*keys)
    assert sorted(engine.asked) == ["=1+1", "none"]
    with Path("run.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["query_id", "query", "product_id", "rank", "score", "title"],
            ["007", "'=1+1", "'=1+1/0", "1", "9.5", "'=1+1 title 0"],
            ["8", "none", "", "", "", ""],
            ["9", "'=1+1", "'=1+1/0", "1", "9.5", "'=1+1 title 0"],
        ]
    autorel(*keys, "verbatim=true")
    assert "'" not in Path("run.csv").read_text()
    assert sorted(path.name for path in Path().iterdir()) == ["q.csv", "run.csv", "t.json"]


def test_a_shops_own_api(engine, search):
    product = {"sku": 7, "name": {"en": "Sofa"}, "a.b": {"c": 1}, "offers": [{"price": 1.5}, {"price": 2}], "size": 3}
    engine.whole = lambda _: (200, {"data": {"items": [product, {"sku": "x", "size": "XL"}, {"sku": "beyond k"}]}})
    fields, queries = ["title=name.en", "a.b.c", "offers.price", "size"], ["a&b=c #d/é+", ".."]
    keys = {"service": "http", "hits": "data.items", "id": "sku", "fields": fields, "k": 2, "concurrency": 1}
    run = search(queries, **keys, url=engine.url + "/{{query}}?q={{query}}&n={{k}}", headers=["X-Store: uk"])
    assert [list(row.values())[1:] for row in run.tables["run"].to_pylist()[:2]] == [
        ["7", 1, -1, "Sofa", 1, "1.5, 2", "3"],
        ["x", 2, -2, None, None, None, "XL"],
    ]
    for query, request in zip(queries, engine.requests, strict=True):
        url = urlsplit(request.path)
        assert (unquote(url.path), parse_qs(url.query)) == (f"/{query}", {"q": [query], "n": ["2"]})
        assert (request.headers["X-Store"], request.headers["Cookie"]) == ("uk", None)

    engine.whole = lambda _: (200, [3, 1, 2])
    run = search(["a"], service="http", template={"text": "{{query}}", "n": "{{k}}"}, hits=".", fields=[]).tables["run"]
    assert run["product_id"].to_pylist() == ["3", "1", "2"]
    assert json.loads(engine.requests[-1].body) == {"text": "a", "n": 10}


@pytest.mark.parametrize("batch", [1, 20])
@pytest.mark.parametrize(
    ("change", "message", "tries"),
    [
        ({"timed_out": True}, "timed_out", 3),
        ({"_shards": {"total": 2, "successful": 1, "failed": 1}}, "_shards.failed", 3),
        ({"_shards": {"total": 2, "successful": 1, "failed": 0}}, "1 of 2 shards", 3),
        ({"_clusters": {"total": 2, "successful": 1, "skipped": 1}}, "_clusters.skipped", 3),
        ({"degraded": True}, "degraded", 3),
        ({"terminated_early": True}, "terminated_early", 1),
        ({"status": 429, "error": {"reason": "queue is full"}}, "429 queue is full", 3),
        ({"status": 400, "error": {"root_cause": [{"reason": "too many clauses"}]}}, "400 too many clauses", 1),
        ({"hits": None}, "no list at 'hits.hits'", 1),
        ({"hits": {"hits": [{"_id": "a"}, {"_id": "a"}]}}, "the same _id", 1),
        ({"hits": {"hits": [{"_score": 1}]}}, "no single '_id'", 1),
    ],
)
def test_a_bad_reply_is_an_error_that_names_its_query(engine, search, batch, change, message, tries):
    engine.answer = lambda query: ranking(query) | (change if query == "query 7" else {})
    said = failure(search, batch=batch, retries=2, partial=["degraded"], output="run.csv")
    assert message in said and "'query 7'" in said
    assert engine.asked.count("query 7") == tries
    assert not Path("run.csv").exists()


def test_passing_faults_are_retried(engine, search, monkeypatch):
    expected, pauses = search().tables["run"], []
    monkeypatch.setattr(retries.Retries, "pause", lambda _, seconds: pauses.append(seconds))
    faults = [
        (503, b"<html>"),
        (429, {}, {"Retry-After": "7"}),
        (200, b"{", {"Content-Length": 9, "Connection": "close"}),
    ]
    engine.asked, engine.whole = [], lambda _: faults and faults.pop()
    engine.answer = lambda query: ranking(query) | {"timed_out": query == "query 3" and engine.asked.count(query) == 1}
    assert search(concurrency=1).tables["run"] == expected
    assert sorted(engine.asked) == sorted([*QUERIES, "query 3"])
    assert 7 in pauses


def test_an_engine_that_hangs_or_is_down(engine, search, unused_port):
    release = threading.Event()
    engine.whole = lambda _: release.wait() and None
    assert "timeout=0.05" in failure(search, ["a"], timeout=0.05, retries=0)
    release.set()
    assert "cannot be reached" in failure(search, url=f"http://127.0.0.1:{unused_port}", output="run.csv")
    assert not list(Path().iterdir())


def test_concurrency_is_reached_and_never_passed(engine, search):
    together, slots = threading.Barrier(3, timeout=60), threading.BoundedSemaphore(3)

    def whole(_):
        if not slots.acquire(blocking=False):
            return 400, "too many at once"
        together.wait()
        slots.release()

    engine.whole = whole
    assert search(concurrency=3, batch=5)["results"] == 90
    assert {request.path for request in engine.requests} == {"/shop/_msearch?max_concurrent_searches=1"}


def test_a_stopped_search_resumes_and_never_mixes_templates(engine, search):
    expected, keys = search().tables["run"], {"output": "run.parquet", "concurrency": 1, "batch": 4}

    def stop():
        engine.answer = lambda query: {"status": 400, "error": "no"} if query == "query 13" else ranking(query)
        failure(search, **keys)
        engine.asked, engine.answer = [], ranking

    stop()
    assert "another template=" in failure(search, **keys, template=TEMPLATE | {"min_score": 1})
    assert "another index= and k=" in failure(search, **keys, index="other", k=2)
    search(**keys)
    assert engine.asked == ["query 13", *QUERIES[16:]]
    assert pq.read_table("run.parquet") == expected
    assert [path.name for path in Path().iterdir()] == ["run.parquet"]

    stop()
    search(**keys, k=2, restart=True)
    assert engine.asked == QUERIES


def test_two_searches_cannot_share_an_output(engine, search):
    messages = []
    engine.whole = lambda _: messages.append(failure(search, output="run.csv"))
    search(["a"], output="run.csv")
    assert "Another search" in messages[0]


@pytest.mark.parametrize(
    ("keys", "secret", "header", "value"),
    [
        ({}, SECRET, "Authorization", "Basic " + base64.b64encode(SECRET.encode()).decode()),
        ({}, "t0ken", "Authorization", "Bearer t0ken"),
        ({"service": "elasticsearch"}, "t0ken", "Authorization", "ApiKey t0ken"),
        ({"auth": "header:X-Key"}, SECRET, "X-Key", SECRET),
        ({"auth": "param:key"}, SECRET, None, "key=" + quote(SECRET, safe="")),
    ],
)
def test_a_secret_is_sent_and_never_shown_or_stored(engine, search, monkeypatch, caplog, keys, secret, header, value):
    monkeypatch.setenv("SHOP_KEY", secret + "\n")
    caplog.set_level(logging.DEBUG)
    echo = {"wrong": [secret, value]}
    engine.whole = lambda request: b"query 25" in request.body and (401, echo)
    said = failure(search, **keys, key_env="SHOP_KEY", output="run.csv", concurrency=1)
    assert "refused access" in said and "[key]" in said
    assert all(value in (each.headers[header] if header else each.path) for each in engine.requests)
    everything = said + caplog.text + Path("run.csv.search").read_bytes().decode("latin-1")
    assert not any(part in everything for part in ("s3/cr", "s3%2Fcr", "t0ken", value))


def test_a_redirect_is_not_followed(engine, search, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "t0ken")
    engine.whole = lambda _: (307, b"", {"Location": f"{engine.url}/elsewhere?key=t0ken"})
    said = failure(search, ["a"], key_env="SHOP_KEY")
    assert "/elsewhere" in said and "t0ken" not in said
    assert len(engine.requests) == 1


def test_a_proxy_serves_every_host_but_this_machine(engine, search, monkeypatch):
    monkeypatch.setenv("http_proxy", engine.url.removeprefix("http://"))
    monkeypatch.setenv("no_proxy", "")
    search(["a"], url="http://engine.invalid")
    search(["a"])
    assert [request.path for request in engine.requests] == ["http://engine.invalid/shop/_search", "/shop/_search"]


def test_a_proxy_of_an_unknown_kind_is_refused(search, monkeypatch):
    monkeypatch.setenv("http_proxy", "socks://ann:t0ken@127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    said = failure(search, url="http://engine.invalid")
    assert "add engine.invalid to NO_PROXY" in said and "t0ken" not in said


def test_a_field_whose_name_ends_in_script_is_no_script():
    template = Template({"query": {"match": {"transcript": "{{query}}"}}}, 7, syntax.opensearch)
    assert json.loads(template.fill("oak")) == {"query": {"match": {"transcript": "oak"}}}


def test_a_signal_stops_a_search_that_hangs(engine, search):
    release = threading.Event()

    def whole(request):
        if b"query 5" in request.body:
            process.terminate()
            release.wait()

    engine.whole = whole
    pq.write_table(pa.table({"query": QUERIES}), "q.parquet")
    keys = [f"url={engine.url}", "index=shop", f"template={json.dumps(TEMPLATE)}", "queries=q.parquet", "batch=1"]
    process = subprocess.Popen([sys.executable, "-m", "autorel", "search", *keys, "output=run.csv", "timeout=9999"])
    assert process.wait(300) == 128 + signal.SIGTERM
    assert not Path("run.csv").exists()
    engine.whole = None
    release.set()
    assert search(output="run.csv")["results"] == 90


def test_tls_is_verified(engine, search):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ours.pem")
    trustme.CA().cert_pem.write_to_path("other.pem")
    engine.server.socket = context.wrap_socket(engine.server.socket, server_side=True)
    url = engine.url.replace("http", "https")
    for keys in ({}, {"ca_file": "other.pem"}, {"ca_file": "ours.pem", "url": url.replace("127.0.0.1", "localhost")}):
        assert "cannot be verified" in failure(search, ["a"], **{"url": url} | keys)
    assert not engine.requests
    assert search(["a"], url=url, ca_file="ours.pem")["results"] == 3
    assert "not a PEM file" in failure(search, url=url, ca_file="absent.pem")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"output": "q.csv"}, "overwrite an input"),
        ({"output": "t.json", "template": "t.json"}, "overwrite an input"),
        ({"output": "q.csv/run.csv"}, "Cannot write"),
        ({"output": "run.trec"}, "must end in"),
        ({"output": "work/labels.parquet"}, "work directory"),
        ({"template": "absent.json"}, "no file absent.json"),
        ({"template": '{"query": {{query}}}'}, "inside quotes"),
        ({"template": {"query": {"match_all": {}}}}, "has no {{query}}"),
        ({"template": {"query": "{{querry}}"}}, "{{querry}} means nothing"),
        ({"template": {"{{query}}": 1}}, "in the key"),
        ({"template": {"script": {"source": "'{{query}}'"}}}, "run as code"),
        ({"template": {"aggs": {"map_script": "'{{query}}'"}}}, "run as code"),
        ({"service": "solr", "template": {"query": "{!edismax v='{{query}}'}"}}, "v=$text"),
        ({"url": "http://ann:t0ken@127.0.0.1:1"}, "must not hold credentials"),
        ({"url": "ann:t0ken@127.0.0.1"}, "not a web address"),
        ({"service": "http", "hits": "a", "url": "http://{{query}}.invalid"}, "after the host"),
        ({"headers": ["Authorization: t0ken"]}, "must not hold credentials"),
        ({"key_env": "t0ken"}, "is not set"),
        ({"auth": "basic"}, "without key_env"),
        ({"fields": ["rank"]}, "Rename it"),
        ({"service": "solr", "batch": 5}, "no effect"),
        ({"queries": pa.table({"query": ["a", " "]})}, "row 2 has no query"),
        ({"queries": pa.table({"query_id": [1, 1], "query": ["a", "b"]})}, "is both"),
        ({"queries": pa.table({"query": QUERIES}), "k": 1_000_000}, "Lower k="),
    ],
)
def test_bad_input_is_refused_before_any_request(engine, search, keys, message):
    Path("q.csv").write_text("query\nsofa\n")
    Path("t.json").write_text(json.dumps(TEMPLATE))
    if message == "work directory":
        shutil.copytree(Path(__file__).parent / "stored/format1/work", "work")
    said = failure(search, **{"queries": "q.csv"} | keys)
    assert message in said and "t0ken" not in said
    assert not engine.requests
