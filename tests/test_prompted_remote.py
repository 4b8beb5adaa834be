"""The remote judge, against a server on loopback that misbehaves on demand."""

import hashlib
import json
import math
import shutil
import socket
import sqlite3
import threading
import time
import zlib
from contextlib import closing
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from autorel import retries
from autorel.data.grades import ESCI, Scale
from autorel.data.pairs import Pairs
from autorel.errors import AutorelError
from autorel.pipeline.presets import CONF
from autorel.scoring.prompted import server as client
from autorel.scoring.prompted.budget import Budget
from autorel.scoring.prompted.remote import FAILURES_IN_A_ROW, RemotePromptScorer
from autorel.stages.kind import StageRequest
from autorel.stages.prompted import PromptedStage
from autorel.stages.runtime import Runtime
from autorel.store.workdir import Workdir

DEFAULT = msgspec.convert(yaml.safe_load((CONF / "stage" / "prompted.yaml").read_text()), PromptedStage)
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
            mock.arrived.release()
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
        self.arrived = threading.Semaphore(0)
        self.busy = self.busiest = self.delay = 0


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(retries, "BACKOFF_SECONDS", 0.001)
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def judge(mock, tmp_path):
    def make(**settings):
        recipe = replace(DEFAULT, **{"url": mock.url, "price_input": 2, "price_output": 10, "retries": 2, **settings})
        return RemotePromptScorer(recipe, recipe.prompt(Scale(ESCI)), tmp_path / "cache", Budget(recipe.max_dollars))

    return make


def pairs(count):
    return Pairs(["lamp"] * count, [f"lamp {number}" for number in range(count)])


def stored_stage(folder, kind):
    return kind.make(folder, StageRequest(SimpleNamespace(scale=Scale(ESCI)), None, 0))


def test_probabilities_come_from_the_grade_tokens(mock, judge):
    mock.respond = completion("2", {"2": 0.5, "3": 0.2, " 2": 0.1, "The": 0.099, "1": 0.1})
    (found,) = judge().score(pairs(1))
    np.testing.assert_allclose(found, np.array([0, 0.1, 0.6, 0.2]) / 0.9, atol=1e-3)
    assert found[0] > 0


def test_answers_keep_their_order_without_log_probabilities(mock, judge):
    together = threading.Barrier(3, timeout=30)

    def respond(body):
        number = int(title_of(body)[5:])
        if number >= 9:  # The first requests go in ones and twos, while the cap learns what they cost.
            together.wait()
        return completion(f"Grade: {number % 4}")

    mock.respond = respond
    found = judge(concurrency=3).score(pairs(12))
    assert found.argmax(1).tolist() == [0, 1, 2, 3] * 3
    np.testing.assert_allclose(found.sum(1), 1)
    assert mock.busiest == 3


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (completion("Sorry, I cannot", {"Sorry, I cannot": 0.9, "0": 0.1}), "is not a grade"),
        (completion(None, finish="length"), "stage.max_tokens"),
        (completion("0", finish="content_filter"), "content filter"),
        ((200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}), "content filter"),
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
    assert np.isnan(first.score(pairs(3))).all(1).tolist() == [False, True, False]
    assert reason in first.failure(Pairs(["lamp"], ["lamp 1"]))
    mock.respond = completion("1")
    assert judge().score(pairs(3)).argmax(1).tolist() == [3, 1, 3]


def test_passing_faults_are_retried(mock, judge):
    mock.script = [error(500, "oops"), None, (200, b"{")]
    assert judge(retries=3).score(pairs(1)).argmax() == 2
    assert len(mock.seen) == 4


def test_a_request_that_times_out_is_retried(mock, judge):
    finished = threading.Event()
    mock.respond = lambda _: finished.wait() and None
    silent = judge(retries=1, timeout=0.05)
    assert np.isnan(silent.score(pairs(1))).all()
    finished.set()
    for _ in range(2):
        assert mock.arrived.acquire(timeout=60)


def test_retry_after_holds_back_every_request(mock, judge):
    mock.script = [error(429, "slow down", {"Retry-After": "0.3"})]
    # Without retries, the first pair is given up at once, so only a shared pause can delay the other pairs.
    assert np.isnan(judge(concurrency=1, retries=0).score(pairs(3))).all(1).tolist() == [True, False, False]
    assert mock.seen[1]["at"] - mock.seen[0]["at"] >= 0.3


