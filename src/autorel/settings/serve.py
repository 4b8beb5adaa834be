"""The keys of ``serve``."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from autorel.bounds import Count, Depth, Share
from autorel.settings.base import Location, RuntimeSettings, Tables, TableSettings

Period = Literal["hour", "day", "month"]


@dataclass(frozen=True, kw_only=True)
class ServeSettings(RuntimeSettings, TableSettings):
    """Label pairs over HTTP, and let people grade in a browser. It runs until it is stopped.

    autorel serve
    autorel serve input=pairs.csv
    """

    command = "serve"
    port: Annotated[int, Meta(ge=0, le=65535), "The port to listen on; 0 takes a free one."] = 8000
    host: Annotated[str, "The address to listen on. Any but loopback needs a token in `AUTOREL_TOKEN`."] = "127.0.0.1"
    proxy_hosts: Annotated[list[str] | None, "The host names of a reverse proxy, which needs a token too."] = None
    known: Annotated[Tables, "People's grades, in tables or a work directory, that inform every answer."] = None
    max_bytes: Annotated[Count, "The largest request body."] = 4_000_000
    max_pairs: Annotated[Count, "The most pairs in a request, and the most known grades."] = 1000
    max_waiting: Annotated[Count, "The most pairs that may wait for an answer."] = 10_000
    period: Annotated[Period, "A paid stage's spending cap is for each `hour`, `day` or `month`, in UTC."] = "day"
    input: Annotated[Tables, "Pairs for people to grade on the page, beside the queues that `review` wrote."] = None
    runs: Annotated[Tables, "Runs whose first `k` results people are to grade."] = None
    k: Annotated[Depth, "How many of each run's results to grade for a query."] = 10
    score: Annotated[str | None, "The column that orders a run's table, highest first, if it is not `score`."] = None
    rank: Annotated[str | None, "The column that orders a run's table, lowest first, if it is not `rank`."] = None
    queries: Annotated[Tables, "Tables that give the text of each `query_id`."] = None
    products: Annotated[Tables, "Tables that give the text, and other columns, of each `product_id`."] = None
    show: Annotated[list[str] | None, "The columns that raters see; by default, all that hint at no grade."] = None
    images: Annotated[str | None, "A column of image URLs, which raters' browsers will then load."] = None
    rubric: Annotated[Location | None, "A text file that says what the grades mean; by default, a stage's own."] = None
    suggest: Annotated[bool, "`false` has all of `input` and `runs` graded, with the model's grades hidden."] = True
    settle: Annotated[Share, "A query is settled when this share of its suggestions is expected to be right."] = 0.9
    overlap: Annotated[Share, "The share of queries that a second rater grades too."] = 0.1
