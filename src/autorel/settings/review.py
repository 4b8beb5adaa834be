"""The keys of ``review``."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from autorel.bounds import Count
from autorel.settings.base import Location, Tables, TableSettings, Verbatim


@dataclass(frozen=True)
class ReviewSettings(TableSettings):
    """Write a queue of pairs for people to grade, or take their grades back.

    autorel review input=graded.parquet output=queue.csv
    autorel review filled=queue.csv
    """

    command = "review"
    input: Annotated[Tables, "The pairs to pick from, as `annotate` or `compare` wrote them."] = None
    _: KW_ONLY
    output: Annotated[Location | None, "The queue: a table, or .json for Label Studio. It is never overwritten."] = None
    pick: Annotated[
        Literal["uncertain", "random", "queries"],
        "`uncertain` pairs to train on, `random` ones to audit the accuracy, or whole `queries` for `compare human=`.",
    ] = "uncertain"
    size: Annotated[Count | None, "How many to pick: by default 200 pairs, or 50 queries."] = None
    seed: Annotated[int, "Another seed draws another sample."] = 0
    verbatim: Verbatim = False
    filled: Annotated[Tables, "Queues with their `label` column filled in, or Label Studio's JSON exports."] = None
    rater: Annotated[str | None, "Whose grades a filled queue holds; by default, the file's name."] = None
