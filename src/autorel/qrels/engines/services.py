"""What each kind of engine is sent, and how it says that a reply is incomplete."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from urllib.parse import quote

import httpx

from autorel.errors import AutorelError
from autorel.qrels.engines import syntax
from autorel.qrels.engines.connection import Connection, Fault, PassingFault, parse_url
from autorel.qrels.engines.hits import Hit, HitPaths, find
from autorel.qrels.engines.template import Template, fill_url


@dataclass(frozen=True)
class SearchSpec:
    """All that a query's results depend on, apart from the engine's data. Each field is named after its key."""

    service: str
    url: str
    index: str | None
    template: dict[str, Any] | None
    fields: dict[str, str]
    k: int
    hits: str | None = None
    id: str | None = None
    score: str | None = None
    partial: Sequence[str] = ()
    headers: Sequence[str] = ()


class Service:
    """Any API that answers in JSON. The other services are presets of it."""

    defaults: ClassVar = ("", "id", "score")
    """The paths of the hits, the id and the score."""
    sources: ClassVar[tuple[str, ...]] = ()
    key_scheme: ClassVar = "bearer"
    passing_flags: ClassVar[tuple[str, ...]] = ()
    """Paths that, if true, mark a reply as incomplete for a temporary reason."""
    lasting_flags: ClassVar[tuple[str, ...]] = ()
    """The same for a reason that another try would not change, such as a limit in the template."""
    can_batch = False

    def __init__(self, spec: SearchSpec) -> None:
        hits, id, score = self.defaults
        self.spec = spec
        self.paths = HitPaths(spec.hits or hits, spec.id or id, spec.score or score, spec.fields, self.sources)
        # Filling in two different queries shows which part of the URL holds the query, if any does.
        self.url = parse_url(fill_url(spec.url, "a", spec.k))
        other = parse_url(fill_url(spec.url, "b", spec.k))
        self._url_has_query = self.url.raw_path != other.raw_path
        if self.url.netloc != other.netloc or (self._url_has_query and type(self) is not Service):
            raise AutorelError("{{query}} can be in url= only with service=http, and only after the host's name.")
        self.template = None if spec.template is None else self._compile(spec.template)
        if not (self._url_has_query or (self.template and self.template.has_query)):
            raise AutorelError(
                "The request has no {{query}}, so every query would get the same results. Put it in the template"
                + (" or in url=." if type(self) is Service else ".")
            )

    def _compile(self, template: dict[str, Any]) -> Template:
        return Template(template, self.spec.k, syntax.plain)

    def _endpoint(self, *steps: str) -> httpx.URL:
        path = "/".join([self.url.path.rstrip("/"), *(quote(step, safe=",*:") for step in steps)])
        return self.url.copy_with(path=path)

    def search(self, connection: Connection, queries: Sequence[str]) -> Iterator[list[Hit] | Fault]:
        """Send the queries once, and yield the results or the fault of each. A failed request raises its fault."""
        for query in queries:
            try:
                url = httpx.URL(fill_url(self.spec.url, query, self.spec.k)) if self._url_has_query else self.url
            except httpx.InvalidURL:
                raise Fault("cannot be sent so long a URL. Shorten the query") from None
            body = self.template.fill(query) if self.template else None
            yield self._read(connection, connection.send(url, body))

    def _read(self, connection: Connection, reply: Any) -> list[Hit] | Fault:
        for flags, kind in (((*self.passing_flags, *self.spec.partial), PassingFault), (self.lasting_flags, Fault)):
            for flag in flags:
                if (value := find(reply, flag)) and value not in ("false", "0"):
                    why = connection.complaint(find(reply, "_shards.failures") or value)
                    return kind(f"sent incomplete results ({flag}: {why}). Check its health and the template's limits")
        try:
            return self.paths.read(reply, self.spec.k)
        except Fault as fault:
            return fault


class OpenSearch(Service):
    defaults = ("hits.hits", "_id", "_score")
    sources = ("_source", "fields")
    passing_flags = ("timed_out", "_shards.failed", "_clusters.skipped", "_clusters.partial", "_clusters.failed")
    lasting_flags = ("terminated_early",)

    def __init__(self, spec: SearchSpec) -> None:
        super().__init__(spec)
        self.can_batch = not self.url.query  # _msearch refuses most parameters of _search, such as search_pipeline.
        # The engine runs a batch's queries one after another, so that concurrency= bounds its load.
        self._batch_url = self._endpoint(str(spec.index), "_msearch").copy_with(query=b"max_concurrent_searches=1")
        self.url = self._endpoint(str(spec.index), "_search")

    def _compile(self, template: dict[str, Any]) -> Template:
        paths = [*self.paths.fields.values(), *([] if self.paths.id == "_id" else [self.paths.id])]
        # _source knows no positions in lists, so a path is cut at its first number.
        wanted = [re.sub(r"\.\d+(\..*)?$", "", path) for path in paths]
        return Template({"_source": wanted or False} | template | {"size": self.spec.k}, self.spec.k, syntax.opensearch)

    def search(self, connection: Connection, queries: Sequence[str]) -> Iterator[list[Hit] | Fault]:
        if len(queries) == 1:
            yield from super().search(connection, queries)
            return
        assert self.template
        body = b"".join(b"{}\n%b\n" % self.template.fill(query) for query in queries)
        replies = find(connection.send(self._batch_url, body, "application/x-ndjson"), "responses")
        if not isinstance(replies, list) or len(replies) != len(queries):
            raise Fault("did not answer each query of an _msearch request. Check service=, or try batch=1")
        for reply in replies:
            failed = find(reply, "error")
            yield connection.fault(reply.get("status", 500), reply) if failed else self._read(connection, reply)

    def _read(self, connection: Connection, reply: Any) -> list[Hit] | Fault:
        total, answered = find(reply, "_shards.total"), find(reply, "_shards.successful")
        if total == 0 and not find(reply, "_shards.skipped") and "*" in str(self.spec.index):
            return Fault(f"has no index that matches {self.spec.index}. Check index=")
        # A shard that no node holds is not always counted as failed.
        if total and answered is not None and answered < total and not find(reply, "_shards.failed"):
            return PassingFault(f"searched only {answered} of {total} shards. Check its health")
        return super()._read(connection, reply)


class Elasticsearch(OpenSearch):
    key_scheme = "apikey"


class Solr(Service):
    """The JSON Request API."""

    defaults = ("response.docs", "id", "score")
    passing_flags = ("responseHeader.partialResults",)
    lasting_flags = ("responseHeader.segmentTerminatedEarly", "responseHeader.maxHitsTerminatedEarly")

    def __init__(self, spec: SearchSpec) -> None:
        super().__init__(spec)
        root = ["solr"] if self.url.path == "/" else []
        self.url = self._endpoint(*root, str(spec.index), "select")

    def _compile(self, template: dict[str, Any]) -> Template:
        params = template.get("params", {})
        if not isinstance(params, dict):
            raise AutorelError('The "params" of a Solr template must be an object, such as {"defType": "edismax"}.')
        # Solr prefers a parameter to its JSON form. The header is where it reports incomplete results.
        params = params | {"rows": self.spec.k, "wt": "json", "omitHeader": False}
        if "fields" not in template:
            params.setdefault("fl", ",".join([self.paths.id, "score", *self.paths.fields.values()]))
        body = {key: value for key, value in template.items() if key != "limit"}
        return Template(body | {"params": params}, self.spec.k, syntax.solr)


SERVICES = {"opensearch": OpenSearch, "elasticsearch": Elasticsearch, "solr": Solr, "http": Service}
