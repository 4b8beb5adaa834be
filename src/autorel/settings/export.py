"""The keys of ``export``."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from autorel.bounds import Count, Depth, Share
from autorel.settings.base import Location, Tables
from autorel.settings.compare import JudgementSettings


@dataclass(frozen=True)
class ExportSettings(JudgementSettings):
    """Write labels in another tool's format, or as a ranker's training set.

    autorel export input=graded.parquet format=qrels output=labels.qrels
    """

    command = "export"
    input: Annotated[Tables, "The output of `annotate`, or labels in any format that autorel reads."] = None
    _: KW_ONLY
    format: Annotated[
        str | None, "`qrels`, `quepid`, `opensearch`, `elasticsearch`, `pairs`, `triplets`, `lightgbm` or `xgboost`."
    ] = None
    output: Annotated[Location | None, "The file to write."] = None
    min_confidence: Annotated[Share | None, "Leave out a model's grades whose `confidence` is lower than this."] = None
    expected: Annotated[
        bool, "For `quepid`, `opensearch` and `pairs`: write a model's expected gain, from the columns `p.<grade>`."
    ] = False
    name: Annotated[str | None, "For `opensearch`: the list's name; by default, the output's."] = None
    nested_limit: Annotated[Count, "For `opensearch`: the server's `index.mapping.nested_objects.limit`."] = 10_000
    index: Annotated[str | None, "For `elasticsearch`: the index that holds the products."] = None
    check_index: Annotated[
        bool,
        "For `elasticsearch`: add a script that fails if `index` is an alias. Turn it off if scripts are forbidden.",
    ] = True
    field: Annotated[str, "For `elasticsearch`: the field that each query matches."] = "title"
    negatives: Annotated[Depth, "For `triplets`: how many negatives each positive gets."] = 1
    runs: Annotated[Tables, "For `triplets`: rankings, whose top results are the hardest negatives."] = None
    features: Annotated[
        list[str] | None, "For `lightgbm` and `xgboost`: numeric columns; by default, three text features."
    ] = None
