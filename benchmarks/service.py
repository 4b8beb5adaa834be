"""The HTTP service's speed against sentence-transformers behind the same framework, and its endurance.

python benchmarks/service.py speed WORKDIR STAGE DATA/wands.parquet --peer PYTHON --keep FOLDER
python benchmarks/service.py soak WORKDIR DATA/wands.parquet --refit "cascade stages=[minilm]" --refit "cascade …"

STAGE is a stage's name, or `cascade` for the cascade in use, against the peer on its dearest stage.
No text is sent twice, so no cache answers one. The clients share the machine with the server.
"""

import argparse
import asyncio
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from labelling import EXPORTED, prepare
from pairs import Pairs, RecasedPairs

from autorel.console import format_table, say

AUTOREL = [sys.executable, "-m", "autorel"]
LOADS = [(1, 1), (16, 1), (16, 100)]
"""How many clients there are, and how many pairs each request has."""
BAD_REQUESTS = [
    (b'{"pairs": [', {}, 422),
    (b'{"pairs": [{"query": "no title"}]}', {}, 422),
    (json.dumps({"pairs": [{"query": "q", "title": "t"}] * 1001}).encode(), {}, 422),
    (b" " * 4_000_001, {}, 413),
    (b'{"pairs": []}', {"Origin": "http://elsewhere.invalid"}, 403),
]


@contextmanager
def started(*command):
    """Run a server in a process of its own, and give the process and its URL."""
    while True:
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
            try:
                lines = (re.search(r"Listening on (http://[\d.:]+)", line) for line in process.stdout)
                if found := next(filter(None, lines), None):
                    yield process, found[1]
                    return
                if process.wait() != EXPORTED:
                    raise ChildProcessError(f"The server did not start: {command}")
            finally:
                process.kill()


def body_of(source, size):
    pairs = [{"query": query, "title": title} for query, title in zip(*source.take(size), strict=True)]
    return json.dumps({"pairs": pairs}).encode()


async def load(url, bodies, clients):
    """Each client sends its next request when it has a reply. Gives the seconds in all, and for each request."""
    latencies, bodies = [], iter(bodies)

    async def client(session):
        for body in bodies:
            sent = time.perf_counter()
            async with session.post(url, data=body, headers={"Content-Type": "application/json"}) as reply:
                await reply.read()
            latencies.append(time.perf_counter() - sent)

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        began = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return time.perf_counter() - began, latencies