def test_retry_after_may_be_a_date_or_nonsense():
    assert 28 < retries.retry_after(httpx.Headers({"Retry-After": formatdate(time.time() + 30, usegmt=True)})) <= 30
    assert retries.retry_after(httpx.Headers({"Retry-After": "1", "retry-after-ms": "250"})) == 0.25
    assert [retries.retry_after(httpx.Headers({"Retry-After": text})) for text in ("soon", "nan", "-1")] == [0, 0, 0]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (error(401, f"Incorrect API key: {KEY}"), "Check the key in MY_KEY"),
        (error(404, "no such model"), "Check stage.model"),
        (error(307, "moved", {"Location": "/elsewhere"}), "stage.url"),
        (error(429, "insufficient_quota"), "no credit"),
        (error(400, "Your credit balance is too low to access the API."), "no credit"),
        (error(403, "Your team has used all available credits."), "no credit"),
        (error(429, "Please try again in 2h30m."), "pause of 2.5 h"),
        (error(429, "daily limit", {"Retry-After": "7200"}), "pause of 2.0 h"),
    ],
)
def test_a_fault_that_every_pair_would_meet_stops_the_run(mock, judge, monkeypatch, answer, message):
    monkeypatch.setenv("MY_KEY", KEY)
    mock.respond = answer
    with pytest.raises(AutorelError, match=message) as raised:
        judge(key_env="MY_KEY", concurrency=2).score(pairs(40))
    assert KEY not in str(raised.value)
    assert len(mock.seen) <= 2


def test_a_server_that_is_down_stops_the_run(judge):
    with socket.socket() as bound:  # Bound, and so no one else's, but not listening.
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(AutorelError, match="Cannot reach"):
            judge(url=f"http://127.0.0.1:{bound.getsockname()[1]}/v1").score(pairs(3))


@pytest.mark.parametrize("refusal", [error(400, "Konto gesperrt"), completion("Hello")])
def test_fifty_refusals_in_a_row_stop_the_run_but_old_ones_do_not(mock, judge, refusal):
    mock.script, mock.respond, many = [completion("2")], refusal, pairs(FAILURES_IN_A_ROW + 20)
    with pytest.raises(AutorelError, match="50 pairs in a row"):
        judge(concurrency=1).score(many)
    assert len(mock.seen) == 1 + FAILURES_IN_A_ROW
    assert np.isnan(judge().score(many)).all(1).sum() == FAILURES_IN_A_ROW + 19
    for _ in range(2):  # A prompt that has never worked stops every time.
        with pytest.raises(AutorelError, match="in a row"):
            judge(model="other").score(many)


def test_a_wait_in_the_body_is_obeyed(mock, judge):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "0.4s"}]
    mock.script = [(429, [{"error": {"message": "Check your plan and billing details.", "details": details}}])]
    assert judge().score(pairs(1)).argmax() == 2
    assert mock.seen[1]["at"] - mock.seen[0]["at"] >= 0.4
    bodies = ["try again in 250ms", "Try again in 1m3.5s.", "retry after 20 seconds", "retry in 2 minutes", "code 42s"]
    assert list(map(client.wait_in_body, bodies)) == [0.25, 63.5, 20, 120, 0]


@pytest.mark.parametrize(
    ("content", "tokens", "confidence"),
    [
        ("2", ["Maybe", "2", "?", "<|channel|>", "final", "<|message|>", "2*", "<|return|>"], 0.6),
        ("<think>2</think>\n2", ["<think>", "2", "</", "think", ">", "\n", "2*"], 0.6),
        ("[THINK]2[/THINK]2.\nIt is 2", ["[THINK]", "2", "[/THINK]", "2*", ".", "\n", "It", " is", " 2"], 0.6),
        ([{"type": "thinking", "thinking": [{"text": "1"}]}, {"type": "text", "text": "2"}], ["2", "2*"], 0.6),
        ("Substitute", ["So", "2", "</think>", "Substitute"], 0.9),
        ("2", ["2", " perhaps"], 0.9),
    ],
)
def test_probabilities_never_come_from_the_thinking(mock, judge, content, tokens, confidence):
    def listed(token):
        top = {"2": 0.6, "1": 0.4} if token == "2*" else {token: 0.99, "0": 0.01}
        top = [{"token": text, "logprob": math.log(chance)} for text, chance in top.items()]
        return {**top[0], "top_logprobs": top}

    choice = {"message": {"content": content}, "logprobs": {"content": list(map(listed, tokens))}}
    mock.respond = 200, {"choices": [choice]}
    assert judge().score(pairs(1))[0, 2] == pytest.approx(confidence)


