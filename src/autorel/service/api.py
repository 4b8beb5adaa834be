"""The routes for programs: grading, reranking, health and metrics."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from msgspec import UNSET, Meta, Struct, UnsetType
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from autorel.data.pairs import TITLE_FIELDS, Pairs, column_of, is_optional, read_fields
from autorel.errors import AutorelError
from autorel.inference.answers import FAILED
from autorel.inference.known import Known
from autorel.inference.outputs import Decide, Output, distributions
from autorel.routing.balance import expected_grades
from autorel.service.bodies import Schemas, invalid, read_body, refusing, reply
from autorel.service.model import Served, ServedModel
from autorel.tables.columns import Columns, has_columns
from autorel.tables.text import fold, joined_text

REFUSALS = {
    401: "The server has a token, and the request lacks it.",
    403: "The Host or Origin is foreign.",
    413: "The body is too large.",
    422: "The body is malformed, or has too many pairs.",
    429: "Too many pairs are waiting, or a paid stage has reached its cap. See Retry-After.",
    503: "There is no cascade yet, or a stage cannot answer.",
}
Record = dict[str, Any]


def _record(description: str, **example: str) -> Meta:
    properties = {name: {"type": ["string", "number", "null"]} for name in example}
    schema = {"properties": properties, "required": list(example)}
    return Meta(description=description, examples=[example], extra_json_schema=schema)


Pair = Annotated[Record, _record("With any other column that a stage reads.", query="red sofa", title="Crimson couch")]
KnownPair = Annotated[Record, _record("A person's grade.", query="red sofa", title="Red settee", label="Exact")]


class GradeRequest(Struct, forbid_unknown_fields=True):
    """Pairs to grade. `known` grades are kept, and inform their query's other pairs in this request only."""

    pairs: list[Pair]
    known: list[KnownPair] = []
    probabilities: Annotated[bool, Meta(description="Adds `p.<grade>` for each grade, and `expected_grade`.")] = False
    min_confidence: Annotated[float, Meta(ge=0, le=1, description="Adds `needs_review`.")] | None = None
    decide: Decide = "likeliest"


class Grade(Struct):
    """One pair's answer. A pair that cannot be graded has nulls, and a `reason`."""

    grade: int | float | str | None
    confidence: float | None
    stage: str | None
    reason: str | UnsetType = UNSET
    expected_grade: float | UnsetType | None = UNSET
    needs_review: bool | UnsetType = UNSET
    checked: bool | UnsetType = UNSET
    needs_judge: str | UnsetType | None = UNSET


class GradeReply(Struct):
    """The answers in the order of the pairs, and the fingerprint of the cascade that gave them."""

    results: list[Grade]
    cascade: str


class RerankRequest(Struct):
    """A document is a title, or an object with a `text` or the `rank_fields`. A `model` is ignored."""

    query: Annotated[str, Meta(examples=["red sofa"])]
    documents: Annotated[list[str | Record], Meta(examples=[["Oak desk", "Crimson couch"]])]
    top_n: Annotated[int, Meta(ge=0, description="How many results to give; 0 gives all.")] | None = None
    return_documents: bool | None = True
    rank_fields: list[str] | None = None


class Ranked(Struct):
    """`relevance_score` is the expected grade, scaled from 0 for the worst grade to 1 for the best."""

    index: int
    relevance_score: float
    document: Record | UnsetType = UNSET
    reason: str | UnsetType = UNSET


class RerankReply(Struct):
    """The documents, best first. `model` is the cascade's fingerprint. No tokens are counted, so `usage` has zeros."""

    id: str
    model: str
    results: list[Ranked]
    usage: dict[str, int] = {}


class Health(Struct):
    """`stale` means that the work directory has a newer cascade, which did not load. The server's log says why."""

    status: Literal["ok", "stale"]
    cascade: str | None
    grades: list[int | float | str]
    checked: bool | None


