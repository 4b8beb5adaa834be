"""The keys of ``compare``."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from msgspec import Meta

from autorel.bounds import Amount, Depth
from autorel.settings.base import Location, RuntimeSettings, Tables, TableSettings, Verbatim


@dataclass(frozen=True, kw_only=True)
class JudgementSettings(TableSettings):
    """The keys of the commands that read runs and judgements."""

    queries: Annotated[Tables, "Tables that give the text, and other columns, of each `query_id`."] = None
    products: Annotated[Tables, "Tables that give the text, and other columns, of each `product_id`."] = None
    gains: Annotated[list[Amount] | None, "Each grade's gain, worst first; by default, the grade's number."] = None
    relevant: Annotated[str | None, "The lowest grade that counts as relevant; by default, the second worst."] = None
    score: Annotated[str | None, "The column that orders a run's table, highest first, if it is not `score`."] = None
    rank: Annotated[str | None, "The column that orders a run's table, lowest first, if it is not `rank`."] = None
    k: Annotated[Depth, "The cut-off of the measures."] = 10


@dataclass(frozen=True)
class CompareSettings(RuntimeSettings, JudgementSettings):
    """Measure rankings by NDCG, say whether each beats the first, and find the causes.

    autorel compare runs=[old.run,new.run] labels=graded.parquet output=ndcg
    """

    command = "compare"
    runs: Annotated[Tables, "TREC runs or tables, one for each ranker. The first is the baseline."] = None
    labels: Annotated[Tables, "Tables or TREC qrels. A cascade labels any other pair whose text is known."] = None
    _: KW_ONLY
    output: Annotated[Location | None, "The folder for the report and its tables."] = None
    human: Annotated[Tables, "People's labels for a random sample of queries, to correct a model's bias."] = None
    by: Annotated[list[str] | None, "Columns, of any input, to slice the change by."] = None
    level: Annotated[float, Meta(ge=0.5, lt=1), "The confidence of the intervals."] = 0.9
    annotate: Annotated[bool, "`false` leaves pairs without a label unjudged."] = True
    depth: Annotated[Depth | None, "How many results of each query the cascade labels; by default, `k`."] = None
    verbatim: Verbatim = False
