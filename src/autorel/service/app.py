"""The web application: its routes, the checks on every request, and how errors become replies."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autorel.errors import AutorelError
from autorel.service.access import Access
from autorel.service.api import api_routes
from autorel.service.batcher import Overloaded
from autorel.service.bodies import Problem, Schemas, reply
from autorel.service.metrics import Metrics
from autorel.service.model import ServedModel
from autorel.service.spending import CapReached

HEADERS = [(b"x-content-type-options", b"nosniff"), (b"x-frame-options", b"DENY"), (b"cache-control", b"no-store")]


def create_app(model: ServedModel, page: APIRouter, access: Access, max_bytes: int, max_pairs: int) -> ASGIApp:
    app: FastAPI = FastAPIOffline(
        title="autorel",
        summary="Search relevance grades from a calibrated cascade.",
        version=version("autorel"),
        redoc_url=None,  # ReDoc fetches its logo from the internet.
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.max_bytes, schemas = max_bytes, Schemas()
    app.include_router(api_routes(model, schemas, max_pairs))
    app.include_router(page, include_in_schema=False)
    for kind in (HTTPException, AutorelError, OSError):
        app.add_exception_handler(kind, _refuse)
    schema = app.openapi()
    schema["components"] = {"schemas": schemas.components}
    if access.token:
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
    return Guard(app, access, model.metrics)


async def _refuse(_: Request, error: Exception) -> Response:
    return _refusal(error)


def _refusal(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return reply(Problem(error.detail), error.status_code, error.headers)
    if isinstance(error, Overloaded | CapReached):
        seconds = error.seconds if isinstance(error, CapReached) else 1
        return reply(Problem(str(error)), 429, {"Retry-After": str(seconds)})
    return reply(Problem(str(error)), 503)


class Guard:
    """Checks each request's access before any route sees it, and counts it."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self.app, self.access, self.metrics = app, access, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *HEADERS]
                route: Any = getattr(scope.get("route"), "path", "other")  # Never the path, which a client chooses.
                self.metrics.requests.labels(route, message["status"]).inc()
                self.metrics.seconds.labels(route).observe(time.perf_counter() - began)
            await send(message)

        try:
            self.access.check(scope["path"], Headers(scope=scope))
        except HTTPException as error:
            await _refusal(error)(scope, receive, counted)
        else:
            await self.app(scope, receive, counted)