def api_routes(model: ServedModel, schemas: Schemas, max_pairs: int) -> APIRouter:
    router = APIRouter()

    def refuse_too_many(rows: Sequence[object], key: str) -> None:
        if len(rows) > max_pairs:
            raise invalid(f"{key} has {len(rows):,} items, and the limit is {max_pairs:,}. Send them in parts.")

    async def answers_to(served: Served, pairs: Pairs, known: Known, output: Output | None = None) -> Any:
        return await asyncio.wrap_future(model.batcher.submit(served.labeller, pairs, known, output))

    @router.post("/v1/grade", openapi_extra=schemas.route(GradeRequest, GradeReply, REFUSALS))
    async def grade(request: Request) -> Response:
        """Grade query–product pairs, as `autorel annotate` would."""
        body, served = await read_body(request, GradeRequest), model.require()
        refuse_too_many(body.pairs, "pairs")
        refuse_too_many(body.known, "known")
        output = Output(body.min_confidence, body.probabilities, body.decide)
        with refusing():
            output.check(served.labeller.cascade)
        known = served.known.plus(_known(body.known, served)) if body.known else served.known
        results = await answers_to(served, _pairs(body.pairs, served, "pairs"), known, output)
        return reply({"results": results, "cascade": served.fingerprint})

    async def rerank(request: Request) -> Response:
        """Order one query's documents by expected grade, for clients of Cohere, Jina and vLLM."""
        body, served = await read_body(request, RerankRequest), model.require()
        refuse_too_many(body.documents, "documents")
        documents: list[Record] = [{"text": each} if isinstance(each, str) else each for each in body.documents]
        records = [_as_pair(body.query, each, body.rank_fields) for each in documents]
        answers = await answers_to(served, _pairs(records, served, "documents"), served.known)
        reasons, scale = answers["reason"].to_pylist(), served.labeller.cascade.scale
        if failure := next((reason for reason in reasons if FAILED in (reason or "")), None):
            raise AutorelError(failure)  # This shape has no way to say "unjudged", and 0 would mean "irrelevant".
        worst, *_, best = scale.numbers or range(len(scale))
        scores = ((expected_grades(distributions(answers), scale) - worst) / (best - worst)).clip(0, 1)
        results = [
            Ranked(row, np.nan_to_num(scores[row]).item(), UNSET, reasons[row] or UNSET)
            for row in np.argsort(-scores, kind="stable").tolist()[: body.top_n or None]
        ]
        for result in results if body.return_documents is not False else ():
            result.document = documents[result.index]
        usage = {"prompt_tokens": 0, "total_tokens": 0}
        return reply(RerankReply(f"rerank-{uuid.uuid4().hex}", served.fingerprint, results, usage))

    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        router.post(path, openapi_extra=schemas.route(RerankRequest, RerankReply, REFUSALS))(rerank)

    @router.get("/health", openapi_extra=schemas.route(None, Health, {}))
    async def health() -> Response:
        """Whether the server is up, and which cascade it uses. This needs no token."""
        served = model.served
        status: Literal["ok", "stale"] = "stale" if model.fault else "ok"
        if served is None:
            return reply(Health(status, None, [], None))
        cascade = served.labeller.cascade
        return reply(Health(status, served.fingerprint, cascade.scale.values, cascade.checked))

    @router.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """Metrics in Prometheus's text format."""
        return Response(generate_latest(model.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _as_pair(query: str, document: Record, rank_fields: list[str] | None) -> Record:
    names = [name for name in rank_fields or ["text"] if name in document]
    title = {"title": " ".join(joined_text(document[name]) for name in names)} if names else {}
    return document | title | {"query": query}


def _cells(
    records: Sequence[Record], served: Served, roles: Sequence[str], others: Sequence[str], key: str
) -> tuple[dict[str, list[Any]], Columns]:
    """The columns of these roles, under the names that were fitted or else the usual ones, and some ``others``."""
    rows = [{fold(name): cell for name, cell in record.items()} for record in records]
    own = [role for role in vars(served.columns) if rows and has_columns(list(rows[0]), served.columns.needs(role))]
    columns = Columns(**{role: getattr(served.columns, role) for role in own})
    names = [*(name for role in roles for name in columns.names(role)), *(column_of(name, columns) for name in others)]
    cells, optional = {}, {fold(column_of(name, columns)) for name in others if is_optional(name)}
    for name in map(fold, names):
        index = next((index for index, row in enumerate(rows) if name not in row), None)
        if index is not None and name not in optional:
            raise invalid(f"{key}[{index}] has no {name!r}. Add it.")
        cells[name] = [joined_text(row.get(name)) for row in rows]
    return cells, columns


def _read(cells: dict[str, list[Any]], columns: Columns, fields: Sequence[str]) -> Pairs:
    queries, titles = (columns.text(cells, role) or [] for role in ("query", "title"))
    return Pairs(queries, titles, read_fields(cells, columns, fields)).select(fields)


def _pairs(records: Sequence[Record], served: Served, key: str) -> Pairs:
    cells, columns = _cells(records, served, ["query", "title"], served.columns_read, key)
    pairs = _read(cells, columns, served.fields)
    with refusing():  # Here, or it would fail the other requests of its batch.
        served.labeller.check_cells(pairs)
    return pairs


def _known(records: Sequence[Record], served: Served) -> Known:
    judges = list(filter(is_optional, served.columns_read))
    cells, columns = _cells(records, served, ["query", "title", "label"], judges, "known")
    pairs = _read(cells, columns, [TITLE_FIELDS, *judges])
    scale, fix = served.labeller.cascade.scale, "Correct it, or leave it out."
    labels = [cells[fold(name)] for name in columns.names("label")]
    with refusing():
        ratings = np.column_stack([scale.encode(each, lambda row: f"known[{row}]", fix) for each in labels])
        served.labeller.check_cells(pairs)
    return Known.of(pairs, ratings, len(scale))