@pytest.mark.parametrize(("max_tokens", "concurrency"), [(8, 8), (8, 64), (2000, 8)])
def test_the_cap_counts_thinking_that_is_only_in_the_total(mock, judge, max_tokens, concurrency):
    usage = {"prompt_tokens": 200, "completion_tokens": 1, "total_tokens": 1200}
    mock.respond, mock.delay = (200, completion("2")[1] | {"usage": usage}), 0.01
    thinker = judge(max_dollars=0.1, max_tokens=max_tokens, concurrency=concurrency)
    with pytest.raises(AutorelError, match="spending cap"):
        thinker.score(pairs(100))
    assert 0.07 < len(mock.seen) * (200 * 2 + 1000 * 10) / 1e6 <= 0.1
    thinker.score(pairs(1))
    assert thinker.dollars_per_million() == pytest.approx(200 * 2 + 1000 * 10)


def test_a_ledger_carries_the_cap_over_to_a_restarted_process(mock, judge, tmp_path):
    for _ in range(3):
        restarted = judge(max_dollars=0.01)
        restarted.record_spending(tmp_path / "spent")
        with pytest.raises(AutorelError, match="spending cap"):
            restarted.score(pairs(200))
    assert 0 < len(mock.seen) * (200 * 2 + 10) / 1e6 <= 0.01


def store_as_released(folder, mock, titles):
    """Write cache/answers.sqlite in format 1, with grade 1 for each title."""
    (folder / "cache").mkdir(exist_ok=True)
    decoding, prompt = (
        {"logprobs": True, "max_tokens": 8, "temperature": 0, "top_logprobs": 20},
        DEFAULT.prompt(Scale(ESCI)),
    )
    with closing(sqlite3.connect(folder / "cache/answers.sqlite", isolation_level=None)) as file:
        file.execute("create table answers (key blob primary key, answer blob) without rowid")
        for title in titles:
            request = [f"{mock.url}/chat/completions", DEFAULT.model, decoding, prompt.message("lamp", title)]
            key, answer = hashlib.sha256(msgspec.json.encode(request)).digest(), [[0, 1, 0, 0], 200, 1]
            file.execute("insert into answers values (?, ?)", (key, msgspec.msgpack.encode(answer)))


def test_paid_answers_outlast_the_cache_folder(mock, judge, tmp_path):
    judge().score(pairs(1))
    store_as_released(tmp_path, mock, ["lamp 1", "lamp 2"])
    shutil.rmtree(Workdir.at(tmp_path).cache)
    assert judge().score(pairs(3)).argmax(1).tolist() == [2, 1, 1]
    assert len(mock.seen) == 1


def test_a_read_only_work_directory_gives_its_released_answers(mock, judge, tmp_path, monkeypatch):
    store_as_released(tmp_path, mock, ["lamp 1"])
    before = (tmp_path / "cache/answers.sqlite").read_bytes()
    monkeypatch.setattr("os.access", lambda *_: False)  # Permissions do not bind root, so they are simulated.
    assert judge().score(pairs(2)).argmax(1).tolist() == [2, 1]
    assert (tmp_path / "cache/answers.sqlite").read_bytes() == before
    assert not (tmp_path / "answers.sqlite").exists()


def test_parameters_that_the_server_refuses_are_given_up(mock, judge):
    def strict(body):
        if "max_tokens" in body:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        refused = [name for name in ("temperature", "logprobs") if name in body]
        return error(400, f"Unsupported: '{refused[0]}'") if refused else completion("<think>1?</think>\n3")

    mock.respond = strict
    assert judge(retries=0).score(pairs(10)).argmax(1).tolist() == [3] * 10
    assert mock.seen[-1]["body"]["max_completion_tokens"] == DEFAULT.max_tokens


def test_the_cache_knows_the_cost_and_tells_requests_apart(mock, judge, tmp_path):
    first = judge().score(Pairs(["lamp"] * 3, ["a", "b", "a"]))
    again = judge(price_input=4, max_dollars=0)
    np.testing.assert_array_equal(again.score(Pairs(["lamp"] * 3, ["a", "b", "a"])), first)
    assert again.dollars_per_million() == pytest.approx(200 * 4 + 10)
    assert len(mock.seen) == 2
    (tmp_path / "rubric.txt").write_text("Be strict.")
    for change in ({"model": "b"}, {"url": f"{mock.url}/b"}, {"max_tokens": 9}, {"rubric": f"{tmp_path}/rubric.txt"}):
        judge(**change).score(Pairs(["lamp"], ["a"]))
    assert len(mock.seen) == 6


