"""JSON bodies in and out, as msgspec structs, and their place in the OpenAPI schema."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from autorel.errors import AutorelError

REFERENCE = "#/components/schemas/{name}"


class Problem(msgspec.Struct):
    """Why a request was refused."""

    detail: str


def invalid(message: str) -> HTTPException:
    return HTTPException(422, message)


@contextmanager
def refusing() -> Iterator[None]:
    """Take an ``AutorelError`` as a fault in the request. Elsewhere, one means that the server cannot answer."""
    try:
        yield
    except AutorelError as error:
        raise invalid(str(error)) from error


async def read_body[T](request: Request, kind: type[T]) -> T:
    """Decode a request's body. One that is too large is refused before it is all read."""
    limit, body = request.app.state.max_bytes, bytearray()
    too_large = HTTPException(413, f"The body is over {limit:,} bytes. Send fewer pairs, or raise max_bytes=.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise too_large
        return msgspec.json.decode(body, type=kind)
    except ClientDisconnect as error:
        raise HTTPException(400, "The connection closed before the body ended.") from error
    except RecursionError as error:
        raise invalid("The body is nested too deeply.") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise invalid(f"The body is not what this route takes: {str(error)[:300]}") from error


def reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


class Schemas:
    """Describes routes by their structs, which FastAPI cannot read by itself."""

    def __init__(self) -> None:
        self.components: dict[str, Any] = {}

    def _content(self, kind: type) -> dict[str, Any]:
        (schema,), components = msgspec.json.schema_components([kind], ref_template=REFERENCE)
        self.components |= components
        return {"content": {"application/json": {"schema": schema}}}

    def route(self, takes: type | None, gives: type, refusals: Mapping[int, str]) -> dict[str, Any]:
        """The value of a route's ``openapi_extra``."""
        responses = {"200": self._content(gives)}
        responses |= {str(status): {"description": why, **self._content(Problem)} for status, why in refusals.items()}
        return {"responses": responses} | ({"requestBody": {"required": True, **self._content(takes)}} if takes else {})
