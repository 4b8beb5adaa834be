"""The keys of ``compare``."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Literal, TypedDict

from msgspec import Meta

from autorel.bounds import Amount, Depth, Positive, Share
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


class LabelPrice(TypedDict, total=False):
    label: Annotated[Positive, "What a person's grade costs, in dollars; by default, 0.5."]


@dataclass(frozen=True, kw_only=True)
class RunSettings(RuntimeSettings, JudgementSettings):
    """The keys of ``compare`` and ``review pick=decisive``."""

    runs: Annotated[Tables, "TREC runs or tables, one for each ranker. The first is the baseline."] = None
    labels: Annotated[Tables, "Tables or TREC qrels. A cascade labels any other pair whose text is known."] = None
    human: Annotated[Tables, "Filled `pick=decisive` queues, or people's labels for random whole queries."] = None
    annotate: Annotated[bool, "`false` leaves the cascade unused."] = True
    depth: Annotated[Depth | None, "How many results of each query are labelled or audited; by default, `k`."] = None
    price: LabelPrice = field(default_factory=lambda: LabelPrice())

    @property
    def label_price(self) -> float:
        return self.price.get("label", 0.5)


@dataclass(frozen=True)
class CompareSettings(RunSettings):
    """Measure rankings by NDCG, say whether each beats the first, and find the causes.

    autorel compare runs=[old.run,new.run] labels=graded.parquet output=ndcg
    """

    command = "compare"
    runs: Annotated[Tables, "TREC runs or tables, one for each ranker. The first is the baseline."] = None
    labels: Annotated[Tables, "Tables or TREC qrels. A cascade labels any other pair whose text is known."] = None
    _: KW_ONLY
    output: Annotated[Location | None, "The folder for the report and its tables."] = None
    by: Annotated[list[str] | None, "Columns, of any input, to slice the change by."] = None
    level: Annotated[float, Meta(ge=0.5, lt=1), "The confidence of the intervals."] = 0.9
    measures: Annotated[
        list[str] | None, "Further measures, as in `[recall@100,map@100,err@20,ndcg@5,ndcg_judged@10]`."
    ] = None
    fail_on: Annotated[
        list[Literal["better", "worse", "same", "unclear", "withheld"]] | None, "Outcomes that give exit status 3."
    ] = None
    margin: Annotated[Share, "A loss of NDCG that does not matter. If a larger one is ruled out, it is `same`."] = 0.0
    max_unjudged: Annotated[Share, "The share of a run's top `k` that may be unjudged, for a verdict."] = 0.05
    run_queries_only: Annotated[bool, "`true` leaves out the labelled queries that no run has."] = False
    verbatim: Verbatim = False