def speed(arguments, folder):
    arguments.device, source, rows = "cpu", RecasedPairs(arguments.data), []
    plain, _ = prepare(arguments, folder)
    workdir = arguments.workdir if arguments.stage == "cascade" else folder / "work"

    def measure(url, clients, size, requests):
        seconds, latencies = asyncio.run(load(url, [body_of(source, size) for _ in range(requests)], clients))
        return requests * size / seconds, latencies

    with ExitStack() as servers:
        ours = servers.enter_context(started(*AUTOREL, "serve", f"workdir={workdir}", "port=0"))[1] + "/v1/grade"
        peers = {}
        for backend, python in zip(arguments.backends, arguments.peer, strict=True):
            script = Path(__file__).with_name("service_peer.py")
            _, url = servers.enter_context(started(python, script, backend, plain))
            for way, batch in product(("plain", "shared"), arguments.batch_sizes):
                peers[f"{backend}, {way}, batches of {batch}"] = f"{url}/{way}/{batch}"
        for clients, size in LOADS:
            requests = max(clients, round(arguments.scale * {1: 100 if clients == 1 else 640, 100: 32}[size]))
            trial = clients, size, max(4, requests // 4)
            for url in (ours, *peers.values()):  # OpenVINO compiles a kernel for each new shape.
                measure(url, *trial)
            best = max(peers, key=lambda name: measure(peers[name], *trial)[0])
            # The first round only warms up.
            _, *rounds = ([measure(url, clients, size, requests) for url in (ours, peers[best])] for _ in range(4))
            ratios = [own[0] / theirs[0] for own, theirs in rounds]
            for name, results in zip(("autorel", best), zip(*rounds, strict=True), strict=True):
                rates, latencies = zip(*results, strict=True)
                milliseconds = [f"{1000 * each:,.1f}" for each in np.quantile(np.ravel(latencies), [0.5, 0.99])]
                ratio = f"{np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" * (name == "autorel")
                rows.append([clients, size, name, f"{np.median(rates):,.0f}", *milliseconds, ratio])
    say(format_table(["Clients", "Pairs", "Server", "Pairs a second", "Median ms", "99% ms", "Ratio"], rows))


async def endure(arguments, workdir, process, url):
    source, rng, began = Pairs(arguments.data), np.random.default_rng(0), time.monotonic()
    outcomes, cascades, memory, duration = Counter(), Counter(), [], 60 * arguments.minutes

    async def client(session):
        while time.monotonic() - began < duration:
            await asyncio.sleep(rng.exponential(arguments.clients / arguments.rate))
            size, bad = int(rng.choice([1, 1, 10, 100])), rng.random() < 0.2
            body, headers, wanted = BAD_REQUESTS[rng.integers(5)] if bad else (body_of(source, size), {}, 200)
            try:
                async with session.post(f"{url}/v1/grade", data=body, headers=headers) as reply:
                    content, right = await reply.json(), reply.status == wanted
            except aiohttp.ClientError:
                right = False
            if right and not bad:
                right = len(content["results"]) == size
                cascades[content["cascade"]] += size
            outcomes["bad" if bad else "good", "as it should be" if right else "FAILED"] += 1

    async def refit():
        for number, command in enumerate(arguments.refit, 1):
            await asyncio.sleep(began + duration * number / (len(arguments.refit) + 1) - time.monotonic())
            words = [*AUTOREL, *shlex.split(command), f"workdir={workdir}"]
            await asyncio.to_thread(subprocess.run, words, check=True, stdout=subprocess.DEVNULL)

    async def watch():
        for _ in range(20):
            await asyncio.sleep(duration / 20)
            memory.append(psutil.Process(process.pid).memory_info().rss >> 20)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(refit(), watch(), *(client(session) for _ in range(arguments.clients)))
    say(format_table(["Requests", "Answered", "Count"], [[*key, count] for key, count in sorted(outcomes.items())]))
    say(f"Pairs by cascade: {dict(cascades)}\nResident MB, at even intervals: {memory}")


def soak(arguments, folder):
    workdir = shutil.copytree(arguments.workdir, folder / "work")
    with started(*AUTOREL, "serve", f"workdir={workdir}", "port=0") as server:
        asyncio.run(endure(arguments, workdir, *server))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    race = commands.add_parser("speed")
    race.set_defaults(run=speed)
    for name in ("workdir", "stage", "data"):
        race.add_argument(name)
    race.add_argument("--peer", nargs="+", default=[sys.executable], help="a Python for each of the back ends")
    race.add_argument("--backends", nargs="+", default=["openvino-int8"], help="labelling.py finds the fastest")
    race.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 48])
    race.add_argument("--scale", type=float, default=1, help="multiplies the number of requests")
    race.add_argument("--keep", type=Path, help="a folder that keeps the peer's exports between runs")
    long_run = commands.add_parser("soak")
    long_run.set_defaults(run=soak, keep=None)
    for name in ("workdir", "data"):
        long_run.add_argument(name)
    long_run.add_argument("--refit", action="append", default=[], help="a command that changes the cascade")
    long_run.add_argument("--minutes", type=float, default=10)
    long_run.add_argument("--clients", type=int, default=16)
    long_run.add_argument("--rate", type=float, default=20, help="requests a second, at most")
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (kept := (parsed.keep or Path(scratch)).absolute()).mkdir(exist_ok=True)
        parsed.run(parsed, kept)
