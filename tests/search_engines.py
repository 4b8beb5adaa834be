"""Starting conda-forge's OpenSearch and Solr on loopback, in a scratch folder."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

START_SECONDS = 400
QUICK_START = "-XX:TieredStopAtLevel=1"
SOLR_CONFIG = """<config><luceneMatchVersion>9.0</luceneMatchVersion>
<schemaFactory class="ClassicIndexSchemaFactory"/>
<requestHandler name="/select" class="solr.SearchHandler"/></config>"""
SOLR_SCHEMA = """<schema name="shop" version="1.7"><uniqueKey>id</uniqueKey>
<fieldType name="string" class="solr.StrField"/>
<fieldType name="text" class="solr.TextField"><analyzer>
<tokenizer name="whitespace"/><filter name="lowercase"/></analyzer></fieldType>
<field name="id" type="string"/><field name="title" type="text"/><field name="exact" type="string"/>
<field name="tags" type="string" multiValued="true"/></schema>"""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def installed(program):
    """The engine's own folder, and its Java's."""
    if not (found := shutil.which(program)):
        pytest.skip(f"needs conda-forge's {program} on the PATH")
    return Path(found).resolve().parents[1], Path(found).parents[1] / "lib/jvm"


@contextmanager
def running(command, folder, environment, probe):
    """Both engines refuse to run as root."""
    user = "nobody" if os.getuid() == 0 else None
    for path in [folder, *folder.rglob("*")] if user else []:
        if not path.is_symlink():
            shutil.chown(path, user)
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, env=os.environ | environment, user=user, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + START_SECONDS
        while True:
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
            with suppress(httpx.TransportError):
                if httpx.get(probe, trust_env=False, verify=False).is_success:
                    break
            time.sleep(1)
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


@contextmanager
def opensearch(java_options=QUICK_START):
    origin, java = installed("opensearch")
    with tempfile.TemporaryDirectory() as name:
        home, port = Path(name), free_port()
        for part in ("bin", "config"):
            shutil.copytree(origin / part, home / part)
        for part in ("lib", "modules", "agent"):
            (home / part).symlink_to(origin / part)
        for part in ("plugins", "logs", "tmp"):
            (home / part).mkdir()
        (home / "config/opensearch.yml").write_text(
            f"discovery.type: single-node\nnetwork.host: 127.0.0.1\nhttp.port: {port}\ntransport.port: 0\n"
            "cluster.routing.allocation.disk.threshold_enabled: false\n"
        )
        environment = {
            "OPENSEARCH_HOME": name,
            "OPENSEARCH_PATH_CONF": f"{home}/config",
            "OPENSEARCH_TMPDIR": f"{home}/tmp",
            "OPENSEARCH_JAVA_HOME": str(java),
            "OPENSEARCH_JAVA_OPTS": f"-Xms512m -Xmx512m {java_options}",
        }
        url = f"http://127.0.0.1:{port}"
        with running([home / "bin/opensearch"], home, environment, f"{url}/_cluster/health?wait_for_status=yellow"):
            yield url


@contextmanager
def solr():
    """With one core, ``shop``."""
    origin, java = installed("solr")
    with tempfile.TemporaryDirectory() as name:
        home, port = Path(name), free_port()
        (home / "shop/conf").mkdir(parents=True)
        (home / "shop/core.properties").touch()
        (home / "shop/conf/solrconfig.xml").write_text(SOLR_CONFIG)
        (home / "shop/conf/schema.xml").write_text(SOLR_SCHEMA)
        (home / "solr.xml").write_text("<solr/>")
        # Solr's own script would open a second port, and its options differ between versions.
        properties = {"solr.solr.home": home, "solr.log.dir": home, "solr.logs.dir": home, "java.io.tmpdir": home}
        properties |= {"jetty.home": origin / "server", "jetty.base": origin / "server", "solr.install.dir": origin}
        properties |= dict.fromkeys(["jetty.port", "solr.port.listen"], port)
        properties |= dict.fromkeys(["solr.jetty.host", "solr.host.bind"], "127.0.0.1")
        command = [
            java / "bin/java",
            "-Xmx256m",
            QUICK_START,
            *(f"-D{key}={value}" for key, value in properties.items()),
        ]
        url = f"http://127.0.0.1:{port}"
        with running(
            [*command, "-jar", origin / "server/start.jar", "--module=http"], home, {}, f"{url}/solr/shop/select"
        ):
            yield url
