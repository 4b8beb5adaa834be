"""For `make light`: serve the work directory ``work`` from an install that has only the serve extra."""

from importlib.util import find_spec

import httpx

from autorel.pipeline.serve import running
from autorel.settings.serve import ServeSettings

assert find_spec("torch") is None
settings = ServeSettings.from_keys({"workdir": "work", "input": "pairs.csv", "port": 0})
with running(settings) as (url, _), httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
    reply = client.post("/v1/grade", json={"pairs": [{"query": "red sofa", "title": "Crimson couch"}]})
    assert reply.json()["results"][0]["grade"] in client.get("/health").json()["grades"]
    for path in ("/", "/page.js", "/page.css", "/queues", "/docs", "/openapi.json", "/metrics"):
        client.get(path).raise_for_status()
