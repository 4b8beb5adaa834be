"""``serve``: the HTTP service and the grading page."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Event
from typing import Any, NoReturn

from autorel.console import say
from autorel.errors import AutorelError, require
from autorel.pipeline.command import command
from autorel.pipeline.inputs import order_of, refuse_idle_keys, sources_of
from autorel.pipeline.project import Project
from autorel.qrels.catalogue import Catalogue
from autorel.qrels.inputs import InputTable
from autorel.queues.queues import Queue, load_queue
from autorel.service.details import Details
from autorel.service.file_queue import file_queue, written_queue
from autorel.service.spending import ServiceRuntime
from autorel.settings.serve import ServeSettings
from autorel.settings.values import user_path
from autorel.signals import stopping_on_signals
from autorel.tables.text import fold

LIBRARIES = ("fastapi", "fastapi_offline", "uvicorn", "prometheus_client")


@command(ServeSettings)
def serve(settings: ServeSettings) -> NoReturn:
    """Label pairs over HTTP, and let people grade in a browser.

    It runs until it is interrupted, finishes the requests in flight, and then raises ``KeyboardInterrupt``.

    Examples
    --------
    >>> autorel.serve(port=8000, input=pairs)
    """
    with stopping_on_signals(), running(settings) as (_, stopped):
        while not stopped.wait(1):  # On Windows, a wait with no limit ignores Ctrl-C.
            pass
    raise AutorelError("The server stopped by itself. Its messages above say why.")


@contextmanager
def running(settings: ServeSettings) -> Iterator[tuple[str, Event]]:
    """Serve for as long as the block lasts. Gives the server's URL, and an event that is set if it stops."""
    for library in LIBRARIES:
        require(library, "serve", "serve")
    from autorel.service.access import TOKEN_VARIABLE, Access
    from autorel.service.app import create_app
    from autorel.service.model import ServedModel
    from autorel.service.page import GradingPage, page_routes
    from autorel.service.server import listen, serving, url_of

    access = Access(settings.host, os.environ.get(TOKEN_VARIABLE, "").strip(), settings.proxy_hosts or ())
    project, rubric = Project(settings), _rubric(settings)
    home = project.home
    with ExitStack() as held:
        listener = held.enter_context(listen(settings.host, settings.port))
        details, queue = _open_files(project)
        if not (home.has_cascade() or any(home.queues.glob("*.parquet"))):
            raise AutorelError(
                f"{home.root} has no cascade and nothing to grade. Run autorel fit, name another workdir=, "
                "or give input=pairs.csv grades=[…]."
            )
        limits = settings.device, home.cache, settings.workers, settings.max_dollars
        runtime = ServiceRuntime(*limits, workdir=home, period=settings.period, held=held)
        model = ServedModel(runtime, settings.known, settings.max_waiting)
        held.callback(model.close)
        page = GradingPage(model, details, settings.overlap, settings.settle, rubric, queue)
        app = create_app(model, page_routes(page), access, settings.max_bytes, settings.max_pairs)
        url, stopped = url_of(listener), held.enter_context(serving(app, listener))
        for budget in runtime.budgets.values():
            say(
                f"A paid stage may spend ${budget.cap:g} each {settings.period}, and has spent ${budget.spent_now():g}."
            )
        say(f"Listening on {url}, which is the grading page. The API is described at {url}/docs")
        yield url, stopped


def _rubric(settings: ServeSettings) -> str | None:
    try:
        return user_path(settings.rubric).read_text("utf-8-sig") if settings.rubric else None
    except (OSError, UnicodeError) as error:
        raise AutorelError(f"Cannot read rubric={settings.rubric}: {error}. Name a UTF-8 text file.") from error


def _open_files(project: Project[Any]) -> tuple[Details, str | None]:
    """Read the products' columns. If there are pairs or runs, keep them as a queue and also return its name."""
    settings, home = project.settings, project.home
    inputs, runs, queries, products = (sources_of(project, key) for key in ("input", "runs", "queries", "products"))
    if not runs:
        settings.refuse(["k", "score", "rank"], "without runs=")
    if settings.known is None:
        settings.refuse(["ignore"], "without known=")
        if sources := [*inputs, *runs, *queries, *products]:
            refuse_idle_keys(project, sources)
    details = Details(project.state.columns, products, settings.show, settings.images)
    if (queue := written_queue([*inputs, *runs], home)) or not (inputs or runs):
        settings.refuse(["queries", "suggest", "grades"], "without new pairs in input= or runs=")
    else:
        queue = _new_queue(project, inputs, runs, Catalogue([*inputs, *runs], queries, products))
    columns = [fold(name) for source in (*inputs, *runs, *products) for name in source.table.column_names]
    for column in [*(settings.show or []), *filter(None, [settings.images])]:
        if fold(column) not in columns:
            raise AutorelError(f"No file of input=, runs= or products= has the column {column!r} to show.")
    if queue and not load_queue(home, queue.name):
        queue.save(home)
    return details, queue.name if queue else None


def _new_queue(project: Project[Any], inputs: list[InputTable], runs: list[InputTable], catalogue: Catalogue) -> Queue:
    settings, home = project.settings, project.home
    cascade = home.cascade() if home.has_cascade() else None
    if cascade:
        settings.refuse(["grades"], "in serve, which takes the cascade's grades")
    if not (scale := cascade.scale if cascade else project.scale):
        raise AutorelError(f"{home.root} has no cascade. Name another workdir=, or list the grades with grades=[…].")
    # Until people's grades have checked the cascade, they are needed for that, and must be a random sample.
    adaptive = bool(settings.suggest and cascade and cascade.checked)
    return file_queue(catalogue, inputs, runs, order_of(settings, runs), settings.k, scale, adaptive)
