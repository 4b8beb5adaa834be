"""``search``: a run from a live search engine."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from autorel.console import duration, progress, say
from autorel.errors import AutorelError
from autorel.pipeline.command import Result, command
from autorel.pipeline.inputs import check_output, sources_of
from autorel.pipeline.project import Project
from autorel.qrels.engines.connection import Connection
from autorel.qrels.engines.credentials import Credentials
from autorel.qrels.engines.fetching import fetch
from autorel.qrels.engines.hits import Hit, parse_fields
from autorel.qrels.engines.journal import Journal, open_journal
from autorel.qrels.engines.run_table import read_queries, run_table
from autorel.qrels.engines.services import SERVICES, SearchSpec, Service
from autorel.qrels.engines.template import is_inline, read_template
from autorel.settings.search import SearchSettings
from autorel.tables.files import File, find_files
from autorel.tables.writing import output_format, write_table

MAX_RESULTS = 20_000_000
TITLE_SAMPLE = 200
"""A search ends with an error if none of this many first results has a title."""
IDLE_KEYS = ("grades", "ignore", "columns.title", "columns.label", "columns.product_id")


@command(SearchSettings)
def search(settings: SearchSettings) -> Result:
    """Run queries against a search engine, and write its results as a run.

    A file is written only with ``output``, and only then can a stopped search resume.

    Returns
    -------
    Result
        The numbers of ``queries``, ``results`` and queries with ``no_results``, and the table ``run``.

    Examples
    --------
    >>> template = {"query": {"match": {"title": "{{query}}"}}}
    >>> run = autorel.search(queries, url="http://localhost:9200", index="products", template=template).tables["run"]
    """
    started, project = time.monotonic(), Project(settings)
    settings.require("queries", "queries.csv")
    spec = _spec(settings)
    service = SERVICES[spec.service](spec)
    if not service.can_batch and settings.batch > 1:
        settings.refuse(["batch"], "here, as only _msearch takes batches, and only if url= has no parameters")
    output = _output(settings)
    queries = read_queries(sources_of(project, "queries"))  # type: ignore[arg-type]
    if len(queries.texts) * spec.k > MAX_RESULTS:
        raise AutorelError(f"One search takes up to {MAX_RESULTS:,} results. Lower k=, or split the queries.")

    with open_journal(_journal_path(project, output), spec, settings.restart) as journal:
        _fill(journal, settings, service, list(dict.fromkeys(queries.texts)))
        run = run_table(queries, journal.results, list(spec.fields))
        if output:
            write_table(run, output, guard=not settings.verbatim)
    empty = run["product_id"].null_count
    for name, path in spec.fields.items():
        if empty < len(run) == run[name].null_count:
            say(f"No result has the field {path!r}, so its column is empty.")
    figures = {"queries": len(queries.texts), "results": len(run) - empty, "no_results": empty}
    seconds = time.monotonic() - started
    summary = f"{figures['results']:,} results for {figures['queries']:,} queries in {duration(seconds)}."
    summary += f" Queries with no results: {empty:,}." if empty else ""
    return Result(figures, summary + (f" The run is in {output}" if output else ""), tables={"run": run})


def _spec(settings: SearchSettings) -> SearchSpec:
    settings.refuse(IDLE_KEYS, "in search")
    settings.refuse([] if settings.key_env else ["auth"], "without key_env=")
    url = settings.require("url", "http://localhost:9200")
    settings.refuse([] if url.lower().startswith("https:") else ["ca_file"], "without https in url=")
    if settings.service == "http":
        settings.refuse(["index"], "with service=http")
        settings.require("hits", "data.products")
    else:
        settings.require("index", "products")
        settings.require("template", "request.json")
    return SearchSpec(
        service=settings.service,
        url=url,
        index=settings.index,
        template=read_template(str(settings.template), settings.encoding) if settings.template else None,
        fields=parse_fields(["title"] if settings.fields is None else settings.fields),
        k=settings.k,
        hits=settings.hits,
        id=settings.id,
        score=settings.score,
        partial=settings.partial or (),
        headers=settings.headers or (),
    )


def _output(settings: SearchSettings) -> str | None:
    if settings.output is None:
        return None
    output, others = str(settings.output), [str(name) for name in (settings.template, settings.ca_file) if name]
    output_format(output)
    files = [File.at(name) for name in others if not is_inline(name)]
    check_output(output, [*find_files(settings.queries, "queries"), *files])
    return output


def _journal_path(project: Project[SearchSettings], output: str | None) -> Path | None:
    """Beside the output, or in the work directory's cache if the output is remote."""
    if output is None:
        return None
    if local := File.at(output).local:
        return local.with_name(f"{local.name}.search")
    return project.home.cache / f"{hashlib.sha256(output.encode()).hexdigest()[:16]}.search"


def _fill(journal: Journal, settings: SearchSettings, service: Service, queries: Sequence[str]) -> None:
    """Ask the engine about each query that the journal lacks."""
    credentials = Credentials(settings.key_env, settings.auth, service.key_scheme)
    ca_file = str(settings.ca_file) if settings.ca_file else None
    connection = Connection(service.url, credentials, service.spec.headers, ca_file, settings.timeout, settings.retries)
    wanted = [query for query in queries if query not in journal.results]
    if done := len(queries) - len(wanted):
        say(f"Resuming a stopped search, which has {done:,} of {len(queries):,} queries. restart=true asks them again.")
    first_hits = [hit for hits in journal.results.values() for hit in hits][:TITLE_SAMPLE]
    with (
        closing(connection),
        progress("Searching", len(queries)) as update,
        closing(fetch(service, connection, wanted, settings.concurrency, settings.batch)) as batches,
    ):
        for results in batches:
            journal.add(results)
            update(done := done + len(results), "")
            if len(first_hits) < TITLE_SAMPLE:
                first_hits += [hit for hits in results.values() for hit in hits]
                if len(first_hits) >= TITLE_SAMPLE or done == len(queries):
                    _require_titles(first_hits, service.spec.fields, journal)


def _require_titles(hits: Sequence[Hit], fields: Mapping[str, str], journal: Journal) -> None:
    """If titles were asked for and no hit has one, end the search and discard its results."""
    if "title" in fields and hits and all(hit.fields[list(fields).index("title")] is None for hit in hits):
        journal.clear()
        raise AutorelError(
            f"The results have no field {fields['title']!r}. Name the field with the products' text, "
            "as in fields=[title=product_name], or take none with fields=[]."
        )
