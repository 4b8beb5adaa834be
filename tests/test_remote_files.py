"""Remote inputs and outputs: S3 on a real server on loopback, and the other stores on stand-ins."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import httpx
import numpy as np
import pyarrow as pa
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from tenacity import retry, stop_after_delay, wait_fixed

from autorel import AutorelError, export
from autorel.tables import files
from autorel.tables.columns import Columns
from autorel.tables.reading import read_table
from autorel.tables.writing import check_writable, creating, write_table

NEEDS = Columns().needs("query", "title")
TABLE = pa.table({"query": ["desk"], "title": ["Oak desk"]})
THREE_PARTS = 25 << 20


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    """The port of an S3 server that has the bucket ``shop``."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS on the PATH")
    folder = tmp_path_factory.mktemp("s3")
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    options = ["-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    options += ["-master.telemetry=false", "-master.volumeSizeLimitMB=100", "-master.raftHashicorp"]
    options += ["-volume.minFreeSpace=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    options += [f"-{name}={port}" for name, port in ports.items()]
    with (
        pytest.MonkeyPatch.context() as patch,
        (folder / "log").open("w") as log,
        subprocess.Popen(["weed", "server", *options], cwd=folder, stdout=log, stderr=log) as server,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "EC2_METADATA_DISABLED": "true"}
        settings |= {"REGION": "us-east-1", "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
        for name, value in (settings | {"ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}"}).items():
            patch.setenv(f"AWS_{name}", value)
        try:
            patiently = retry(stop=stop_after_delay(120), wait=wait_fixed(0.2), reraise=True)
            patiently(httpx.get)(f"http://127.0.0.1:{ports['s3.port']}")
            patiently(client(ports["s3.port"]).create_dir)("shop")
            yield ports["s3.port"]
        finally:
            server.kill()


def client(port):
    return pyarrow.fs.S3FileSystem(
        region="us-east-1", scheme="http", endpoint_override=f"127.0.0.1:{port}", allow_bucket_creation=True
    )


def url(port, key):
    return f"s3://{key}?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}"


def objects(port, folder):
    found = client(port).get_file_info(pyarrow.fs.FileSelector(folder, recursive=True, allow_not_found=True))
    return {entry.base_name: entry.size for entry in found if entry.is_file}


@pytest.fixture
def proxy(seaweedfs):
    """Passes requests on to the server, unless its ``refuses`` says otherwise."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def body(self):
            if "Transfer-Encoding" not in self.headers:
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            chunks, size = [], None
            while size != 0:
                size = int(line := self.rfile.readline(), 16)
                chunks += [line, self.rfile.read(size + 2)]
            return b"".join(chunks)

        def forward(self):
            body = self.body()
            status, headers, content = 403, [("Content-Length", "0")], b""
            if not server.refuses(self):
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", seaweedfs, 60)) as connection:
                    connection.request(self.command, self.path, body, dict(self.headers))
                    reply = connection.getresponse()
                    status, headers, content = reply.status, reply.getheaders(), reply.read()
            self.send_response_only(status)
            for name, value in [*headers, ("Connection", "close")]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def write_big(output):
    with creating(output) as stream:
        stream.write(np.random.default_rng(0).bytes(THREE_PARTS))


def test_s3_keys_are_taken_as_typed(seaweedfs):
    names = ["my labels.csv", "100%.parquet", "a%20b.csv.gz", "стол #1+[2].xlsx"]
    for name in names:
        check_writable(output := url(seaweedfs, f"shop/new run/{name}"))
        write_table(TABLE, output)
        assert read_table(output, NEEDS) == TABLE
    assert set(objects(seaweedfs, "shop/new run")) == set(names)
    assert len(read_table(url(seaweedfs, "shop/new run/"), NEEDS)) == 4
    assert len(read_table(url(seaweedfs, "shop/new run/*.csv"), NEEDS)) == 1


def test_a_wrong_secret_is_refused_early(seaweedfs, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(AutorelError, match="Cannot write s3://shop/out"):
        check_writable(url(seaweedfs, "shop/out.csv"))


def test_an_upload_needs_no_copy_and_no_right_to_delete(seaweedfs, proxy):
    proxy.refuses = lambda request: "x-amz-copy-source" in request.headers or request.command == "DELETE"
    check_writable(output := url(proxy.server_port, "shop/big/out.csv"))
    write_big(output)
    assert objects(seaweedfs, "shop/big")["out.csv"] == THREE_PARTS


@pytest.mark.parametrize("part", [2, 3])
def test_a_failed_upload_leaves_the_old_object(seaweedfs, proxy, part):
    write_table(TABLE, url(seaweedfs, "shop/failed/out.csv"))
    proxy.refuses = lambda request: f"partNumber={part}" in request.path
    with pytest.raises(OSError, match="uploading part"):
        write_big(url(proxy.server_port, "shop/failed/out.csv"))
    assert read_table(url(seaweedfs, "shop/failed"), NEEDS) == TABLE


def test_ctrl_c_during_an_upload_leaves_no_half_object(seaweedfs, proxy, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    proxy.refuses = lambda request: request.path.endswith("?uploads") and os.kill(os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        write_big(url(proxy.server_port, "shop/stopped/out.csv"))
    assert objects(seaweedfs, "shop/stopped") in ({}, {"out.csv": THREE_PARTS})


def test_azure_gets_the_file_without_renaming(tmp_path, monkeypatch):
    class Container(ArrowFSWrapper):
        protocol = "abfs"

        def mv(self, old, new):
            raise NotImplementedError

    (tmp_path / "shop").mkdir()
    store = Container(pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem()))
    monkeypatch.setattr(files, "_arrow_place", lambda name: (store, name.removeprefix("abfs://account/")))
    check_writable("abfs://account/shop/out.csv")
    write_table(TABLE, "abfs://account/shop/out.csv")
    assert [path.name for path in (tmp_path / "shop").iterdir()] == ["out.csv"]
    assert read_table("shop/out.csv", NEEDS) == TABLE


@pytest.mark.parametrize(
    ("keys", "name", "names"),
    [
        ({"format": "lightgbm"}, "rank.train", ["rank.train", "rank.train.query"]),
        ({"format": "opensearch", "nested_limit": 3}, "shop.json", ["shop.1-of-2.json", "shop.2-of-2.json"]),
    ],
)
def test_an_exports_further_files_keep_the_urls_options(tmp_path, monkeypatch, keys, name, names):
    class Bucket(ArrowFSWrapper):
        protocol = "s3"

    def place(url):
        key, options = url.removeprefix("s3://").split("?")
        assert options == "region=eu-west-1"
        return Bucket(pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())), key

    (tmp_path / "shop").mkdir()
    monkeypatch.setattr(files, "_arrow_place", place)
    labels = pa.table({"query": ["oak", "elm"], "product_id": ["1", "2"], "title": ["a", "b"], "label": [0, 1]})
    export(labels, output=f"s3://shop/{name}?region=eu-west-1", **keys)
    assert sorted(path.name for path in (tmp_path / "shop").iterdir()) == names


def test_any_fsspec_store_gets_the_file_and_nothing_else():
    check_writable("memory://remote-files/out.csv")
    write_table(TABLE, "memory://remote-files/out.csv")
    assert fsspec.filesystem("memory").find("remote-files") == ["/remote-files/out.csv"]
    assert read_table("memory://remote-files/out.csv", NEEDS) == TABLE
