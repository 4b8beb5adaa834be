"""The keys of ``search``."""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from autorel.bounds import Count, Depth
from autorel.settings.base import Location, Tables, TableSettings, Verbatim

if TYPE_CHECKING:
    Json = Location | dict[str, Any]
else:  # A dict is JSON text by the time that it is checked.
    Json = str


@dataclass(frozen=True)
class SearchSettings(TableSettings):
    """Run queries against a search engine, and write its results as a run.

    autorel search url=http://localhost:9200 index=products template=new.json queries=queries.csv output=new.parquet
    """

    command = "search"
    queries: Annotated[Tables, "Tables with a column `query`, and maybe `query_id`. Each query is sent once."] = None
    _: KW_ONLY
    service: Annotated[
        Literal["opensearch", "elasticsearch", "solr", "http"],
        "`opensearch`, `elasticsearch`, `solr`, or `http` for any API that answers in JSON.",
    ] = "opensearch"
    url: Annotated[str | None, "The engine's address. With `service=http`, the whole URL."] = None
    index: Annotated[str | None, "The index, alias or collection."] = None
    template: Annotated[Json | None, "The request's body, as a JSON file or text, with `{{query}}` in it."] = None
    fields: Annotated[list[str] | None, "The products' fields, by default `[title]`. `title=name` renames one."] = None
    k: Annotated[Depth, "How many results to take for each query."] = 10
    output: Annotated[Location | None, "The file for the run. Its extension picks the format."] = None
    hits: Annotated[str | None, "The path to the list of results in a reply, such as `data.products`."] = None
    id: Annotated[str | None, "The field with the product's id, if it is not `_id` or `id`."] = None
    score: Annotated[str | None, "The field with the score, if it is not `_score` or `score`."] = None
    partial: Annotated[list[str] | None, "Paths in a reply that, if true, mean that its results are incomplete."] = None
    key_env: Annotated[str | None, "The environment variable that holds `user:password`, or a key."] = None
    auth: Annotated[str | None, "How to send it: `basic`, `bearer`, `apikey`, `header:NAME` or `param:NAME`."] = None
    headers: Annotated[list[str] | None, "Other headers, which are not secret, such as `[X-Store:uk]`."] = None
    ca_file: Annotated[Location | None, "The certificate of a private authority to trust, as a PEM file."] = None
    concurrency: Annotated[int, Meta(ge=1, le=256), "How many queries the engine works on at once."] = 4
    batch: Annotated[Count, "How many queries go in one `_msearch` request. With 1, `_search` is used."] = 20
    timeout: Annotated[float, Meta(gt=0, le=86_400), "How many seconds to wait for a reply."] = 60
    retries: Annotated[int, Meta(ge=0), "How many times to try again after a passing fault."] = 5
    restart: Annotated[bool, "Discard the results of a search that was stopped."] = False
    verbatim: Verbatim = False

    @classmethod
    def flat(cls, keys: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(template := keys.get("template"), dict):  # Its own keys are the engine's.
            keys = {**keys, "template": json.dumps(template)}
        return super().flat(keys)
