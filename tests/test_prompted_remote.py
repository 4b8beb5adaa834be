"""The remote judge, against a server on loopback that misbehaves on demand."""

import json
import math
import socket
import threading
import time
import zlib
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from autorel.commands.settings import CONF
from autorel.data.grades import ESCI, Scale
from autorel.errors import AutorelError
from autorel.scoring.prompted import server as client
from autorel.scoring.prompted.budget import Budget
from autorel.scoring.prompted.remote import FAILURES_IN_A_ROW, RemoteJudge
from autorel.scoring.prompted.rubric import Prompted, write_prompted
from autorel.scoring.serving import Machine

DEFAULT = msgspec.convert(yaml.safe_load((CONF / "stage" / "prompted.yaml").read_text()), Prompted)
KEY = "sk-made-up-for-this-test"


def completion(text, top=None, usage=True, finish="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish, "logprobs": None}
    if top:
        listed = [{"token": token, "logprob": math.log(chance)} for token, chance in top.items()]
        choice["logprobs"] = {"content": [{"token": text, "logprob": math.log(top[text]), "top_logprobs": listed}]}
    return 200, {"choices": [choice], **({"usage": {"prompt_tokens": 200, "completion_tokens": 1}} if usage else {})}


def error(status, message, headers=None):
    return status, {"error": {"message": message}}, headers or {}


def title_of(body):
    return json.loads(body["messages"][-1]["content"].rpartition("\nTitle: ")[2])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with mock.lock:
            mock.seen.append({"body": body, "key": self.headers["Authorization"], "at": time.monotonic()})
            mock.busy += 1
            mock.busiest = max(mock.busiest, mock.busy)
            respond = mock.script.pop(0) if mock.script else mock.respond
        time.sleep(mock.delay)
        answer = respond(body) if callable(respond) else respond
        with mock.lock:
            mock.busy -= 1
        if answer is None:  # Hang up.
            return
        status, content, *headers = answer
        self.send_response(status)
        for name, value in (headers[0] if headers else {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    """Gives the answers in ``script`` first, and then ``respond``."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.lock = f"http://127.0.0.1:{self.server_port}/v1", threading.Lock()
        self.seen, self.script, self.respond = [], [], completion("2")
        self.busy = self.busiest = self.delay = 0


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(client, "BACKOFF_SECONDS", 0.001)
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def judge(mock, tmp_path):
    def make(**settings):
        recipe = replace(DEFAULT, **{"url": mock.url, "price_input": 2, "price_output": 10, "retries": 2, **settings})
        return RemoteJudge(recipe, recipe.prompt(Scale(ESCI)), tmp_path, Budget(recipe.max_dollars))

    return make


def pairs(count):
    return ["lamp"] * count, [f"lamp {number}" for number in range(count)]


def test_probabilities_come_from_the_grade_tokens(mock, judge):
    mock.respond = completion("2", {"2": 0.5, "3": 0.2, " 2": 0.1, "The": 0.099, "1": 0.1})
    (found,) = judge().score(*pairs(1))
    np.testing.assert_allclose(found, np.array([0, 0.1, 0.6, 0.2]) / 0.9, atol=1e-3)
    assert found[0] > 0


def test_answers_keep_their_order_without_log_probabilities(mock, judge):
    mock.respond, mock.delay = lambda body: completion(f"Grade: {int(title_of(body)[5:]) % 4}"), 0.02
    found = judge(concurrency=3).score(*pairs(12))
    assert found.argmax(1).tolist() == [0, 1, 2, 3] * 3
    np.testing.assert_allclose(found.sum(1), 1)
    assert mock.busiest == 3


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (completion("Sorry, I cannot", {"Sorry, I cannot": 0.9, "0": 0.1}), "is not a grade"),
        (completion(None, finish="length"), "stage.max_tokens"),
        (completion("0", finish="content_filter"), "content filter"),
        ((200, {"choices": []}), "no answer"),
        ((200, b"<html>"), "not a chat completion"),
        (error(400, "too long"), "400 too long"),
        (error(503, "busy"), "503"),
        (None, "broke off"),
    ],
)
def test_a_failure_is_no_grade_and_is_not_cached(mock, judge, answer, reason):
    mock.respond = lambda body: answer if title_of(body) == "lamp 1" else completion("3")
    first = judge()
    assert np.isnan(first.score(*pairs(3))).all(1).tolist() == [False, True, False]
    assert reason in first.failure("lamp", "lamp 1")
    mock.respond = completion("1")
    assert judge().score(*pairs(3)).argmax(1).tolist() == [3, 1, 3]


def test_passing_faults_are_retried(mock, judge):
    mock.script = [error(500, "oops"), None, (200, b"{"), lambda _: time.sleep(0.6)]
    assert judge(retries=4, timeout=0.3).score(*pairs(1)).argmax() == 2


def test_retry_after_holds_back_every_request(mock, judge):
    mock.script = [error(429, "slow down", {"Retry-After": "0.6"}), lambda _: time.sleep(0.2) or completion("2")]
    assert not np.isnan(judge(concurrency=2).score(*pairs(5))).any()
    assert len(mock.seen) == 6
    assert min(each["at"] for each in mock.seen[2:]) - mock.seen[0]["at"] >= 0.6


def test_retry_after_may_be_a_date_or_nonsense():
    assert 28 < client.retry_after(httpx.Headers({"Retry-After": formatdate(time.time() + 30, usegmt=True)})) <= 30
    assert client.retry_after(httpx.Headers({"Retry-After": "1", "retry-after-ms": "250"})) == 0.25
    assert [client.retry_after(httpx.Headers({"Retry-After": text})) for text in ("soon", "nan", "-1")] == [0, 0, 0]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (error(401, f"Incorrect API key: {KEY}"), "Check the key in MY_KEY"),
        (error(404, "no such model"), "Check stage.model"),
        (error(307, "moved", {"Location": "/elsewhere"}), "stage.url"),
        (error(429, "insufficient_quota"), "no credit"),
        (error(429, "daily limit", {"Retry-After": "7200"}), "pause of 2.0 h"),
    ],
)
def test_a_fault_that_every_pair_would_meet_stops_the_run(mock, judge, monkeypatch, answer, message):
    monkeypatch.setenv("MY_KEY", KEY)
    mock.respond = answer
    with pytest.raises(AutorelError, match=message) as raised:
        judge(key_env="MY_KEY", concurrency=2).score(*pairs(40))
    assert KEY not in str(raised.value)
    assert len(mock.seen) <= 2


def test_a_server_that_is_down_stops_the_run(judge):
    with socket.socket() as bound:  # Bound, and so no one else's, but not listening.
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(AutorelError, match="Cannot reach"):
            judge(url=f"http://127.0.0.1:{bound.getsockname()[1]}/v1").score(*pairs(3))


def test_a_prompt_that_never_works_stops_the_run_but_old_failures_do_not(mock, judge):
    mock.script = [completion("2")]
    mock.respond, many = completion("Hello"), pairs(FAILURES_IN_A_ROW + 20)
    judge().score(["sofa"], ["sofa"])
    assert np.isnan(judge().score(*many)).all()
    with pytest.raises(AutorelError, match="in a row: the answer 'Hello'"):
        judge(model="other").score(*many)


def test_parameters_that_the_server_refuses_are_given_up(mock, judge):
    def strict(body):
        if "max_tokens" in body:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        refused = [name for name in ("temperature", "logprobs") if name in body]
        return error(400, f"Unsupported: '{refused[0]}'") if refused else completion("<think>1?</think>\n3")

    mock.respond = strict
    assert judge(retries=0).score(*pairs(10)).argmax(1).tolist() == [3] * 10
    assert mock.seen[-1]["body"]["max_completion_tokens"] == DEFAULT.max_tokens


def test_the_cache_knows_the_cost_and_tells_requests_apart(mock, judge, tmp_path):
    first = judge().score(["lamp"] * 3, ["a", "b", "a"])
    again = judge(price_input=4, max_dollars=0)
    np.testing.assert_array_equal(again.score(["lamp"] * 3, ["a", "b", "a"]), first)
    assert again.dollars_per_million() == pytest.approx(200 * 4 + 10)
    assert len(mock.seen) == 2
    (tmp_path / "rubric.txt").write_text("Be strict.")
    for change in ({"model": "b"}, {"url": f"{mock.url}/b"}, {"max_tokens": 9}, {"rubric": f"{tmp_path}/rubric.txt"}):
        judge(**change).score(["lamp"], ["a"])
    assert len(mock.seen) == 6


@pytest.mark.parametrize("usage", [True, False])
def test_concurrency_does_not_overshoot_the_cap(mock, judge, usage):
    mock.respond, mock.delay = completion("2", usage=usage), 0.01
    with pytest.raises(AutorelError, match=r"spending cap of \$0.01"):
        judge(max_dollars=0.01, concurrency=32).score(*pairs(40))
    assert (0.007 if usage else 0) < len(mock.seen) * (200 * 2 + 10) / 1e6 <= 0.01
    judge().score(*pairs(40))
    assert len(mock.seen) == 40  # Nothing that was paid for is lost.


def test_the_cap_outlasts_reopening_the_stage(mock, tmp_path):
    recipe = replace(DEFAULT, url=mock.url, price_input=2, price_output=10, max_dollars=0.01)
    stage, machine = write_prompted(tmp_path / "stage", recipe, Scale(ESCI), []), Machine(cache=tmp_path)
    for _ in range(3):
        with pytest.raises(AutorelError, match="spending cap"):
            machine.open(stage).score(*pairs(200))
    assert 0 < len(mock.seen) * (200 * 2 + 10) / 1e6 <= 0.01


def test_cached_answers_do_not_count_towards_speed(mock, judge):
    judge().score(*pairs(3))
    again = judge()
    again.score(*pairs(5))
    assert again.remembered == 3


def test_openais_key_goes_only_to_openai(mock, judge, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    judge().score(["lamp"], ["a"])
    judge(key_env="OPENAI_API_KEY").score(["lamp"], ["b"])
    assert [each["key"] for each in mock.seen] == [None, f"Bearer {KEY}"]
    urls = ["https://api.openai.com/v1", "http://api.openai.com/v1", "https://api.openai.com.example/v1"]
    assert [client.find_key(httpx.URL(url), None)[1] for url in urls] == [KEY, None, None]
    with pytest.raises(AutorelError, match="UNSET_KEY holds no key"):
        judge(key_env="UNSET_KEY")


def test_a_served_stage_is_calibrated_costed_and_used(mock, autorel, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    rows = [(f"query {n // 4}", f"item {n} of grade {n % 3}", n % 3) for n in range(400)]
    (tmp_path / "labels.csv").write_text("query,title,label\n" + "".join(f"{q},{t},{g}\n" for q, t, g in rows))

    def respond(body):
        title = title_of(body)
        return completion("Hmm" if title == "odd" else "0" if zlib.crc32(title.encode()) % 8 == 0 else title[-1])

    mock.respond, workdir = respond, f"workdir={tmp_path / 'run'}"
    stage = [f"stage.url={mock.url}", "stage.key_env=MY_KEY", "stage.price_input=2", "stage.price_output=10"]
    printed = autorel("train", workdir, "stage=prompted", f"data.path={tmp_path / 'labels.csv'}", *stage)
    printed += autorel("cascade", workdir)
    assert json.loads((tmp_path / "run" / "cascade.json").read_text())["stages"][0]["cost"] == pytest.approx(410)

    (tmp_path / "pairs.csv").write_text("query,title\nlamp,item of grade 2\nlamp,odd\n")
    printed += autorel("annotate", workdir, f"input={tmp_path / 'pairs.csv'}", f"output={tmp_path / 'out.parquet'}")
    assert pq.read_table(tmp_path / "out.parquet")["grade"].to_pylist() == [2, None]
    assert "'Hmm' is not a grade" in printed
    assert KEY not in printed
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
