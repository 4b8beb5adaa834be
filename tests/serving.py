"""Fixtures for the tests of the service and the grading page."""

from contextlib import ExitStack

import httpx
import pytest

from autorel.data.demo import generate
from autorel.pipeline.serve import running
from autorel.service import model
from autorel.settings.serve import ServeSettings


def demo_rows(queries):
    return generate(queries).to_pandas()


@pytest.fixture
def serve(monkeypatch):
    """Start a server in this process, and return a client of it. Its ``stop()`` ends the server early."""
    monkeypatch.setattr(model, "POLL_SECONDS", 0.02)
    monkeypatch.delenv("AUTOREL_TOKEN", raising=False)
    with ExitStack() as servers:

        def start(workdir, **keys):
            own = servers.enter_context(ExitStack())
            url, _ = own.enter_context(running(ServeSettings.from_keys({"workdir": workdir, "port": 0, **keys})))
            client = own.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))
            client.stop = own.close
            return client

        yield start
