"""The grading page's files, and the routes that its script calls."""

import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse
from msgspec import Meta, Struct

from autorel.errors import AutorelError
from autorel.inference.known import Known
from autorel.inference.known_files import KnownFiles
from autorel.queues.agreement import agreement, disputes
from autorel.queues.audit import findings
from autorel.queues.grade_store import grades_path
from autorel.queues.queues import Queue, hotkeys, load_queue
from autorel.scoring.prompted.prompt import default_rubric
from autorel.service.bodies import invalid, read_body, reply
from autorel.service.details import Details
from autorel.service.model import ServedModel
from autorel.service.query_view import QueryViews
from autorel.service.worklist import Mark, Worklist
from autorel.stages.prompted import RUBRIC

STATIC = Path(__file__).with_name("static")
FILES = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css"}
MAX_DISPUTES = 200
LETTERS = "abcefghilmnoptvwxyz"
"""The keys of grades that are no digit. The page uses the other letters for its commands."""
Rater = Annotated[str, Meta(max_length=60, pattern=r"\S")]
Index = Annotated[int, Meta(ge=0)]


class OpenRequest(Struct):
    """Asks for a ``group`` of rows, or without one for the rater's next."""

    rater: Rater
    group: Index | None = None


class MarkRequest(Struct):
    rater: Rater
    row: Index
    mark: Mark


@dataclass
class GradingPage:
    """The work directory's queues, each opened when it is first asked for. ``first`` names the one to list first."""

    model: ServedModel
    details: Details
    overlap: float
    settle: float
    rubric: str | None = None
    first: str | None = None
    _open: dict[str, QueryViews] = field(default_factory=dict, init=False)
    _opening: threading.Lock = field(default_factory=threading.Lock, init=False)

    def _queue(self, name: str) -> QueryViews:
        workdir = self.model.workdir
        with self._opening:
            if name not in self._open:
                if not name.isalnum() or len(name) > 40 or (queue := load_queue(workdir, name)) is None:
                    raise HTTPException(404, "The work directory has no such queue.")
                worklist = Worklist(workdir, queue, self.overlap, self.settle, lambda: self._known(queue))
                self._open[name] = QueryViews(worklist, self.model, self.details)
            return self._open[name]

    def _known(self, queue: Queue) -> Known:
        """People's grades in the work directory, and those of ``known=``."""
        workdir, served, known = self.model.workdir, self.model.served, Known()
        if served and served.labeller.cascade.scale.same_as(queue.scale):
            if workdir.labels.exists() or any(workdir.reviewed.glob("*.parquet")):
                known = KnownFiles(workdir.root, served.columns, [], "utf-8").read(queue.scale)
            known = known.plus(served.known)
        return known

    def _rubric(self, queue: Queue) -> str:
        workdir, served = self.model.workdir, self.model.served
        paths = [stage.folder / RUBRIC for stage in workdir.stages_in(served.labeller.cascade)] if served else []
        stages = (path.read_text("utf-8") for path in paths if path.exists())
        return self.rubric or next(stages, None) or default_rubric(queue.scale)

    def reports(self) -> list[str]:
        """The pages that ``evaluate`` and ``compare`` wrote in the work directory."""
        root = self.model.workdir.root
        paths = [path for depth in ("*", "*/*") for path in root.glob(f"{depth}/*.html")]
        return sorted(path.relative_to(root).as_posix() for path in paths)

    def home(self) -> dict[str, Any]:
        paths = self.model.workdir.queues.glob("*.parquet")
        queues: list[dict[str, Any]] = []
        for path in sorted(paths, key=lambda path: (path.stem != self.first, -path.stat().st_mtime)):
            try:
                queues.append(self._summary(self._queue(path.stem).worklist) | {"made": path.stat().st_mtime})
            except (AutorelError, HTTPException) as error:
                queues.append({"name": path.stem, "error": str(error)})
        return {"queues": queues, "reports": self.reports()}

    def _summary(self, worklist: Worklist) -> dict[str, Any]:
        with worklist.lock:
            queue, graded, progress = worklist.queue, worklist.graded, worklist.progress()
        return {
            "name": queue.name,
            "pick": queue.info.pick,
            "blind": worklist.blind,
            "progress": progress,
            "raters": {response.rater: len(response.grades) for response in graded.responses},
            "agreement": agreement(graded),
            "disputes": len(disputes(graded)),
        }

    def about(self, name: str) -> dict[str, Any]:
        """What does not change while people grade a queue."""
        queue = self._queue(name).worklist.queue
        keys = hotkeys(queue.scale.numbers or range(len(queue.scale)), LETTERS)
        file = str(grades_path(self.model.workdir, queue))
        return {"grades": queue.info.grades, "keys": keys, "rubric": self._rubric(queue), "file": file}

    def open(self, name: str, request: OpenRequest) -> dict[str, Any]:
        views, group = self._queue(name), request.group
        worklist = views.worklist
        with worklist.lock:
            rater = worklist.rater(request.rater)
            if group is None:
                group = worklist.next_group(rater)
            elif group > worklist.groups.max():
                raise invalid("The queue has no such query.")
            worklist.claim(rater, group)
        query = None if group is None else views.view(rater, group)
        return self._summary(worklist) | {"query": query, "findings": [] if query else self._findings(worklist)}

    def _findings(self, worklist: Worklist) -> list[str]:
        """What the grades show, once all are in. Told sooner, an audit's accuracy could sway the rest."""
        with worklist.lock:
            graded, tasks, served = worklist.graded, worklist.tasks(), self.model.served
        if worklist.adaptive or tasks.first.any() or not graded.ratings:
            return []
        return findings(graded, served.fingerprint if served else None)

    def mark(self, name: str, request: MarkRequest) -> dict[str, Any]:
        worklist = self._queue(name).worklist
        with worklist.lock:
            if request.row >= len(worklist.titles):
                raise invalid("The queue has no such row.")
            if isinstance(request.mark, int) and not 0 <= request.mark < len(worklist.queue.scale):
                raise invalid("The scale has no such grade.")
            worklist.mark(worklist.rater(request.rater), request.row, request.mark)
        return self.open(name, OpenRequest(request.rater, int(worklist.groups[request.row])))

    def disputes(self, name: str) -> dict[str, Any]:
        views = self._queue(name)
        worklist, listed = views.worklist, []
        with worklist.lock:
            graded = worklist.graded
        for product in views.products(np.array(disputes(graded)[:MAX_DISPUTES], int)):
            grades = {each.rater: each.grades[product.row] for each in graded.responses if product.row in each.grades}
            listed.append({"query": worklist.queries[product.row], "product": product, "grades": grades})
        return self._summary(worklist) | {"listed": listed}


