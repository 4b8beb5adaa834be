"""The keys of ``annotate``."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Literal, TypedDict

from msgspec import Meta

from autorel.bounds import Count, Share
from autorel.settings.base import Location, RuntimeSettings, Tables, TableSettings, Verbatim


class RayKeys(TypedDict, total=False):
    address: Annotated[str | None, "The cluster to join; by default, a local Ray is started."]
    actors: Annotated[list[Count] | None, "How many actors each stage gets; by default, its share of the work."]
    devices: Annotated[list[Literal["cpu", "gpu"]] | None, "Where each stage runs; by default, as calibrated."]


@dataclass(frozen=True)
class AnnotateSettings(RuntimeSettings, TableSettings):
    """Label pairs with the cascade. If the job is stopped, the same command carries on.

    autorel annotate input=pairs.csv output=graded.parquet
    """

    command = "annotate"
    input: Annotated[Tables, "The pairs to label."] = None
    _: KW_ONLY
    output: Annotated[Location | None, "A .csv, .tsv, .jsonl, .json, .parquet or .xlsx file."] = None
    known: Annotated[
        Tables, "People's grades, as tables or a work directory. They are kept, and inform their query."
    ] = None
    queries: Annotated[Tables, "Tables that give the text, and other columns, of each `query_id`."] = None
    products: Annotated[Tables, "Tables that give the text, and other columns, of each `product_id`."] = None
    probabilities: Annotated[bool, "Add `p.<grade>` for each grade, and `expected_grade`."] = False
    decide: Annotated[
        Literal["likeliest", "balanced"], "`likeliest`, or `balanced` to give each grade about as often as people do."
    ] = "likeliest"
    min_confidence: Annotated[Share | None, "Mark less confident grades as `needs_review`."] = None
    verbatim: Verbatim = False
    dry_run: Annotated[bool, "Predict the time, cost and shares from a sample, and write nothing."] = False
    restart: Annotated[bool, "Discard an unfinished job for this output."] = False
    chunk_rows: Annotated[int, Meta(ge=1, le=10_000_000), "How many rows go through the cascade together."] = 32768
    engine: Annotated[Literal["local", "ray"], "`local`, or `ray` to spread the job over a cluster."] = "local"
    ray: RayKeys = field(default_factory=lambda: RayKeys())
