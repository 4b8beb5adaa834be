import ipaddress
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
from test_jobs import many_pairs
from test_known import informed, pairs  # noqa: F401
from test_prompted_remote import mock, served  # noqa: F401

LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
TWO_NODES = """
import pathlib, subprocess, sys, time, psutil
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "object_store_memory": 80_000_000}
cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
try:
    cluster.add_node(**node)
    job = subprocess.Popen([*sys.argv[1:], f"ray.address={cluster.address}"])
    while not list(pathlib.Path(".ray.csv.job").glob("scores-*/1-*.npz")):
        assert job.poll() is None
        time.sleep(0.01)
    actors = [p for p in psutil.Process().children(recursive=True) if "StageActor" in "".join(p.cmdline()[:1])]
    assert len({actor.ppid() for actor in actors}) == 2, "the actors should be on both nodes"
    assert not pathlib.Path("ray.csv").exists()
    for actor in actors:
        actor.kill()
    assert job.wait() == 0
finally:
    cluster.shutdown()
"""


def test_two_nodes_with_killed_workers_give_the_local_output(autorel, fitted):
    many_pairs(18_000)
    with Path("in.csv").open("a", encoding="utf-8") as file:
        file.write("沙發,貓糧\n")  # Its reason has to come back from an actor.
    job = ["annotate", f"workdir={fitted}", "input=in.csv", "chunk_rows=300"]
    autorel(*job, "output=local.csv", "device=cpu")
    command = [sys.executable, "-m", "autorel", *job, "output=ray.csv", "engine=ray", "ray.actors=[1,1]"]
    subprocess.run([sys.executable, "-c", TWO_NODES, *command], check=True, env=os.environ | LOOPBACK, timeout=300)
    assert Path("ray.csv").read_bytes() == Path("local.csv").read_bytes()


def test_its_own_ray_listens_on_loopback_only_and_uses_known_grades(autorel, informed, pairs):  # noqa: F811
    words = ["annotate", f"workdir={informed}", "input=in.csv", "known=known.csv", "probabilities=true"]
    assert "informed" in autorel(*words, "output=local.csv", "device=cpu").split()
    job, addresses = psutil.Popen([sys.executable, "-m", "autorel", *words, "output=ray.csv", "engine=ray"]), set()
    while job.poll() is None:
        own = {job.pid, *(child.pid for child in job.children(recursive=True))}
        addresses |= {c.laddr.ip for c in psutil.net_connections() if c.pid in own and c.status == "LISTEN"}
        time.sleep(0.5)
    assert job.returncode == 0
    assert Path("ray.csv").read_bytes() == Path("local.csv").read_bytes()
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)


def test_a_paid_stage_reports_its_failures_and_records_its_spending(served):  # noqa: F811
    Path("pairs.csv").write_text("query,title\nlamp,item of grade 2\nlamp,odd\n")
    Path("run/cache").mkdir(exist_ok=True)
    Path("run/answers.sqlite").rename("run/cache/answers.sqlite")
    assert subprocess.run([sys.executable, "-m", "autorel", *served[0], "engine=ray"], timeout=300).returncode == 1
    reasons = pq.read_table("out.parquet")["reason"].to_pylist()
    assert reasons == [None, "prompted failed: the answer 'Hmm' is not a grade"]
    assert 0.0008 < float(Path(".out.parquet.job/ledgers/spent-0").read_text().split()[0]) < 0.0009
    assert [path.parent.name for path in Path("run").rglob("answers.sqlite")] == ["run"]