def page_routes(page: GradingPage) -> APIRouter:
    router, images = APIRouter(), "http: https: data:" if page.details.images else "data:"
    policy = f"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src {images}"
    headers = {"Content-Security-Policy": f"{policy}; base-uri 'none'; form-action 'none'"}

    def static(request: Request) -> Response:
        return FileResponse(STATIC / FILES[request.scope["route"].path], headers=headers)

    for path in FILES:
        router.get(path)(static)

    @router.get("/reports/{name:path}")
    def report(name: str) -> Response:
        if name not in page.reports():
            raise HTTPException(404, "The work directory has no such report.")
        sandbox = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
        return FileResponse(page.model.workdir.root / name, headers={"Content-Security-Policy": sandbox})

    @router.get("/queues")
    def home() -> Response:
        return reply(page.home())

    @router.get("/queues/{name}")
    def about(name: str) -> Response:
        return reply(page.about(name))

    @router.get("/queues/{name}/disputes")
    def disputed(name: str) -> Response:
        return reply(page.disputes(name))

    @router.post("/queues/{name}/open")
    async def opened(name: str, request: Request) -> Response:
        return reply(await run_in_threadpool(page.open, name, await read_body(request, OpenRequest)))

    @router.post("/queues/{name}/mark")
    async def marked(name: str, request: Request) -> Response:
        return reply(await run_in_threadpool(page.mark, name, await read_body(request, MarkRequest)))

    return router