@pytest.mark.parametrize("usage", [True, False])
def test_concurrency_does_not_overshoot_the_cap(mock, judge, usage):
    mock.respond, mock.delay = completion("2", usage=usage), 0.01
    with pytest.raises(AutorelError, match=r"spending cap of \$0.01"):
        judge(max_dollars=0.01, concurrency=32).score(pairs(40))
    assert (0.007 if usage else 0) < len(mock.seen) * (200 * 2 + 10) / 1e6 <= 0.01
    judge().score(pairs(40))
    assert len(mock.seen) == 40  # Nothing that was paid for is lost.


def test_the_cap_outlasts_reopening_the_stage(mock, tmp_path):
    recipe = replace(DEFAULT, url=mock.url, price_input=2, price_output=10, max_dollars=0.01)
    stage, runtime = stored_stage(tmp_path, recipe), Runtime(cache=tmp_path / "cache")
    for _ in range(3):
        with pytest.raises(AutorelError, match="spending cap"):
            runtime.open(stage).score(pairs(200))
    assert 0 < len(mock.seen) * (200 * 2 + 10) / 1e6 <= 0.01


def test_cached_answers_do_not_count_towards_speed(mock, judge):
    judge().score(pairs(3))
    again = judge()
    again.score(pairs(5))
    assert again.remembered == 3


def test_openais_key_goes_only_to_openai(mock, judge, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    judge().score(Pairs(["lamp"], ["a"]))
    judge(key_env="OPENAI_API_KEY").score(Pairs(["lamp"], ["b"]))
    assert [each["key"] for each in mock.seen] == [None, f"Bearer {KEY}"]
    urls = ["https://api.openai.com/v1", "http://api.openai.com/v1", "https://api.openai.com.example/v1"]
    assert [client.find_key(httpx.URL(url), None)[1] for url in urls] == [KEY, None, None]
    with pytest.raises(AutorelError, match="UNSET_KEY holds no key"):
        judge(key_env="UNSET_KEY")


@pytest.fixture
def served(mock, autorel, tmp_path, monkeypatch):
    """The words of an annotate job on a cascade of one served stage, and what fitting it printed."""
    monkeypatch.setenv("MY_KEY", KEY)
    rows = [(f"query {n // 4}", f"item {n} of grade {n % 3}", n % 3) for n in range(400)]
    (tmp_path / "labels.csv").write_text("query,title,label\n" + "".join(f"{q},{t},{g}\n" for q, t, g in rows))

    def respond(body):
        title = title_of(body)
        return completion("Hmm" if title == "odd" else "0" if zlib.crc32(title.encode()) % 8 == 0 else title[-1])

    mock.respond = respond
    stage = [f"stage.url={mock.url}", "stage.key_env=MY_KEY", "stage.price_input=2", "stage.price_output=10"]
    printed = autorel("train", "workdir=run", "stage=prompted", "data.path=labels.csv", *stage)
    printed += autorel("cascade", "workdir=run", "force=true")
    return ["annotate", "workdir=run", "input=pairs.csv", "output=out.parquet"], printed


def test_a_served_stage_is_calibrated_costed_and_used(served, autorel, tmp_path):
    job, printed = served
    assert json.loads((tmp_path / "run" / "cascade.json").read_text())["stages"][0]["cost"] == pytest.approx(410)
    (tmp_path / "pairs.csv").write_text("query,title\nlamp,item of grade 2\n")
    printed += autorel(*job)
    assert pq.read_table("out.parquet")["grade"].to_pylist() == [2]
    assert KEY not in printed
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_job_with_failed_rows_exits_1_and_then_asks_only_for_those(served, mock, autorel, refusal, tmp_path):
    job = [*served[0], "chunk_rows=2"]
    (tmp_path / "pairs.csv").write_text("query,title\nlamp,item of grade 2\nlamp,odd\nlamp,\nsofa,item of grade 2\n")
    assert "failed on 1 of 4 rows" in refusal(*job)
    out = pq.read_table("out.parquet").to_pydict()
    assert out["grade"] == [2, None, None, 2]
    assert out["reason"] == [None, "prompted failed: the answer 'Hmm' is not a grade", "no title", None]

    (tmp_path / "run/answers.sqlite").unlink()  # So that only the job's folder can spare the other rows.
    mock.seen, mock.respond = [], completion("1")
    autorel(*job)
    assert [title_of(each["body"]) for each in mock.seen] == ["odd"]
    assert pq.read_table("out.parquet")["grade"].to_pylist() == [2, 1, None, 2]
    assert not (tmp_path / ".out.parquet.job").exists()
